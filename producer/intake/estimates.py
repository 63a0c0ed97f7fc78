"""Estimates a job's work without a tokenizer, so that jobs can be grouped into chunks."""

from engine.options import Options
from engine.prompts import Chat, Turns

_PREFIX_LENGTH = 256
_CHARACTERS_PER_TOKEN = 4
_USUAL_OUTPUT_TOKENS = 256

JobEstimate = tuple[int, int, int]
"""A hash of the prompt's beginning, the tokens of the whole job, and the tokens of one answer.

This is a plain tuple, because millions of them are pickled.
"""


def estimate_job(prompt: str | tuple[int, ...] | Chat | Turns, options: Options) -> JobEstimate:
    answers = max(options.n, options.beam_width)
    if isinstance(prompt, Turns):
        answers *= len(prompt.questions)
        prompt = prompt.chat(())
    if isinstance(prompt, Chat):
        prompt = "".join([message["content"] for message in prompt.messages])
    prompt_tokens = len(prompt)
    if isinstance(prompt, str):
        prompt_tokens //= _CHARACTERS_PER_TOKEN
    answer_tokens = options.max_tokens or _USUAL_OUTPUT_TOKENS
    return hash(prompt[:_PREFIX_LENGTH]), prompt_tokens + answers * answer_tokens, answer_tokens
