"""A constraint applies to a reasoning model's answer, and to nothing before it."""

import pytest

from engine import Engine
from tests.engine.text.outputs import HARMONY_TOKENS
from tests.models import EOS, byte_tokenizer, handed_back, save_tiny

TOKENIZER = byte_tokenizer()
TOKENIZER.add_tokens(HARMONY_TOKENS, special_tokens=True)
TOKENIZER.add_tokens(["<think>", ">\ny"])
QUESTION = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
NEXT = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
OPTIONS = {"choice": ["yes"], "split_reasoning": True, "max_tokens": 120}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("reasoner"), vocab_size=len(TOKENIZER))
    TOKENIZER.save_pretrained(folder)
    with Engine(folder, in_process=True, device="cpu", max_model_len=512) as engine:
        yield engine


def ids(text):
    return tuple(TOKENIZER.encode(text, add_special_tokens=False))


@pytest.mark.parametrize(
    ("prompt", "so_far", "reasoning"),
    [
        (QUESTION, f"{ANALYSIS}hm{NEXT}{FINAL}", "hm"),
        (QUESTION, FINAL, ""),
        (QUESTION, "y", ""),
        (QUESTION, f"{ANALYSIS}hm{NEXT}<|channel|>final <|constrain|>json<|message|>", "hm"),
        (QUESTION, f"{ANALYSIS}hm{NEXT}<|channel|>commentary<|message|>Plan.{NEXT}{FINAL}", "hm\n\nPlan."),
        (f"{QUESTION}<|channel|>final", "<|message|>", ""),
        (f"{QUESTION}{FINAL}", "y", ""),
        (f"{QUESTION}{ANALYSIS}Let me", f" see{NEXT}{FINAL}", "see"),
        ("<think>" + "long " * 20, "so</think>", "so"),
        ("a", "<think>so</think>\ny", "so"),
        ("user: <think>?\nassistant:", "y", ""),
    ],
)
def test_the_grammar_begins_with_the_answer(engine, prompt, so_far, reasoning):
    (choice,) = handed_back(engine, ids(prompt), OPTIONS, so_far=ids(so_far)).choices
    assert (choice.reasoning, choice.text, choice.finish_reason) == (reasoning, "yes", "stop")


def test_a_constrained_choice_cannot_end_before_the_final_channel(engine):
    call = ids("<|channel|>commentary to=functions.add<|message|>[1]")
    options = OPTIONS | {"logit_bias": {EOS: 100}, "max_tokens": len(call) + 3}
    (choice,) = handed_back(engine, ids(QUESTION), options, so_far=call).choices
    assert (choice.text, choice.finish_reason) == ("", "length")


def test_a_resumed_choice_stops_at_a_special_token_that_it_had_begun_to_match(engine):
    options = {"stop": "b<|end|><|call|>", "logit_bias": {ids("<|call|>")[0]: 100}, "max_tokens": 9}
    (choice,) = handed_back(engine, "a", options, so_far=ids("ab<|end|>")).choices
    assert (choice.text, choice.finish_reason, len(choice.token_ids)) == ("a", "stop", 4)
