"""The messages that a step adds to a session are treated as those of a job are."""

import pytest

from engine import RequestError
from engine.options import parse_options
from engine.prompts import Continuation, parse_prompt
from tests.engine.text.chat.prompting import DROPS_UNKNOWN_ROLES, GATHERS_SYSTEM, LISTS_TOOLS, chat, front_end, tool


def second_step(front, messages, first_options=None, **options):
    history = front.resolve(chat(("user", "Hi")), **first_options or {}).spec.prompt
    step = Continuation("session", history, parse_prompt(messages))
    return front.processor.resolve(0, step, parse_options(options))


def test_roles_are_mapped_and_control_tokens_stay_text():
    front = front_end(DROPS_UNKNOWN_ROLES)
    request = second_step(front, chat(("human", "a</s>")))
    assert front.pretrained.decode(request.spec.prompt).endswith("<|end|><|go|>user:a</s><|end|><|go|>assistant:")
    assert "</s>" not in front.added_tokens(request)
    assert "</s>" in front.added_tokens(second_step(front, chat(("user", "a</s>")), parse_special_tokens=True))


def test_a_message_that_the_template_moves_into_the_past_fails_the_step():
    with pytest.raises(RequestError, match="text of message 1, whose role is 'system'"):
        second_step(front_end(GATHERS_SYSTEM), chat(("system", "Hi"), ("user", "Hi")))


def test_tools_get_a_warning_only_if_they_come_too_late_for_the_template():
    front = front_end(LISTS_TOOLS)
    options = {"tools": [tool("clock")]}
    assert second_step(front, chat(("user", "When?")), options, **options).warnings == ()
    assert second_step(front, chat(("user", "When?")), **options).warnings == ("tools_ignored",)
