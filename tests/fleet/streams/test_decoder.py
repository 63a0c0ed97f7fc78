import random
from itertools import pairwise

import pytest

from benchmarks.faults import joined
from engine.results import Choice, Delta, Result, TokenDelta
from fleet.protocol.results import JobRecord, dump_result
from fleet.streams.decoder import Decoder
from fleet.streams.frames import JobStream


def attempt(number, texts, rng):
    source, events = JobStream("run", "job", 1, number), []
    for index, text in enumerate(texts):
        cuts = sorted({0, len(text), *(rng.randint(0, len(text)) for _ in range(4))})
        events += [source.delta(Delta(index, a, text[a:b])) for a, b in pairwise(cuts)]
    return source, events


@pytest.mark.parametrize("seed", range(200))
def test_lost_repeated_and_stale_events_still_give_the_stored_text(seed):
    rng = random.Random(seed)
    texts = ["the Nile 🌍 flows north", rng.choice(["", "the Amazon"])]
    last = rng.choice([1, 2])
    outcome = Result(
        status="succeeded", choices=tuple(Choice(i, text, "stop") for i, text in enumerate(texts)), attempt=last
    )
    _, stale = attempt(1, ["another text that a frozen worker wrote"] * (2 if last == 2 else 0), rng)
    source, fresh = attempt(last, texts, rng)
    cut, loss = rng.randint(0, len(stale)), rng.choice([0, 0.3])
    sent = [*stale[:cut], *fresh[:3], *stale[cut:], *fresh[3:], source.done(outcome)]
    decoder, given = Decoder("run", 1), []
    for event in (event for event in sent if rng.random() >= loss for _ in range(rng.choice([1, 1, 2]))):
        if decoder.accept_delta(event) if event["type"] == "delta" else decoder.accept_done(event):
            given.append(event)
    given += decoder.complete(JobRecord(1, '"job"', 0, "{}", dump_result(outcome)))
    assert [joined(given).get(("job", index), "") for index in (0, 1)] == texts
    assert [event["type"] for event in given].index("done") == len(given) - 1


def test_a_lost_delta_without_text_still_gives_its_tokens():
    outcome = Result(status="succeeded", choices=(Choice(0, "ab", "stop", (5, 6, 1)),), attempt=1)
    source, decoder = JobStream("run", "job", 1, 1), Decoder("run", 1)
    assert decoder.accept_delta(source.delta(TokenDelta.of(Delta(0, 0, "ab"), 0, (5, 6))))
    assert not decoder.accept_done(source.done(outcome))
    rest, _ = decoder.complete(JobRecord(1, '"job"', 0, "{}", dump_result(outcome)))
    assert (rest["offset"], rest["text"], rest["token_offset"], rest["token_ids"]) == (2, "", 2, (1,))
