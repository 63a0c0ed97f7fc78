"""Reading a model from the Hub or a folder."""

import json
from copy import deepcopy
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.hub import cached_file

from engine.errors import ModelError, RequestError
from engine.options import UNSUPPORTED, Options, parse_options

_DEFAULTS = ("do_sample", "max_new_tokens", "temperature", "top_k", "top_p")
_SAMPLES_OF_A_FILE, _SAMPLE_BYTES = 64, 4096


class Checkpoint:
    def __init__(self, name: str, random_weights: bool) -> None:
        self.name, self._random_weights = name, random_weights
        try:
            config_file = Path(cached_file(name, "config.json") or "")
            self.config: Any = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"Cannot find a model called {name!r}: it is no folder with a usable config.json, and the"
                " Hugging Face Hub did not give it. Check the spelling, the network and, for a gated model,"
                f" HF_TOKEN. ({str(error).strip().splitlines()[0]})"
            ) from error
        # The Hub's cache keeps a snapshot in a folder named after its commit.
        self.revision = _fingerprint(Path(name)) if Path(name).is_dir() else config_file.parent.name
        if random_weights:
            self.revision = "random"
        file = cached_file(name, "generation_config.json", _raise_exceptions_for_missing_entries=False)
        self._generation: dict[str, Any] = json.loads(Path(file).read_bytes()) if file else {}

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        model = self._invent(dtype, device) if self._random_weights else self._read(dtype, device)
        return model.eval().requires_grad_(False)

    def _invent(self, dtype: torch.dtype, device: torch.device) -> Any:
        torch.manual_seed(0)
        with device:
            return AutoModelForCausalLM.from_config(deepcopy(self.config), dtype=dtype, attn_implementation="eager")

    def _read(self, dtype: torch.dtype, device: torch.device) -> Any:
        try:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                device_map=None if device.type == "cpu" else device,  # Each tensor goes straight there.
                attn_implementation="eager",
                trust_remote_code=False,
                output_loading_info=True,
            )
        except (OSError, ValueError, ImportError) as error:
            raise ModelError(f"Cannot load {self.name!r}: {str(error).strip().splitlines()[0]}") from error
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{self.name!r} is no whole language model: it has no weights for {missing[0]}.")
        return model

    def eos_token_ids(self) -> frozenset[int]:
        ids = self._generation.get("eos_token_id")
        if ids is None:
            ids = getattr(self.config.get_text_config(), "eos_token_id", None)
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    def defaults(self) -> Options:
        try:
            return parse_options({name: self._generation.get(name) for name in _DEFAULTS})
        except RequestError as error:
            raise ModelError(f"The generation_config.json of {self.name!r} is invalid: {error}.") from None

    def warnings(self) -> list[str]:
        return [
            f"The generation_config.json of {self.name} sets {name}, which is not supported and has no effect."
            for name, value in self._generation.items()
            if name != "eos_token_id" and name in UNSUPPORTED and value not in (None, *UNSUPPORTED[name])
        ]


def _fingerprint(folder: Path) -> str:
    """Names a folder's weights alike on every machine, without reading them all."""
    digest = blake2b(digest_size=8)
    for path in sorted([folder / "config.json", *folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_SAMPLES_OF_A_FILE):
                file.seek(size * sample // _SAMPLES_OF_A_FILE)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"local-{digest.hexdigest()}"
