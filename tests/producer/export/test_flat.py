"""`flat` has a row for each choice, with the input's columns as they were."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from engine.results import Choice
from tests.producer.export.jobs import JSON_ANSWER, answers, job, rows_of

NAMES = ["out.jsonl", "out.parquet"]


@pytest.mark.parametrize("name", NAMES)
def test_a_row_has_the_inputs_columns_and_then_the_choices(export_jobs, caplog, name):
    row = '{"instruction": "Add.", "input": "1, 2", "seen_prompt": "x"}'
    jobs = [answers("3", "4...", input_json=row), job(input_json=row, status="queued", choices=())]
    rows = rows_of(export_jobs(jobs, name, "flat"))
    assert list(rows[0]) == ["instruction", "input", "seen_prompt", "text", "finish_reason", "status"]
    assert [tuple(row.values()) for row in rows] == [
        ("Add.", "1, 2", "x", "3", "stop", "succeeded"),
        ("Add.", "1, 2", "x", "4...", "length", "succeeded"),
        ("Add.", "1, 2", "x", None, None, "queued"),
    ]
    assert caplog.messages == []


@pytest.mark.parametrize("name", NAMES)
def test_no_column_of_the_input_is_lost_to_one_of_the_same_name(export_jobs, caplog, name):
    jobs = [job(input_json='{"text": "A page.", "status": 1, "input_status": 2, "parsed": 3}')]
    own = {"finish_reason": "stop", "status": "succeeded", "input_input_status": 1, "input_status": 2, "parsed": 3}
    assert rows_of(export_jobs(jobs, name, "flat")) == [{"input_text": "A page.", "text": "The Nile.", **own}]
    assert "'text' is exported as 'input_text'" in caplog.messages[0] and "--text-column" in caplog.messages[0]
    exported = export_jobs(jobs, name, "flat", text_column="river")
    assert rows_of(exported) == [{"text": "A page.", "river": "The Nile.", **own}]


def test_jsonl_has_the_inputs_numbers_as_they_were_written(export_jobs):
    exported = export_jobs([job(input_json=f'{{"a": 1.10, "b": [{2**70}, 1e999]}}')], format="flat")
    assert exported.files[0].read_text().startswith(f'{{"a":1.10,"b":[{2**70},1e999],')


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["007", "2025-01-31"], pa.string()),
        (["2025-01-31", None], pa.string()),
        ([None, -(2**63), 2**63 - 1], pa.int64()),
        ([1, 2.5], pa.float64()),
        ([True, None], pa.bool_()),
        ([None, None], pa.null()),
        ([[], [1], None], pa.list_(pa.int64())),
        ([{"a": None, "b": ["x"]}, {"b": [], "a": 1}], pa.struct({"a": pa.int64(), "b": pa.list_(pa.string())})),
    ],
    ids=str,
)
def test_every_shard_has_the_type_that_fits_all_rows(export_jobs, caplog, values, kind):
    jobs = [job(input_json=json.dumps({"x": value})) for value in values]
    exported = export_jobs(jobs, "out.parquet", "flat", shard_rows=1)
    assert [parquet.read_schema(path).field("x").type for path in exported.files] == [kind] * len(values)
    assert [row["x"] for row in rows_of(exported)] == values
    assert caplog.messages == []


@pytest.mark.parametrize(
    "values", [[5, "5"], [True, 1], [{"a": 1}, {"b": 2}], [{}], [1, 2**63], [0.5, 2**53 + 1]], ids=str
)
def test_values_that_fit_no_type_become_json_text_with_a_warning(export_jobs, caplog, values):
    exported = export_jobs([job(input_json=json.dumps({"x": value})) for value in values], "out.parquet", "flat")
    assert [row["x"] for row in rows_of(exported)] == [json.dumps(value).replace(" ", "") for value in values]
    assert "JSON text in 'x'" in caplog.text


def test_a_deep_value_and_a_line_that_was_no_object_can_be_read_back(export_jobs):
    jobs = [job(input_json='"not JSON"'), job(input_json='{"x": ' + "[" * 150 + "]" * 150 + "}")]
    assert [row["x"] is None for row in rows_of(export_jobs(jobs, "out.parquet", "flat"))] == [True, False]


@pytest.mark.parametrize(
    "arguments", [{"format": "flat"}, {"format": "flat", "name": "out.parquet"}, {"per_choice": True}], ids=str
)
def test_only_a_complete_constrained_answer_is_parsed(export_jobs, arguments):
    jobs = [answers('{\n"score": 4}', '{"sco...', '{"score"', options=JSON_ANSWER), answers('{"other": 1}')]
    rows = rows_of(export_jobs(jobs, **arguments))
    assert [row.get("parsed") for row in rows] == [{"score": 4}, None, None, None]


def test_a_jobs_row_has_its_first_choices_parsed(export_jobs):
    jobs = [answers('{"a": 1}', '{"a": 2}', options=JSON_ANSWER), job()]
    assert [row.get("parsed", "absent") for row in rows_of(export_jobs(jobs))] == [{"a": 1}, "absent"]
    assert [row["parsed"] for row in rows_of(export_jobs(jobs, "out.parquet"))] == ['{"a":1}', None]


@pytest.mark.parametrize("name", NAMES)
def test_reasoning_is_not_lost(export_jobs, name):
    thinking = job(options={"split_reasoning": True}, choices=(Choice(0, "a", "stop", reasoning="Hm."),))
    assert [row["reasoning"] for row in rows_of(export_jobs([job(), thinking], name, "flat"))] == [None, "Hm."]
