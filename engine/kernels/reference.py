"""Every kernel in plain torch: the interface, the oracle for tuned kernels, and the path for any device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from engine.config import BLOCK_TOKENS
from engine.kernels.inputs import (
    PADDING,
    AttentionMetadata,
    AttentionSpec,
    KvShape,
    LayerMatrices,
    LayerSpec,
    Pages,
    Rotary,
    SamplingBatch,
)
from engine.kernels.noise import exponentials

Projection = Callable[[Tensor], Tensor]
Layer = Callable[[Tensor, Rotary, Pages, AttentionMetadata], None]
"""Adds to the hidden states, [T, width], in place."""

_QUERIES_AT_ONCE = 512  # each has a score for every head and key
_SAMPLED_AT_ONCE = 32  # rows; each takes several int64 copies of the vocabulary


class Kernels:
    """Queries, keys and values are [T, heads, width]."""

    name = "reference"
    needs_spans = False
    quantize = False
    quantizes_head = False

    def new_pages(self, blocks: int, shape: KvShape, dtype: torch.dtype, device: torch.device) -> Pages:
        keys, values = (
            torch.empty(blocks, BLOCK_TOKENS, shape.heads, width, dtype=dtype, device=device)
            for width in (shape.key_width, shape.value_width)
        )
        return Pages(keys, values, shape)

    def store(
        self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None, pages: Pages, batch: AttentionMetadata
    ) -> Tensor:
        """Rotate queries and keys, put keys and values in the cache, and return the queries."""
        if rotary:
            query, key = _rotate(query, rotary), _rotate(key, rotary)
        real = (batch.slot_mapping != PADDING).nonzero()[:, 0]
        pages.keys.flatten(0, 1)[batch.slot_mapping[real]] = key[real]
        pages.values.flatten(0, 1)[batch.slot_mapping[real]] = value[real]
        return query

    def attend(self, query: Tensor, pages: Pages, batch: AttentionMetadata, spec: AttentionSpec) -> Tensor:
        """Causal attention of each query over its own sequence's cached tokens."""
        starts, positions = batch.query_starts.tolist(), batch.positions.tolist()
        out = query.new_zeros(*query.shape[:2], pages.shape.value_width)
        for slot, first, last in zip(batch.slots.tolist(), starts, starts[1:], strict=False):
            for start in range(first, last, _QUERIES_AT_ONCE):
                end = min(last, start + _QUERIES_AT_ONCE)
                length = positions[end - 1] + 1
                blocks = batch.block_table[slot, : -(-length // BLOCK_TOKENS)]
                keys, values = (cache[blocks].flatten(0, 1)[:length] for cache in (pages.keys, pages.values))
                out[start:end] = _attend(query[start:end], keys, values, spec)
        return out

    def projection(self, weight: Tensor, bias: Tensor | None, exact: bool = False) -> Projection:
        """Prepare `x @ weight.T + bias` once, for many calls. An `exact` one is never quantised."""
        return partial(functional.linear, weight=weight, bias=bias)

    def layer(self, spec: LayerSpec, matrices: LayerMatrices) -> Layer:
        """Prepare a Llama-style layer as four matrix products and five passes over memory."""
        qkv, out, gate_up, down = (self.projection(*linear) for linear in matrices)
        sizes = (spec.heads, spec.kv.heads, spec.kv.heads)

        def run(hidden: Tensor, rotary: Rotary, pages: Pages, batch: AttentionMetadata) -> None:
            heads = qkv(self.rms_norm(hidden, *spec.attention_norm)).view(len(hidden), sum(sizes), -1)
            query, key, value = heads.split_with_sizes(sizes, dim=1)
            if spec.head_norms:
                query, key = (
                    self.rms_norm(x.flatten(0, 1).contiguous(), *norm).view(x.shape)
                    for x, norm in zip((query, key), spec.head_norms, strict=True)
                )
            query = self.store(query, key, value, rotary, pages, batch)
            attended = out(self.attend(query, pages, batch, spec.attention).flatten(1))
            hidden += down(self.gated_silu(gate_up(self.rms_norm(hidden, *spec.mlp_norm, add=attended))))

        return run

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        """Normalise the rows of `x`, after adding `add` to it in place."""
        wide = (x if add is None else x.add_(add)).float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """[R] tokens. Temperature, top-k, top-p and min-p apply in that order, and ties at a cut are kept."""
        tokens = logits.argmax(-1)[batch.rows]
        drawn = batch.temperature.nonzero()[:, 0]
        for rows in drawn.split(_SAMPLED_AT_ONCE) if len(drawn) else ():
            scores = logits[batch.rows[rows]].float()
            weights = ((scores - scores.amax(-1, keepdim=True)) / batch.temperature[rows, None]).exp()
            weights = _truncate(weights, batch.top_k[rows, None], batch.top_p[rows, None])
            weights *= weights >= batch.min_p[rows, None]
            tokens[rows] = (weights / exponentials(batch.keys[rows], logits.shape[-1])).argmax(-1)
        return tokens


def _rotate(x: Tensor, rotary: Rotary) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * rotary.cos[:, None] + torch.cat((-high, low), dim=-1) * rotary.sin[:, None]


def _attend(query: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec) -> Tensor:
    """The queries are those of the last tokens."""
    count, length, kv_heads = len(query), len(keys), keys.shape[1]
    scores = torch.einsum("qhgd,khd->hgqk", query.unflatten(1, (kv_heads, -1)), keys).float() * spec.scale
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    places = torch.arange(length, device=query.device)
    distance = places[length - count :, None] - places
    scores.masked_fill_((distance < 0) | (distance >= (spec.window or length)), -torch.inf)
    if spec.sinks is not None:
        scores = torch.cat((scores, spec.sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)), -1)
    weights = scores.softmax(-1)[..., :length].to(values.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)


def _truncate(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    vocab_size = weights.shape[-1]
    ranked = weights.sort(-1, descending=True).values
    floor = ranked.gather(-1, torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size) - 1)
    mass = (ranked * (ranked >= floor)).cumsum(-1)
    last = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    floor = torch.where(top_p < 1, ranked.gather(-1, last), floor)
    return weights * (weights >= floor)
