import random

from worker.backends.remote.client.rate_limit import RateLimit


def send_for(limit, seconds, next_amount):
    """Return the time and the amount of each request of a client that always has another."""
    sent = []
    amount = next_amount()
    for tick in range(seconds * 10):
        while limit.allows(tick / 10, amount):
            limit.charge(tick / 10, amount)
            sent.append((tick / 10, amount))
            amount = next_amount()
    return sent


def most_within(sent, seconds):
    return max(sum(amount for at, amount in sent if start <= at < start + seconds) for start, _ in sent)


def test_no_minute_has_more_than_the_cap_and_the_cap_is_used():
    sizes = random.Random(0)
    sent = send_for(RateLimit(50_000), 300, lambda: sizes.randint(1, 2000))
    assert most_within(sent, 60) <= 50_000
    assert sum(amount for _, amount in sent) > 0.95 * 5 * 50_000


def test_requests_are_spread_over_the_minute():
    sent = send_for(RateLimit(300), 120, lambda: 1)
    assert most_within(sent, 1) <= 7
    assert 590 <= len(sent) <= 600


def test_a_request_larger_than_the_cap_goes_and_is_paid_for():
    times = [at for at, _ in send_for(RateLimit(1000), 400, lambda: 3000)]
    assert [round(at) for at in times] == [0, 180, 360]


def test_what_a_request_did_not_use_is_given_back_and_what_it_used_beyond_is_owed():
    limit = RateLimit(1000)
    limit.settle(limit.charge(0, 900), 10)
    assert limit.allows(1, 900)
    limit.settle(limit.charge(1, 10), 900)
    assert not limit.allows(30, 200)
    assert limit.allows(62, 200)


def test_a_large_request_that_was_turned_away_may_be_tried_again_at_once():
    limit = RateLimit(1000)
    limit.settle(limit.charge(0, 3000), 0)
    assert limit.allows(0.1, 3000)
