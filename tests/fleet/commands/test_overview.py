"""The problems that `fleet status` names."""

from dataclasses import replace

import pytest

from fleet.commands.overview import Overview
from fleet.store.workers import Worker

BUSY = Worker("w", "m", 1, "cpu", ready=True, state="ready", running=8, max_sequences=8, waiting=3, kv_use=0.95)


@pytest.mark.parametrize(
    ("changes", "kept_waiting", "words"),
    [
        ({}, {"m"}, None),
        ({"state": "loading"}, set(), "w is loading"),
        ({"state": "draining"}, set(), "w is draining"),
        ({"state": "stuck", "trouble": "No step."}, set(), "w is stuck. No step."),
        ({"running": 3}, set(), "KV cache is full"),
        ({"running": 1, "waiting": 0, "hungry": True}, {"m"}, "w is starved: it runs 1 of 8"),
        ({"running": 1, "waiting": 0, "hungry": True}, {"another"}, None),
    ],
)
def test_what_is_wrong_with_a_worker_is_named(changes, kept_waiting, words):
    problems = list(Overview([replace(BUSY, **changes)], [], kept_waiting).problems())
    assert [words in problem for problem in problems] == ([True] if words else [])
