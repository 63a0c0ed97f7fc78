"""A result is stored in the layout that `StoredResult` declares, and is read back whole."""

from dataclasses import fields, replace

import pytest

from engine.errors import RequestError
from engine.results import Alternative, Choice, Result, TokenLogprob, Usage
from fleet.protocol import results
from fleet.protocol.results import dump_result, failed_result, load_result, parse_result

LOGPROB = TokenLogprob("é", 7, -0.5, (Alternative("e", 8, -1e-7),))
FULL = Result(
    choices=(Choice(0, "a\0", "stop", (7,), (LOGPROB,), "why"),),
    usage=Usage(2, 1, 3, 0, 0.25),
    prompt_token_ids=(1, 7),
    prompt_logprobs=(None, LOGPROB),
    truncated_tokens=4,
    error=RequestError("It broke.", "engine_crash"),
    messages=({"role": "user", "content": "Hi"},),
    status="failed",
    revision="r",
    attempt=2,
    choice_tokens=(1,),
)


@pytest.mark.parametrize("result", [FULL, Result(status="queued"), failed_result(RequestError("No."))])
def test_a_result_is_read_back_whole(result):
    assert load_result(dump_result(result), seed=9) == replace(result, seed=9)


def test_the_declared_layout_is_what_is_stored():
    stored = parse_result(dump_result(FULL))
    (choice,) = stored["choices"]
    (logprob,) = choice["logprobs"]
    parts = [
        (stored, results.StoredResult, Result),
        (choice, results.StoredChoice, Choice),
        (logprob, results.StoredLogprob, TokenLogprob),
        (logprob["top_logprobs"][0], results.StoredAlternative, Alternative),
        (stored["usage"], results.StoredUsage, Usage),
        (stored["error"], results.StoredError, RequestError),
    ]
    for part, layout, engine_type in parts:
        assert list(part) == list(layout.__annotations__)
        assert set(part) == {field.name for field in fields(engine_type)} - {"seed"}


def test_fields_that_were_not_asked_for_are_not_stored():
    assert dump_result(Result((Choice(0, "a\0", "stop"),), Usage(2, 1, 3), revision="r", attempt=1)) == (
        r'{"status":"succeeded","choices":[{"index":0,"text":"a\u0000","finish_reason":"stop"}],'
        '"usage":{"prompt_tokens":2,"completion_tokens":1,"total_tokens":3,"cached_tokens":0,'
        '"time_to_first_token_s":null},"revision":"r","error":null,"attempt":1}'
    )
