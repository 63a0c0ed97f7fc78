"""The operator's settings for an engine, and what a started engine says of itself."""

from dataclasses import dataclass
from typing import Literal

from engine.errors import ModelError
from engine.options import Options

BLOCK_TOKENS = 16
"""Tokens in one block of the KV cache."""
_COUNTS = ("kv_cache_bytes", "max_sequences", "step_tokens", "steps_in_flight", "threads", "max_model_len", "stages")


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """None leaves a setting to the device. docs/engine.md describes each."""

    model: str
    device: str | None = None
    dtype: str | None = None
    kernels: Literal["tuned", "triton", "reference"] = "tuned"
    graphs: bool | None = None
    kernel_cache: str | None = None
    gpu_memory_fraction: float = 0.9
    kv_cache_bytes: int | None = None
    max_sequences: int | None = None
    step_tokens: int | None = None
    steps_in_flight: int = 2
    threads: int | None = None
    random_weights: bool = False
    revision: str | None = None
    max_model_len: int | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False
    quantize: Literal["int8", "fp8"] | None = None
    speculate: bool | None = None
    strict: bool = False
    """Whether a fall to a slower path is an error instead of a warning."""
    weights: str | None = None
    stages: int = 1
    stage: int = 0
    """Which of them this process is. The pipeline sets it."""

    @property
    def depth(self) -> int:
        """Steps in flight. Each stage needs one."""
        return max(self.steps_in_flight, self.stages)

    def __post_init__(self) -> None:
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None and value < 1:
                raise ModelError(f"{name} must be 1 or more; got {value}.")
        if not 0 < self.gpu_memory_fraction <= 1:
            raise ModelError(f"gpu_memory_fraction must be above 0 and at most 1; got {self.gpu_memory_fraction}.")
        if self.kernels not in ("tuned", "triton", "reference"):
            raise ModelError(f"kernels must be 'tuned', 'triton' or 'reference'; got {self.kernels!r}.")
        if self.stages > 1 and self.speculate:
            raise ModelError("speculate cannot go with stages: it waits for each step, which would idle all but one.")
        if self.quantize not in (None, "int8", "fp8"):
            raise ModelError(f"quantize must be 'int8', for a CPU, or 'fp8', for a GPU; got {self.quantize!r}.")


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """The first fields need no weights."""

    revision: str
    vocab_size: int
    context_tokens: int
    """The longest sequence that both the model and the KV cache can hold."""
    eos_token_ids: frozenset[int]
    defaults: Options
    device: str = ""
    dtype: str = ""
    path: Literal["paged", "general"] = "paged"
    path_reason: str = ""
    kernels: str = ""
    graphs: bool = False
    max_sequences: int = 0
    step_tokens: int = 0
    cache_blocks: int = 0
    warm_up_s: float = 0.0
    """Compiling, checking and recording: all of the start but reading the weights."""
    warnings: tuple[str, ...] = ()
    template: str = ""
    """A digest of the chat template."""
    quantize: str | None = None
    token_flops: int = 0
    """Of the matrix products, for a token's pass through the layers. The next is for its logits."""
    logit_flops: int = 0
    stage_weights: tuple[int, ...] = ()
    """How many of the model's parameters each stage holds."""
    free_rows: int = 0
    """With speculation, the rows that take a step as long as reading the weights does. Otherwise 0."""

    @property
    def precision(self) -> str:
        return f"{self.dtype}+{self.quantize}" if self.quantize else self.dtype
