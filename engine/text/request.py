"""A request checked against the model, with every option given its value."""

import secrets

from engine.config import ModelInfo
from engine.core.messages import Sampling, Submit
from engine.errors import RequestError
from engine.options import Options

DEFAULT_MAX_TOKENS = 1024
_GREEDY_BELOW = 1e-5  # Dividing by a lower temperature could overflow float32.


def resolve(job_id: int, prompt: tuple[int, ...], options: Options, model: ModelInfo) -> Submit:
    room = model.context_tokens - len(prompt)
    if room < 1:
        raise RequestError(
            f"the prompt has {len(prompt)} tokens, but the context holds {model.context_tokens},"
            " output included; shorten the prompt",
            "context_length_exceeded",
        )
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < model.vocab_size:
            raise RequestError(
                f"token id {token} is outside the model's vocabulary of {model.vocab_size}", "invalid_token"
            )
    merged = options.over(model.defaults)
    temperature = merged.temperature
    if temperature is None or (options.do_sample and options.temperature is None and temperature == 0):
        temperature = 1.0
    sampling = Sampling(
        temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
        top_k=max(merged.top_k or 0, 0),
        top_p=1.0 if merged.top_p is None else merged.top_p,
        seed=secrets.randbits(53) if options.seed is None else options.seed,
    )
    return Submit(
        job_id,
        prompt,
        choices=tuple((index, ()) for index in range(options.n)),
        sampling=sampling,
        max_tokens=min(merged.max_tokens or DEFAULT_MAX_TOKENS, room),
        eos_token_ids=frozenset() if options.ignore_eos else model.eos_token_ids,
        timeout_s=options.timeout_s,
    )
