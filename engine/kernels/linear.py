"""`Linear`, a tuned model's linear layer, and `LinearMethod`, which says how its weight is stored and multiplied."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.nn import functional

Packed = TypeVar("Packed")


class LinearParameters(NamedTuple):
    """A linear layer's parameters as a checkpoint has them. The weight is [outputs, inputs]."""

    weight: Tensor
    bias: Tensor | None = None


class LinearMethod(ABC, Generic[Packed]):
    """One way to store a weight and to multiply by it. It holds no weights itself, so many layers share one method."""

    @abstractmethod
    def pack(self, parameters: LinearParameters) -> Packed:
        """Convert the parameters, once at load, into the form that `apply` reads."""

    @abstractmethod
    def apply(self, packed: Packed, x: Tensor) -> Tensor:
        """Return `x @ weight.T + bias` for [rows, inputs]. The result may have a wider dtype than `x`."""


class TorchLinearMethod(LinearMethod[LinearParameters]):
    """Keeps the weight as it is, and multiplies with torch. On a GPU that is cuBLAS."""

    def pack(self, parameters: LinearParameters) -> LinearParameters:
        return parameters

    def apply(self, packed: LinearParameters, x: Tensor) -> Tensor:
        return functional.linear(x, packed.weight, packed.bias)


class Linear(nn.Module):
    """A linear layer whose weight a `LinearMethod` has packed.

    Its output has the dtype of its input. With `keep_precision`, it has the dtype that the method computes instead.
    """

    def __init__(self, parameters: LinearParameters, method: LinearMethod[Any], keep_precision: bool = False) -> None:
        super().__init__()
        self.out_features, self.in_features = parameters.weight.shape
        self.method = method
        self.packed = method.pack(parameters)
        self._keep_precision = keep_precision

    def forward(self, x: Tensor) -> Tensor:
        out = self.method.apply(self.packed, x.reshape(-1, self.in_features))
        if not self._keep_precision:
            out = out.to(x.dtype)
        return out.view(*x.shape[:-1], out.shape[1])


class GatedLinear(Linear):
    """An MLP's gate and up projections, stacked in that order, followed by the activation that joins their outputs."""

    def __init__(
        self, parameters: LinearParameters, method: LinearMethod[Any], activation: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(parameters, method)
        self._activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self._activation(super().forward(x))


class LayerLinears(nn.Module):
    """A Llama-style decoder layer's projections. Those that read the same input are stacked into one."""

    def __init__(self, qkv: Linear, out: Linear, gate_up: Linear, down: Linear) -> None:
        """`gate_up` comes from `Kernels.gated_linear`, so it includes the activation."""
        super().__init__()
        self.qkv = qkv
        self.out = out
        self.gate_up = gate_up
        self.down = down
