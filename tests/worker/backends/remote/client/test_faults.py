import json

import pytest

from worker.backends.remote.client.faults import fault_of_event, fault_of_response, read_retry_after
from worker.backends.remote.client.redaction import Redactor

KEY = "sk-proj-Zq8Lw3Vb7Rt1Yx5Kd9Mn"


def error(message, **fields):
    return {"error": {"message": message, **fields}}


def classify(status, body, headers=None):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return fault_of_response(status, headers or {}, content, str)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (400, error("temperature is too high"), "row"),
        (400, error("bad value in the input 'Invalid API key'"), "row"),
        (413, b"<html>Too large</html>", "row"),
        (422, {"detail": [{"loc": ["body"], "msg": "missing"}]}, "row"),
        (403, error("Your input was flagged by moderation"), "row"),
        (429, error("Request too large for this model on tokens per min", code="rate_limit_exceeded"), "row"),
        (401, b"", "refused"),
        (402, error("Insufficient credits"), "refused"),
        (400, [error("API key not valid. Please pass a valid API key.")], "refused"),
        (429, error("You exceeded your current quota", type="insufficient_quota"), "refused"),
        (404, error("The model `m` does not exist."), "refused"),
        (403, b"Forbidden", "unclear"),
        (404, b"404 page not found", "unclear"),
        (307, b"", "unclear"),
        (408, b"", "connection"),
        (429, error("You exceeded your current quota", code=429), "rate_limit"),
        (503, error("Loading model"), "overload"),
        (500, error("Context size has been exceeded."), "overload"),
        (500, b"\xff\x00", "server"),
        (502, None, "server"),
    ],
)
def test_an_error_is_put_down_to_the_row_the_operator_or_the_server(status, body, kind):
    assert classify(status, body).kind == kind


@pytest.mark.parametrize(
    ("event", "kind"),
    [
        (error("no", code=400), "row"),
        ({"object": "error", "message": "no", "type": "BadRequestError"}, "row"),
        (error("no", type="overloaded_error"), "overload"),
        (error("no", code="429"), "rate_limit"),
        ({"error": "no"}, "server"),
    ],
)
def test_an_error_in_a_stream_counts_as_its_status_would(event, kind):
    fault = fault_of_event(event, str)
    assert (fault.kind, fault.what) == (kind, "sent an error: no")


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (error("Too much", code="context_length_exceeded"), "context_length_exceeded"),
        (error("This model's maximum context length is 8192 tokens."), "context_length_exceeded"),
        (error("request (9000 tokens) exceeds the available context size (8192 tokens)"), "context_length_exceeded"),
        (error("The input (9000 tokens) is longer than the model's context length"), "context_length_exceeded"),
        (error("top_p must be at most 1"), "invalid_request"),
    ],
)
def test_a_prompt_that_is_too_long_has_its_own_code(body, code):
    assert classify(400, body).code == code


def test_a_message_is_one_short_printable_line():
    assert classify(502, b"<h1>Bad\r\n\x00Gateway</h1>").what == "answered 502: Bad Gateway"
    assert len(classify(500, error("word " * 10_000)).what) < 600


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "1", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT", "date": "Sun, 06 Nov 1994 08:49:07 GMT"}, 30),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        ({"retry-after": "999999999"}, 3600),
        ({"retry-after": "nan"}, None),
        ({"retry-after": "-1"}, None),
        ({"retry-after": "soon"}, None),
        ({}, None),
    ],
)
def test_retry_after_is_read_in_each_of_its_forms(headers, seconds):
    assert read_retry_after(headers) == seconds


@pytest.mark.parametrize("echo", [KEY, KEY[:12], KEY[-8:], "sk-p****d9Mn", "...9Mn", "key=sk-xxxx9Mn"])
def test_no_part_of_a_key_survives(echo):
    assert Redactor([KEY]).redact(f"The key '{echo}' is wrong...") == "The key '***' is wrong..."


def test_a_short_key_is_masked_only_as_a_word():
    assert Redactor(["x"]).redact("max_tokens exceeds the limit of x.") == "max_tokens exceeds the limit of ***"
