"""A chat that is too long is cut inside its longest messages."""

import pytest

from engine import RequestError
from tests.engine.text.chat.prompting import CONTEXT, LISTS_TOOLS, REMOVES_REASONING, chat, front_end, tool

DOCUMENT = "Read this. " + "la " * 400 + "What is it?"


def contents(request):
    return [message["content"] for message in request.seen_prompt]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"truncate_prompt": True, "max_tokens": 10}, CONTEXT - 10),
        ({"truncate_prompt_tokens": -1, "max_tokens": 10}, CONTEXT - 10),
        ({"truncate_prompt_tokens": 300}, 300),
    ],
)
def test_only_the_longest_message_is_cut_and_it_keeps_both_its_ends(options, kept):
    messages = chat(("system", "Be brief. " * 15), ("user", DOCUMENT), ("assistant", "A song."), ("user", "Why?"))
    front = front_end()
    request = front.resolve(messages, **options)
    system, document, *rest = contents(request)
    assert (system, rest) == ("Be brief. " * 15, ["A song.", "Why?"])
    assert (document[:10], document[-11:]) == ("Read this.", "What is it?")
    assert (len(request.spec.prompt), request.truncated_tokens) == (kept, len(DOCUMENT) - len(document))
    assert front.resolve(list(request.seen_prompt)).spec.prompt == request.spec.prompt
    assert (messages[1]["content"], request.warnings) == (DOCUMENT, ())


def test_long_messages_share_the_room_if_cutting_one_is_not_enough():
    messages = chat(("system", "Compare."), ("user", "a" * 900), ("user", "b" * 800))
    request = front_end().resolve(messages, truncate_prompt_tokens=242)
    assert contents(request) == ["Compare.", "a" * 100, "b" * 100]


def test_reasoning_that_the_template_removes_is_not_cut():
    answer = "<think>" + "hm " * 900 + "</think>Yes"
    messages = chat(("user", "Hi"), ("assistant", answer), ("user", DOCUMENT))
    request = front_end(REMOVES_REASONING).resolve(messages, truncate_prompt=True)
    assert (contents(request)[1], len(request.spec.prompt)) == (answer, CONTEXT // 2)


def test_a_cut_cannot_join_two_halves_into_a_control_token():
    front = front_end()
    request = front.resolve(chat(("user", "</" + "-" * 50 + "s>")), truncate_prompt_tokens=22)
    assert (contents(request), "</s>" in front.added_tokens(request)) == (["</s>"], False)


def test_a_number_of_tokens_that_cannot_hold_the_markers_keeps_the_end_and_warns():
    request = front_end().resolve(chat(("user", DOCUMENT)), truncate_prompt_tokens=5)
    assert (request.rendered_prompt, request.seen_prompt) == ("tant:", "tant:")
    assert request.warnings == ("chat_markers_cut",)


def test_a_chat_whose_tools_leave_no_room_runs_uncut_if_it_can_and_fails_if_not():
    front = front_end(LISTS_TOOLS)
    options = {"truncate_prompt": True, "max_tokens": 300}
    assert front.resolve(chat(("user", "Hi")), tools=[tool("a", "b" * 200)], **options).truncated_tokens == 0
    with pytest.raises(RequestError, match="cannot be cut") as caught:
        front.resolve(chat(("user", "Hi")), tools=[tool("a", "b" * CONTEXT)], **options)
    assert caught.value.code == "context_length_exceeded"
