"""Reads a model's config, generation defaults and weights from the Hugging Face Hub or from a folder."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from engine.config import EngineConfig
from engine.errors import ModelError, RequestError
from engine.fingerprint import fingerprint
from engine.model import transformers_internals
from engine.model.layers.split import choose_stage, count_weights
from engine.model.loading import model_kinds
from engine.model.loading.model_config import cannot_run
from engine.model.loading.offload import projections
from engine.options import UNSUPPORTED, Options, parse_options

_USED_GENERATION_SETTINGS = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "max_new_tokens",
    "min_new_tokens",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "length_penalty",
    "early_stopping",
)
"""The settings in generation_config.json that become the defaults of a job's options."""
_IGNORED_GENERATION_SETTINGS = UNSUPPORTED | {"num_beams": (1,)}
"""The settings there that have no effect, each with the values for which that makes no difference."""
_DEQUANTIZABLE_METHODS = ("mxfp4", "fp8")
"""The quantisation methods that transformers can undo while it loads."""


class Checkpoint:
    """A model's files. Creating this reads and checks the config, and `load` reads the weights.

    If the settings have `weights`, this is that checkpoint. It must have the shape of the settings' `model`, which
    still gives the generation defaults.
    """

    def __init__(self, settings: EngineConfig) -> None:
        self._original: Checkpoint | None = None
        if settings.weights:
            self._original = Checkpoint(replace(settings, weights=None, stages=1))
            if settings.weights != settings.model:
                settings = replace(settings, model=settings.weights, revision=None)
        self._settings = settings
        self.name = settings.model

        self._check_folder()
        config_file, self.config = self._read_config()
        model_kinds.refuse_unless_decoder_only(self.name, self.config)
        self._is_quantized = self._check_quantization()
        self.vocab_size: int = getattr(self.config.get_text_config(), "vocab_size", 0)
        self.revision = self._identify_revision(config_file)
        self._generation_config: dict[str, Any] = self._read_generation_config()
        if self._original:
            self._generation_config = self._original._generation_config
            self._check_same_shape(self._original)
        self.stage = choose_stage(settings, self.config, self.outline)

    def load(self, dtype: torch.dtype, device: torch.device, attention: str | None = "eager") -> Any:
        """Return the transformers model, or this process's part of it, ready for inference."""
        options = {"dtype": dtype, "attn_implementation": attention}
        if self._settings.random_weights:
            model = self._build_with_random_weights(device, options)
        else:
            model = self._read_weights(device, options)
        if self.stage:
            self.stage.cut(model)
        return model.eval().requires_grad_(False)

    def outline(self) -> Any:
        """Build the whole model on torch's meta device, where its weights have shapes but take no memory."""
        return self._build_with_random_weights(torch.device("meta"), {})

    def weight_count(self) -> int:
        """Count the weights that `load` would read. The count is 0 if the model cannot be built without memory."""
        outline = self._outline_of_loaded_part()
        if outline is None:
            return 0
        return count_weights(outline)

    def projection_weight_count(self) -> int:
        """Count the part of `weight_count` that can be quantised."""
        outline = self._outline_of_loaded_part()
        if outline is None:
            return 0
        return sum(linear.weight.numel() for _, linear in projections(outline))

    def eos_token_ids(self) -> frozenset[int]:
        token_ids = self._generation_config.get("eos_token_id")
        if token_ids is None:
            token_ids = getattr(self.config.get_text_config(), "eos_token_id", None)
        if isinstance(token_ids, int):
            token_ids = [token_ids]
        return frozenset(token_id for token_id in token_ids or () if 0 <= token_id < self.vocab_size)

    def defaults(self) -> Options:
        """Return the options that generation_config.json sets for jobs that leave them out."""
        try:
            return parse_options({name: self._generation_config.get(name) for name in _USED_GENERATION_SETTINGS})
        except RequestError as error:
            cause = str(error).rstrip(".")
            raise ModelError(f"The generation_config.json of {self.name!r} is invalid: {cause}.") from None

    def warnings(self) -> list[str]:
        """Return what the operator should know about this checkpoint."""
        warnings = []
        for name, value in self._generation_config.items():
            harmless_values = _IGNORED_GENERATION_SETTINGS.get(name)
            if harmless_values is not None and value is not None and value not in harmless_values:
                warnings.append(f"The generation_config.json of {self.name} sets {name}, which has no effect here.")
        if model_kinds.was_saved_without_head(self.config):
            warnings.append(
                f"{self.name} was saved without a language-model head, as embedding models are. If it is an embedding"
                " model, the text that it generates will be nonsense, and you should choose a language model instead."
            )
        return warnings

    def _check_folder(self) -> None:
        folder = Path(self.name)
        if folder.is_dir() and self._settings.revision:
            raise cannot_run(self.name, "a folder has no revisions, so leave --revision out")
        if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
            raise cannot_run(
                self.name,
                "it is a LoRA adapter, not a whole model. Merge it into its base model with PEFT's merge_and_unload(),"
                " save the result, and name the new folder as the model",
            )

    def _read_config(self) -> tuple[Path, Any]:
        """Return the local path of config.json, and transformers' config object."""
        revision = self._settings.revision
        try:
            config_file = transformers_internals.required_file(self.name, "config.json", revision)
            # This comes first, so that nobody is told to trust the code of a model that could not run anyway.
            model_kinds.refuse_embedding_model(self.name, revision)
            config = AutoConfig.from_pretrained(
                self.name, revision=revision, trust_remote_code=self._settings.trust_remote_code
            )
        except (OSError, ValueError) as error:
            self._raise_if_cause_is_known(error)
            raise ModelError(
                f"Cannot find a model called {self.name!r}: it is not a folder with a usable config.json, and the"
                " Hugging Face Hub did not provide it. Check the spelling, the revision, the network and, for a gated"
                f" model, HF_TOKEN. ({_first_line(error)})"
            ) from error
        return config_file, config

    def _read_generation_config(self) -> dict[str, Any]:
        path = transformers_internals.optional_file(self.name, "generation_config.json", self._settings.revision)
        if path is None:
            return {}
        generation_config: dict[str, Any] = json.loads(path.read_bytes())
        return generation_config

    def _identify_revision(self, config_file: Path) -> str:
        if self._settings.random_weights:
            return "random"
        folder = Path(self.name)
        if not folder.is_dir():
            return config_file.parent.name  # The Hub's cache keeps a snapshot in a folder named after its commit.
        # Training may have changed only a few tensors, which evenly spaced samples could miss.
        replaces_another = self._original is not None and self.name != self._original.name
        return fingerprint(folder, sample_each_tensor=replaces_another)

    def _check_quantization(self) -> bool:
        """Return whether the checkpoint is quantised, and refuse it if transformers cannot undo that."""
        quantization = getattr(self.config, "quantization_config", None)
        if not quantization:
            return False
        method = str(quantization.get("quant_method", "bitsandbytes"))
        if method not in _DEQUANTIZABLE_METHODS:
            cause = f"it is quantised with {method}, which Tokenmill cannot read"
            raise cannot_run(self.name, f"{cause}. Choose the checkpoint that it was made from")
        return True

    def _check_same_shape(self, original: "Checkpoint") -> None:
        own_shape = self._describe_shape()
        original_shape = original._describe_shape()
        for name in sorted(own_shape.keys() | original_shape.keys()):
            found = own_shape.get(name, "absent")
            expected = original_shape.get(name, "absent")
            if found != expected:
                raise ModelError(
                    f"{self.name} lacks the shape of {original.name}: its {name} is {found}, not {expected}."
                    " New weights must be a checkpoint of the same architecture and size."
                )

    def _describe_shape(self) -> dict[str, Any]:
        """Return the model's type and the shape of each of its parameters, by name."""
        shape: dict[str, Any] = {name: list(weight.shape) for name, weight in self.outline().named_parameters()}
        shape["model_type"] = self.config.model_type
        return shape

    def _outline_of_loaded_part(self) -> Any:
        try:
            outline = self.outline()
        except Exception:  # A model's own code may fail in any way on the meta device.
            return None
        if self.stage:
            self.stage.cut(outline)
        return outline

    def _build_with_random_weights(self, device: torch.device, options: dict[str, Any]) -> Any:
        torch.manual_seed(0)
        with device:
            return AutoModelForCausalLM.from_config(
                deepcopy(self.config), trust_remote_code=self._settings.trust_remote_code, **options
            )

    def _read_weights(self, device: torch.device, options: dict[str, Any]) -> Any:
        if self._is_quantized:
            options["config"] = transformers_internals.dequantizing_config(self.config)
        model_class: Any = AutoModelForCausalLM
        if self.stage:
            model_class = self.stage.model_class(MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)])
        else:
            options["trust_remote_code"] = self._settings.trust_remote_code
        device_map = None if device.type == "cpu" else device  # With a map, each tensor goes straight to the device.
        try:
            model, loading_info = model_class.from_pretrained(
                self.name,
                revision=self._settings.revision,
                device_map=device_map,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # `_check_loaded_weights` names them.
                **options,
            )
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            self._raise_if_cause_is_known(error)
            raise ModelError(f"Cannot load {self.name!r}: {_first_line(error)}") from error
        self._check_loaded_weights(model, loading_info)
        if self._is_quantized:
            return model.to(options["dtype"])
        return model

    def _check_loaded_weights(self, model: Any, loading_info: dict[str, Any]) -> None:
        mismatched = [name for name, *_shapes in loading_info["mismatched_keys"]]
        missing = [*loading_info["missing_keys"], *mismatched]
        if missing and model_kinds.was_saved_without_head(self.config):
            raise model_kinds.wrong_kind_of_model(self.name, "a model without a head, such as an embedding model")
        if missing:
            raise ModelError(
                f"{self.name!r} is not a whole language model: it has no weights that fit {min(missing)}."
                " Check that its config.json and its weights were saved together."
            )
        if self._original:
            for name, weight in model.named_parameters():
                if not weight.isfinite().all():
                    raise ModelError(
                        f"{self.name} has weights that are not finite, in {name}. Choose an earlier checkpoint."
                    )

    def _raise_if_cause_is_known(self, error: Exception) -> None:
        if transformers_internals.is_about_remote_code(error):
            cause = "it needs its own Python code. If you trust that code, give the worker --trust-remote-code"
            raise cannot_run(self.name, cause) from error
        if transformers_internals.is_about_unknown_model_type(error):
            cause = "this version of transformers does not know its model_type. Upgrading transformers may help"
            raise cannot_run(self.name, cause) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0]
