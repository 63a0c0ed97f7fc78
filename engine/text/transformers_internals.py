"""All that the text front end assumes about undocumented parts of transformers and tokenizers.

tests/engine/text/test_transformers_internals.py guards it.
"""

import inspect
from typing import Any

_CONTEXT_FREE_DECODERS = ("ByteLevel", "Metaspace", "Sequence")


def has_context_free_decoder(backend_tokenizer: Any) -> bool:
    """Whether the text of a token does not depend on which token it follows. Only the decoder's class tells."""
    decoder = getattr(backend_tokenizer, "decoder", None)
    return type(decoder).__name__ in _CONTEXT_FREE_DECODERS


def reserved_template_variables(tokenizer: Any) -> set[str]:
    """The keywords that `apply_chat_template` takes for itself, instead of passing them to the template."""
    parameters = inspect.signature(tokenizer.apply_chat_template).parameters
    return parameters.keys() - {"documents"}


def compile_chat_template(template: str) -> None:
    """Compile a chat template with transformers' own Jinja extensions. Raises jinja2's TemplateSyntaxError."""
    from transformers.utils.chat_template_utils import render_jinja_template

    render_jinja_template([], chat_template=template)
