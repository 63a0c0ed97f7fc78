"""The real llama-server with a tiny random model, both as itself and as a server that is not recognised."""

import json
from contextlib import closing

import pytest

from engine.prompts import Turns
from tests.llama_cpp import llama_server, needs_llama_server, save_tiny_with_gguf
from tests.models import VOCAB, byte_tokenizer
from tests.worker.backends.remote.messages.jobs import CHAT, Runner

pytestmark = [needs_llama_server, pytest.mark.slow]

TOKENIZER = byte_tokenizer()
LETTERS = [token for token in range(VOCAB) if TOKENIZER.decode([token]) in list("abcdefghijklmnopqrstuvwxyz")]
ONLY_LETTERS = {"logit_bias": dict.fromkeys(LETTERS, 100), "max_tokens": 12}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    gguf = save_tiny_with_gguf(tmp_path_factory.mktemp("gguf"))
    with llama_server(gguf, "--parallel", 2, "--ctx-size", 2048) as url:
        yield url


@pytest.fixture(params=["llama.cpp", "openai"])
def runner(request, url):
    runner = Runner(url, "tiny", request.param)
    with closing(runner.backend):
        yield runner


@pytest.mark.parametrize("prompt", [CHAT, "Once", (0, 40, 41)])
def test_a_seed_repeats_an_answer_which_a_stop_string_then_cuts(runner, prompt):
    job = runner.start(prompt, seed=1, **ONLY_LETTERS)
    whole = job.end()
    assert (whole.finish_reason, whole.usage.completion_tokens, whole.warnings) == ("length", 12, ())
    assert (len(whole.text), job.streamed) == (12, whole.text)
    stop = whole.text[5:8]
    cut = runner.run(prompt, seed=1, stop=stop, **ONLY_LETTERS)
    assert (cut.text, cut.finish_reason, cut.warnings) == (whole.text.partition(stop)[0], "stop", ())


@pytest.mark.parametrize("count", [2, 5])
def test_choices_differ_and_are_all_counted_even_if_there_are_more_than_slots(runner, count):
    result = runner.run(n=count, **ONLY_LETTERS)
    assert len({choice.text for choice in result.choices}) == count
    assert (result.status, result.choice_tokens) == ("succeeded", (12,) * count)


@pytest.mark.parametrize("prompt", [CHAT, "Once"])
def test_logprobs_cover_the_text(runner, prompt):
    (choice,) = runner.run(prompt, logprobs=2, **ONLY_LETTERS).choices
    assert "".join(entry.token for entry in choice.logprobs) == choice.text
    assert {len(entry.top_logprobs) for entry in choice.logprobs} == {2}


def test_a_schema_is_followed(runner):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    result = runner.run(guided_json=schema)
    assert (result.status, result.warnings) == ("succeeded", ())
    assert json.loads(result.text) in ({"a": 1}, {"a": 2})


def test_turns_find_their_beginning_in_the_servers_cache(runner):
    result = runner.run(Turns((), ("Tell me something new.", "More.")), **ONLY_LETTERS)
    assert (len(result.messages), result.usage.completion_tokens) == (4, 24)
    assert result.usage.cached_tokens > len("Tell me something new.")


def test_a_prompt_that_is_too_long_fails_alone(runner):
    assert runner.run("a" * 5000).error.code == "context_length_exceeded"
