"""A request checked against the model, with every option given its value."""

import secrets
from dataclasses import dataclass

from engine.config import ModelInfo
from engine.constraints import grammar_of
from engine.core.messages import Beams, Constraint, LogitsOptions, Sampling, Submit
from engine.errors import RequestError
from engine.options import Options, check_together
from engine.prompts import Chat, Continuation
from engine.text.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 1024
MOST_LOGPROBS = 2_000_000  # in one job's result, where each takes some 60 bytes
_MOST_LOGITS_AT_ONCE = 2**29  # The general path scores a whole prompt in one pass.
_GREEDY_BELOW = 1e-5  # Dividing by a lower temperature could overflow float32.
_UNSTEERED = LogitsOptions()


@dataclass(frozen=True, slots=True)
class ResolvedRequest:
    spec: Submit
    """What the step loop does."""
    options: Options
    """With the model's defaults."""
    truncated_tokens: int = 0
    goes_on: bool = False
    """Whether the prompt ends with a session's last output."""


def resolve(
    job_id: int,
    written: str | tuple[int, ...] | Chat | Continuation,
    given: Options,
    tokenizer: Tokenizer,
    model: ModelInfo,
) -> ResolvedRequest:
    step = written if isinstance(written, Continuation) else None
    check_together(given, isinstance(written, Chat | Continuation))
    context = min(model.context_tokens, (step and step.max_length) or model.context_tokens)
    options = given.over(model.defaults)
    whole = tokenizer.encode(written, options)
    prompt = whole[-_tokens_to_keep(len(whole), options, context) :]
    max_tokens = _max_tokens(len(prompt), options, context)
    eos = model.eos_token_ids if options.eos_token_id is None else frozenset(options.eos_token_id)
    for token in (min(prompt), max(prompt), *eos, *options.stop_token_ids, *(options.logit_bias or ())):
        if not 0 <= token < model.vocab_size:
            raise RequestError(
                f"token id {token} is outside the model's vocabulary of {model.vocab_size}", "invalid_token"
            )
    _check_logprobs(len(prompt), max_tokens, options, model)
    constraint = _constraint(prompt, eos, options, tokenizer)
    ends = frozenset((*options.stop_token_ids, *(() if options.ignore_eos and not constraint else eos)))
    beams = None
    if (width := options.beam_width) > 1:
        beams = Beams(width, width + len(ends), options.length_penalty, options.early_stopping)
    counts_output = options.presence_penalty or options.frequency_penalty
    logits_options = LogitsOptions(
        logit_bias=tuple((options.logit_bias or {}).items()),
        min_tokens=options.min_tokens,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        output_from=step.output_from if step and counts_output and len(prompt) == len(whole) else None,
        top_logprobs=options.top_logprobs if options.wants_logprobs else None,
        constraint=constraint,
    )
    spec = Submit(
        job_id,
        prompt,
        choices=tuple((index, ()) for index in range(options.n)),
        sampling=_sampling(given, options),
        max_tokens=max_tokens,
        eos_token_ids=ends,
        timeout_s=options.timeout_s,
        logits_options=logits_options if beams or logits_options != _UNSTEERED else None,
        beams=beams,
        prompt_logprobs=options.prompt_logprobs,
        keeps_tail=bool(beams or step),
        hold=step.session if step and model.path == "paged" else None,
    )
    return ResolvedRequest(spec, options, len(whole) - len(prompt), goes_on=bool(step and not step.addition))


def _tokens_to_keep(length: int, options: Options, context: int) -> int:
    most = options.truncate_prompt_tokens or length
    length = length if most == -1 else min(length, most)
    if (options.truncate_prompt or most == -1) and length + (options.max_tokens or 1) > context:
        return min(length, max(context - (options.max_tokens or DEFAULT_MAX_TOKENS), context // 2))
    return length


def _max_tokens(length: int, options: Options, context: int) -> int:
    if length >= context:
        raise RequestError(
            f"the prompt has {length} tokens, but the context holds {context}, output included;"
            " shorten the prompt, or set truncate_prompt",
            "context_length_exceeded",
        )
    if options.max_tokens or not options.max_length:
        return min(options.max_tokens or max(DEFAULT_MAX_TOKENS, options.min_tokens), context - length)
    if length >= options.max_length:
        raise RequestError(
            f"the prompt has {length} tokens, but max_length is {options.max_length}, prompt included; raise it",
            "context_length_exceeded",
        )
    return min(options.max_length, context) - length


def _check_logprobs(length: int, max_tokens: int, options: Options, model: ModelInfo) -> None:
    most = _MOST_LOGITS_AT_ONCE // model.vocab_size
    if options.prompt_logprobs is not None and model.path == "general" and length > most:
        raise RequestError(f"this model gives prompt_logprobs for {most} tokens at most, and the prompt has {length}")
    count = options.n * max_tokens * (1 + options.top_logprobs) * options.wants_logprobs
    count += 0 if options.prompt_logprobs is None else length * (1 + options.prompt_logprobs)
    if count > MOST_LOGPROBS:
        raise RequestError(
            f"the job could have {count:,} log-probabilities, and the limit is {MOST_LOGPROBS:,};"
            " lower n, max_tokens or the number of alternatives"
        )


def _sampling(given: Options, options: Options) -> Sampling:
    temperature = options.temperature
    if temperature is None or (given.do_sample and given.temperature is None and temperature == 0):
        temperature = 1.0
    return Sampling(
        temperature=temperature if temperature >= _GREEDY_BELOW and options.beam_width == 1 else 0.0,
        top_k=max(options.top_k or 0, 0),
        top_p=1.0 if options.top_p is None else options.top_p,
        seed=secrets.randbits(53) if options.seed is None else options.seed,
        min_p=options.min_p,
    )


def _constraint(
    prompt: tuple[int, ...], eos: frozenset[int], options: Options, tokenizer: Tokenizer
) -> Constraint | None:
    if not options.structured_outputs:
        return None
    if not (eos and tokenizer.suits_grammars):
        raise RequestError(
            "a constraint needs an EOS token, and a tokenizer that llguidance can read", "invalid_constraint"
        )
    thought = tokenizer.thought_markers(prompt) if options.split_reasoning else (None, ())
    return Constraint(grammar_of(options.structured_outputs), tuple(sorted(eos)), *thought)
