"""Exports of stored jobs, without a worker."""

import json

import pytest
from pyarrow import parquet

from engine.errors import RequestError
from engine.options import parse_options
from engine.prompts import Chat
from engine.results import Choice, Result, Usage
from fleet.protocol.jobs import dump_options, dump_request
from fleet.protocol.results import JobRecord, dump_result, failed_result
from fleet.store.runs import StoredRun
from producer.export import writing
from producer.export.plan import ExportPlan
from tests.producer.export.jobs import job, rows_of

BIG = 2**70
INPUT = f'{{"z": 1.10,  "big": {BIG}, "nul": "\\u0000", "text": "taken"}}'
CHAT = Chat(({"role": "user", "content": "Hi", "id": BIG},))
REQUEST = dump_request(CHAT, dump_options(parse_options({"tools": [{"maximum": BIG}]})), False)
RESULT = dump_result(Result((Choice(0, "a\u2028b", "stop"), Choice(1, "cut", "length")), Usage(2, 3, 5)))


@pytest.fixture
def export(tmp_path, store_pages):
    """Return a function that exports a run of three jobs, which the store gives in two pages."""
    records = [JobRecord(number, f'"{number}"', 7, INPUT, RESULT, REQUEST) for number in (1, 2, 3)]
    store_pages(records[:2], records[2:])

    def export(name, format=None, per_choice=False, on_progress=None):
        plan = ExportPlan.from_arguments(str(tmp_path / name), format, (), (), per_choice, None)
        return writing.write_export(None, StoredRun(1, "run", "model", len(records)), plan, on_progress)

    return export


def lines_of(exported):
    (path,) = exported.files
    return path.read_text().splitlines()


@pytest.mark.parametrize("per_choice", [False, True])
def test_the_input_comes_back_exactly_as_it_was_written(export, per_choice):
    count = 6 if per_choice else 3
    lines = lines_of(export("out.jsonl", per_choice=per_choice))
    assert [line.endswith(f',"input":{INPUT}}}') for line in lines] == [True] * count
    table = parquet.read_table(export("out.parquet", per_choice=per_choice).files[0])
    assert table["input"].to_pylist() == [INPUT] * count


def test_a_choices_row_has_the_inputs_columns_whose_names_are_free(export):
    row = json.loads(lines_of(export("out.jsonl", per_choice=True))[0])
    assert (row["z"], row["big"], row["nul"], row["text"]) == (1.1, BIG, "\0", "a\u2028b")


def test_sft_keeps_any_value_in_messages_and_tools(export):
    exported = export("out.jsonl", "sft")
    assert (exported.rows, exported.left_out) == (3, 3)
    assert json.loads(lines_of(exported)[0]) == {
        "messages": [*CHAT.messages, {"role": "assistant", "content": "a\u2028b"}],
        "tools": [{"maximum": BIG}],
        "custom_id": "1",
        "index": 0,
        "warnings": [],
    }


def test_progress_is_reported_in_jobs_and_nothing_is_printed(export, capsys):
    reports = []
    export("out.jsonl", per_choice=True, on_progress=reports.append)
    assert reports == [2, 3]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("format", ["jsonl", "parquet", "sft", "openai"])
def test_a_job_that_failed_because_its_request_is_unreadable_can_be_exported(export_jobs, format):
    failure = dump_result(failed_result(RequestError("it cannot be read", "unreadable_job")))
    unreadable = job()._replace(request_json='{"messages": [', outcome_json=failure)
    name = "out.parquet" if format == "parquet" else "out.jsonl"
    exported = export_jobs([unreadable, job()], name, format, with_prompt=format in ("jsonl", "parquet"))
    assert exported.rows == (1 if format == "sft" else 2)
    if format == "openai":
        assert rows_of(exported)[0]["response"]["status_code"] == 500


def test_reused_from_is_this_runs_and_never_the_inputs(export_jobs):
    jobs = [job(input_json='{"reused_from": "older"}'), job()]
    jobs[1] = jobs[1]._replace(outcome_json=json.dumps(json.loads(jobs[1].outcome_json) | {"reused_from": "first"}))
    for arguments in ({}, {"per_choice": True}, {"name": "out.parquet"}):
        assert [row.get("reused_from") for row in rows_of(export_jobs(jobs, **arguments))] == [None, "first"]
