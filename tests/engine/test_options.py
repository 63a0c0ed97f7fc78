import pytest

from engine import RequestError
from engine.options import parse_options
from engine.prompts import Chat, parse_prompt


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"max_new_tokens": 8, "num_return_sequences": 2}, {"max_tokens": 8, "n": 2}),
        ({"max_completion_tokens": 8, "max_tokens": 8}, {"max_tokens": 8}),
        ({"max_tokens": 64.0, "top_p": None}, {"max_tokens": 64}),
        ({"stop_strings": "x"}, {"stop": ("x",)}),
        ({"do_sample": False, "temperature": 0.7}, {"do_sample": False, "temperature": 0}),
        ({"frequency_penalty": 0.0, "logprobs": False, "response_format": {"type": "text"}}, {}),
    ],
)
def test_other_spellings_mean_the_same(written, meant):
    assert parse_options(written).given() == meant


@pytest.mark.parametrize(
    ("written", "named"),
    [
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"n": True}, "n cannot be true"),
        ({"top_p": 1.1}, "top_p"),
        ({"stop": [""]}, "stop"),
        ({"seed": 2**63}, "seed"),
        ({"max_tokens": 1, "max_new_tokens": 2}, "two names"),
        ({"presence_penalty": 0.5}, "presence_penalty is not supported"),
        ({"max_token": 4}, "no option called 'max_token'"),
    ],
)
def test_a_bad_option_is_refused_by_name(written, named):
    with pytest.raises(RequestError, match=named):
        parse_options(written)


def test_an_option_overrides_a_default_even_with_the_usual_value():
    merged = parse_options({"n": 1, "stop": []}).over(parse_options({"n": 4, "stop": "x", "top_k": 3}))
    assert merged.given() == {"n": 1, "stop": (), "top_k": 3}


def test_text_parts_are_joined_and_an_image_is_refused():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert parse_prompt([{"role": "user", "content": parts}]) == Chat(({"role": "user", "content": "a\nb"},))
    with pytest.raises(RequestError, match="image_url"):
        parse_prompt([{"role": "user", "content": [{"type": "image_url"}]}])
