"""Every kernel in plain torch. This is the kernels' interface, the oracle for tuned ones, and it runs on any device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.config import BLOCK_TOKENS
from engine.kernels.inputs import (
    PADDING,
    AttentionMetadata,
    AttentionSpec,
    KvShape,
    LayerSpec,
    Norm,
    Pages,
    Rotary,
    SamplingBatch,
)
from engine.kernels.linear import GatedLinear, LayerLinears, Linear, LinearMethod, LinearParameters, TorchLinearMethod
from engine.kernels.noise import exponentials

Layer = Callable[[Tensor, Rotary, Pages, AttentionMetadata], None]
"""A decoder layer. It adds its outputs to the hidden states, which are [tokens, width], in place."""

# These two bound the temporary memory.
_QUERIES_AT_ONCE = 512  # Each query has a score for every head and every key.
_SAMPLED_ROWS_AT_ONCE = 32  # Each row takes several int64 copies of the vocabulary.

_TORCH_METHOD = TorchLinearMethod()


class Kernels:
    """The reference kernels, which tuned kernels override. Queries, keys and values are [tokens, heads, width]."""

    name = "reference"
    needs_spans = False
    """Whether `attend` needs `AttentionMetadata.spans`."""
    quantize = False
    """Whether linear layers are quantised."""
    quantizes_head = False
    """Whether the language-model head should be quantised with the other weights."""
    faster_dtype: str | None = None
    """A dtype in which these kernels would be much faster on this device, if there is one."""

    def new_pages(self, blocks: int, shape: KvShape, dtype: torch.dtype, device: torch.device) -> Pages:
        """Allocate a KV cache of `blocks` blocks, in the layout that these kernels read."""
        keys = torch.empty(blocks, BLOCK_TOKENS, shape.heads, shape.key_width, dtype=dtype, device=device)
        values = torch.empty(blocks, BLOCK_TOKENS, shape.heads, shape.value_width, dtype=dtype, device=device)
        return Pages(keys, values, shape)

    def store(
        self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None, pages: Pages, batch: AttentionMetadata
    ) -> Tensor:
        """Apply RoPE to the queries and keys, write the keys and values into the cache, and return the queries."""
        if rotary:
            query = _rotate(query, rotary)
            key = _rotate(key, rotary)
        real_tokens = (batch.slot_mapping != PADDING).nonzero().squeeze(1)
        slot_mapping = batch.slot_mapping[real_tokens]
        pages.keys.flatten(0, 1)[slot_mapping] = key[real_tokens]
        pages.values.flatten(0, 1)[slot_mapping] = value[real_tokens]
        return query

    def attend(self, query: Tensor, pages: Pages, batch: AttentionMetadata, spec: AttentionSpec) -> Tensor:
        """Return the causal attention of each query over the cached tokens of its own sequence."""
        tokens, heads, _ = query.shape
        query_starts = batch.query_starts.tolist()
        positions = batch.positions.tolist()
        out = query.new_zeros(tokens, heads, pages.shape.value_width)
        sequences = zip(batch.slots.tolist(), query_starts, query_starts[1:], strict=False)
        for slot, sequence_start, sequence_end in sequences:
            for start in range(sequence_start, sequence_end, _QUERIES_AT_ONCE):
                end = min(sequence_end, start + _QUERIES_AT_ONCE)
                length = positions[end - 1] + 1
                blocks = batch.block_table[slot, : math.ceil(length / BLOCK_TOKENS)]
                keys = pages.keys[blocks].flatten(0, 1)[:length]
                values = pages.values[blocks].flatten(0, 1)[:length]
                out[start:end] = _attend(query[start:end], keys, values, spec)
        return out

    def linear_method(self, parameters: LinearParameters, exact: bool) -> LinearMethod[Any]:
        """Choose how to store and multiply a weight. An `exact` one is never quantised."""
        return _TORCH_METHOD

    def linear(self, parameters: LinearParameters, exact: bool = False, keep_precision: bool = False) -> Linear:
        """Prepare a linear layer for these kernels."""
        return Linear(parameters, self.linear_method(parameters, exact), keep_precision)

    def gated_linear(self, parameters: LinearParameters) -> Linear:
        """Prepare a layer that gives `silu(gate) * up`, from the gate and up projections, stacked in that order."""
        return GatedLinear(parameters, self.linear_method(parameters, exact=False), self.gated_silu)

    def layer(self, spec: LayerSpec, linears: LayerLinears) -> Layer:
        """Prepare a Llama-style decoder layer, which runs as four matrix products and five passes over memory."""
        head_counts = (spec.heads, spec.kv.heads, spec.kv.heads)

        def run(hidden: Tensor, rotary: Rotary, pages: Pages, batch: AttentionMetadata) -> None:
            # Each result takes its input's name, so that the input's memory is freed as early as it can be.
            x = self.rms_norm(hidden, spec.attention_norm.weight, spec.attention_norm.eps)
            x = linears.qkv(x).view(len(hidden), sum(head_counts), -1)
            query, key, value = x.split_with_sizes(head_counts, dim=1)
            if spec.head_norms:
                query_norm, key_norm = spec.head_norms
                query = self._rms_norm_heads(query, query_norm)
                key = self._rms_norm_heads(key, key_norm)
            query = self.store(query, key, value, rotary, pages, batch)
            x = self.attend(query, pages, batch, spec.attention)
            x = linears.out(x.flatten(1))

            x = self.rms_norm(hidden, spec.mlp_norm.weight, spec.mlp_norm.eps, add=x)
            x = linears.gate_up(x)
            hidden += linears.down(x)

        return run

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        """Return the normalised rows of `x`. If `add` is given, it is first added to `x` in place."""
        if add is not None:
            x.add_(add)
        as_float32 = x.float()
        mean_square = as_float32.square().mean(-1, keepdim=True)
        normed = as_float32 * torch.rsqrt(mean_square + eps)
        return weight * normed.to(x.dtype)

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        """Return `silu(gate) * up`, where `gate` and `up` are the two halves of each row."""
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Return a token for each of the batch's rows.

        Temperature, top-k, top-p and min-p apply in that order. Tokens that tie at a cut are all kept.
        """
        tokens = logits.argmax(-1)[batch.rows]
        random_rows = batch.temperature.nonzero().squeeze(1)
        for start in range(0, len(random_rows), _SAMPLED_ROWS_AT_ONCE):
            rows = random_rows[start : start + _SAMPLED_ROWS_AT_ONCE]
            scores = logits[batch.rows[rows]].float()
            scores = scores - scores.amax(-1, keepdim=True)
            weights = (scores / batch.temperature[rows, None]).exp()
            weights = _apply_top_k_and_top_p(weights, batch.top_k[rows, None], batch.top_p[rows, None])
            weights = _zero_below(weights, batch.min_p[rows, None])
            variates = exponentials(batch.keys[rows], logits.shape[-1])
            tokens[rows] = (weights / variates).argmax(-1)
        return tokens

    def _rms_norm_heads(self, heads: Tensor, norm: Norm) -> Tensor:
        rows = heads.flatten(0, 1).contiguous()
        return self.rms_norm(rows, norm.weight, norm.eps).view(heads.shape)


def _rotate(x: Tensor, rotary: Rotary) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    rotated_half = torch.cat((-high, low), dim=-1)
    return x * rotary.cos[:, None] + rotated_half * rotary.sin[:, None]


def _attend(query: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec) -> Tensor:
    """Attend within one sequence. The queries are those of its last tokens."""
    query_count = len(query)
    length, kv_heads, _ = keys.shape
    # q is the query, k the key, h the KV head, g the query head within that head's group, and d the feature.
    grouped_query = query.unflatten(1, (kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped_query, keys).float() * spec.scale
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap

    key_positions = torch.arange(length, device=query.device)
    query_positions = key_positions[length - query_count :]
    distance = query_positions[:, None] - key_positions
    window = spec.window or length
    scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)

    if spec.sinks is not None:
        sinks = spec.sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, query_count, 1)
        scores = torch.cat((scores, sinks), -1)
    weights = scores.softmax(-1)[..., :length].to(values.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)


def _apply_top_k_and_top_p(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Zero the weights that top-k cuts off, and then those that top-p cuts off from what is left."""
    vocab_size = weights.shape[-1]
    ranked = weights.sort(-1, descending=True).values
    kept_count = torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size)
    top_k_threshold = ranked.gather(-1, kept_count - 1)

    cumulative_mass = _zero_below(ranked, top_k_threshold).cumsum(-1)
    total_mass = cumulative_mass[:, -1:]
    last_kept_rank = (cumulative_mass < top_p * total_mass).sum(-1, keepdim=True)
    top_p_threshold = ranked.gather(-1, last_kept_rank)
    return _zero_below(weights, torch.where(top_p < 1, top_p_threshold, top_k_threshold))


def _zero_below(weights: Tensor, threshold: Tensor) -> Tensor:
    is_kept = weights >= threshold
    return weights * is_kept
