"""Each sequence's own transformers cache in the fallback runner, and the joining of those caches into a batch."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.transformers_internals import (
    BATCHABLE_CACHE_LAYERS,
    per_sequence_fields,
    per_token_fields,
    set_tokens_seen,
)

_TOKEN_DIMENSION = 2  # Keys and values are [batch, heads, tokens, width].
_MAX_SEARCH_DEPTH = 6  # This bounds the search for tensors in a cache, whose objects may refer to each other.


@dataclass(eq=False, slots=True)
class SequenceState:
    """A sequence's tokens, and the cache that the model returned for them."""

    tokens: list[int]
    cache: dict[str, Any] = field(default_factory=dict)
    """The cache under the keyword by which the model takes it. This is empty if the model returns no cache."""

    @property
    def cache_layers(self) -> list[Any]:
        return [layer for cache in self.cache.values() for layer in cache.layers]

    @property
    def cache_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in _find_tensors(self.cache, _MAX_SEARCH_DEPTH))


class BatchedCache:
    """The caches of several sequences as one, with keys and values padded on the left as `generate` pads them.

    While the model updates this cache, the sequences' own caches are out of date. `write_back` updates them.
    """

    def __init__(self, sequences: list[SequenceState]) -> None:
        self.sequences = sequences
        longest = max(sequences, key=lambda sequence: len(sequence.tokens))
        unknown_layers = {type(layer).__name__ for layer in longest.cache_layers} - BATCHABLE_CACHE_LAYERS
        if unknown_layers:
            raise TypeError(f"a cache with a {min(unknown_layers)} cannot be batched")
        [(self._keyword, longest_cache)] = longest.cache.items()
        self._cache = copy(longest_cache)
        self._cache.layers = [copy(layer) for layer in longest_cache.layers]
        layers_by_sequence = [sequence.cache_layers for sequence in sequences]
        for index, batched_layer in enumerate(self._cache.layers):
            _join_layers(batched_layer, [layers[index] for layers in layers_by_sequence])

    def model_inputs(self, device: torch.device) -> dict[str, Any]:
        """Return the cache and any attention mask as keywords for the model. Add each sequence's new token first."""
        inputs = {self._keyword: self._cache}
        if any(per_token_fields(layer) for layer in self._cache.layers):
            lengths = [len(sequence.tokens) for sequence in self.sequences]
            distance_from_end = torch.arange(max(lengths), 0, -1)
            is_real_token = distance_from_end <= torch.tensor(lengths)[:, None]
            inputs["attention_mask"] = is_real_token.long().to(device)
        return inputs

    def write_back(self) -> None:
        """Copy each sequence's row, without its padding, back into the sequence's own cache."""
        for row, sequence in enumerate(self.sequences):
            length = len(sequence.tokens)
            for batched_layer, layer in zip(self._cache.layers, sequence.cache_layers, strict=True):
                for name, tensor in per_token_fields(batched_layer).items():
                    setattr(layer, name, tensor[row : row + 1, :, -length:].clone())
                for name, state in per_sequence_fields(batched_layer).items():
                    setattr(layer, name, _copy_row(state, row))
                set_tokens_seen(layer, length)


def _join_layers(batched_layer: Any, layers: list[Any]) -> None:
    """Give `batched_layer`, which begins as a copy of the longest of `layers`, a row for each of them."""
    for name, longest in per_token_fields(batched_layer).items():
        length = longest.shape[_TOKEN_DIMENSION]
        rows = [_pad_left(getattr(layer, name), length) for layer in layers]
        setattr(batched_layer, name, torch.cat(rows))
    for name in per_sequence_fields(batched_layer):
        rows = [getattr(layer, name) for layer in layers]
        setattr(batched_layer, name, _join_rows(rows))


def _pad_left(tensor: Tensor, length: int) -> Tensor:
    missing_tokens = length - tensor.shape[_TOKEN_DIMENSION]
    return functional.pad(tensor, (0, 0, missing_tokens, 0))


def _join_rows(states: list[Any]) -> Any:
    """Concatenate recurrent states, each of which is a tensor, None, or a dict of those."""
    first = states[0]
    if first is None:
        return None
    if not isinstance(first, dict):
        return torch.cat(states)
    joined = {}
    for key in first:
        joined[key] = _join_rows([state[key] for state in states])
    return joined


def _copy_row(state: Any, row: int) -> Any:
    """Take one sequence's recurrent state out of what `_join_rows` made."""
    if state is None:
        return None
    if isinstance(state, dict):
        return {key: _copy_row(part, row) for key, part in state.items()}
    return state[row : row + 1].clone()


def _find_tensors(value: Any, depth: int) -> Iterator[Tensor]:
    """Yield the tensors in a cache of any structure, by searching its containers and its objects' attributes."""
    if isinstance(value, Tensor):
        yield value
        return
    if depth == 0:
        return
    if not isinstance(value, dict | list | tuple):
        value = getattr(value, "__dict__", ())
    parts = value.values() if isinstance(value, dict) else value
    for part in parts:
        yield from _find_tensors(part, depth - 1)
