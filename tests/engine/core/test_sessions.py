"""A session's blocks stay pinned between its jobs, unless other jobs need the room."""

from tests.engine.core.simulation import Simulation, job


def session_job(job_id, prompt, session):
    return job(job_id, prompt, max_tokens=1, caches_partial_block=True, session=session)


def test_a_sessions_blocks_outlast_other_jobs_until_it_is_released():
    simulation = Simulation(blocks=8).run(session_job(1, range(40), "a"))
    simulation.run(*(job(other, [other] * 60, max_tokens=1) for other in (2, 3, 4)))
    simulation.run(session_job(5, range(42), "a"))
    assert simulation.ended[5].cached_tokens == 40
    assert simulation.load.used_blocks == 3
    simulation.scheduler.release_session("a")
    assert simulation.run().load.used_blocks == 0


def test_sessions_pin_at_most_half_of_the_pool_and_the_oldest_gives_way():
    simulation = Simulation(blocks=8).run(session_job(1, [1] * 40, "a")).run(session_job(2, [2] * 20, "b"))
    assert simulation.load.used_blocks == 2


def test_a_job_that_needs_the_whole_pool_unpins_a_session():
    simulation = Simulation(blocks=8).run(session_job(1, range(40), "a")).run(job(2, [2] * 120, max_tokens=1))
    assert simulation.ended[2].cause == "finished"
    assert simulation.load.used_blocks == 0
