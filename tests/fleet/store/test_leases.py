from engine.options import Options
from engine.results import Snapshot, Usage
from fleet.jobs import Request
from fleet.outcomes import Answer, Outcome
from fleet.store.intake import Batch, NewRun, store_run
from fleet.store.leases import Entry, claim, settle
from fleet.store.results import read_records
from fleet.store.runs import mark_finished, read_progress
from fleet.store.tickets import issue_tickets


def new_run(db, name="run", chunks=1, model="m"):
    """Chunks of two jobs."""
    jobs = [(n, n, f'"{n}"', n, "{}", Request("Hi", Options()).dumps()) for n in range(1, 2 * chunks + 1)]
    batch = Batch(jobs, [[n, n + 1] for n in range(1, 2 * chunks, 2)], [])
    return store_run(db, NewRun(name, True, name, model, "{}", 0, None, len(jobs)), [batch])[0]


def take(db, worker="a"):
    (ticket,) = issue_tickets(db, "m", waiting=[])
    return claim(db, worker, "m", ticket.chunk, ticket.epoch)


def entry(lease, texts, remaining, release=False, snapshots=None):
    outcomes = {n: Outcome("succeeded", (Answer(0, text, "stop"),), Usage(3, 5, 8, 1)) for n, text in texts.items()}
    return Entry(lease, outcomes, snapshots or {}, remaining, 0, release)


def lapse(site):
    site.sql("UPDATE chunks SET expires_at = now() - interval '1s' WHERE state <> 'pending'")


def test_a_ticket_is_good_for_one_claim_by_its_own_model(fleet):
    new_run(fleet.db)
    assert issue_tickets(fleet.db, "other") == []
    (ticket,) = issue_tickets(fleet.db, "m")
    assert claim(fleet.db, "a", "other", ticket.chunk, ticket.epoch) is None
    assert claim(fleet.db, "a", "m", ticket.chunk, ticket.epoch - 1) is None
    assert claim(fleet.db, "a", "m", ticket.chunk, ticket.epoch) is not None
    assert claim(fleet.db, "b", "m", ticket.chunk, ticket.epoch) is None


def test_a_repeated_write_counts_once_and_the_first_wins(fleet):
    run = new_run(fleet.db)
    lease, _ = take(fleet.db)
    for text in ("first\0", "second"):
        assert settle(fleet.db, "a", [entry(lease, {1: text}, [2])]) == {lease}
    progress = read_progress(fleet.db, run)
    assert (progress.counts["succeeded"], progress.counts["running"], progress.completion_tokens) == (1, 1, 5)
    done, running = read_records(fleet.db, run)
    assert (done.outcome.choices[0].text, running.outcome.status) == ("first\0", "running")


def test_a_lapsed_lease_goes_to_another_worker_and_late_writes_are_refused(fleet, idle):
    run = new_run(fleet.db)
    old, _ = take(fleet.db)
    settle(fleet.db, "a", [entry(old, {1: "kept"}, [2])])
    assert issue_tickets(fleet.db, "m", waiting=[]) == []
    lapse(idle)
    new, jobs = take(fleet.db, "b")
    assert ([job.number for job in jobs], new.attempt) == ([2], 2)
    assert settle(fleet.db, "a", [entry(old, {2: "late"}, [])]) == set()
    assert mark_finished(fleet.db, [run.id]) == []
    settle(fleet.db, "b", [entry(new, {2: "in time"}, [])])
    assert [record.outcome.choices[0].text for record in read_records(fleet.db, run)] == ["kept", "in time"]
    assert [mark_finished(fleet.db, [run.id]) for _ in range(2)] == [[run], []]


def test_a_hand_back_brings_its_snapshot_to_the_next_owner(fleet, idle):
    new_run(fleet.db)
    lease, _ = take(fleet.db)
    snapshot = Snapshot("r", ((4, 5), ()), 1.5, 0, 0.2)
    settle(fleet.db, "a", [entry(lease, {}, [1, 2], release=True, snapshots={2: snapshot})])
    lease, jobs = take(fleet.db, "b")
    assert [job.snapshot for job in jobs] == [None, snapshot]
    settle(fleet.db, "b", [entry(lease, {1: "x", 2: "y"}, [])])
    assert idle.sql("SELECT (SELECT count(*) FROM snapshots), (SELECT count(*) FROM chunks)") == [(0, 0)]


def test_only_a_ticket_that_is_gone_from_redis_is_issued_again(fleet, idle):
    new_run(fleet.db, chunks=2)
    present, lost = issue_tickets(fleet.db, "m")
    lapse(idle)
    (again,) = issue_tickets(fleet.db, "m", waiting=[(present.chunk, present.epoch)])
    assert (again.chunk, again.epoch) == (lost.chunk, lost.epoch + 1)


def test_the_window_is_bounded_and_shared_among_runs(fleet):
    new_run(fleet.db, "large", chunks=100)
    new_run(fleet.db, "small", chunks=2)
    assert [ticket.run for ticket in issue_tickets(fleet.db, "m")] == ["large", "small"] * 2 + ["large"] * 12
    assert issue_tickets(fleet.db, "m") == []
