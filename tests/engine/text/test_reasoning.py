"""Splitting reasoning from the answer: gpt-oss's channels, and prompts that have begun the reasoning."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.text.outputs import HARMONY_TOKENS, choice_of, ids, spelled, tokenizer_with

QUESTION = "<|start|>user<|message|>Is <think> a tag?<|end|><|start|>assistant"
NEXT = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
COMMENTARY = "<|channel|>commentary<|message|>"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"


@pytest.fixture(scope="module")
def with_tokens(tmp_path_factory):
    special = [*HARMONY_TOKENS, "<|turn|>", "[THINK]", "[/THINK]"]
    return tokenizer_with(tmp_path_factory.mktemp("with"), special, ["<think>", "</think>"])


@pytest.fixture(scope="module")
def without_tokens(tmp_path_factory):
    return tokenizer_with(tmp_path_factory.mktemp("without"))


@pytest.fixture(params=["with_tokens", "without_tokens"], scope="module")
def tokenizer(request):
    return request.getfixturevalue(request.param)


def split(tokenizer, output, prompt, **options):
    choice = choice_of(tokenizer, output, prompt, split_reasoning=True, **options)
    return choice.reasoning, choice.text


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize(
    ("output", "reasoning", "text"),
    [
        (f"{ANALYSIS}hm{NEXT}{FINAL}Yes</s>", "hm", "Yes"),
        (f"{FINAL}Yes <", "", "Yes <"),
        (f"{ANALYSIS}hm{NEXT}<|channel|>final <|constrain|>json<|message|>[1]", "hm", "[1]"),
        (f"{ANALYSIS}hm{NEXT}<|channel|>final json<|message|>[1]", "hm", "[1]"),
        (f"{ANALYSIS}one<|end|>\n<|start|>assistant{ANALYSIS}two{NEXT}{FINAL}Yes<|end|>", "one\n\ntwo", "Yes"),
        (f"{ANALYSIS}a{NEXT}{COMMENTARY}Plan.{NEXT}{ANALYSIS}b{NEXT}{FINAL}Yes", "a\n\nb", "Plan.\n\nYes"),
        (f"{ANALYSIS}hm{NEXT}{COMMENTARY}Plan.{NEXT}{CALL}[1]</s>", "hm", "Plan.\n\nto=functions.add\n[1]"),
        (" to=functions.add<|channel|>commentary json<|message|>[1]", "", "to=functions.add\n[1]"),
        ("<|channel|>commentary to=functions.add<|constrain|>json<|message|>[1]", "", "to=functions.add\n[1]"),
        ("<|channel|>analysis to=python code<|message|>1 + 1", "", "to=python\n1 + 1"),
        (f"{ANALYSIS}cut <|e", "cut <|e", ""),
        (f"{ANALYSIS}hm{NEXT}<|channel|>fi", "hm", ""),
        ("<|channel|>anal", "", ""),
        (f"{ANALYSIS}hm{FINAL}Yes", "hm", "Yes"),
        (f"{ANALYSIS}hm{NEXT}<|channel|>final It is four.", "hm", "It is four."),
        (f"{ANALYSIS}hm<|end|>Yes</s>", "hm", "Yes"),
        ("tomorrow", "", "tomorrow"),
    ],
)
def test_each_message_goes_where_its_channel_says(tokenizer, output, reasoning, text, skips):
    assert split(tokenizer, output, QUESTION, skip_special_tokens=skips) == (reasoning, text)


def test_a_constrained_answer_is_the_final_channel_alone(tokenizer):
    output = f"{ANALYSIS}hm{NEXT}{COMMENTARY}Plan.{NEXT}{CALL}[1]{NEXT}{FINAL}"
    tokens = ids(tokenizer, output) + spelled(tokenizer, " <|end|>")
    reasoning = "hm\n\nPlan.\n\nto=functions.add\n[1]"
    assert split(tokenizer, tokens, QUESTION, regex=".*") == (reasoning, " <|end|>")


def test_a_marker_that_the_model_only_spells_out_is_text(with_tokens):
    tokens = ids(with_tokens, FINAL) + spelled(with_tokens, f"Write {NEXT}{ANALYSIS}.")
    assert split(with_tokens, tokens, QUESTION) == ("", f"Write {NEXT}{ANALYSIS}.")


def test_stop_strings_act_on_the_answer_and_the_markers(with_tokens):
    output = f"{ANALYSIS}a.b{NEXT}{FINAL}c.d<|turn|>e"
    assert split(with_tokens, output, QUESTION, stop=[".", "final", "assistant"]) == ("a.b", "c")
    assert split(with_tokens, output, QUESTION, stop="<|turn|>") == ("a.b", "c.d")
    assert split(with_tokens, output, QUESTION, stop="<|end|>") == ("a.b", "")


@pytest.mark.parametrize(
    ("prompt", "output", "reasoning", "text"),
    [
        ("<think>Let me", " see</think>\nYes", "see", "Yes"),
        pytest.param("<think>" + "long " * 2000, "so</think>Yes", "so", "Yes", id="long"),
        ("[THINK]Is <think> a", " tag?[/THINK]Yes", "tag?", "Yes"),
        ("<think>a</think><think>b", "c", "c", ""),
        ("<think>a</th", "ink>Yes", "", "Yes"),
        ("<think>1 <", " 2</think>Yes", "2", "Yes"),
        ("<think>a</think>It", " is", "", " is"),
        ("user: What is <think>?\nassistant:", " A tag", "", " A tag"),
        (f"user: What is {ANALYSIS}?\nassistant:", " A tag", "", " A tag"),
        ("user: What is </think>?\nassistant:<think>It", " is</think>A tag", "is", "A tag"),
        ("Is <think> a tag?</s>Answer:", " Yes", "", " Yes"),
        (f"{QUESTION}{ANALYSIS}Let me", f" see{NEXT}{FINAL}Yes", "see", "Yes"),
        (f"{QUESTION}{ANALYSIS}hm{NEXT}{FINAL}It", " is", "", " is"),
        (f"{QUESTION}{ANALYSIS}hm<|end|>", f"<|start|>assistant{FINAL}Yes", "", "Yes"),
        (f"{QUESTION}<|channel|>final", "<|message|>Yes", "", "Yes"),
        (f"{QUESTION}<|channel|>", "analysis<|message|>hm", "hm", ""),
        (f"{QUESTION}{CALL}[1,", " 2]", "", " 2]"),
    ],
)
def test_the_output_goes_on_from_where_the_last_turn_of_the_prompt_ends(tokenizer, prompt, output, reasoning, text):
    assert split(tokenizer, output, prompt) == (reasoning, text)


HEADERS = {
    ANALYSIS: "reasoning",
    COMMENTARY: "text",
    FINAL: "text",
    "<|channel|>final<|constrain|>x<|message|>": "text",
}
CONTENTS = st.text("ab<|é\n", min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(messages=st.lists(st.tuples(st.sampled_from(list(HEADERS)), CONTENTS), min_size=1, max_size=5))
def test_no_message_is_lost(tokenizer, messages):
    output = NEXT.join(header + content for header, content in messages)
    expected = [[content for header, content in messages if HEADERS[header] == part] for part in ("reasoning", "text")]
    assert split(tokenizer, output, QUESTION) == tuple(map("\n\n".join, expected))
