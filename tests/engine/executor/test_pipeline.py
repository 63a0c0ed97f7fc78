"""Stages as processes."""

import pytest

from engine import Engine, ModelError
from tests.models import Oracle, save_tiny

STEM = list(range(2, 60))
JOBS = [
    {"temperature": 0},
    {"n": 3, "seed": 1, "top_p": 0.9},
    {"seed": 2, "repetition_penalty": 1.3, "logprobs": True},
    {"seed": 3, "guided_regex": "[ab]{9}"},
    {"num_beams": 3, "temperature": 0},
]


def generate(engine):
    handles = [engine.submit([*STEM, 60 + i], max_tokens=20, **job) for i, job in enumerate(JOBS)]
    results = [handle.result(120) for handle in handles]
    assert results[-1].usage.cached_tokens >= 48
    return [[choice.token_ids for choice in result.choices] for result in results]


def test_three_stages_generate_as_one_does_and_reload(tmp_path):
    model = save_tiny(tmp_path / "old", num_hidden_layers=3)
    trained = save_tiny(tmp_path / "new", num_hidden_layers=3, initializer_range=0.3)
    with Engine(model, in_process=True, device="cpu") as alone:
        expected = generate(alone)
    with Engine(model, device="cpu", stages=3, step_tokens=32) as engine:
        assert (engine.info.device, engine.info.kernels) == ("cpu,cpu,cpu", "cpu")
        assert generate(engine) == expected
        with pytest.raises(ModelError, match="lacks the shape"):
            engine.reload(save_tiny(tmp_path / "wrong", num_hidden_layers=4))
        engine.reload(trained)
        Oracle(trained).check([*STEM, 60], generate(engine)[0][0], 20)


def test_stages_that_share_a_gpu_need_a_size_for_their_cache(tiny):
    with pytest.raises(ModelError, match=r"share a GPU.*--kv-cache"):
        Engine(tiny, device="cuda:0,cuda:0", stages=2)


@pytest.mark.parametrize("setting", ["speculate", "in_process"])
def test_a_setting_that_rules_out_stages_is_refused_by_name(tiny, setting):
    with pytest.raises(ModelError, match=f"{setting} cannot be combined with stages"):
        Engine(tiny, stages=2, **{setting: True})
