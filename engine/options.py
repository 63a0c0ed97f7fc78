"""The generation options, defined once for the engine and the fleet."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from engine.constraints import CONSTRAINT_SPELLINGS, parse_constraint
from engine.errors import RequestError

_MOST_BEAMS = 256

StopString = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[tuple[TokenId, ...], Field(max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=256)]


class Options(BaseModel):
    """How to generate for one prompt. None means unset: the model's default applies. docs/jobs.md describes each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    # Sampling
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    do_sample: bool | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    n: Annotated[int, Field(ge=1, le=16384)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000)] = 1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=2**16)] | None = (
        None
    )
    structured_outputs: dict[str, Any] | None = None
    num_beams: Annotated[int, Field(ge=1, le=_MOST_BEAMS)] = 1
    use_beam_search: bool = False
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1
    early_stopping: bool | Literal["never"] = False
    # Ending
    max_tokens: Count | None = None
    max_length: Count | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 0
    stop: Annotated[tuple[StopString, ...], Field(max_length=256)] = ()
    stop_token_ids: TokenIds = ()
    eos_token_id: TokenIds | None = None
    ignore_eos: bool = False
    timeout_s: Annotated[float, Field(gt=0)] | None = None
    # The prompt
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    tools: tuple[dict[str, Any], ...] = ()
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    truncate_prompt: bool = False
    truncate_prompt_tokens: Count | Literal[-1] | None = None
    # The result
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    split_reasoning: bool = False
    return_token_ids: bool = False
    logprobs: bool | None = None
    top_logprobs: Alternatives = 0
    prompt_logprobs: Alternatives | None = None

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 if self.logprobs is None else self.logprobs

    @property
    def beam_width(self) -> int:
        """vLLM's beams are as many as its choices."""
        return self.n if self.use_beam_search and self.num_beams == 1 else self.num_beams

    def given(self) -> dict[str, Any]:
        """The options that were set explicitly."""
        return {name: value for name, value in vars(self).items() if name in self.model_fields_set}

    def over(self, defaults: "Options") -> "Options":
        """These options, with `defaults` for those that were not set."""
        if not defaults.model_fields_set:
            return self
        inherited = defaults.given()
        if self.max_length:
            inherited.pop("max_tokens", None)
        if self.do_sample and defaults.do_sample is False:
            inherited.pop("temperature", None)
        return Options.model_construct(**inherited | self.given())


ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    "include_reasoning": "split_reasoning",
    "separate_reasoning": "split_reasoning",
}

# Options of OpenAI, vLLM and transformers that this engine lacks, each with the values that switch it off.
# Any other value is an error, because ignoring it would silently make another dataset than was asked for.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "bad_words_ids": ([],),
    "best_of": (1,),
    "chat_template": (),
    "diversity_penalty": (0,),
    "echo": (False,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "functions": ([],),
    "no_repeat_ngram_size": (0,),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": ([], {}),
    "suffix": ("",),
    "suppress_tokens": ([],),
    "tool_choice": ("none", "auto"),
    "typical_p": (1,),
}

USABLE_NAMES = (*Options.model_fields, *ALIASES, *CONSTRAINT_SPELLINGS)
OPTION_NAMES = frozenset({*USABLE_NAMES, *UNSUPPORTED})
_SWITCHES = {name for name, field in Options.model_fields.items() if "bool" in str(field.annotation)}
_CHAT_ONLY = ("chat_template_kwargs", "reasoning_effort", "tools", "continue_final_message")


def parse_options(values: Mapping[str, Any]) -> Options:
    """Validate options in any of their spellings. A None is an unset option."""
    given: dict[str, Any] = {}
    for spelling, written in values.items():
        for name, value in _translate(spelling, written).items() if written is not None else ():
            if given.setdefault(name, value) != value:
                raise RequestError(f"{name} is given under two names with different values; keep one")
    try:
        options = Options.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].lower().replace("tuple", "list").replace("dictionary", "object")
        raise RequestError(f"{problem['loc'][0]}: {cause}; got {problem['input']!r:.60}") from None
    return options.model_copy(update={"temperature": 0.0}) if options.do_sample is False else options


def _translate(spelling: str, value: Any) -> dict[str, Any]:
    """The fields of `Options` that one written option sets."""
    name = ALIASES.get(spelling, spelling)
    if name in UNSUPPORTED:
        if value not in UNSUPPORTED[name]:
            raise RequestError(f"the option {name} is not supported; remove it")
        return {}
    if name in CONSTRAINT_SPELLINGS:
        return {"structured_outputs": parse_constraint(name, value)}
    if name == "logprobs" and type(value) in (int, float):  # as for completions
        return {"logprobs": True, "top_logprobs": value}
    if name == "prompt_logprobs" and isinstance(value, bool):
        return {name: 0 if value else None}
    if name not in Options.model_fields:
        raise RequestError(f"there is no option called {spelling!r}")
    if isinstance(value, bool) and name not in _SWITCHES:
        raise RequestError(f"{spelling} cannot be true or false")
    alone = isinstance(value, str) if name == "stop" else name == "eos_token_id" and isinstance(value, int | float)
    return {name: [value] if alone else value}


def check_together(options: Options, is_chat: bool) -> None:
    """Refuse options that are valid one by one. Call it once the defaults are applied."""
    if options.beam_width > 1:
        if not options.n <= options.beam_width <= _MOST_BEAMS:
            raise RequestError(f"n is {options.n}, but num_beams must be from n to {_MOST_BEAMS}")
        for name in ("do_sample", "stop", "structured_outputs", "wants_logprobs"):
            if getattr(options, name):
                raise RequestError(f"num_beams cannot be combined with {name.removeprefix('wants_')}; remove one")
    if options.max_tokens and options.min_tokens > options.max_tokens:
        raise RequestError(f"min_tokens, {options.min_tokens}, is above max_tokens, {options.max_tokens}")
    if options.continue_final_message and options.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt exclude each other; remove one")
    for name in () if is_chat else _CHAT_ONLY:
        if getattr(options, name):
            raise RequestError(f"{name} is for the chat template; give messages instead of a prompt, or pass --chat")
