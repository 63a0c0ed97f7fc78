"""A peer's virtual environment: what is in its folder, and the variables with which the peer runs."""

import os
from dataclasses import dataclass
from pathlib import Path

DEFAULT_FOLDER = Path(".peers")
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}


@dataclass(frozen=True, slots=True)
class Environment:
    folder: Path
    """It has the name of the peer."""

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    @property
    def libraries(self) -> Path:
        """The prefix of the shared libraries that pip cannot install."""
        return self.folder / "libraries"

    def variables(self) -> dict[str, str]:
        variables = os.environ | NO_TELEMETRY
        if self.folder.name == "vllm":
            # vLLM needs libnuma, and its manual asks for TCMalloc and Intel's OpenMP to be preloaded.
            wanted = [
                self.libraries / "lib/libtcmalloc_minimal.so.4",
                self.libraries / "lib/libnuma.so.1",
                self.folder / "lib/libiomp5.so",
            ]
            variables["LD_PRELOAD"] = ":".join(str(library) for library in wanted if library.exists())
        return variables
