"""The result that each kind of answer from a server becomes."""

from dataclasses import replace

import pytest

from benchmarks.servers.scripted_engine import ANSWER, Reply
from engine.results import Alternative, Choice, TokenLogprob, Usage
from tests.worker.backends.remote.messages.jobs import CHAT, FLEET_SEED, event, usage

TEXT = "".join(ANSWER)
STOP = event(finish_reason="stop")


@pytest.fixture
def answer(scripted_engine, runner):
    """Runs a job for which the server sends these events."""

    def answer(*events, prompt=CHAT, **options):
        scripted_engine.replies.append(Reply(events=events))
        job = runner.start(prompt, **options)
        result = job.end()
        assert job.streamed == result.text
        return result

    return answer


@pytest.mark.parametrize(
    ("prompt", "path", "sent"),
    [
        (CHAT, "/v1/chat/completions", {"messages": list(CHAT.messages)}),
        ("Once", "/v1/completions", {"prompt": "Once"}),
        (tuple(range(10)), "/v1/completions", {"prompt": list(range(10))}),
    ],
)
@pytest.mark.parametrize("ignores_stream", [False, True])
def test_each_kind_of_prompt_is_answered(scripted_engine, runner, prompt, path, sent, ignores_stream):
    scripted_engine.replies.append(Reply(ignores_stream=ignores_stream))
    job = runner.start(prompt)
    result = job.end()
    assert (result.status, result.choices, result.warnings) == ("succeeded", (Choice(0, TEXT, "stop"),), ())
    assert (job.streamed, result.seed, result.revision) == (TEXT, FLEET_SEED, "r1")
    assert replace(result.usage, time_to_first_token_s=None) == Usage(10, 6, 16)
    assert result.usage.time_to_first_token_s > 0
    (request,) = scripted_engine.requests
    assert 0 <= request.body.pop("seed") < 2**31
    usual = {"model": "scripted", "stream": True, "stream_options": {"include_usage": True}, "max_tokens": 1024}
    assert (request.path, request.body) == (path, usual | sent)


@pytest.mark.parametrize(("theirs", "ours"), [("length", "length"), ("model_length", "length"), ("eos", "stop")])
def test_a_clean_finish_reason_is_translated(answer, theirs, ours):
    result = answer(event("a", theirs), usage(1, 1))
    assert (result.status, result.finish_reason) == ("succeeded", ours)


@pytest.mark.parametrize(
    ("events", "code", "named"),
    [
        ([event(finish_reason="content_filter")], "content_filtered", "content filter"),
        ([event(refusal="I will not."), STOP], "model_refused", "I will not."),
        ([event(finish_reason="repetition")], "invalid_answer", "repetition"),
        ([event(tool_calls=[{"index": 0}]), STOP], "invalid_answer", "tool call"),
        ([event([{"type": "text"}])], "invalid_answer", "content must be text"),
        ([event("b", index=5)], "invalid_answer", "form of OpenAI's API"),
        ([STOP, event("b")], "invalid_answer", "after its finish reason"),
    ],
)
def test_an_answer_that_is_not_clean_fails_the_job_and_keeps_its_text(answer, events, code, named):
    result = answer(event("a"), *events, usage(1, 1))
    assert (result.status, result.error.code, result.choices) == ("failed", code, (Choice(0, "a", "error"),))
    assert named in result.error.message


def test_a_row_that_the_server_refuses_fails_with_the_servers_reason(scripted_engine, runner):
    scripted_engine.replies.append(Reply(status=400, body="temperature is too high"))
    result = runner.run(temperature=5)
    assert (result.status, result.finish_reason, result.usage) == ("failed", "error", Usage())
    assert "temperature is too high" in result.error.message


def test_usage_has_the_cached_tokens_and_all_that_is_billed_as_output(answer):
    details = {"prompt_tokens_details": {"cached_tokens": 8}, "total_tokens": 10 + 2 + 30}
    result = answer(event("a", "stop"), usage(10, 2, **details), max_tokens=5)
    assert (result.status, replace(result.usage, time_to_first_token_s=None)) == ("succeeded", Usage(10, 32, 42, 8))


@pytest.mark.parametrize("ending", [[], [usage(0, 0)], [{"usage": {"prompt_tokens": None}}]])
def test_usage_that_the_server_does_not_give_is_estimated_with_a_warning(answer, ending):
    result = answer(event("a"), event("b"), event("c", "stop"), *ending, prompt=CHAT)
    assert (result.status, result.warnings) == ("succeeded", ("usage_estimated",))
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (5, 3)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize(("splits", "warnings"), [(True, ()), (False, ("reasoning_separated",))])
def test_reasoning_that_the_server_separates_is_kept(answer, field, splits, warnings):
    thoughts = [event(**{field: text}) for text in ("Let me", " see.\n")]
    result = answer(*thoughts, event("4"), STOP, usage(1, 3), split_reasoning=splits)
    assert (result.choices[0].reasoning, result.text, result.warnings) == ("Let me see.", "4", warnings)


@pytest.mark.parametrize(
    ("pieces", "reasoning", "text"),
    [
        (["<th", "ink>a!</thi", "nk>\n", "4!", "5"], "a!", "4"),
        (["a", "</think>\n", "4"], "a", "4"),  # The template has opened the block.
        (["<", "4"], "", "<4"),
    ],
)
def test_reasoning_in_the_text_is_split_off_and_stop_strings_ignore_it(answer, pieces, reasoning, text):
    result = answer(*map(event, pieces), STOP, usage(1, 3), split_reasoning=True, stop="!")
    assert (result.choices[0].reasoning, result.text) == (reasoning, text)


def test_a_raw_prompt_can_open_the_reasoning(scripted_engine, runner):
    result = runner.run("Q: 2+2? <think>\n", split_reasoning=True, max_tokens=2)
    assert result.choices == (Choice(0, "", "length", reasoning="This is"),)


def test_reasoning_that_the_server_hides_gets_a_warning(answer):
    counts = usage(1, 9, completion_tokens_details={"reasoning_tokens": 8})
    assert answer(event("4", "stop"), counts, split_reasoning=True).warnings == ("reasoning_hidden",)


def test_logprobs_of_a_chat_have_no_token_ids_and_the_bytes_of_partial_characters(answer):
    partial = {"token": r"\xc3", "logprob": -1.0, "bytes": [0xC3]}
    others = [{"token": "b", "logprob": None, "bytes": [98]}, partial]
    logprobs = {"content": [partial | {"top_logprobs": others}]}
    result = answer(event("é", "stop", logprobs=logprobs), usage(1, 2), logprobs=1)
    best = Alternative("\ufffd", None, -1.0, bytes=(0xC3,))
    assert result.choices[0].logprobs == (TokenLogprob("\ufffd", None, -1.0, (best,), bytes=(0xC3,)),)
    assert result.warnings == ()
    assert answer(event("é", "stop", logprobs=logprobs), usage(1, 3), logprobs=1).warnings == ("logprobs_incomplete",)


def test_logprobs_of_a_raw_prompt_have_as_many_alternatives_as_were_asked_for(answer):
    logprobs = {"tokens": ["a"], "token_logprobs": [-2.0], "top_logprobs": [{"a": -2.0, "b": -1.0}]}
    events = [{"choices": [{"index": 0, "text": "a", "logprobs": logprobs, "finish_reason": "stop"}]}, usage(1, 1)]
    for count, alternatives in [(0, ()), (1, (Alternative("b", None, -1.0),))]:
        result = answer(*events, prompt="x", logprobs=count)
        assert result.choices[0].logprobs == (TokenLogprob("a", None, -2.0, alternatives),)


ONE_LOGPROB = {"content": [{"token": "a", "logprob": -1.0, "top_logprobs": []}]}


@pytest.mark.parametrize(
    ("events", "options", "named"),
    [
        ([event("a", "stop"), usage(1, 1)], {"logprobs": True}, "logprobs"),
        ([event("a", "stop", logprobs=ONE_LOGPROB), usage(1, 1)], {"logprobs": 2}, "top_logprobs"),
        ([event("a", "stop"), usage(1, 9)], {"max_tokens": 5}, "max_tokens"),
        ([event("a" * 200)] * 3, {"max_tokens": 2}, "max_tokens"),
        ([event("Sure! {}", "stop"), usage(1, 3)], {"response_format": {"type": "json_object"}}, "structured_outputs"),
    ],
)
def test_an_answer_that_shows_an_option_was_ignored_fails_by_name(answer, events, options, named):
    result = answer(*events, **options)
    assert (result.status, result.finish_reason, result.error.code) == ("failed", "error", "option_ignored")
    assert named in result.error.message


@pytest.mark.parametrize(("text", "reason"), [('{"a": 1}', "stop"), ('{"a', "length"), ('{"a": "!', "stop")])
def test_a_constrained_answer_passes_if_it_is_valid_or_the_job_itself_cut_it(answer, text, reason):
    result = answer(event(text, reason), usage(1, 3), response_format={"type": "json_object"}, stop="!")
    assert (result.status, result.finish_reason) == ("succeeded", reason)


@pytest.mark.parametrize(("includes", "text"), [(False, "This "), (True, "This is a")])
def test_a_stop_string_ends_the_text_even_if_the_server_goes_on(scripted_engine, runner, includes, text):
    scripted_engine.replies.append(Reply(hang_after=5))
    job = runner.start(stop="is a", include_stop_str_in_output=includes)
    result = job.end()
    assert (result.choices, job.streamed, result.warnings) == ((Choice(0, text, "stop"),), text, ("usage_estimated",))


def test_a_server_that_stops_but_leaves_the_stop_string_in_still_gives_its_usage(answer):
    result = answer(event("a"), event("!"), STOP, usage(7, 2), stop="!")
    assert (result.text, result.usage.prompt_tokens, result.warnings) == ("a", 7, ())


def test_text_that_only_began_like_a_stop_string_is_kept(answer):
    assert answer(event("ab"), event(finish_reason="length"), usage(1, 1), stop="bc").text == "ab"
