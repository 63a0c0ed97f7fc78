"""Reading a model from the Hub or a folder."""

import json
from copy import deepcopy
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.utils.hub import cached_file

from engine.config import EngineConfig
from engine.errors import ModelError, RequestError
from engine.model.layers.split import SPLITTABLE, Stage, count_weights, divide
from engine.model.loading.offload import projections
from engine.model.loading.support import cannot_run
from engine.options import UNSUPPORTED, Options, parse_options

_DEFAULTS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "max_new_tokens", "min_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "length_penalty", "early_stopping"),
)
_NOT_DEFAULTS = UNSUPPORTED | {"num_beams": (1,)}
_WIDENED = ("mxfp4", "fp8")  # quantisations that transformers can undo at load
_SAMPLES_OF_A_FILE, _SAMPLE_BYTES = 64, 4096


class Checkpoint:
    def __init__(self, settings: EngineConfig) -> None:
        """With `weights`, that checkpoint stands in for the model's, which still gives the shape and the defaults."""
        self._original = Checkpoint(replace(settings, weights=None, stages=1)) if settings.weights else None
        if settings.weights and settings.weights != settings.model:
            settings = replace(settings, model=settings.weights, revision=None)
        self.name, self._random_weights = settings.model, settings.random_weights
        self._trusted = settings.trust_remote_code
        if Path(self.name).is_dir() and settings.revision:
            raise cannot_run(self.name, "a folder has no revisions, so leave the revision out")
        if Path(self.name, "adapter_config.json").exists() and not Path(self.name, "config.json").exists():
            cure = "Merge it into its base model with PEFT's merge_and_unload(), save that, and name the new folder"
            raise cannot_run(self.name, f"it is a LoRA adapter, not a whole model. {cure}")
        try:
            config_file = Path(cached_file(self.name, "config.json", revision=settings.revision) or "")
            self.config: Any = AutoConfig.from_pretrained(
                self.name, revision=settings.revision, trust_remote_code=self._trusted
            )
        except (OSError, ValueError) as error:
            raise self._explain(error) or ModelError(
                f"Cannot find a model called {self.name!r}: it is no folder with a usable config.json, and the Hugging"
                " Face Hub did not give it. Check the spelling, the revision, the network and, for a gated model,"
                f" HF_TOKEN. ({str(error).strip().splitlines()[0]})"
            ) from error
        self.vocab_size: int = getattr(self.config.get_text_config(), "vocab_size", 0)
        self._wanted_revision = settings.revision
        self._quantisation = self._check_kind()
        # The Hub's cache keeps a snapshot in a folder named after its commit.
        self.revision = _fingerprint(Path(self.name)) if Path(self.name).is_dir() else config_file.parent.name
        if self._original and self.name != self._original.name and Path(self.name).is_dir():
            self.revision = _fingerprint(Path(self.name), each_tensor=True)  # Training may have changed only a few.
        if self._random_weights:
            self.revision = "random"
        file = cached_file(
            self.name, "generation_config.json", revision=settings.revision, _raise_exceptions_for_missing_entries=False
        )
        self._generation: dict[str, Any] = json.loads(Path(file).read_bytes()) if file else {}
        if self._original:
            self._generation = self._original._generation
            self._check_shape(self._original)
        self.stage = self._divide(settings.stages)[settings.stage] if settings.stages > 1 else None

    def weight_count(self) -> int:
        """Of this stage, or 0 if the model cannot be built without memory."""
        outline = self._stage_outline()
        return 0 if outline is None else count_weights(outline)

    def projection_weight_count(self) -> int:
        """The part of `weight_count` that can be quantised."""
        outline = self._stage_outline()
        return 0 if outline is None else sum(linear.weight.numel() for _, linear in projections(outline))

    def _stage_outline(self) -> Any:
        try:
            outline = self.outline()
        except Exception:  # A model's own code may do anything.
            return None
        if self.stage:
            self.stage.cut(outline)
        return outline

    def _divide(self, stages: int) -> list[Stage]:
        if self.config.model_type not in SPLITTABLE:
            raise ModelError(
                f"Cannot split {self.name!r} into stages: its type is {self.config.model_type}."
                f" The types that can be split are {', '.join(SPLITTABLE)}."
            )
        if stages > (layers := self.config.num_hidden_layers):
            raise ModelError(f"Cannot split {self.name!r} into {stages} stages: it has {layers} layers.")
        return divide(self.outline(), stages)

    def outline(self) -> Any:
        """The model without memory for its weights."""
        return self._invent(torch.device("meta"), {"trust_remote_code": self._trusted})

    def _check_shape(self, original: "Checkpoint") -> None:
        new, old = ({name: [*p.shape] for name, p in each.outline().named_parameters()} for each in (self, original))
        new["model_type"], old["model_type"] = self.config.model_type, original.config.model_type
        for name in sorted(name for name in new | old if new.get(name) != old.get(name)):
            found, wanted = (shapes.get(name, "absent") for shapes in (new, old))
            raise ModelError(f"{self.name} lacks the shape of {original.name}: its {name} is {found}, not {wanted}.")

    def _check_kind(self) -> str | None:
        """Refuse what cannot run, and return the name of any quantisation."""
        if self.config.is_encoder_decoder:
            raise cannot_run(self.name, "it is an encoder-decoder. Choose a decoder model")
        own_code = "AutoModelForCausalLM" in getattr(self.config, "auto_map", {})
        if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not own_code:
            raise cannot_run(self.name, f"transformers has no causal language model of type {self.config.model_type}")
        if not (quantisation := getattr(self.config, "quantization_config", None)):
            return None
        method = str(quantisation.get("quant_method", "bitsandbytes"))
        if method not in _WIDENED:
            raise cannot_run(self.name, f"it is quantised with {method}. Choose the checkpoint that it was made from")
        return method

    def _explain(self, error: Exception) -> ModelError | None:
        if "trust_remote_code" in str(error):
            return cannot_run(
                self.name, "it needs its own code. If you trust that, give the worker --trust-remote-code"
            )
        if "does not recognize this architecture" in str(error):
            return cannot_run(self.name, "this version of transformers does not know its model_type")
        return None

    def uses_attention_interface(self) -> bool:
        known = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)] if known else None
        return not known or kind._can_set_attn_implementation()

    def load(self, dtype: torch.dtype, device: torch.device, attention: str | None = "eager") -> Any:
        options = {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": self._trusted}
        model = self._invent(device, options) if self._random_weights else self._read(device, options)
        if self.stage:
            self.stage.cut(model)
        return model.eval().requires_grad_(False)

    def _invent(self, device: torch.device, options: dict[str, Any]) -> Any:
        torch.manual_seed(0)
        with device:
            return AutoModelForCausalLM.from_config(deepcopy(self.config), **options)

    def _read(self, device: torch.device, options: dict[str, Any]) -> Any:
        if self._quantisation:
            options["config"] = deepcopy(self.config)
            options["config"].quantization_config["dequantize"] = True
        maker: Any = AutoModelForCausalLM
        if self.stage:
            maker = self.stage.narrowed(MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)])
            del options["trust_remote_code"]
        try:
            loaded: Any = maker.from_pretrained(
                self.name,
                revision=self._wanted_revision,
                device_map=None if device.type == "cpu" else device,  # Each tensor goes straight there.
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are named below.
                **options,
            )
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            cause = str(error).strip().splitlines()[0]
            raise self._explain(error) or ModelError(f"Cannot load {self.name!r}: {cause}") from error
        model, report = loaded
        if missing := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
            raise ModelError(f"{self.name!r} is no whole language model: it has no weights that fit {missing[0]}.")
        if self._original and (bad := [name for name, p in model.named_parameters() if not p.isfinite().all()]):
            raise ModelError(f"{self.name} has weights that are not finite, in {bad[0]}.")
        return model.to(options["dtype"]) if self._quantisation else model

    def eos_token_ids(self) -> frozenset[int]:
        ids = self._generation.get("eos_token_id")
        if ids is None:
            ids = getattr(self.config.get_text_config(), "eos_token_id", None)
        return frozenset(t for t in ([ids] if isinstance(ids, int) else ids or ()) if 0 <= t < self.vocab_size)

    def defaults(self) -> Options:
        try:
            return parse_options({name: self._generation.get(name) for name in _DEFAULTS})
        except RequestError as error:
            raise ModelError(f"The generation_config.json of {self.name!r} is invalid: {error}.") from None

    def warnings(self) -> list[str]:
        return [
            f"The generation_config.json of {self.name} sets {name}, which has no effect here."
            for name, value in self._generation.items()
            if name in _NOT_DEFAULTS and value not in (None, *_NOT_DEFAULTS[name])
        ]


def _fingerprint(folder: Path, each_tensor: bool = False) -> str:
    """Names a folder's weights alike on every machine, without reading them all."""
    digest = blake2b(digest_size=8)
    for path in sorted([folder / "config.json", *folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            places = [size * sample // _SAMPLES_OF_A_FILE for sample in range(_SAMPLES_OF_A_FILE)]
            if each_tensor and path.suffix == ".safetensors":
                header = json.loads(file.read(min(size, int.from_bytes(file.read(8), "little"))))
                places += [file.tell() + entry["data_offsets"][0] for entry in header.values() if "shape" in entry]
            for place in places:
                file.seek(place)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"local-{digest.hexdigest()}"
