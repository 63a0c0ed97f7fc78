"""If one of these fails after an upgrade, transformers or tokenizers has changed a part that the front end rests on."""

import json

import pytest
from jinja2 import TemplateSyntaxError, meta
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, ByT5Tokenizer, CodeLlamaTokenizer

from engine.limits import OverLimitError
from engine.text import transformers_internals
from tests.models import byte_tokenizer


@pytest.mark.parametrize(
    ("decoder", "context_free"),
    [
        (decoders.ByteLevel(), True),
        (decoders.Metaspace(), True),
        (decoders.Sequence([decoders.Fuse()]), True),
        (decoders.WordPiece(), False),
    ],
)
def test_a_decoder_is_recognised_by_its_class(decoder, context_free):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.decoder = decoder
    assert transformers_internals.has_context_free_decoder(tokenizer) == context_free


def test_the_rust_tokenizer_is_used_directly_only_where_it_gives_what_transformers_does():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=9)
    (encoding,) = transformers_internals.plain_backend(tokenizer).encode_batch_fast(["abc"])
    assert encoding.ids == tokenizer.encode("abc")
    assert transformers_internals.plain_backend(ByT5Tokenizer()) is None
    assert transformers_internals.plain_backend(CodeLlamaTokenizer()) is None  # It treats <FILL_ME> specially.


def test_the_templates_code_is_a_reserved_variable_and_documents_are_not():
    reserved = transformers_internals.reserved_template_variables(byte_tokenizer())
    assert {"chat_template", "tokenize"} <= reserved
    assert "documents" not in reserved


def test_a_template_is_compiled_with_the_extensions_of_transformers():
    transformers_internals.compile_chat_template("{% generation %}{{ messages }}{% endgeneration %}")
    with pytest.raises(TemplateSyntaxError):
        transformers_internals.compile_chat_template("{% if")


def test_a_template_is_parsed_with_the_extensions_of_transformers():
    tree = transformers_internals.parse_chat_template("{% generation %}{{ tone | tojson }}{% endgeneration %}")
    assert meta.find_undeclared_variables(tree) == {"tone"}


def test_a_null_can_reach_a_template():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content is none }}{{ tone }}"
    messages = [{"role": "assistant", "content": None}]
    assert transformers_internals.render_with_nulls(tokenizer, messages, {"tone": "!"}) == "<s>True!"


def test_transformers_renders_with_the_limits_and_with_its_own_extensions():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% generation %}{{ messages[0].content * k }}{% endgeneration %}{{ ['é'] | tojson }}"
    messages = [{"role": "user", "content": "a"}]
    transformers_internals.limit_chat_template(tokenizer.chat_template)
    assert tokenizer.apply_chat_template(messages, tokenize=False, k=2) == 'aa["é"]'
    with pytest.raises(OverLimitError):
        tokenizer.apply_chat_template(messages, tokenize=False, k=30_000_000)


@pytest.mark.parametrize("has_own_code", [False, True])
def test_the_wording_of_an_error_tells_untrusted_code_from_an_unknown_model_type(has_own_code, tmp_path):
    config = {"model_type": "future"}
    if has_own_code:
        config["auto_map"] = {"AutoConfig": "own.Config"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError) as caught:
        AutoConfig.from_pretrained(tmp_path, trust_remote_code=False)
    assert transformers_internals.is_about_remote_code(caught.value) == has_own_code
    assert transformers_internals.is_about_unknown_model_type(caught.value) != has_own_code
