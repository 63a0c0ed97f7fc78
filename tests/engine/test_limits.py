"""A time limit ends work that is slow, and not work that was held up once."""

import sys

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine import limits
from engine.limits import OverLimitError, TimeLimit, check_time
from engine.text.limited_jinja import LimitedJinja
from tests.engine.fake_time import FakeTime


def test_one_long_pause_does_not_count_but_all_else_does(monkeypatch):
    clock = FakeTime()
    monkeypatch.setattr(limits, "time", clock)
    with TimeLimit(1):
        for seconds in (0.4, 30, 0.4):
            clock.seconds += seconds
            check_time()
        clock.seconds += 0.4
        with pytest.raises(OverLimitError):
            check_time()


def test_the_usual_filters_of_a_long_message_need_no_profiler(monkeypatch):
    profilers = []
    monkeypatch.setattr(sys, "setprofile", profilers.append)
    template = LimitedJinja(ImmutableSandboxedEnvironment()).compile("{{ text | string | trim | length }}")
    assert template.render(text="a" * 5000) == "5000"
    assert not profilers
