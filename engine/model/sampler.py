"""Each slot's sampling options."""

import numpy as np
import torch
from torch import Tensor

from engine.core.messages import Sampling
from engine.kernels.inputs import SamplingBatch
from engine.kernels.noise import choice_key, step_keys
from engine.kernels.reference import Kernels
from engine.model.transfer import upload


class Sampler:
    def __init__(self, kernels: Kernels, slots: int, device: torch.device) -> None:
        self._kernels, self._device = kernels, device
        self._temperature, self._top_p = np.zeros(slots, np.float32), np.ones(slots, np.float32)
        self._top_k, self._keys = np.zeros(slots, np.int64), np.zeros((slots, 2), np.int64)

    def admit(self, admitted: tuple[tuple[int, Sampling, int], ...]) -> None:
        for slot, sampling, index in admitted:
            self._temperature[slot], self._top_p[slot] = sampling.temperature, sampling.top_p
            self._top_k[slot], self._keys[slot] = sampling.top_k, choice_key(sampling.seed, index)

    def sample(self, logits: Tensor, rows: np.ndarray, slots: np.ndarray, positions: np.ndarray) -> Tensor:
        keys = step_keys(self._keys[slots], positions)
        columns = (rows, self._temperature[slots], self._top_k[slots], self._top_p[slots], keys)
        return self._kernels.sample(logits, SamplingBatch(*(upload(column, self._device) for column in columns)))
