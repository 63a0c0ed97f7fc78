import random

from worker.backends.remote.client.faults import FailedTryError
from worker.backends.remote.client.flight import Flight
from worker.backends.remote.client.outage import Outage
from worker.backends.remote.client.retries import Retries, Witnesses
from worker.backends.remote.client.stalls import StallWatch

HOURS_S = 4 * 3600


def fail_for_hours(fault, answered, failed=0):
    """Fail one call again and again, with these outcomes of others between its tries. Return it, and when it ended."""
    witnesses = Witnesses()
    retries = Retries(witnesses)
    now = 0
    while now < HOURS_S and not retries.is_hopeless:
        now += retries.note_failure(now, fault)
        witnesses.answered += answered
        witnesses.failed += failed
    return retries, now


def test_a_row_on_which_alone_the_server_fails_ends_after_many_minutes_and_dozens_of_tries():
    retries, seconds = fail_for_hours(FailedTryError("server", ""), answered=1)
    assert retries.is_hopeless
    assert retries.failures > 36
    assert 600 < seconds < 900


def test_no_row_ends_in_an_outage_on_a_mostly_broken_server_or_under_a_rate_limit():
    assert not fail_for_hours(FailedTryError("server", ""), answered=0)[0].is_hopeless
    assert not fail_for_hours(FailedTryError("server", ""), answered=1, failed=9)[0].is_hopeless
    assert not fail_for_hours(FailedTryError("rate_limit", ""), answered=5)[0].is_hopeless


def test_an_answer_that_is_always_cut_fails_no_row_but_is_rarely_asked_for():
    retries, _ = fail_for_hours(FailedTryError("connection", "", had_output=True), answered=5)
    assert not retries.is_hopeless
    assert retries.failures < 60


def test_an_outage_lets_few_requests_go_but_one_every_few_seconds():
    random.seed(0)
    outage = Outage()
    sent_at = []
    for tick in range(6000):
        while outage.allows(tick / 10):
            outage.note_sent(tick / 10)
            outage.note_failure(tick / 10, lasted_s=0)
            sent_at.append(tick / 10)
    assert len(sent_at) < 300
    assert max(later - earlier for earlier, later in zip(sent_at, [*sent_at[1:], 600], strict=True)) < 3.2


def test_an_outage_ends_when_a_request_no_longer_fails_even_if_the_model_is_silent():
    outage = Outage()
    for _ in range(4):
        outage.note_failure(0, lasted_s=0)
    outage.note_sent(1)
    assert not outage.allows(1.01)
    assert outage.allows(4)
    assert not outage.is_on


def test_a_request_is_not_cut_while_earlier_ones_are_being_served():
    watch = StallWatch()
    cut = []
    served = watch.watch(Flight(0), 10, lambda: cut.append("served"))
    watch.watch(Flight(1), 10, lambda: cut.append("queued"))
    later = watch.watch(Flight(2), 10, lambda: cut.append("later"))
    served.heard_at = 100
    served.flight.has_ended = True
    watch.cut_stalled(101)
    watch.cut_stalled(109)
    assert cut == []
    later.heard_at = 110
    watch.cut_stalled(111)
    watch.cut_stalled(112)
    assert cut == ["queued"]
