"""A tokenizer must be whole and fit its model, and its EOS token ends a choice."""

import json
import shutil

import pytest
from transformers import AutoConfig

from engine import Engine, ModelError
from engine.config import EngineConfig, ModelInfo
from engine.options import Options
from engine.text.tokenizer_loading import fit_tokenizer, load_tokenizer
from tests.models import EOS, VOCAB, byte_tokenizer, save_tiny

QUICK = {"in_process": True, "device": "cpu", "kernels": "reference"}


def fit(tokenizer, vocab_size=VOCAB, eos=EOS):
    return fit_tokenizer("tiny", tokenizer, ModelInfo("local-0", vocab_size, 64, frozenset({eos}), Options()))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "gemma", "gpt_neox", "mistral", "phi3", "opt", "xglm"])
@pytest.mark.parametrize("has_settings", [False, True])
def test_a_folder_without_a_vocabulary_is_refused(kind, has_settings, tmp_path):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    if has_settings:
        settings = {"eos_token": "<end>", "added_tokens_decoder": {"9": {"content": "<think>", "special": False}}}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError, match="tokenizer"):
        load_tokenizer(EngineConfig(str(tmp_path)))


def test_a_vocabulary_is_refused_without_its_merges(tmp_path):
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2}))
    with pytest.raises(ModelError, match="tokenizer"):
        load_tokenizer(EngineConfig(str(tmp_path)))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    assert load_tokenizer(EngineConfig(str(tmp_path))).encode("ab") == [2]


@pytest.mark.parametrize("text", ["", "{}", '{"added_tokens": [], "model": 3}'])
def test_a_broken_tokenizer_file_is_refused(text, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "tokenizer.json").write_text(text)
    with pytest.raises(ModelError, match="Cannot load the tokenizer"):
        load_tokenizer(EngineConfig(str(folder)))


def test_an_engine_refuses_a_tokenizer_with_more_tokens_than_its_model(tmp_path):
    with pytest.raises(ModelError, match="belongs to another model: its token ids go up to 257"):
        Engine(save_tiny(tmp_path, vocab_size=VOCAB - 1), **QUICK)


def test_a_padded_embedding_and_an_added_token_beyond_it_are_usual():
    tokenizer = byte_tokenizer()
    assert fit(tokenizer, vocab_size=VOCAB + 62).warnings == ()
    tokenizer.add_tokens(["<image>"])
    assert fit(tokenizer).warnings == ()


def test_a_tokenizer_that_may_lack_tokens_gets_a_warning():
    (far_smaller,) = fit(byte_tokenizer(), vocab_size=4 * VOCAB).warnings
    assert "has 258 tokens, but the model has 1032" in far_smaller
    (without_eos,) = fit(byte_tokenizer(), vocab_size=VOCAB + 2, eos=VOCAB).warnings
    assert "lacks the model's EOS token" in without_eos


def test_an_eos_token_beyond_the_embedding_is_left_out_with_a_warning():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    info = fit(tokenizer)
    assert info.eos_token_ids == {EOS}
    assert "'<end>', which the model lacks" in info.warnings[0]


def test_the_eos_of_the_tokenizer_and_that_of_the_configs_both_end_a_choice(tiny, tmp_path):
    def length(forced_token, **options):
        result = engine.submit("Hi", max_tokens=4, logit_bias={forced_token: 100}, **options).result()
        return result.usage.completion_tokens

    with Engine(save_tiny(tmp_path, eos_token_id=7), **QUICK) as engine:
        assert (length(EOS), length(7), length(8)) == (1, 1, 4)
        assert (length(EOS, eos_token_id=8), length(8, eos_token_id=8), length(EOS, ignore_eos=True)) == (4, 1, 4)
        engine.reload(tiny)
        assert (length(EOS), length(7)) == (1, 1)
