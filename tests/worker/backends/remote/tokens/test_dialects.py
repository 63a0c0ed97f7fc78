"""What each server is sent, and how its answers are read. test_llama_cpp.py has the tests with a real server."""

import pytest

from benchmarks.servers.scripted_engine import Reply
from engine.errors import RequestError
from tests.models import EOS
from tests.worker.backends.remote.tokens.backends import Job, generate, wait_until
from tests.worker.backends.remote.tokens.posing import ids, llama_cpp, script, sglang, vllm

PROMPT = [0, 40, 41]
HELLO = [*ids("hello"), EOS]
A, B, C = ids("abc")


def scores(entries):
    return [entry and (entry.logprob, [(top.token_id, top.logprob) for top in entry.top_logprobs]) for entry in entries]


def test_vllm_gets_every_sampling_value_and_only_the_jobs_own_ending_tokens(connect, scripted_engine):
    backend = connect("vllm")
    script(scripted_engine, vllm([A, 7]))
    result = generate(backend, PROMPT, n=2, eos_token_id=7, stop_token_ids=[8], logit_bias={9: 1.5}, seed=-1)
    assert [choice.finish_reason for choice in result.choices] == ["stop", "stop"]
    first, second = [request.body for request in scripted_engine.requests]
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    own = {"frequency_penalty": 0, "ignore_eos": True, "stop_token_ids": [7, 8], "logit_bias": {"9": 1.5}}
    assert first | neutral | own == first
    assert 0 <= first["seed"] != second["seed"] < 2**63


@pytest.mark.parametrize(("options", "tokens"), [({}, 16), ({"timeout_s": 60}, 4), ({"stop": "x"}, 1)])
def test_a_job_that_may_have_to_end_soon_gets_fewer_tokens_at_a_time(connect, scripted_engine, options, tokens):
    backend = connect("vllm")
    script(scripted_engine, vllm(HELLO))
    assert generate(backend, PROMPT, **options).text == "hello"
    assert scripted_engine.requests[0].body["stream_interval"] == tokens


def test_vllm_gives_logprobs_of_the_prompt_and_the_output(connect, scripted_engine):
    backend = connect("vllm")
    tops = [None, {"token_id:40": -3, "token_id:9": -1}, {"token_id:41": -0.1}, {"token_id:9": -2}]
    echo = vllm([9], "length", logprobs={"token_logprobs": [None, -3, -0.1, -2], "top_logprobs": tops})
    top = {f"token_id:{A}": -4, "token_id:9": -1, "token_id:8": -2}
    script(scripted_engine, echo, vllm([A], "length", 3, {"token_logprobs": [-4], "top_logprobs": [top]}))
    result = generate(backend, PROMPT, max_tokens=1, logprobs=2, prompt_logprobs=1)
    assert scores(result.prompt_logprobs) == [None, (-3, [(9, -1)]), (-0.1, [(41, -0.1)])]
    assert (scores(result.choices[0].logprobs), result.usage.cached_tokens) == ([(-4, [(9, -1), (8, -2)])], 0)
    asked = [(request.body.get("echo"), request.body["logprobs"]) for request in scripted_engine.requests]
    assert asked == [(True, 1), (None, 2)]


@pytest.mark.parametrize("is_incremental", [False, True])
def test_sglang_may_repeat_its_tokens_in_each_event(connect, scripted_engine, is_incremental):
    backend = connect("sglang")
    script(scripted_engine, sglang(HELLO, is_incremental=is_incremental))
    result = generate(backend, PROMPT, logprobs=1)
    assert (result.token_ids, result.usage.cached_tokens) == (tuple(HELLO), 1)
    assert scores(result.choices[0].logprobs) == [(-token, [(9, -0.5)]) for token in HELLO]


def test_sglang_gets_every_sampling_value_and_is_cut_off_at_a_stop_token_that_it_ignores(connect, scripted_engine):
    backend = connect("sglang")
    script(scripted_engine, sglang([EOS, A, B, C, C, C], hang_after=2))
    assert generate(backend, PROMPT, ignore_eos=True, stop_token_ids=[B]).token_ids == (EOS, A, B)
    (request,) = scripted_engine.requests
    sent = request.body["sampling_params"]
    neutral = {"temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    assert sent | neutral | {"frequency_penalty": 0, "max_new_tokens": 50, "ignore_eos": True} == sent
    wait_until(lambda: request.was_abandoned)


@pytest.mark.parametrize(
    ("option", "field"),
    [
        ({"guided_json": {"const": 1}}, {"json_schema": '{"const": 1}'}),
        ({"regex": "1"}, {"regex": "1"}),
        ({"choice": ["1", '"\n']}, {"ebnf": r'root ::= "1" | "\u0022\u000a"'}),
        ({"guided_grammar": 'root ::= "1"'}, {"ebnf": 'root ::= "1"'}),
    ],
)
def test_sglang_gets_each_kind_of_constraint(connect, scripted_engine, option, field):
    backend = connect("sglang")
    script(scripted_engine, sglang([*ids("1"), EOS]))
    assert generate(backend, PROMPT, **option).status == "succeeded"
    assert field.items() <= scripted_engine.requests[0].body["sampling_params"].items()


def test_sglang_gives_logprobs_of_the_prompt(connect, scripted_engine):
    backend = connect("sglang")
    logprobs = {"input_token_logprobs": [[None, 0, None], [-3, 40, None], [None, 41, None]]}
    script(scripted_engine, sglang([9], meta=logprobs), sglang(HELLO))
    assert scores(generate(backend, PROMPT, prompt_logprobs=0).prompt_logprobs) == [None, (-3, []), (-9999, [])]
    assert scripted_engine.requests[0].body["logprob_start_len"] == 0


def test_sglangs_other_choices_wait_until_the_prompt_is_in_its_cache(connect, scripted_engine):
    backend = connect("sglang")
    script(scripted_engine, sglang(HELLO, hang_after=0), sglang(HELLO))
    job = Job(backend, PROMPT, n=3)
    wait_until(lambda: scripted_engine.requests and backend.load.running)
    assert (backend.load.running, backend.load.waiting) == (1, 2)
    scripted_engine.resume()
    assert [choice.text for choice in job.end().choices] == ["hello"] * 3
    assert len({request.body["sampling_params"]["sampling_seed"] for request in scripted_engine.requests}) == 3


@pytest.mark.parametrize(
    ("finish_reason", "status"),
    [
        ({"type": "abort", "message": "Full.", "status_code": 503}, "succeeded"),
        ({"type": "abort", "message": "Bad grammar.", "status_code": 400}, "failed"),
        ({"type": "stop", "matched": "NaN happened"}, "failed"),
    ],
)
def test_a_request_that_sglang_gives_up_is_never_taken_for_an_answer(connect, scripted_engine, finish_reason, status):
    backend = connect("sglang")
    script(scripted_engine, sglang([*HELLO[:2], EOS], finish_reason), sglang(HELLO[2:]))
    result = generate(backend, PROMPT)
    assert (result.status, result.text) == (status, "hello" if status == "succeeded" else "he")


def test_tokens_that_llama_cpp_leaves_out_are_inferred_from_the_text(connect, scripted_engine):
    backend = connect("llama.cpp")
    script(scripted_engine, llama_cpp((0, 1, "a", A), (0, 4, "日", ids("日")[-1]), (0, 5, "", EOS)))
    assert generate(backend, PROMPT).token_ids == (*ids("a日"), EOS)
    assert len(scripted_engine.requests) == 1


def test_if_they_cannot_be_inferred_a_replay_that_differs_replaces_the_stream(connect, scripted_engine):
    backend = connect("llama.cpp")
    replay = Reply(body={"tokens": [B, C, EOS], "tokens_predicted": 3, "tokens_evaluated": len(PROMPT), "stop": True})
    script(scripted_engine, llama_cpp((0, 1, "a", A), (0, 3, "\ufffdb", B)), replay)
    job = Job(backend, PROMPT)
    assert (job.end().token_ids, job.streamed_text()) == ((B, C, EOS), "bc")
    first, second = [request.body for request in scripted_engine.requests]
    assert second == first | {"stream": False, "n_predict": 3}


def test_llama_cpps_choices_share_a_request_and_go_on_alone_after_a_cut(connect, scripted_engine):
    backend = connect("llama.cpp")
    shared = llama_cpp((0, 1, "a", A), (1, 1, "b", B), (1, 2, "c", C), cut_after=3)
    script(scripted_engine, shared, llama_cpp((0, 1, "", EOS)))
    assert [choice.text for choice in generate(backend, PROMPT, n=2).choices] == ["a", "bc"]
    asked = [(request.body["prompt"][len(PROMPT) :], request.body["n_cmpl"]) for request in scripted_engine.requests]
    assert sorted(asked) == [([], 2), ([A], 1), ([B, C], 1)]


@pytest.mark.parametrize(
    ("dialect", "options", "name"),
    [
        ("vllm", {"temperature": 2.5}, "temperature"),
        ("vllm", {"temperature": 0.001}, "temperature"),
        ("vllm", {"use_beam_search": True, "n": 2}, "use_beam_search"),
        ("vllm", {"min_tokens": 2, "eos_token_id": 7}, "min_tokens"),
        ("vllm", {"regex": "a", "eos_token_id": 7}, "eos_token_id"),
        ("vllm", {"regex": "a", "split_reasoning": True, "presence_penalty": 1}, "presence_penalty"),
        ("sglang", {"repetition_penalty": 1.1}, "repetition_penalty"),
        ("sglang", {"logprobs": True, "temperature": 0.7}, "logprobs"),
        ("sglang", {"logprobs": True, "logit_bias": {5: 1}}, "logprobs"),
    ],
)
def test_an_option_that_would_not_take_effect_is_refused_by_name(connect, dialect, options, name):
    with pytest.raises(RequestError, match=f"the option {name} ") as refusal:
        Job(connect(dialect), PROMPT, **options)
    assert refusal.value.code == "unsupported_option"


@pytest.mark.parametrize(("dialect", "answer", "other"), [("vllm", vllm, "min_p"), ("sglang", sglang, "top_k")])
def test_a_job_is_told_if_the_server_filters_in_another_order(connect, scripted_engine, dialect, answer, other):
    backend = connect(dialect)
    script(scripted_engine, answer(HELLO))
    value = {"min_p": 0.1, "top_k": 5}[other]
    assert generate(backend, PROMPT, top_p=0.9, **{other: value}).warnings == ("sampling_order_differs",)
    assert generate(backend, PROMPT, top_p=0.9).warnings == ()
