"""Datasets, DataFrames and results are read as rows. `test_containers.py` compares their jobs with those of JSONL."""

import datetime

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from engine.results import Choice, Usage
from producer import InputError, Result
from tests.producer.intake.checking import check

ROWS = [{"prompt": "a", "count": 1, "day": datetime.date(2020, 1, 2)}]
SCHEMA = pa.schema({"prompt": pa.string(), "count": pa.int8(), "day": pa.date32()})
TABLE = pa.Table.from_pylist(ROWS, SCHEMA)


def types_of(rows):
    schema = check(rows).schema
    return schema and pa.ipc.read_schema(pa.py_buffer(schema)).types[1:]


@pytest.mark.parametrize(
    "rows", [TABLE, TABLE.to_pandas(), datasets.Dataset(TABLE), datasets.Dataset(TABLE).with_format("pandas")]
)
def test_a_table_is_the_same_work_as_its_dicts_and_keeps_its_types(rows):
    assert check(rows).digest == check(ROWS).digest
    assert types_of(rows) == [pa.int8(), pa.date32()]


def test_a_series_of_dicts_is_read_as_those_dicts():
    assert check(pd.Series([{"prompt": "a"}, {"prompt": [1]}])).prompts == ["a", (1,)]


def test_parquet_files_keep_their_types_only_if_all_agree(tmp_path):
    for name in ("a", "b"):
        parquet.write_table(TABLE, tmp_path / f"{name}.parquet")
    assert types_of(tmp_path / "*") == [pa.int8(), pa.date32()]
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "c.parquet")
    assert types_of(tmp_path / "*") is None


def test_a_data_frame_keeps_a_named_index_and_its_missing_values():
    columns = {"id": ["x", "y"], "prompt": ["a", [1]], "n": pd.array([2, None]), "at": [pd.NaT, pd.Timestamp(1)]}
    assert check(pd.DataFrame(columns).set_index("id")).inputs == [
        {"id": "x", "prompt": "a", "n": 2, "at": None},
        {"id": "y", "prompt": [1], "n": None, "at": "1970-01-01T00:00:00.000000001"},
    ]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), "Several columns are called 'prompt'"),
        (datasets.DatasetDict(train=datasets.Dataset(TABLE)), "Pass one of them: train"),
    ],
)
def test_an_ambiguous_table_is_refused(rows, cause):
    with pytest.raises(InputError, match=cause):
        check(rows)


def result(custom_id, texts, status="succeeded"):
    choices = tuple(Choice(index, text, "stop") for index, text in enumerate(texts))
    row = {"custom_id": custom_id, "q": "Why?", "text": "document"}
    return Result(custom_id, status, choices, Usage(), "m", None, 0, None, row, None, None, None, 0)


def test_results_give_a_row_for_each_choice_that_succeeded(caplog):
    found = check([result("a", "xy"), result("b", "", "failed"), result("c", "z")], template="{{ q }} {{ text }}")
    assert found.ids == ["a-0", "a-1", "c"]
    answer = {"text": "y", "finish_reason": "stop", "status": "succeeded"}
    assert found.inputs[1] == {"custom_id": "a-1", "q": "Why?", "input_text": "document"} | answer
    assert "1 earlier job that did not succeed" in caplog.text
