"""The oracle of the other tests excuses a near tie, and nothing that comes after it."""

import pytest
import torch

from tests.models import VOCAB, Oracle

PROMPT = [5, 9, 77]
LENGTH = 6
TWIN = VOCAB - 1


def continue_greedily(oracle, tokens):
    tokens = list(tokens)
    while len(tokens) < LENGTH:
        tokens.append(int(oracle.logits(PROMPT + tokens)[-1].argmax()))
    return tokens


@pytest.fixture(scope="module")
def oracle(tiny):
    """A model in which TWIN ties with the likeliest first token."""
    oracle = Oracle(tiny)
    likeliest = oracle.logits(PROMPT)[-1].argmax()
    assert likeliest < TWIN
    with torch.no_grad():
        oracle.model.lm_head.weight[TWIN] = oracle.model.lm_head.weight[likeliest] * (1 - 1e-5)
    return oracle


def test_either_side_of_a_near_tie_is_accepted(oracle):
    oracle.check(PROMPT, continue_greedily(oracle, []), LENGTH)
    oracle.check(PROMPT, continue_greedily(oracle, [TWIN]), LENGTH)


def test_a_wrong_token_or_a_wrong_length_after_a_near_tie_is_found(oracle):
    right = continue_greedily(oracle, [TWIN])
    unlikeliest = int(oracle.logits(PROMPT + right[:-1])[-1].argmin())
    for wrong in ([*right[:-1], unlikeliest], right[:-1], [*right, 7]):
        with pytest.raises(AssertionError):
            oracle.check(PROMPT, wrong, LENGTH)
