"""Wraps the model's tokenizer and chat template: prompts become token ids, and token ids become text."""

from functools import cached_property, partial
from hashlib import blake2b
from typing import Any

from engine.config import EngineConfig
from engine.errors import ModelError, RequestError
from engine.options import Options
from engine.prompts import Chat
from engine.text import transformers_internals
from engine.text.detokenizer import Vocabulary
from engine.text.tokenizer_loading import load_tokenizer


class Tokenizer:
    """The model's tokenizer, with the operator's chat template if there is one."""

    def __init__(self, config: EngineConfig) -> None:
        self.pretrained = load_tokenizer(config)
        """transformers' own tokenizer object."""
        self._model_name = config.model
        if config.chat_template:
            _check_chat_template(config.chat_template)
            self.pretrained.chat_template = config.chat_template
        self.template_digest = blake2b(repr(self.pretrained.chat_template).encode(), digest_size=4).hexdigest()
        # A job's template variables must not reach transformers' own parameters, one of which is the template's code.
        self._reserved_variables = transformers_internals.reserved_template_variables(self.pretrained)

        # The Rust tokenizer, where there is one, decodes several times as fast as its Python wrapper.
        backend: Any = getattr(self.pretrained, "backend_tokenizer", self.pretrained)
        context_free = transformers_internals.has_context_free_decoder(backend)
        self.vocabulary = Vocabulary(partial(backend.decode, skip_special_tokens=True), context_free)
        """Decodes without the special tokens."""
        self.verbatim = Vocabulary(partial(backend.decode, skip_special_tokens=False), context_free)
        """Decodes with the special tokens."""

    @cached_property
    def supports_grammars(self) -> bool:
        """Whether llguidance can read this tokenizer, as constrained output requires."""
        from llguidance.hf import from_tokenizer

        try:
            from_tokenizer(self.pretrained, eos_token=0, slices=[])
        except ValueError:
            return False
        return True

    def is_added_token(self, token: int) -> bool:
        """Whether the token was added to the trained vocabulary, as special tokens and markers are."""
        return token in self.pretrained.added_tokens_decoder

    def encode(self, prompt: str | tuple[int, ...] | Chat, options: Options) -> tuple[int, ...]:
        """The token ids of a whole prompt. An empty prompt becomes the BOS or EOS token."""
        if isinstance(prompt, Chat):
            # The chat template writes its own BOS token.
            tokens = self.encode_text(self.render_chat(prompt, options), add_special_tokens=False)
        elif isinstance(prompt, str):
            tokens = self.encode_text(prompt, add_special_tokens=True)
        else:
            tokens = prompt
        return tokens or (self._start_token(),)

    def encode_text(self, text: str, add_special_tokens: bool) -> tuple[int, ...]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the prompt holds a lone surrogate, which is half of a character; remove it") from None
        return tuple(self.pretrained.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def render_chat(self, chat: Chat, options: Options) -> str:
        """The text that the chat template writes for these messages."""
        if not self.pretrained.chat_template:
            raise RequestError(
                f"{self._model_name} has no chat template, so it cannot take messages; give it a text prompt, or start"
                " the worker with --chat-template",
                "no_chat_template",
            )
        variables = self._template_variables(options)
        add_generation_prompt = options.add_generation_prompt is not False and not options.continue_final_message
        try:
            text = self.pretrained.apply_chat_template(
                list(chat.messages),
                tools=list(options.tools) or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=options.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"the chat template refused the messages: {error}", "chat_template") from error
        return str(text)

    def _template_variables(self, options: Options) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if options.reasoning_effort:
            variables["reasoning_effort"] = options.reasoning_effort
        if options.chat_template_kwargs:
            variables.update(options.chat_template_kwargs)
        reserved = variables.keys() & self._reserved_variables
        if reserved:
            message = f"chat_template_kwargs cannot set {min(reserved)}, because transformers reserves that name"
            raise RequestError(f"{message}; remove it", "chat_template")
        return variables

    def _start_token(self) -> int:
        for token in (self.pretrained.bos_token_id, self.pretrained.eos_token_id):
            if token is not None:
                return int(token)
        raise RequestError("the prompt is empty, and the model has no BOS or EOS token to start from; give some text")


def _check_chat_template(template: str) -> None:
    from jinja2 import TemplateSyntaxError

    try:
        transformers_internals.compile_chat_template(template)
    except TemplateSyntaxError as error:
        raise ModelError(f"The chat template is invalid at line {error.lineno}: {error.message}") from None
