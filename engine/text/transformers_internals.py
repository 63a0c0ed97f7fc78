"""All that the text front end assumes about undocumented parts of transformers and tokenizers.

tests/engine/text/test_transformers_internals.py guards it.
"""

import inspect
import logging
import sys
from importlib import import_module
from typing import Any, cast

from jinja2 import nodes

from engine.limits import untimed
from engine.text.limited_jinja import LimitedJinja

_CONTEXT_FREE_DECODERS = ("ByteLevel", "Metaspace", "Sequence")


def is_about_remote_code(error: Exception) -> bool:
    """Whether loading failed because the model's own code is not trusted. Only the error's wording tells."""
    return "trust_remote_code" in str(error)


def is_about_unknown_model_type(error: Exception) -> bool:
    """Whether loading failed because transformers does not know the model_type. Only the error's wording tells."""
    return "does not recognize this architecture" in str(error)


def import_without_torch() -> None:
    """Import transformers as if torch were not installed, for a process that needs only configs and tokenizers.

    transformers looks for torch once, while it is imported, and a None in `sys.modules` hides a package.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    logger = logging.getLogger("transformers")
    logger.disabled = True  # It would warn that it cannot run models.
    sys.modules["torch"] = cast(Any, None)
    try:
        import_module("transformers")
    finally:
        del sys.modules["torch"]
        logger.disabled = False


def has_context_free_decoder(backend_tokenizer: Any) -> bool:
    """Whether the text of a token does not depend on which token it follows. Only the decoder's class tells."""
    decoder = getattr(backend_tokenizer, "decoder", None)
    return type(decoder).__name__ in _CONTEXT_FREE_DECODERS


def plain_backend(tokenizer: Any) -> Any:
    """The Rust tokenizer, set up as `tokenizer.encode` uses it, or None if that method does more than call it."""
    from transformers import PreTrainedTokenizerFast

    for method in ("encode", "_encode_plus"):
        if getattr(type(tokenizer), method, None) is not getattr(PreTrainedTokenizerFast, method):
            return None
    tokenizer.encode("a")  # This switches off any padding and truncation that the tokenizer's file asks for.
    return tokenizer.backend_tokenizer


def reserved_template_variables(tokenizer: Any) -> set[str]:
    """The keywords that `apply_chat_template` takes for itself, instead of passing them to the template."""
    parameters = inspect.signature(tokenizer.apply_chat_template).parameters
    return parameters.keys() - {"documents"}


def compile_chat_template(template: str) -> None:
    """Compile a chat template with transformers' own Jinja extensions. Raises jinja2's TemplateSyntaxError."""
    from transformers.utils.chat_template_utils import render_jinja_template

    render_jinja_template([], chat_template=template)


def limit_chat_template(template: str) -> None:
    """Make transformers render this template within our limits. It keeps what it compiles, and calls its `render`."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    compiled = _compile_jinja_template(template)
    if "render" not in vars(compiled):
        with untimed():
            compiled.render = LimitedJinja(compiled.environment).compile(template).render


def parse_chat_template(template: str) -> nodes.Template:
    """The syntax tree of a chat template, which may use transformers' own Jinja extensions."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    tree: nodes.Template = _compile_jinja_template(template).environment.parse(template)
    return tree


def render_with_nulls(tokenizer: Any, messages: list[dict[str, Any]], keywords: dict[str, Any]) -> str:
    """Render messages as `apply_chat_template` does, but without first removing their keys whose value is None."""
    from transformers.utils.chat_template_utils import render_jinja_template

    template = tokenizer.get_chat_template(tools=keywords.get("tools"))
    keywords = tokenizer.special_tokens_map | keywords
    texts, _ = cast(Any, render_jinja_template([messages], chat_template=template, **keywords))
    return str(texts[0])
