"""What the commands and the library say of costs and budgets. The tests play the worker, on the real store."""

import json
import logging
import shlex
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from benchmarks.fleets.sandbox import until
from engine.results import Choice, Result, Usage
from fleet.command_line.terminal import as_command
from fleet.commands.overview import Overview
from fleet.money import parse_prices
from fleet.store.commands.budgets import pause_at_budget
from fleet.store.leasing.closing import close_runs
from fleet.store.leasing.lease_update import LeaseUpdate
from fleet.store.leasing.lease_writes import write_updates
from fleet.store.leasing.leases import take_lease
from fleet.store.leasing.tickets import issue_tickets
from fleet.store.workers import Worker, beat
from producer import Client, InputError
from producer.cli import app

PRICES = parse_prices(10_000, 10_000)
"""Each job has 10 tokens, and so costs 0.10."""
ROWS = [{"prompt": letter} for letter in "abcd"]
COMMIT = "a" * 40
AT_BUDGET = (
    "The run r paused itself, because its cost of 0.20 has reached its budget of 0.15."
    " To go on with a higher budget: producer resume r --budget 0.40"
)


@pytest.fixture
def client(fleet, idle, monkeypatch):
    for name, value in idle.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(idle.folder)
    idle.write(ROWS)
    with Client() as client:
        yield client


@pytest.fixture
def producer(client, capsys):
    """Runs a command in this process, checks its exit status, and returns its stdout and its stderr."""

    def run(arguments, status=None):
        assert as_command(app)(shlex.split(arguments), standalone_mode=False) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def work(fleet, idle):
    """Finishes some jobs of the only chunk, hands the others back, and does what a worker does after a write."""

    def work(count, prices=PRICES):
        issue_tickets(fleet.db, "m")
        ((chunk, epoch),) = idle.sql("SELECT id, epoch FROM chunks")
        lease, numbers, _ = take_lease(fleet.db, "w", "m", chunk, epoch)
        result = Result((Choice(0, "x", "stop"),), Usage(4, 6, 10), revision=COMMIT)
        update = LeaseUpdate(lease, dict.fromkeys(numbers[:count], result), [], setup=json.dumps({"revision": COMMIT}))
        write_updates(fleet.db, "w", [update], prices=prices)
        pause_at_budget(fleet.db, "m")
        close_runs(fleet.db, "m")

    return work


@pytest.fixture
def paused(client, producer, work):
    """A run of four jobs that has reached its budget after two."""
    producer("enqueue in.jsonl -m m --name r --budget 0.15")
    work(2)
    return client.run("r")


def serve(db, name, has_prices):
    """Record the heartbeat of a worker that has loaded the model."""
    worker = Worker(name, "m", 1, state="ready", weights=COMMIT, own_weights=COMMIT, setup={}, has_prices=has_prices)
    beat(db, worker)


def refusal(call, *arguments, **keywords):
    with pytest.raises(InputError) as caught:
        call(*arguments, **keywords)
    return caught.value


def test_without_prices_no_table_mentions_cost(client, producer, work):
    client.enqueue(ROWS, "m", name="r")
    work(4, prices=None)
    for command in ("usage", "status", "status r", "wait r"):
        assert not {"cost", "cost:", "budget", "unpriced"} & set(" ".join(producer(command)).lower().split())
    report = json.loads(producer("usage --json").out)
    assert (report["cost"], report["unpriced_tokens"]) == (None, 40)


def test_tokens_without_a_price_are_never_shown_as_free(client, producer, work):
    client.enqueue(ROWS, "m", name="mixed")
    work(3)
    work(1, prices=None)
    client.enqueue(ROWS, "m", name="unpriced")
    work(4, prices=None)

    heading, *lines = producer("usage").out.splitlines()
    assert heading.endswith("COST  UNPRICED TOKENS")
    assert [line.split()[-2:] for line in lines] == [["0.30", "10"], ["-", "40"], ["0.30", "50"]]
    report = json.loads(producer("usage --by day --json").out)
    for sums in (report, *report["rows"]):
        assert (sums["cost"], sums["unpriced_tokens"]) == (0.3, 50)
    assert producer("status").out.splitlines()[1].split()[3:7] == ["24", "0.30", "10", "m"]
    assert "0.30, and 10 tokens without a price" in producer("status mixed").out
    assert "Cost: 0.30, and 10 tokens without a price." in producer("wait mixed").err
    assert json.loads(producer("status mixed --json").out)["usage"]["cost"] == 0.3
    assert [row.cost for row in client.usage()] == [Decimal("0.3"), None]


def test_a_retry_adds_to_the_cost_and_a_reused_result_does_not(client, fleet, work):
    serve(fleet.db, "w", has_prices=True)
    first = client.enqueue(ROWS, "m", name="first")
    work(4)
    first.retry(ids=["1"])
    work(1)
    assert first.status().cost == Decimal("0.5")
    second = client.enqueue([*ROWS, {"prompt": "e"}], "m", name="second", reuse=first, budget=0.1)
    work(1)
    progress = second.status()
    assert (progress.state, progress.cost, progress.unpriced_tokens) == ("done", Decimal("0.1"), 0)


def test_every_way_of_following_a_run_says_that_it_is_out_of_budget(paused, producer, fleet):
    for command in ("status", "status r", "enqueue in.jsonl -m m --name r"):
        assert AT_BUDGET in producer(command).err
    for command in ("wait r", "stream r"):
        assert producer(command, status=1).err.count(AT_BUDGET) == 1
    assert AT_BUDGET in Overview.read(fleet.db).problems()
    error = refusal(list, paused.results())
    assert (error.code, str(error)) == ("budget_reached", AT_BUDGET)
    report = json.loads(producer("status r --json").out)
    assert (report["state"], report["budget"], report["out_of_budget"]) == ("paused", 0.15, True)


def test_a_resume_needs_a_budget_above_the_cost(paused, producer, work):
    for flags in ("", "--budget 0.2"):
        error = refusal(producer, f"resume r {flags}")
        assert error.code == "budget_reached" and "producer resume r --budget 0.40" in str(error)
    paused.pause()
    assert refusal(paused.resume).code == "budget_reached"
    assert paused.status().budget == Decimal("0.15")

    assert "with a budget of 0.25" in producer("resume r --budget 0.25").err
    work(1)
    assert paused.status().is_out_of_budget
    assert "with no budget" in producer("resume r --budget none").err
    work(1)
    assert paused.status().state == "done"
    assert refusal(paused.resume, budget=0.01).code == "run_ended"


def test_a_retry_needs_a_budget_above_the_cost(paused, producer):
    paused.cancel()
    for flags in ("", "--budget 0.2"):
        error = refusal(producer, f"retry r {flags}")
        assert error.code == "budget_reached" and "--budget 0.40" in str(error)
    progress = paused.status()
    assert (progress.state, progress.budget) == ("cancelled", Decimal("0.15"))
    assert paused.retry(budget=1) == 2
    progress = paused.status()
    assert (progress.state, progress.budget) == ("queued", 1)


def test_the_same_enqueue_with_another_budget_takes_effect_and_says_so(paused, producer, caplog):
    caplog.set_level(logging.INFO)

    def enqueue(flags):
        producer(f"enqueue in.jsonl -m m --name r {flags}")
        progress = paused.status()
        return progress.state, progress.budget

    assert enqueue("--budget 5") == ("queued", 5)
    assert "The run r now has a budget of 5.00." in caplog.text
    assert enqueue("") == ("queued", 5)
    assert enqueue("--budget 0.125") == ("paused", 0.125)
    assert enqueue("--budget none") == ("queued", None)
    paused.pause()
    assert enqueue("--budget 7") == ("paused", 7)


def test_generate_leaves_a_run_at_its_budget_to_be_resumed(client, idle, work):
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(client.generate, list("abcd"), "m", budget=0.15)
        until(lambda: idle.sql("SELECT 1 FROM chunks WHERE state = 'queued'"))  # The call has issued its ticket.
        (run,) = client.runs()
        work(2)
        assert refusal(call.result).code == "budget_reached"
    run.resume(budget=1)
    assert run.status().state == "queued"


@pytest.mark.parametrize(
    ("has_prices", "warning"),
    [([True], None), ([False], "will not stop the run r"), ([True, False], "1 worker without prices, such as w1")],
)
def test_a_budget_warns_of_workers_without_prices(client, producer, fleet, caplog, has_prices, warning):
    for number, priced in enumerate(has_prices):
        serve(fleet.db, f"w{number}", priced)
    beat(fleet.db, Worker("of another model", "other", 1))
    calls = [
        lambda: client.enqueue("in.jsonl", "m", name="r", budget=1),
        lambda: producer("enqueue in.jsonl -m m --name r --budget 1"),
        lambda: producer("resume r --budget 2"),
        lambda: producer("status"),
        lambda: producer("status r"),
    ]
    for call in calls:
        caplog.clear()
        call()
        warnings = [message for message in caplog.messages if "--input-price" in message]
        assert [warning in message for message in warnings] == ([True] if warning else [])


def test_a_waiting_call_warns_of_an_unpriced_worker_that_comes_later(client, fleet, work, caplog):
    run = client.enqueue(ROWS, "m", name="r", budget=1)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(run.wait)
        try:
            serve(fleet.db, "w", has_prices=False)
            until(lambda: "will not stop the run r" in caplog.text)
        finally:
            work(4, prices=None)
        assert waiting.result().state == "done"
    client.run("r").status()
    assert "has not counted 40 tokens" in caplog.text
