"""What users type and what the fleet stores is read rightly, or is refused with one of our own errors."""

import os
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from engine.options import parse_options
from engine.prompts import Chat, Continuation, Turns
from engine.results import Snapshot
from fleet.command_line.flag_text import flag_text
from fleet.durations import parse_duration
from fleet.errors import InputError
from fleet.protocol.jobs import Request, load_snapshot
from fleet.protocol.json_text import to_json
from tests.fuzzing import fuzz, json_values, texts_of

TOKENS = st.lists(st.integers(0, 2**31), max_size=4).map(tuple)
MESSAGES = st.fixed_dictionaries({"role": st.text(), "content": st.text()}, optional={"x": json_values(st.text())})
CHATS = st.lists(MESSAGES, min_size=1, max_size=2).map(tuple).map(Chat)
PROMPTS = st.one_of(
    st.text(),
    TOKENS,
    CHATS,
    st.builds(Turns, st.just(()), st.lists(st.text(), min_size=1).map(tuple)),
    st.builds(Continuation, st.text(), TOKENS, st.none() | st.text() | TOKENS | CHATS),
)


@fuzz
@given(texts_of(*"019.-+e smhd٣\n", "ms", "inf", "nan", max_size=5) | st.floats() | st.integers())
def test_a_duration_is_a_positive_number_or_is_refused(duration):
    with suppress(InputError):
        assert 0 < parse_duration(duration) < 10**11


@fuzz
@given(st.floats(min_value=0.001, max_value=10**6), st.sampled_from([("", 1), ("s", 1), ("m", 60), (" h", 3600)]))
def test_a_duration_means_its_number_times_its_unit(number, unit):
    assert parse_duration(f"{number}{unit[0]}") == number * unit[1]


@fuzz
@given(st.binary().filter(lambda typed: not typed.startswith(b"@")))
def test_a_flag_is_the_text_that_was_typed_or_is_refused(typed):
    try:
        expected = typed.decode()
    except UnicodeError:
        expected = None
    try:
        assert flag_text("--system", os.fsdecode(typed)) == expected
    except InputError:
        assert expected is None


@fuzz
@given(prompt=PROMPTS, variables=st.dictionaries(st.text(), json_values(st.text()), max_size=2))
def test_a_stored_request_comes_back_exactly(prompt, variables):
    request = Request(prompt, parse_options({"chat_template_kwargs": variables}))
    assert Request.loads(request.dumps()) == request


@fuzz
@given(token_ids=st.lists(TOKENS, max_size=3).map(tuple), revision=st.text(), seconds=st.floats(0, 10**6))
def test_a_stored_snapshot_comes_back_exactly(token_ids, revision, seconds):
    snapshot = Snapshot(
        token_ids=token_ids, revision=revision, elapsed_s=seconds, cached_tokens=0, time_to_first_token_s=None
    )
    assert load_snapshot(to_json(snapshot)) == snapshot
