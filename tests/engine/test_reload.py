"""Replacing a running engine's weights with those of another checkpoint."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from engine import Engine, ModelError
from engine.config import EngineConfig
from engine.model.loading.checkpoint import Checkpoint
from tests.models import Oracle, save_tiny

PROMPT = list(range(2, 42))


def greedy(engine, max_tokens=12):
    return engine.submit(PROMPT, max_tokens=max_tokens, temperature=0, ignore_eos=max_tokens > 12)


def test_running_jobs_end_on_the_old_weights_and_no_prefix_outlives_them(tiny, tmp_path):
    other = save_tiny(tmp_path, initializer_range=0.3)
    with Engine(tiny, in_process=True, device="cpu") as engine:
        expected, revision = greedy(engine, 500).result().text, engine.info.revision
        running = greedy(engine, 500)
        engine.reload(other)
        assert running.result(0).text == expected
        result = greedy(engine).result()
        assert (result.usage.cached_tokens, engine.info.revision != revision) == (0, True)
        Oracle(other).check(PROMPT, result.choices[0].token_ids, 12)


def test_a_change_to_one_small_tensor_is_another_revision(tmp_path):
    def revision(folder, factor):
        weights = load_file(shutil.copytree(large, folder) / "model.safetensors")
        weights["model.layers.0.input_layernorm.weight"] *= factor
        save_file(weights, folder / "model.safetensors")
        return Checkpoint(EngineConfig(large, weights=str(folder))).revision

    large = save_tiny(tmp_path / "large", intermediate_size=20_000)
    assert revision(tmp_path / "a", 1) == revision(tmp_path / "b", 1) != revision(tmp_path / "c", 2)


def test_a_bad_checkpoint_is_refused_and_the_old_one_serves(tiny, tmp_path):
    cut, lying = Path(save_tiny(tmp_path / "cut")), Path(save_tiny(tmp_path / "lying", intermediate_size=8))
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-99])
    (lying / "config.json").write_text(Path(tiny, "config.json").read_text())
    Path(save_tiny(tmp_path / "garbled"), "generation_config.json").write_text("{")
    causes = {
        tmp_path / "garbled": "JSONDecodeError",
        tmp_path / "absent": "Cannot find",
        save_tiny(tmp_path / "deeper", num_hidden_layers=3): "lacks the shape",
        save_tiny(tmp_path / "other", "mistral"): "its model_type is mistral, not llama",
        cut: "Cannot load",
        lying: "no weights that fit",
    }
    with Engine(tiny, in_process=True, device="cpu") as engine:
        expected = greedy(engine).result().text
        for weights, cause in causes.items():
            with pytest.raises(ModelError, match=cause):
                engine.reload(weights)
        assert greedy(engine).result().text == expected
