"""The options that act on the prompt and on the text."""

import pytest
from tokenizers import decoders

from engine import Engine, RequestError
from engine.text.detokenizer import Detokenizer
from engine.text.reasoning import ReasoningParser
from tests.models import BOS, EOS, byte_tokenizer, handed_back, save_tiny

TOKENIZER = byte_tokenizer()
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny, in_process=True, device="cpu", max_model_len=256) as engine:
        yield engine


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def says(engine, text, **options):
    return engine.submit("a", choice=[text], **options).result().choices[0]


def prompt_of(engine, prompt, **options):
    return engine.submit(prompt, **{"max_tokens": 1, "return_token_ids": True} | options).result().prompt_token_ids


def test_a_stop_string_or_token_is_left_out_unless_it_is_asked_for(engine):
    for ending in ({"stop": ["c", "bcd"], "min_tokens": 2}, {"stop_token_ids": ids("c")}):
        assert says(engine, "abcde", **ending).text == "ab"
        assert says(engine, "abcde", include_stop_str_in_output=True, **ending).text == "abc"


def test_a_stop_string_does_not_count_before_min_tokens(engine):
    assert says(engine, "a.b.c.d", stop=".", min_tokens=4).text == "a.b.c"


def test_a_stop_token_ends_a_choice_that_ignores_eos(engine):
    result = engine.submit("a", logit_bias={9: 100}, stop_token_ids=[9], ignore_eos=True).result()
    assert (result.choices[0].token_ids, result.finish_reason) == ((9,), "stop")


def test_special_tokens_are_shown_on_request(engine):
    options = {"logit_bias": {BOS: 100}, "max_tokens": 2}
    assert engine.submit("a", **options).result().text == ""
    assert engine.submit("a", skip_special_tokens=False, **options).result().text == "<s><s>"


def test_deltas_carry_every_token_even_one_without_text(engine):
    *deltas, result = engine.submit("a", choice=["é🦊"], return_token_ids=True).events()
    assert [(d.text, d.token_offset, len(d.token_ids)) for d in deltas] == [("é", 0, 2), ("🦊", 2, 4), ("", 6, 1)]
    assert sum((delta.token_ids for delta in deltas), ()) == result.choices[0].token_ids == (*ids("é🦊"), EOS)


def test_a_character_that_max_tokens_cuts_is_left_out(engine):
    assert says(engine, "é🦊", max_tokens=4).text == "é"


def test_max_length_counts_the_prompt(engine):
    assert engine.submit("abc", max_length=10, ignore_eos=True).result().usage.total_tokens == 10
    assert engine.submit("abc", max_length=10, max_tokens=9, ignore_eos=True).result().usage.total_tokens == 13
    with pytest.raises(RequestError, match="4 tokens, but max_length is 4"):
        engine.submit("abc", max_length=4)


@pytest.mark.parametrize(
    ("length", "options", "kept"),
    [
        (300, {"truncate_prompt": True, "max_tokens": 6}, 250),
        (253, {"truncate_prompt_tokens": -1, "max_tokens": 6}, 250),
        (300, {"truncate_prompt": True}, 128),
        (250, {"truncate_prompt": True}, 250),
        (30, {"truncate_prompt_tokens": 9, "max_tokens": 1}, 9),
    ],
)
def test_truncation_keeps_the_end_and_says_so(engine, length, options, kept):
    prompt = tuple(2 + i % 256 for i in range(length))
    result = engine.submit(prompt, return_token_ids=True, **options).result()
    assert (result.prompt_token_ids, result.truncated_tokens) == (prompt[-kept:], length - kept)


def test_an_empty_prompt_starts_from_bos(engine):
    assert prompt_of(engine, "") == prompt_of(engine, []) == (BOS,)


@pytest.mark.parametrize(
    ("more", "options", "text"),
    [
        ([], {"chat_template_kwargs": {"greeting": "Ho!"}}, "Ho!user: Hi\nassistant:"),
        ([], {"tools": [{"type": "function", "function": {"name": "add"}}]}, "add;user: Hi\nassistant:"),
        ([], {"add_generation_prompt": False}, "user: Hi\n"),
        ([{"role": "assistant", "content": "Well"}], {"continue_final_message": True}, "user: Hi\nassistant: Well"),
        (
            [{"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"city": "Rome"}'}}]}],
            {},
            "user: Hi\nRomeassistant: \nassistant:",
        ),
    ],
)
def test_chat_options_reach_the_template(engine, more, options, text):
    assert prompt_of(engine, HI + more, **options) == (BOS, *ids(text))


def test_a_job_cannot_bring_its_own_template(engine):
    with pytest.raises(RequestError, match="cannot set chat_template"):
        engine.submit(HI, chat_template_kwargs={"chat_template": "{{ 1 }}"})


@pytest.mark.parametrize(
    ("prompt", "output", "reasoning", "answer"),
    [
        ("a", "\n<think>\nhm, é</think>\n\nYes </think>", "hm, é", "Yes </think>"),
        ("a<think>\n", "hm</think>Yes", "hm", "Yes"),
        ("a<think></think>", " Yes <think>", "", " Yes <think>"),
        ("a", "<think>cut off", "cut off", ""),
        ("a", "<thing>", "", "<thing>"),
        ("a", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>No", "hm", "No"),
    ],
)
def test_reasoning_is_split_from_the_answer(engine, prompt, output, reasoning, answer):
    tokenizer = engine._tokenizer
    parser = ReasoningParser(Detokenizer(tokenizer.vocabulary, ids(prompt)), tokenizer.verbatim, ids(prompt))
    assert ("".join(map(parser.add, ids(output))), parser.reasoning) == (answer, reasoning)


def test_stop_strings_pass_over_reasoning_and_an_unfinished_marker_is_text(engine):
    options = {"split_reasoning": True, "stop": "."}
    (choice,) = handed_back(engine, "a", options, so_far=tuple(ids("<think>a.b</think>c.d"))[:-1]).choices
    assert (choice.reasoning, choice.text) == ("a.b", "c")
    assert says(engine, "<thi", **options).text == "<thi"


def test_a_tokenizer_that_llguidance_cannot_read_fails_only_constrained_jobs(tmp_path):
    model, odd = save_tiny(tmp_path), byte_tokenizer()
    odd.backend_tokenizer.decoder = decoders.BPEDecoder()
    odd.save_pretrained(model)
    with Engine(model, in_process=True) as engine:
        with pytest.raises(RequestError, match="llguidance can read"):
            engine.submit("a", choice=["b"])
        assert engine.submit("a", max_tokens=1).result().usage.completion_tokens == 1
