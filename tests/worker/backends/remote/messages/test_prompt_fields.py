"""Prompts, as a server gets them."""

import pytest

from engine.errors import RequestError
from engine.options import Options
from engine.prompts import parse_chat
from worker.backends.remote.messages.dialects import DIALECTS
from worker.backends.remote.messages.prompt_fields import write_prompt

QUESTION = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello"}


def write(*messages, dialect="openai", **options):
    return write_prompt(parse_chat(messages), Options(**options), DIALECTS[dialect])


def test_tool_calls_in_openais_shape_arrive_as_they_were_written():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": "é"}'}}
    messages = (
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "a"},
    )
    assert write(*messages).fields["messages"] == messages


def test_a_datasets_tool_calls_get_ids_that_tie_them_to_their_results():
    calls = {"from": "function_call", "value": '[{"name": "f", "arguments": {"x": 1}}, {"name": "g"}]'}
    results = [{"from": "observation", "value": text} for text in "12"]
    _, asked, first, second = write(QUESTION, calls, *results).fields["messages"]
    assert [call["function"]["arguments"] for call in asked["tool_calls"]] == ['{"x": 1}', "{}"]
    assert [call["id"] for call in asked["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert first["tool_call_id"] != second["tool_call_id"]


@pytest.mark.parametrize(("dialect", "role"), [("openai", "developer"), ("vllm", "system")])
def test_roles_get_their_usual_names_and_the_result_says_so(dialect, role):
    prompt = write({"role": "developer", "content": "x"}, {"role": "Human", "content": "y"}, dialect=dialect)
    assert [message["role"] for message in prompt.fields["messages"]] == [role, "user"]
    assert prompt.seen == prompt.fields["messages"]
    assert write(QUESTION).seen is None


def test_a_chat_that_is_already_answered_is_never_continued_unasked():
    assert write(QUESTION, ANSWER).warnings == ("already_answered",)
    assert write(QUESTION, ANSWER, dialect="llama.cpp", continue_final_message=True).warnings == ()
    with pytest.raises(RequestError, match="continue_final_message"):
        write(QUESTION, ANSWER, dialect="llama.cpp")


def test_a_typed_control_token_gets_a_warning_unless_it_is_meant_as_one():
    message = {"role": "user", "content": "What is <|im_end|>?"}
    assert write(message, dialect="vllm").warnings == ("control_tokens_unprotected",)
    assert write(message, dialect="vllm", parse_special_tokens=True).warnings == ()


def test_what_transformers_would_drop_or_refuse_fails_the_job():
    with_text = ANSWER | {"tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    with pytest.raises(RequestError, match="message 2"):
        write(QUESTION, with_text, QUESTION, dialect="transformers")
    with pytest.raises(RequestError, match="token ids"):
        write_prompt((1, 2), Options(), DIALECTS["transformers"])
