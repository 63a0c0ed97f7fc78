"""The contestants of the throughput benchmark. Each is an engine at a precision, with a name for the command line."""

from dataclasses import dataclass
from typing import Literal

Group = Literal["float32", "16-bit", "8-bit"]
GROUPS: tuple[Group, ...] = ("float32", "16-bit", "8-bit")

FLEET = "tokenmill"
BARE_ENGINE = "engine"

TOKENMILL_SETTINGS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "float32", "quantize": "int8"},
    "w8a8": {"dtype": "bfloat16", "quantize": "w8a8"},
    "w8a8-float32": {"dtype": "float32", "quantize": "w8a8"},
}
"""The engine's settings in each of Tokenmill's modes."""

_TITLES = {
    FLEET: "Tokenmill",
    BARE_ENGINE: "Tokenmill's engine alone",
    "openvino": "OpenVINO GenAI",
    "vllm": "vLLM",
    "llama.cpp": "llama.cpp",
    "transformers": "transformers",
}


@dataclass(frozen=True, slots=True)
class Contestant:
    engine: str
    """`FLEET`, `BARE_ENGINE`, or the name of a peer's environment."""
    mode: str
    group: Group
    """A peer's default counts as 16-bit, which it is where the processor has bfloat16 instructions."""

    @property
    def name(self) -> str:
        return f"{self.engine}-{self.mode}"

    @property
    def is_peer(self) -> bool:
        return self.engine not in (FLEET, BARE_ENGINE)

    @property
    def is_default(self) -> bool:
        """Whether this is the precision that the engine uses when it is given no choice."""
        return self.mode == ("default" if self.is_peer else "float32")

    @property
    def title(self) -> str:
        if self.is_default:
            return f"{_TITLES[self.engine]} (its default)"
        if self.group == "8-bit":
            return f"{_TITLES[self.engine]}, {self.mode}"
        return _TITLES[self.engine]


def _of_tokenmill(engine: str) -> list[Contestant]:
    return [
        Contestant(engine, "float32", "float32"),
        Contestant(engine, "bfloat16", "16-bit"),
        Contestant(engine, "int8", "8-bit"),
        Contestant(engine, "w8a8", "8-bit"),
        Contestant(engine, "w8a8-float32", "8-bit"),
    ]


_ALL = [
    *_of_tokenmill(FLEET),
    *_of_tokenmill(BARE_ENGINE),
    Contestant("openvino", "float32", "float32"),
    Contestant("openvino", "default", "16-bit"),
    Contestant("openvino", "int8", "8-bit"),
    Contestant("vllm", "float32", "float32"),
    Contestant("vllm", "default", "16-bit"),
    Contestant("llama.cpp", "q8_0", "8-bit"),
    Contestant("transformers", "float32", "float32"),
    Contestant("transformers", "default", "16-bit"),
]
CONTESTANTS = {contestant.name: contestant for contestant in _ALL}


def find_contestants(names: list[str]) -> list[Contestant]:
    """Return the contestants in the order of their names, each once. Exit if a name is unknown."""
    for name in names:
        if name not in CONTESTANTS:
            raise SystemExit(f"There is no contestant called {name}. The contestants are {', '.join(CONTESTANTS)}.")
    return [CONTESTANTS[name] for name in dict.fromkeys(names)]
