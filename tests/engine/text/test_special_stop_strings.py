"""Stop strings that are, or contain, special tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.text.outputs import choice_of, ids, spelled, tokenizer_with


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tokenizer_with(tmp_path_factory.mktemp("tokenizer"), ["<|x|>", "<|y|>"], ["<think>", "</think>"])


@pytest.mark.parametrize("split_reasoning", [False, True])
@pytest.mark.parametrize(
    ("stop", "before", "after"),
    [
        ("<|x|>", "one", "two"),
        ("<|x|>", "", "two"),
        ("<|x|>", " [", "two"),
        ("\n<|x|>", "a\nb", "c"),
        ("<|x|>user", "a use", ": hi"),
        ("é<|x|><|y|>!", "éé", "?"),
        ("<s>", "a", "b"),
    ],
)
def test_a_special_token_stops_whether_or_not_it_is_shown(tokenizer, stop, before, after, split_reasoning):
    visible_stop = tokenizer.vocabulary.decode(list(ids(tokenizer, stop)))
    for skips, includes, text in [
        (True, False, before),
        (False, False, before),
        (True, True, before + visible_stop),
        (False, True, before + stop),
    ]:
        options = {"skip_special_tokens": skips, "include_stop_str_in_output": includes}
        choice = choice_of(tokenizer, before + stop + after, stop=stop, split_reasoning=split_reasoning, **options)
        assert (choice.text, choice.finish_reason) == (text, "stop")
        assert choice.token_ids == ids(tokenizer, before + stop)


@pytest.mark.parametrize(
    ("stop", "output", "text", "reason"),
    [
        (["x", "|", "<|"], "a<|x|>b", "ab", "length"),
        ("<|x|>user", "a<|x|>us", "aus", "length"),
        ("<|x|>user", "a<|y|>user", "auser", "length"),
        ("a<|x|>b", "ab a<|x|><|x|>b", "ab ab", "length"),
        (["ab", "<|x|>c"], "-a<|x|>b", "-", "stop"),
        ("a<|x|>", "-a<|y|><|x|>b", "-", "stop"),
        ("\n</s>", "a\n</s>", "a", "stop"),
    ],
)
def test_a_stop_string_sees_only_the_skipped_tokens_that_it_contains(tokenizer, stop, output, text, reason):
    choice = choice_of(tokenizer, output, stop=stop)
    assert (choice.text, choice.finish_reason) == (text, reason)


def test_a_special_token_that_is_spelled_out_stops_too(tokenizer):
    assert choice_of(tokenizer, spelled(tokenizer, "a<|x|>b"), stop="<|x|>").text == "a"


def test_an_ignored_eos_token_can_be_a_stop_string(tokenizer):
    assert choice_of(tokenizer, "a</s>b", stop="</s>", ignore_eos=True).text == "a"


def test_a_special_token_does_not_stop_before_min_tokens(tokenizer):
    output = "a<|x|>b<|x|>c"
    texts = [choice_of(tokenizer, output, stop="<|x|>", min_tokens=n).text for n in (1, 2, 3, 4)]
    assert texts == ["a", "ab", "ab", "abc"]


def test_reasoning_is_passed_over_but_its_marker_is_not(tokenizer):
    output = "<think>a<|x|>b</think>c<|x|>d"
    choices = [choice_of(tokenizer, output, stop=stop, split_reasoning=True) for stop in ("<|x|>", "</think>")]
    assert [(choice.reasoning, choice.text, choice.finish_reason) for choice in choices] == [
        ("a<|x|>b", "c", "stop"),
        ("a<|x|>b", "", "stop"),
    ]


def test_text_that_was_held_as_a_possible_marker_is_searched_too(tokenizer):
    choice = choice_of(tokenizer, "<thi", stop="h", split_reasoning=True)
    assert (choice.text, choice.finish_reason) == ("<t", "stop")


PIECES = st.sampled_from(["a", "b", "<|x|>"])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(output=st.lists(PIECES, min_size=1, max_size=16), stop=st.lists(PIECES, max_size=3), place=st.integers(0, 3))
def test_skipping_does_not_change_where_a_choice_stops(tokenizer, output, stop, place):
    stop_string = "".join([*stop[:place], "<|x|>", *stop[place:]])
    before, found, _ = "".join(output).partition(stop_string)
    choice = choice_of(tokenizer, "".join(output), stop=stop_string)
    assert (choice.text, choice.token_ids) == (before.replace("<|x|>", ""), ids(tokenizer, before + found))
