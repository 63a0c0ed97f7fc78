"""A sequence's state on the general path, and many of them stacked into the cache of one batch."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PER_TOKEN = ("keys", "values")  # [batch, heads, tokens, width]
_PER_SEQUENCE = ("conv_states", "recurrent_states")  # [batch, ...], or a dict of such
_STACKABLE = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


@dataclass(eq=False, slots=True)
class State:
    tokens: list[int]
    cache: dict[str, Any] = field(default_factory=dict)
    """The model's cache under its keyword, or nothing if the model gives none."""

    @property
    def layers(self) -> list[Any]:
        return [layer for cache in self.cache.values() for layer in cache.layers]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in _tensors(self.cache))


class Stack:
    """Keys and values are padded on the left, as `generate` does. The states are out of date until `split`."""

    def __init__(self, states: list[State]) -> None:
        self.states = states
        longest = max(states, key=lambda state: len(state.tokens))
        ((self._keyword, cache),) = longest.cache.items()
        if unknown := {type(layer).__name__ for layer in longest.layers} - _STACKABLE:
            raise TypeError(f"a cache with a {min(unknown)} cannot be batched")
        self._cache = copy(cache)
        self._cache.layers = [copy(layer) for layer in cache.layers]
        for stacked, *layers in zip(self._cache.layers, *(state.layers for state in states), strict=True):
            for name, tensor in _fields(stacked, _PER_TOKEN):
                parts = [getattr(layer, name) for layer in layers]
                padded = [functional.pad(part, (0, 0, tensor.shape[2] - part.shape[2], 0)) for part in parts]
                setattr(stacked, name, torch.cat(padded))
            for name, _ in _fields(stacked, _PER_SEQUENCE):
                setattr(stacked, name, _join([getattr(layer, name) for layer in layers]))

    def inputs(self, device: torch.device) -> dict[str, Any]:
        """Keywords for the model, once each state has its new token."""
        if not any(_fields(layer, _PER_TOKEN) for layer in self._cache.layers):
            return {self._keyword: self._cache}
        lengths = [len(state.tokens) for state in self.states]
        mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
        return {self._keyword: self._cache, "attention_mask": mask.long().to(device)}

    def split(self) -> None:
        for row, state in enumerate(self.states):
            for stacked, layer in zip(self._cache.layers, state.layers, strict=True):
                for name, tensor in _fields(stacked, _PER_TOKEN):
                    setattr(layer, name, tensor[row : row + 1, :, -len(state.tokens) :].clone())
                for name, value in _fields(stacked, _PER_SEQUENCE):
                    setattr(layer, name, _row(value, row))
                if hasattr(layer, "cumulative_length"):
                    layer.cumulative_length = len(state.tokens)


def _fields(layer: Any, names: tuple[str, ...]) -> list[tuple[str, Any]]:
    return [(name, value) for name in names if (value := getattr(layer, name, None)) is not None]


def _join(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _join([value[key] for value in values]) for key in values[0]}
    return None if values[0] is None else torch.cat(values)


def _row(value: Any, row: int) -> Any:
    if isinstance(value, dict):
        return {key: _row(part, row) for key, part in value.items()}
    return None if value is None else value[row : row + 1].clone()


def _tensors(value: Any, depth: int = 6) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth:
        holder = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
        for part in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensors(part, depth - 1)
