"""Judging a server's answer against a constraint."""

import asyncio

import pytest

from worker.backends.remote.constraints.checking import check_constraint

PAIR = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "string"}}, "required": ["a", "b"]}


@pytest.mark.parametrize(
    ("constraint", "text", "verdict"),
    [
        ({"json": PAIR}, '{\n  "b": "x",\n  "a": 1\n}', "satisfied"),
        ({"json": PAIR}, '{"a": 1}', "violated"),
        ({"json": PAIR}, '{"a": NaN, "b": "x"}', "violated"),
        ({"json": PAIR}, '```json\n{"a": 1, "b": "x"}\n```', "violated"),
        ({"json": {"type": "string", "pattern": r"^\p{L}+$"}}, '"a"', "unknown"),  # Python has no such class.
        ({"json": {"type": "string", "pattern": "^(a+)+$"}}, f'"{"a" * 64}b"', "unknown"),  # It takes too long.
        ({"regex": "é[0-9]{2}"}, "é12", "satisfied"),
        ({"regex": "é[0-9]{2}"}, "é1", "violated"),
        ({"regex": "é[0-9]{2}"}, "é123", "violated"),
        ({"choice": ["yes", "no"]}, "no", "satisfied"),
        ({"choice": ["yes", "no"]}, "No.", "violated"),
        ({"grammar": 'root ::= "a" "b"*'}, "abb", "satisfied"),
        ({"grammar": 'start: "a" "b"*'}, "ba", "violated"),
    ],
)
def test_an_answer_is_judged(constraint, text, verdict):
    assert asyncio.run(check_constraint(constraint, text)) == verdict
