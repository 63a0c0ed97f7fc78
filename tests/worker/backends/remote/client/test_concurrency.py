"""The controller on simulated servers. The reference is a plain client that has been told the right concurrency."""

import pytest

from tests.worker.backends.remote.client.simulation import Model, Simulation, plain_client


def small_server(**changes):
    return Model(slots=8, half_speed_at=4, token_s=0.01, **changes)


@pytest.mark.parametrize(
    ("model", "most_in_flight"),
    [
        (small_server(), 100),
        (Model(slots=64, half_speed_at=8, token_s=0.01, prefills_per_s=20), 300),
        (Model(slots=256, half_speed_at=20, prefills_per_s=15), 600),
        (Model(slots=2048, half_speed_at=700, token_s=0.015, tokens=1500, prefills_per_s=500), 3500),
    ],
    ids=["8 slots", "64 slots", "batches on a CPU", "batches on a GPU"],
)
def test_a_run_of_half_a_minute_loses_little_to_the_ramp_and_floods_no_server(model, most_in_flight):
    ours = Simulation(model, streams_promptly=True).run(30)
    assert ours.tokens_per_s > 0.98 * plain_client(model, 2 * model.slots).run(30).tokens_per_s
    assert ours.most_in_flight < most_in_flight


def test_a_server_with_room_for_thousands_of_long_answers_gets_them_within_seconds():
    assert Simulation(Model(tokens=3000), streams_promptly=True).run(4).most_in_flight > 2000


@pytest.mark.parametrize("spread", [0, 1])
def test_a_server_that_is_silent_for_ten_seconds_and_then_answers_whole_is_filled_and_kept_full(spread):
    simulation = Simulation(Model(tokens=500, spread=spread, answers_whole=True), most=2000)
    assert simulation.run(25).most_in_flight > 1950
    assert simulation.run(200).tokens_per_s > 0.95 * 2000 * 50


def test_a_silent_server_gets_as_many_requests_as_the_operator_allows_and_otherwise_few():
    model = Model(silence_s=60, spread=0)
    assert Simulation(model, most=2000, is_cap_given=True).run(7).most_in_flight == 2000
    assert Simulation(model).run(30).most_in_flight == 256


def test_a_high_cap_does_not_flood_a_small_server():
    assert Simulation(small_server(), most=2000, is_cap_given=True, streams_promptly=True).run(60).most_in_flight < 120


def test_a_small_server_that_answers_whole_is_not_flooded_in_the_long_run():
    period = Simulation(Model(slots=8, answers_whole=True)).run(1200)
    assert period.tokens_per_s > 0.95 * 8 * 50
    assert period.most_in_flight < 250


def test_the_limit_stops_rising_on_a_server_that_takes_everything_and_gets_no_faster():
    simulation = Simulation(Model(half_speed_at=8))
    assert simulation.run(50).most_in_flight < 550
    assert simulation.run(600).most_in_flight < 1100


def test_a_probe_finds_that_such_a_server_has_grown():
    model = Model(half_speed_at=8)
    simulation = Simulation(model)
    simulation.run(20)
    model.half_speed_at = 5000
    assert simulation.run(70).most_in_flight > 3000


def test_the_limit_recovers_when_the_answers_become_much_slower():
    model = Model(slots=300, tokens=50, answers_whole=True)
    simulation = Simulation(model)
    simulation.run(10)
    model.tokens = 400
    simulation.run(180)
    assert simulation.run(60).tokens_per_s > 0.9 * 300 * 50


@pytest.mark.parametrize(("streams_promptly", "most_in_flight"), [(True, 4 * 100), (False, 4 * 250)])
def test_workers_that_share_a_small_server_neither_outbid_nor_starve_each_other(streams_promptly, most_in_flight):
    """Each may have as many requests in flight as the tests above allow a worker that is alone."""
    simulation = Simulation(small_server(), joins_at=(0, 20, 40, 60), streams_promptly=streams_promptly)
    simulation.run(300)
    period = simulation.run(600)
    assert period.most_in_flight < most_in_flight
    assert min(period.shares) > 0.05


def test_a_server_that_refuses_more_than_some_requests_is_kept_full_and_rarely_has_to_refuse():
    model = Model(refuses_above=40, tokens=20)
    simulation = Simulation(model)
    assert simulation.run(60).tokens_per_s > 0.95 * plain_client(model, 40).run(60).tokens_per_s
    assert simulation.workers[0].refusals < 400
    model.refuses_above = 1000
    assert simulation.run(10).most_in_flight > 900
