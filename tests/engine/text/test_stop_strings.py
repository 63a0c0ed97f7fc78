import random

import pytest

from engine.text.stop_strings import StopFilter


def test_only_what_may_become_a_stop_string_is_held_back():
    stops = StopFilter(("END",))
    assert [stops.add(text) for text in ("an E", "N", "ding E", "NDs")] == ["an ", "", "ENding ", ""]
    assert stops.stopped


@pytest.mark.parametrize("seed", range(100))
def test_text_ends_before_the_first_stop_string_however_it_is_cut(seed):
    rng = random.Random(seed)
    words = tuple("".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2))
    stops, seen, given = StopFilter(words), "", ""
    while len(seen) < 40 and not stops.stopped:
        text = "".join(rng.choices("abc", k=rng.randint(0, 4)))
        seen, given = seen + text, given + stops.add(text)
    found = [seen.index(word) for word in words if word in seen]
    assert stops.stopped == bool(found)
    assert given + stops.held == seen[: min(found, default=len(seen))]
