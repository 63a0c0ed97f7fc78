"""Roles and tool calls get the form that a template knows, and what it drops all the same fails the job or warns."""

from unittest.mock import patch

import pytest

from engine import RequestError
from tests.engine.text.chat.prompting import (
    DROPS_UNKNOWN_ROLES,
    LISTS_TOOLS,
    PLAIN,
    REFUSES_SYSTEM,
    REMOVES_REASONING,
    calling,
    chat,
    each_message,
    front_end,
    only,
    tool,
    turn,
    with_calls,
)

HI = chat(("user", "Hi"))
ALL_OTHERS_ARE_THE_ASSISTANT = each_message("{{ 'Q' if m.role == 'user' else 'A' }}:{{ m.content }}")
BUILDS_ROLE_TOKENS = each_message("<|{{ m.role }}|>{{ m.content }}")
FIRST_SYSTEM_ONLY = each_message("{% if m.role != 'system' or loop.first %}" + turn() + "{% endif %}")
CALLS_REPLACE_TEXT = each_message("{{ m.tool_calls | tojson if m.tool_calls else m.content }}")


@pytest.mark.parametrize(
    ("template", "given", "seen"),
    [
        (DROPS_UNKNOWN_ROLES, "developer human gpt User", "system user assistant user"),
        (PLAIN, "SYSTEM Human bot model function observation", "system user assistant assistant tool tool"),
        (PLAIN, "narrator user", "narrator user"),
        (ALL_OTHERS_ARE_THE_ASSISTANT, "human gpt", "user assistant"),
        (only(["system", "developer", "user"]), "developer human", "developer user"),
        (only(["user", "observation"]), "user tool function", "user observation observation"),
        (only(["Human", "Bot"]), "user assistant human", "Human Bot Human"),
        (BUILDS_ROLE_TOKENS, "human observation", "user observation"),
        (PLAIN + "{{ 'function' if tools }}", "user function", "user tool"),
        (FIRST_SYSTEM_ONLY, "system user developer", "system user developer"),
    ],
)
def test_a_role_gets_the_name_that_the_template_knows(template, given, seen):
    messages, expected = (chat(*((role, "Hi") for role in roles.split())) for roles in (given, seen))
    front = front_end(template)
    request = front.resolve(messages)
    assert request.seen_prompt == (None if given == seen else tuple(expected))
    assert request.rendered_prompt == front.pretrained.apply_chat_template(
        expected, tokenize=False, add_generation_prompt=True
    )
    assert messages[0]["role"] == given.split()[0]


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (DROPS_UNKNOWN_ROLES, chat(("user", "Hi"), ("narrator", "Hi")), "text of message 2, whose role is 'narrator'"),
        (DROPS_UNKNOWN_ROLES, chat(("narrator", "a"), ("user", "Hi")), "text of message 1"),
        (DROPS_UNKNOWN_ROLES, chat(("user", "Is it 4?"), ("tool", "4")), "text of message 2"),
        (FIRST_SYSTEM_ONLY, chat(("system", "Hi"), ("user", "Hi"), ("system", "Hi")), "text of message 3"),
        ("{{ messages[-1].content }}", HI * 2, "text of message 1"),
        (each_message(turn("m.content[:20]")), chat(("user", "one two three four five six")), "text of message 1"),
        (each_message(turn("m.content if m.content[0] != '#'")), chat(("user", "# Title")), "text of message 1"),
        (PLAIN, [*HI, calling("clock")], "a tool call of message 2"),
        (each_message(turn() + "{{ (m.tool_calls or [])[:1] }}"), [*HI, calling("a", "a")], "a tool call of message 2"),
        (CALLS_REPLACE_TEXT, [*HI, calling("clock", content="Hi")], "beside the tool calls of message 2"),
    ],
)
def test_a_message_that_does_not_reach_the_prompt_fails_its_job(template, messages, lost):
    with pytest.raises(RequestError, match=lost) as caught:
        front_end(template).resolve(messages)
    assert caught.value.code == "message_dropped"


def test_what_was_learnt_of_one_conversation_does_not_hide_a_loss_in_another():
    front = front_end(each_message("{% if m.role == 'user' and m.name != 'Bo' %}" + turn() + "{% endif %}"))
    for kept, lost in (
        ({"role": "narrator", "content": " "}, {"role": "narrator", "content": "Hi"}),
        (HI[0] | {"name": "Al"}, HI[0] | {"name": "Bo"}),
    ):
        assert front.resolve([*HI, kept]).warnings == ()
        with pytest.raises(RequestError, match="leaves out"):
            front.resolve([*HI, lost])


@pytest.mark.parametrize("role", ["system", "System"])
def test_a_template_that_refuses_a_message_says_why(role):
    template = REFUSES_SYSTEM.replace("m.role == 'system'", "m.role not in ['user', 'assistant']")
    with pytest.raises(RequestError, match="no system") as caught:
        front_end(template).resolve(chat((role, "Be brief."), ("user", "Hi")))
    assert caught.value.code == "chat_template"


def test_earlier_reasoning_may_be_removed():
    messages = chat(("user", "Hi"), ("assistant", "<think>Let me see.</think>Hello"), ("user", "Bye"))
    messages[1]["reasoning_content"] = "Unused"
    assert "assistant:Hello<|end|>" in front_end(REMOVES_REASONING).text(messages)


def test_the_text_beside_a_tool_call_may_be_removed_as_reasoning_once_there_is_an_answer():
    body = "{% if not m.tool_calls or messages[-1].tool_calls %}{{ m.content }}{% endif %}{{ m.tool_calls | list }}"
    messages = [*HI, calling("clock", content="Let me see."), *chat(("tool", "9"), ("assistant", "Nine")), *HI]
    assert "Let me see" not in front_end(each_message(body)).text(messages)


@pytest.mark.parametrize(
    "template",
    [
        with_calls("{{ c.function.arguments | tojson }}"),
        with_calls("{{ '' + c.function.arguments }}"),
        with_calls("{{ c.function.arguments }}"),
        with_calls("""{ {%- for k, v in c.function.arguments.items() %}"{{ k }}": "{{ v }}"{% endfor %}}"""),
        each_message(
            "{% if m.content is none %}{% for c in m.tool_calls %}{{ '<call>' + c.function.arguments }}{% endfor %}"
            "{% else %}{{ m.content }}{% endif %}"
        ),
    ],
)
@pytest.mark.parametrize("arguments", ['{"city":"Łódź"}', {"city": "Łódź"}])
def test_a_calls_arguments_reach_the_prompt_as_json_whichever_form_the_template_wants(template, arguments):
    request = front_end(template).resolve([*HI, calling("clock", arguments=arguments), *chat(("tool", "9"))])
    assert '<call>{"city": "Łódź"}' in request.rendered_prompt
    assert request.seen_prompt is None


@pytest.mark.parametrize(
    ("template", "options", "warnings"),
    [
        (PLAIN, {"tools": [tool("user")]}, ("tools_ignored",)),
        (PLAIN, {"tools": [{"type": "search"}]}, ("tools_ignored",)),
        (PLAIN + "{{ 'You have tools.' if tools }}", {"tools": [tool("clock")]}, ("tools_ignored",)),
        (LISTS_TOOLS, {"tools": [tool("clock"), {"name": "flat"}]}, ()),
        (LISTS_TOOLS, {"tools": [{"type": "search"}]}, ()),
        (PLAIN, {"reasoning_effort": "low"}, ("template_variable_ignored",)),
        (LISTS_TOOLS, {"chat_template_kwargs": {"note": "a", "m": "b"}}, ("template_variable_ignored",)),
        (PLAIN + "{{ '!' if thinks is false }}", {"chat_template_kwargs": {"thinks": True}}, ()),
        ("{% set tone = tone | default('dry') %}{{ tone }}" + PLAIN, {"chat_template_kwargs": {"tone": "dry"}}, ()),
    ],
)
def test_tools_and_variables_that_the_template_does_not_use_get_a_warning(template, options, warnings):
    assert front_end(template).resolve(HI, **options).warnings == warnings


@pytest.mark.parametrize("role", ["assistant", "gpt"])
def test_a_second_answer_gets_a_warning_unless_the_job_says_how_to_go_on(role):
    messages = chat(("user", "Hi"), (role, "Hello"))
    assert front_end().resolve(messages).warnings == ("already_answered",)
    for options in (
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ):
        assert front_end().resolve(messages, **options).warnings == ()


def test_a_conversation_of_a_known_shape_is_rendered_once():
    front = front_end(LISTS_TOOLS)
    front.resolve(chat(("developer", "Be brief."), ("user", "Hi")), tools=[tool("clock")])
    with patch.object(front.pretrained, "apply_chat_template", wraps=front.pretrained.apply_chat_template) as render:
        front.resolve(chat(("developer", "Be kind."), ("user", "Bye")), tools=[tool("calendar")])
    assert render.call_count == 1
