"""Prompts to token ids, and token ids to text."""

from functools import partial
from typing import Any

from engine.errors import ModelError, RequestError
from engine.prompts import Chat, Prompt
from engine.text.detokenizer import Vocabulary

_INDEPENDENT_DECODERS = ("ByteLevel", "Metaspace", "Sequence")


class Tokenizer:
    def __init__(self, model: str) -> None:
        from transformers import AutoTokenizer  # Takes seconds, which the step loop spends on starting.

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise ModelError(f"Cannot load the tokenizer of {model!r}: {error}") from error
        self._model = model
        # The Rust tokenizer, where there is one, decodes several times as fast as its wrapper.
        decoder: Any = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        kind = type(getattr(decoder, "decoder", None)).__name__
        self.vocabulary = Vocabulary(partial(decoder.decode, skip_special_tokens=True), kind in _INDEPENDENT_DECODERS)

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        if isinstance(prompt, Chat):
            # The template writes its own BOS.
            return self._encode(self._render(prompt), add_special_tokens=False)
        tokens = self._encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt
        return tokens or self._start_token()

    def _encode(self, text: str, add_special_tokens: bool) -> tuple[int, ...]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the prompt holds a lone surrogate, which is not text") from None
        return tuple(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _render(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise RequestError(f"{self._model} has no chat template; give it a text prompt", "no_chat_template")
        try:
            return str(
                self._tokenizer.apply_chat_template(list(chat.messages), tokenize=False, add_generation_prompt=True)
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"the chat template refused the messages: {error}", "chat_template") from error

    def _start_token(self) -> tuple[int]:
        for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if token is not None:
                return (token,)
        raise RequestError("the prompt is empty, and the model has no BOS or EOS token to start from")
