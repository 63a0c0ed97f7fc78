"""Which jobs a retry considers."""

from engine.results import Choice, Result, Usage
from fleet.protocol.jobs import dump_request
from fleet.store.intake import EncodedJobs, NewRun, store_run
from fleet.store.job_rows import encode_jobs
from fleet.store.results import JobResult, insert_results
from fleet.store.retry_candidates import RetryFilter
from fleet.store.retrying import open_round


def test_a_finish_reason_is_found_in_any_choice_and_never_in_the_text(fleet):
    choices_of_job = {
        1: (Choice(0, "\0", "stop"), Choice(1, "\\u0000\0", "length")),
        2: (Choice(0, '"finish_reason":"length"', "stop"),),
        3: (Choice(0, "", "length"),),
    }
    jobs = [(number, number, f'"{number}"', 0, "{}", dump_request("Hi", "{}", False)) for number in choices_of_job]
    new_run = NewRun("run", True, "work", "m", "{}", 0, None, len(jobs))
    run = store_run(fleet.db, new_run, [EncodedJobs(encode_jobs(jobs), [], [])], str)[0]
    results = [JobResult(run.id, n, 0, Result(choices, Usage(1, 1, 2))) for n, choices in choices_of_job.items()]
    with fleet.db.transaction() as connection:
        insert_results(connection, "worker", results)
    considered = []

    def redo(job, round_number):
        considered.append((job.number, round_number))
        return job.seed, job.request_json

    assert open_round(fleet.db, run, RetryFilter(finish_reasons=("length",)), redo, "{}", None) == 2
    assert considered == [(1, 1), (3, 1)]
