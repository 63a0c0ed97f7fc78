"""Requests keep the JSON that is stored in existing databases."""

import math

import pytest

from engine.options import parse_options
from engine.prompts import Chat, Continuation, Turns
from fleet.protocol.jobs import Request, dump_options, dump_request, is_conversation, parse_request

OPTIONS = parse_options({"logit_bias": {"5": 1e-7}, "chat_template_kwargs": {"big": 2**70}})
OPTIONS_JSON = '{"logit_bias":{"5":1e-7},"chat_template_kwargs":{"big":1180591620717411303424}}'
PROMPTS = [
    ('é\0\n"messages"', r'"prompt":"é\u0000\n\"messages\""'),
    ((1, 2**70), '"prompt":[1,1180591620717411303424]'),
    (Chat(({"role": "user", "content": "Hi"},)), '"messages":[{"role":"user","content":"Hi"}]'),
    (Turns((), ("a", "b")), '"turns":{"opening":[],"questions":["a","b"]}'),
    (
        Continuation("s", (1, 2), Chat(({"role": "user", "content": "Hi"},)), 1),
        '"continuation":{"session":"s","history":[1,2],"addition":{"messages":[{"role":"user","content":"Hi"}]},'
        '"output_from":1,"max_length":null}',
    ),
    (
        Continuation("s", (), (3,)),
        '"continuation":{"session":"s","history":[],"addition":[3],"output_from":null,"max_length":null}',
    ),
]


@pytest.mark.parametrize(("prompt", "prompt_json"), PROMPTS)
def test_a_new_rows_request_has_its_stored_form_and_is_read_back(prompt, prompt_json):
    stored = dump_request(prompt, dump_options(OPTIONS), True)
    assert stored == f'{{{prompt_json},"options":{OPTIONS_JSON},"stream":true}}'
    assert Request.loads(stored) == Request(prompt, OPTIONS, stream=True)
    assert is_conversation(parse_request(stored)) == isinstance(prompt, Chat | Turns)


@pytest.mark.parametrize(("idle_s", "idle_json"), [(None, "null"), (1.5, "1.5"), (math.inf, "Infinity")])
def test_a_request_keeps_the_fields_of_retries_and_sessions(idle_s, idle_json):
    request = Request("Hi", parse_options({}), choices=(0, 2), idle_s=idle_s, kept_from="r")
    assert request.dumps() == (
        f'{{"prompt":"Hi","options":{{}},"stream":false,"choices":[0,2],"idle_s":{idle_json},"kept_from":"r",'
        '"options_changed":false}'
    )
    assert Request.loads(request.dumps()) == request
