"""Each slot's sampling options, kept on the device."""

import torch
from torch import Tensor

from engine.core.messages import Sampling
from engine.kernels.inputs import SamplingBatch
from engine.kernels.noise import choice_key, step_keys
from engine.kernels.reference import Kernels


class Sampler:
    def __init__(self, kernels: Kernels, slots: int, device: torch.device) -> None:
        self._kernels = kernels
        self._temperature = torch.zeros(slots, device=device)
        self._top_p = torch.ones(slots, device=device)
        self._top_k = torch.zeros(slots, dtype=torch.int64, device=device)
        self._keys = torch.zeros(slots, 2, dtype=torch.int64, device=device)

    def admit(self, admitted: tuple[tuple[int, Sampling, int], ...]) -> None:
        slots = self._top_k.new_tensor([slot for slot, _, _ in admitted])
        for table, values in (
            (self._temperature, [sampling.temperature for _, sampling, _ in admitted]),
            (self._top_p, [sampling.top_p for _, sampling, _ in admitted]),
            (self._top_k, [sampling.top_k for _, sampling, _ in admitted]),
            (self._keys, [choice_key(sampling.seed, index) for _, sampling, index in admitted]),
        ):
            table[slots] = table.new_tensor(values)

    def sample(self, logits: Tensor, rows: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        keys = step_keys(self._keys[slots], positions)
        batch = SamplingBatch(rows, self._temperature[slots], self._top_k[slots], self._top_p[slots], keys)
        return self._kernels.sample(logits, batch)
