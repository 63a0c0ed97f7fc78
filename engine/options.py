"""The generation options, defined once for the engine and the fleet."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from engine.errors import RequestError

StopString = Annotated[str, Field(min_length=1, max_length=1024)]


class Options(BaseModel):
    """How to generate for one prompt. None means unset: the model's default applies."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    max_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    do_sample: bool | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    n: Annotated[int, Field(ge=1, le=16384)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[tuple[StopString, ...], Field(max_length=256)] = ()
    ignore_eos: bool = False
    timeout_s: Annotated[float, Field(gt=0)] | None = None

    def given(self) -> dict[str, Any]:
        """The options that were set explicitly."""
        return self.model_dump(exclude_unset=True)

    def over(self, defaults: "Options") -> "Options":
        """These options, with `defaults` for those that were not set."""
        return defaults.model_copy(update=self.given()) if defaults.model_fields_set else self


ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
}

# Options of OpenAI, vLLM and transformers that this engine lacks, each with the values that switch it off.
# Any other value is an error, because ignoring it would silently make another dataset than was asked for.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "bad_words_ids": ([],),
    "best_of": (1,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "eos_token_id": (),
    "frequency_penalty": (0,),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "max_length": (),
    "min_new_tokens": (0,),
    "min_p": (0,),
    "min_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "presence_penalty": (0,),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "regex": (),
    "choice": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none",),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt": (False,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
}

OPTION_NAMES = frozenset({*Options.model_fields, *ALIASES, *UNSUPPORTED})
_SWITCHES = ("do_sample", "ignore_eos")


def parse_options(values: Mapping[str, Any]) -> Options:
    """Validate options in any of their spellings. A None is an unset option."""
    given: dict[str, Any] = {}
    for spelling, value in values.items():
        if value is None:
            continue
        if spelling in UNSUPPORTED:
            if value not in UNSUPPORTED[spelling]:
                raise RequestError(f"the option {spelling} is not supported; remove it")
            continue
        name = ALIASES.get(spelling, spelling)
        if name not in Options.model_fields:
            raise RequestError(f"there is no option called {spelling!r}")
        if isinstance(value, bool) and name not in _SWITCHES:
            raise RequestError(f"{spelling} cannot be true or false")
        if name == "stop" and isinstance(value, str):
            value = [value]
        if given.setdefault(name, value) != value:
            raise RequestError(f"{name} is given under two names with different values; keep one")
    try:
        options = Options.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].lower().replace("tuple", "list")
        raise RequestError(f"{problem['loc'][0]}: {cause}; got {problem['input']!r:.60}") from None
    return options.model_copy(update={"temperature": 0.0}) if options.do_sample is False else options
