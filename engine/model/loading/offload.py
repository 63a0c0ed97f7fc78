"""Keeps the weights that will be quantised on the host, so that the device never holds them all at full size."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class HostLinear(nn.Module):
    """A linear layer whose weight is copied to the device for each use, and is not kept there."""

    def __init__(self, linear: nn.Linear, device: torch.device) -> None:
        super().__init__()
        self._host_weight = linear.weight.data  # This is not a parameter, so moving the model leaves it on the host.
        self._device = device
        self.bias = linear.bias

    @property
    def weight(self) -> Tensor:
        return self._host_weight.to(self._device)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


def projections(model: Any) -> Iterator[tuple[str, nn.Linear]]:
    """Yield the linear layers of the model's body, with their names in the body. The head is not one of them."""
    for name, module in model.base_model.named_modules():
        if type(module) is nn.Linear:
            yield name, module


def move_all_but_projections(model: Any, device: torch.device) -> None:
    """Move a model from the host to the device, where it runs slowly until its projections are quantised."""
    for name, linear in list(projections(model)):
        model.base_model.set_submodule(name, HostLinear(linear, device))
    model.to(device)
