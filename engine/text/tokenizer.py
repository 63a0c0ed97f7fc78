"""Prompts to token ids, and token ids to text."""

import inspect
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any

from engine.config import EngineConfig
from engine.errors import ModelError, RequestError
from engine.options import Options
from engine.prompts import Chat, Continuation
from engine.text.detokenizer import Vocabulary
from engine.text.thinking import MARKERS, opened_by

_INDEPENDENT_DECODERS = ("ByteLevel", "Metaspace", "Sequence")
_EARLIER_ANSWER = "AnAnswerThatTheHistoryHolds"


def load_tokenizer(config: EngineConfig) -> Any:
    from transformers import AutoTokenizer  # Takes seconds, which the step loop spends on starting.

    try:
        return AutoTokenizer.from_pretrained(
            config.model, revision=config.revision, trust_remote_code=config.trust_remote_code
        )
    except (OSError, ValueError, ImportError) as error:
        raise ModelError(f"Cannot load the tokenizer of {config.model!r}: {error}") from error


class Tokenizer:
    def __init__(self, config: EngineConfig) -> None:
        self._tokenizer, self._model = load_tokenizer(config), config.model
        if config.chat_template:
            self._tokenizer.chat_template = _checked_template(config.chat_template)
        self.template_digest = blake2b(repr(self._tokenizer.chat_template).encode(), digest_size=4).hexdigest()
        # The Rust tokenizer, where there is one, decodes several times as fast as its wrapper.
        decoder: Any = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        independent = type(getattr(decoder, "decoder", None)).__name__ in _INDEPENDENT_DECODERS
        self.vocabulary = Vocabulary(partial(decoder.decode, skip_special_tokens=True), independent)
        self.verbatim = Vocabulary(partial(decoder.decode, skip_special_tokens=False), independent)
        # A job's variables must not reach transformers' own parameters, one of which is the template's code.
        self._reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}

    @cached_property
    def suits_grammars(self) -> bool:
        from llguidance.hf import from_tokenizer

        try:
            from_tokenizer(self._tokenizer, eos_token=0, slices=[])
        except ValueError:
            return False
        return True

    def encode(self, prompt: str | tuple[int, ...] | Chat | Continuation, options: Options) -> tuple[int, ...]:
        if isinstance(prompt, Continuation):
            if prompt.history:
                return prompt.history + self._encode_addition(prompt, options)
            prompt = prompt.addition or ()
        if isinstance(prompt, Chat):
            # The template writes its own BOS.
            return self._encode(self._render(prompt, options), add_special_tokens=False) or self._start_token()
        tokens = self._encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt
        return tokens or self._start_token()

    def thought_markers(self, prompt: tuple[int, ...]) -> tuple[int | None, tuple[int, ...]]:
        """The token with which the model may begin to think, or None if it has; and those with which it stops."""
        if opening := opened_by(prompt, self.verbatim):
            return None, self._encode(MARKERS[opening], add_special_tokens=False)
        for opening, closing in MARKERS.items():
            first = self._encode(opening, add_special_tokens=False)[0]
            if first in self._tokenizer.added_tokens_decoder and opening.startswith(self.verbatim.spell(first)):
                return first, self._encode(closing, add_special_tokens=False)
        return None, ()

    def _encode_addition(self, step: Continuation, options: Options) -> tuple[int, ...]:
        """The history's tokens stay as they are, even where the template would rewrite an earlier answer."""
        if isinstance(step.addition, str):
            return self._encode(step.addition, add_special_tokens=False)
        if not isinstance(step.addition, Chat):
            return step.addition or ()
        earlier = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": _EARLIER_ANSWER}
        _, found, text = self._render(Chat(earlier + step.addition.messages), options).partition(_EARLIER_ANSWER)
        if not found:
            raise RequestError("the chat template leaves out earlier answers, so it cannot go on", "chat_template")
        tokens, last = self._encode(text, add_special_tokens=False), step.history[-1]
        is_closed = tokens[:1] == (last,) and last in self._tokenizer.added_tokens_decoder
        return tokens[is_closed:]

    def _encode(self, text: str, add_special_tokens: bool) -> tuple[int, ...]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the prompt holds a lone surrogate, which is not text") from None
        return tuple(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _render(self, chat: Chat, options: Options) -> str:
        if not self._tokenizer.chat_template:
            raise RequestError(
                f"{self._model} has no chat template; give it a text prompt, or the worker a --chat-template",
                "no_chat_template",
            )
        variables = {"reasoning_effort": options.reasoning_effort} if options.reasoning_effort else {}
        variables |= options.chat_template_kwargs or {}
        if reserved := variables.keys() & self._reserved:
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template")
        try:
            text = self._tokenizer.apply_chat_template(
                list(chat.messages),
                tools=list(options.tools) or None,
                add_generation_prompt=options.add_generation_prompt is not False and not options.continue_final_message,
                continue_final_message=options.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"the chat template refused the messages: {error}", "chat_template") from error
        return str(text)

    def _start_token(self) -> tuple[int]:
        for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if token is not None:
                return (token,)
        raise RequestError("the prompt is empty, and the model has no BOS or EOS token to start from")


def _checked_template(template: str) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise ModelError(f"The chat template is invalid at line {error.lineno}: {error.message}") from None
    return template
