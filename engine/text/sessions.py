"""Turns a step of a session into a request that continues the session's tokens.

The caller keeps the session's history, and sends it with each step as a `Continuation`. The step loop only pins the
blocks that the last step left, so any engine can serve the next step, and this one can do so without recomputing them.
"""

from dataclasses import replace

from engine.config import ModelInfo
from engine.errors import RequestError
from engine.options import Options, check_together
from engine.prompts import Chat, Continuation
from engine.text.request import ResolvedRequest, resolve_tokens
from engine.text.tokenizer import Tokenizer

_PLACEHOLDER_ANSWER = "AnAnswerThatTheHistoryHolds"
_PLACEHOLDER_HISTORY = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": _PLACEHOLDER_ANSWER})


def resolve_continuation(
    job_id: int, step: Continuation, given: Options, tokenizer: Tokenizer, model: ModelInfo
) -> ResolvedRequest:
    """The request for a step of a session. Raises RequestError if it cannot be served."""
    check_together(given, is_chat=True)
    options = given.over(model.defaults)
    if step.max_length:
        model = replace(model, context_tokens=min(model.context_tokens, step.max_length))
    if step.history:
        tokens = step.history + _encode_addition(step, options, tokenizer)
    else:
        tokens = tokenizer.encode(step.addition or (), options)
    request = resolve_tokens(job_id, tokens, given, options, tokenizer, model)

    logits_options = request.spec.logits_options
    penalises_output = options.presence_penalty != 0 or options.frequency_penalty != 0
    if logits_options and penalises_output and not request.truncated_tokens:  # Truncation moves every position.
        logits_options = replace(logits_options, output_from=step.output_from)
    # The fallback runner has no prefix cache, so it could not find pinned blocks again.
    session = step.session if model.path == "paged" else None
    spec = replace(request.spec, logits_options=logits_options, caches_partial_block=True, session=session)
    return replace(request, spec=spec, continues_output=not step.addition)


def _encode_addition(step: Continuation, options: Options, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The tokens that a step adds to a history that is not empty."""
    if isinstance(step.addition, str):
        return tokenizer.encode_text(step.addition, add_special_tokens=False)
    if isinstance(step.addition, Chat):
        return _encode_messages(step.addition, step.history[-1], options, tokenizer)
    return step.addition or ()


def _encode_messages(chat: Chat, last_token: int, options: Options, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The tokens that the chat template writes for these messages after an earlier answer.

    The messages are rendered after a placeholder, and not after the real history. That way the history's tokens stay
    as they are, even if the template would rewrite an earlier answer.
    """
    rendered = tokenizer.render_chat(Chat(_PLACEHOLDER_HISTORY + chat.messages), options)
    _, placeholder, text = rendered.partition(_PLACEHOLDER_ANSWER)
    if not placeholder:
        message = "the chat template leaves out earlier answers, so a session cannot go on with messages"
        raise RequestError(f"{message}; give text or token ids instead", "chat_template")
    tokens = tokenizer.encode_text(text, add_special_tokens=False)
    if tokens[:1] == (last_token,) and tokenizer.is_added_token(last_token):
        return tokens[1:]  # The model has already written the token that ends its turn.
    return tokens
