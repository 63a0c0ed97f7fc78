"""What kernels are given. T is a step's tokens, S its sequences, and R the rows to sample."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

PADDING = -1
SPAN_TOKENS = 128


@dataclass(frozen=True, slots=True)
class SpanList:
    table: Tensor  # [room, 4]: first place in `order`, tokens, slot, tokens of the shared prefix
    count: Tensor  # [1], the rows in use


@dataclass(frozen=True, slots=True)
class Spans:
    """A pass's attention as units of work. A span is up to SPAN_TOKENS queries that read the same blocks."""

    order: Tensor  # [T], the tokens, arranged so that each span's are adjacent
    singles: SpanList  # each sequence with one query, which reads the keys after its shared prefix
    runs: SpanList  # the other sequences
    prefixes: SpanList  # singles that share a prefix, which is read once for them all


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Where a step's packed tokens stand in their sequences and in the cache. All are int32.

    Tokens past the last sequence are padding, and sequences past the last are empty.
    """

    positions: Tensor  # [T]
    slot_mapping: Tensor  # [T], block * BLOCK_TOKENS + offset, or PADDING
    query_starts: Tensor  # [S + 1], each sequence's range of T
    slots: Tensor  # [S], each sequence's row of `block_table`
    block_table: Tensor  # [slots, blocks of the longest sequence]
    spans: Spans | None  # for kernels that need them


@dataclass(frozen=True, slots=True)
class KvShape:
    heads: int
    key_width: int
    value_width: int


@dataclass(frozen=True, slots=True)
class Pages:
    """One layer's cache. Blocks are the first dimension; the kernels that made it choose the others."""

    keys: Tensor
    values: Tensor
    shape: KvShape


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    scale: float
    window: int | None = None  # the keys that a token sees, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads], one more logit in each softmax


@dataclass(frozen=True, slots=True)
class Rotary:
    cos: Tensor  # [T, key width]
    sin: Tensor


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """A Llama-style layer, but for its matrices."""

    heads: int
    kv: KvShape
    attention: AttentionSpec
    attention_norm: Norm
    mlp_norm: Norm
    head_norms: tuple[Norm, Norm] | None  # of queries and keys


class LayerMatrices(NamedTuple):
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    rows: Tensor  # [R] int64, rows of the logits
    temperature: Tensor  # [R] float32, 0 for greedy
    top_k: Tensor  # [R] int64, 0 for off
    top_p: Tensor  # [R] float32
    min_p: Tensor  # [R] float32
    keys: Tensor  # [R, 2] int64, from `noise.step_keys`
