"""The kernel interface in Triton. Every launch depends on shapes alone, so a CUDA graph can hold it."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.config import BLOCK_TOKENS
from engine.kernels.gpu import attention, rows, sampling
from engine.kernels.gpu.tiles import Tile, TileTable, choose_tiles
from engine.kernels.inputs import (
    SPAN_TOKENS,
    AttentionMetadata,
    AttentionSpec,
    KvShape,
    Pages,
    Rotary,
    SamplingBatch,
    SpanList,
)
from engine.kernels.reference import Kernels, Projection

_SPARE_SPANS = 8
_MOST_SPLITS, _THIN_TOKENS = 16, 512  # Each split has a float32 copy of the output.
_PROGRAMS_A_PROCESSOR = 4
_LANES = 2048
_FP8_SIDE = 16  # Both sides of the weights must be multiples of it.


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel[grid](*arguments, **constants)


class TritonKernels(Kernels):
    name = "triton"
    needs_spans = True

    def __init__(self, processors: int, tiles: TileTable, quantize: bool = False) -> None:
        """`processors` counts the card's multiprocessors, and `tiles` are attention's tiles for that card."""
        self._busy_programs = processors * _PROGRAMS_A_PROCESSOR
        self._tiles = tiles
        self.quantize = quantize

    def new_pages(self, blocks: int, shape: KvShape, dtype: torch.dtype, device: torch.device) -> Pages:
        keys, values = (
            torch.empty(blocks, shape.heads, BLOCK_TOKENS, width, dtype=dtype, device=device)
            for width in (shape.key_width, shape.value_width)
        )
        return Pages(keys, values, shape)

    def store(
        self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None, pages: Pages, batch: AttentionMetadata
    ) -> Tensor:
        query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
        launch(
            rows.rotate_and_store,
            (len(query),),
            *(query, key, value),
            *((rotary.cos.contiguous(), rotary.sin.contiguous()) if rotary else (None, None)),
            *(batch.slot_mapping, pages.keys, pages.values),
            *(*query.stride()[:2], *key.stride()[:2], *value.stride()[:2]),
            HEADS=query.shape[1],
            HEAD_LANES=next_power_of_2(query.shape[1]),
            KV_LANES=next_power_of_2(pages.shape.heads),
            **_shape_constants(pages.shape),
        )
        return query

    def attend(self, query: Tensor, pages: Pages, batch: AttentionMetadata, spec: AttentionSpec) -> Tensor:
        spans, shape = batch.spans, pages.shape
        if spans is None:
            raise ValueError("the Triton kernels need the batch's spans")
        tokens, heads, _ = query.shape
        group, singles = heads // shape.heads, len(spans.singles.table)
        # A thin batch would leave most of the device idle, so each sequence's keys are split among programs.
        wanted = self._busy_programs // (singles * shape.heads) if tokens <= _THIN_TOKENS else 1
        splits = max(1, min(_MOST_SPLITS, wanted))
        parts = 1 + splits if splits > 1 else 1
        out = query.new_empty(tokens, heads, shape.value_width)
        partials = query.new_empty(parts, tokens, heads, shape.value_width, dtype=torch.float32)
        log_sums = query.new_empty(parts, tokens, heads, dtype=torch.float32)
        constants = _shape_constants(shape)
        tiles = choose_tiles(self._tiles, max(shape.key_width, shape.value_width), query.element_size())

        def run(work: SpanList, programs: int, span_tokens: int, tile: Tile, splits: int = 1, **flags: bool) -> None:
            launch(
                attention.attend,
                (shape.heads * cdiv(span_tokens * group, tile.rows), programs, splits),
                *(query, pages.keys, pages.values, out, partials, log_sums),
                *(work.table, work.count, spans.order, batch.positions, batch.block_table, spec.sinks),
                *(*query.stride()[:2], batch.block_table.stride(0), tokens * heads, spec.scale, spec.window or 2**30),
                SOFTCAP=float(spec.softcap or 0),
                GROUP=group,
                ROWS=tile.rows,
                KEYS=tile.keys,
                SPLIT=splits > 1,
                num_warps=tile.warps,
                num_stages=tile.stages,
                **{"PREFIX": False, "AFTER_PREFIX": False} | flags | constants,
            )

        run(spans.runs, cdiv(tokens, SPAN_TOKENS) + _SPARE_SPANS, SPAN_TOKENS, tiles.prefill)
        run(spans.prefixes, cdiv(singles, _SPARE_SPANS), SPAN_TOKENS, tiles.prefill, PREFIX=True)
        run(spans.singles, singles, 1, tiles.decode, splits, AFTER_PREFIX=True)
        if splits > 1:
            launch(
                attention.merge_splits,
                (heads, singles),
                *(out, partials, log_sums, spans.singles.table, spans.singles.count, spans.order),
                *(tokens * heads, splits, shape.value_width, constants["VALUE_LANES"], _MOST_SPLITS),
            )
        return out

    def projection(self, weight: Tensor, bias: Tensor | None, exact: bool = False) -> Projection:
        """In fp8, each output's weights have a scale, and so has each token's input."""
        outputs, inputs = weight.shape
        if exact or not self.quantize or outputs % _FP8_SIDE or inputs % _FP8_SIDE:
            return super().projection(weight, bias)
        narrow, scales = _to_fp8(weight)

        def project(x: Tensor) -> Tensor:
            rows, row_scales = _to_fp8(x.reshape(-1, inputs))
            out = torch._scaled_mm(rows, narrow.T, row_scales, scales.T, bias, out_dtype=x.dtype)
            return out.view(*x.shape[:-1], outputs)

        return project

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        out, (count, width) = torch.empty_like(x), x.shape
        lanes = next_power_of_2(width)
        at_once = max(1, _LANES // lanes)
        launch(
            rows.rms_norm,
            (cdiv(count, at_once),),
            *(x, add, weight, out, count, eps, width, lanes, at_once),
            num_warps=4 if lanes <= _LANES else 8,
        )
        return out

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        count, width = len(gate_and_up), gate_and_up.shape[1] // 2
        out = gate_and_up.new_empty(count, width)
        launch(rows.gated_silu, (count, cdiv(width, _LANES)), gate_and_up, out, width, _LANES)
        return out

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        out, vocab_size = torch.empty_like(batch.rows), logits.shape[1]
        launch(
            sampling.sample,
            (len(out),),
            *(logits.contiguous(), batch.rows, batch.temperature, batch.top_k, batch.top_p, batch.min_p, batch.keys),
            *(out, vocab_size, min(_LANES, next_power_of_2(vocab_size))),
            num_warps=8,
        )
        return out


def _to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    count, width = x.shape
    out, scales = x.new_empty(count, width, dtype=torch.float8_e4m3fn), x.new_empty(count, 1, dtype=torch.float32)
    launch(rows.to_fp8, (count,), x.contiguous(), out, scales, width, min(_LANES, next_power_of_2(width)))
    return out, scales


def _shape_constants(shape: KvShape) -> dict[str, Any]:
    return {
        "KV_HEADS": shape.heads,
        "KEY_WIDTH": shape.key_width,
        "KEY_LANES": max(16, next_power_of_2(shape.key_width)),
        "VALUE_WIDTH": shape.value_width,
        "VALUE_LANES": max(16, next_power_of_2(shape.value_width)),
    }
