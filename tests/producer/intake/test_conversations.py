"""Conversations come from ShareGPT and LLaMA-Factory rows, and from --messages and --turn. --raw makes none."""

import json

import pytest

from producer import InputError
from tests.producer.intake.checking import check, said

CALL = {"name": "add", "arguments": {"a": 1}}
ANSWER_WITH_CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
EXAMPLES = [{"role": "user", "content": "1+1\n"}, {"role": "assistant", "content": "2"}]
QUESTION = {"role": "user", "content": "{{ q }}"}


def sharegpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def prompt_of(row, **keywords):
    (prompt,) = check([row], **keywords).prompts
    return prompt


@pytest.mark.parametrize("column", ["conversations", "conversation", "messages"])
def test_sharegpt_gets_the_usual_roles(column):
    row = {column: sharegpt(("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")), "system": "Be brief."}
    chat = prompt_of(row, drop_last_answer=True)
    assert said(chat.messages) == ["system: Be brief.", "user: a", "assistant: b", "user: c"]


def test_a_conversation_is_only_data_beside_a_prompt():
    assert prompt_of({"prompt": "a", "conversations": 5}) == "a"


def test_sharegpt_tools_and_calls_get_the_shape_that_templates_know(caplog):
    function = {"name": "add", "parameters": {"type": "object"}}
    conversation = sharegpt(("human", "a"), ("function_call", json.dumps(CALL)), ("observation", "1"))
    found = check([{"conversations": conversation, "tools": json.dumps([function]), "images": ["a.png"]}])
    assert found.prompts[0].messages[1:] == (ANSWER_WITH_CALL, {"role": "tool", "content": "1"})
    assert found.options == [{"tools": ({"type": "function", "function": function},)}]
    assert "'images' is only kept as data" in caplog.text


def test_llama_factorys_parts_become_text_reasoning_and_calls():
    question = [{"type": "text", "value": "a "}, {"type": "text", "value": "b"}]
    answer = [{"type": "reasoning", "value": "Hm."}, {"type": "tool_call", "value": json.dumps(CALL)}]
    chat = prompt_of({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
    assert chat.messages == ({"role": "user", "content": "a b"}, ANSWER_WITH_CALL | {"reasoning_content": "Hm."})


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"from": "human"}, '"value" of message 1 must be text'),
        ({"from": "function_call", "value": "add(1)"}, "tool call in message 1 must be JSON"),
        ({"role": "user", "content": [{"type": "image_url", "value": "a.png"}]}, "part of type 'image_url'"),
    ],
)
def test_a_message_that_cannot_be_sent_is_refused(message, cause):
    with pytest.raises(InputError, match=cause):
        prompt_of({"conversations": [message]})


def test_a_raw_template_makes_text():
    assert prompt_of({"q": "a", "system": "b"}, template="Q: {{ q }}\nA:", raw=True) == "Q: a\nA:"


@pytest.mark.parametrize(
    ("row", "keywords"),
    [
        ({"q": "{{ 3 }}", "n": "data"}, {"messages": json.dumps([*EXAMPLES, QUESTION])}),
        ({"q": "{{ 3 }}", "n": "data"}, {"messages": EXAMPLES, "template": "{{ q }}"}),
        ({"prompt": "{{ 3 }}"}, {"messages": EXAMPLES}),
        ({"conversations": sharegpt(("human", "{{ 3 }}"))}, {"messages": EXAMPLES}),
    ],
)
def test_examples_come_between_the_system_message_and_the_question(row, keywords):
    chat = prompt_of(row, system="Add.", **keywords)
    assert said(chat.messages) == ["system: Add.", "user: 1+1\n", "assistant: 2", "user: {{ 3 }}"]


def test_a_rows_own_system_message_stays_first(caplog):
    row = {"conversations": sharegpt(("system", "Mine"), ("human", "a"))}
    chat = prompt_of(row, messages=[{"role": "system", "content": "Ours"}, *EXAMPLES])
    assert said(chat.messages) == ["system: Mine", "user: 1+1\n", "assistant: 2", "user: a"]
    assert "instead of that of --messages" in caplog.text


@pytest.mark.parametrize(
    ("row", "keywords"),
    [
        ({}, {"template": "{{ q }}"}),
        ({"prompt": "a"}, {}),
        ({"turns": ["a"]}, {}),
        ({"conversations": sharegpt(("human", "a"), ("gpt", "b"))}, {"drop_last_answer": True}),
    ],
)
def test_turns_follow_any_first_question(row, keywords):
    turns = prompt_of(row | {"q": "a"}, system="Add.", messages=EXAMPLES, turns=["Why {{ q }}?", "Sure?"], **keywords)
    assert said(turns.opening) == ["system: Add.", "user: 1+1\n", "assistant: 2"]
    assert turns.questions == ("a", "Why a?", "Sure?")


def test_a_turn_follows_a_given_answer_without_a_warning(caplog):
    turns = prompt_of({"messages": EXAMPLES}, turns="Sure?")
    assert (turns.opening, turns.questions) == (tuple(EXAMPLES), ("Sure?",))
    assert not caplog.text


def test_each_flag_makes_other_work():
    flags = [{}, {"raw": True}, {"turns": "a"}, {"turns": "b"}, {"messages": EXAMPLES}, {"messages": EXAMPLES[1:]}]
    digests = {check([{"q": "a"}], template="{{ q }}", **keywords).digest for keywords in flags}
    assert len(digests) == len(flags)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"raw": True}, "needs a --template"),
        ({"raw": True, "template": "{{ q }}", "system": "a"}, "--system cannot be used"),
        ({"messages": "shots.json"}, "--messages @FILE"),
        ({"messages": '[{"role": "user",]'}, "not valid JSON"),
        ({"messages": [{"role": "user", "content": "{q}"}]}, "uses no column.*{{ q }}"),
        ({"messages": [*EXAMPLES, {"role": "user", "content": "{{ q"}]}, "Message 3 of --messages is not a valid"),
        ({"messages": [{"role": "user", "content": "{{ z }}"}]}, "--messages fails: 'z' is undefined"),
        ({"messages": [{"role": "system", "content": "a"}, QUESTION], "system": "b"}, "both give a system message"),
        ({"messages": EXAMPLES * 501}, "limit of 1,000"),
        ({"turns": ["a"], "n": 2}, "one choice"),
        ({"turns": [""]}, "not empty"),
        ({"turns": ["a"]}, "token ids"),
    ],
)
def test_flags_that_cannot_work_are_refused(keywords, cause):
    with pytest.raises(InputError, match=cause):
        prompt_of({"q": "a", "prompt": [1]}, **keywords)
