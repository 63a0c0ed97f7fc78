"""The parsers of a model's output give the same result wherever its tokens happen to end."""

from hypothesis import given
from hypothesis import strategies as st

from engine.core.messages import Prefill
from engine.text import harmony
from engine.text.reasoning_splitter import ReasoningSplitter
from engine.text.stop_strings import StopFilter
from tests.fuzzing import fuzz, texts_of

BLOCK_PIECES = ("<think>", "</think>", "[THINK]", "[/THINK]", "<", "</", "think>", "a", " ", "\n")
HARMONY_PIECES = (*harmony.MARKERS, "assistant", "analysis", "final", " to=", "f", " ", "<", "word ")


def split(prefill, tokens, is_constrained):
    splitter = ReasoningSplitter(prefill, is_constrained)
    answer = "".join(map(splitter.add, tokens)) + splitter.flush()
    return splitter.reasoning, answer


@fuzz
@given(prefill=texts_of(*BLOCK_PIECES, max_size=4), output=texts_of(*BLOCK_PIECES))
def test_a_block_of_reasoning_is_split_alike_whole_and_letter_by_letter(prefill, output):
    prefill = Prefill(prefill, has_harmony_tokens=False)
    assert split(prefill, output, is_constrained=False) == split(prefill, [output], is_constrained=False)


@fuzz
@given(
    prefill=texts_of(*HARMONY_PIECES, max_size=4),
    tokens=st.lists(st.sampled_from(HARMONY_PIECES), max_size=14),
    is_constrained=st.booleans(),
)
def test_broken_harmony_repeats_nothing_and_keeps_a_last_well_formed_message(prefill, tokens, is_constrained):
    opening = [harmony.START, "assistant", harmony.CHANNEL, "analysis", harmony.MESSAGE]
    ending = [harmony.END, harmony.START, "assistant", harmony.CHANNEL, "final", harmony.MESSAGE, "Z"]
    prefill = Prefill("".join(opening) + prefill, has_harmony_tokens=True)
    reasoning, answer = split(prefill, tokens + ending, is_constrained)
    assert answer.endswith("Z")
    assert "Z" not in reasoning
    if not is_constrained:
        assert not any(marker in reasoning + answer for marker in harmony.MARKERS)


@fuzz
@given(
    stops=st.lists(texts_of("a", "b", "🦊", "<s>", max_size=4).filter(bool), min_size=1, max_size=3),
    tokens=st.lists(st.tuples(texts_of("a", "b", "🦊", max_size=3), st.sampled_from(["", "", "<s>", "<t>"]))),
)
def test_a_choice_stops_at_the_first_token_that_completes_a_stop_string(stops, tokens):
    stop_filter = StopFilter(tuple(stops))
    shown = plain = with_special = ""
    for text, skipped in tokens:
        shown += stop_filter.add(text, skipped)
        plain += text
        with_special += text + skipped.replace("<t>", "")
        assert stop_filter.stopped == any(stop in (with_special if "<s>" in stop else plain) for stop in stops)
        if stop_filter.stopped:
            assert plain.startswith(shown)
            return
        assert shown + stop_filter.held == plain
