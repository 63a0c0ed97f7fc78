"""An export's arguments are checked before any work is done."""

import pytest

from fleet.errors import InputError
from producer.export.plan import ExportPlan


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan(target, format=None, statuses=(), per_choice=False, shard_rows=None, **more):
    return ExportPlan.from_arguments(target, format, statuses, (), per_choice, shard_rows, **more)


@pytest.mark.parametrize("target", ["out.json", "OUT.JSON.gz"])
def test_a_json_name_gets_jsonl_and_one_warning(target, caplog):
    assert plan(target).format == "jsonl"
    (warning,) = caplog.messages
    assert warning.startswith(f"{target} will hold one JSON object a line") and ".jsonl" in warning


@pytest.mark.parametrize(("target", "format"), [("a.jsonl.gz", "jsonl"), ("a.parquet", "parquet"), ("-", "jsonl")])
def test_other_names_choose_their_format_without_a_warning(target, format, caplog):
    assert plan(target).format == format
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("target", "arguments", "code", "words"),
    [
        ("a.csv.gz", {}, "unsupported_format", "no export as .csv"),
        ("a.parquet", {"format": "openai"}, "conflicting_options", "`--format openai` writes JSONL"),
        ("a.json", {"format": "parquet"}, "conflicting_options", "cannot end in .json"),
        ("a.parquet.gz", {}, "conflicting_options", "compressed already"),
        ("a.jsonl", {"format": "openai", "per_choice": True}, "conflicting_options", "Leave out --per-choice"),
        ("a.parquet.gz", {"format": "flat"}, "conflicting_options", "compressed already"),
        ("a.jsonl", {"format": "dpo"}, "conflicting_options", "needs --score"),
        ("a.jsonl", {"format": "dpo", "score": "x", "per_choice": True}, "conflicting_options", "Leave out --per"),
        ("a.jsonl", {"score": "x"}, "conflicting_options", "ranks choices for `--format dpo`"),
        ("a.jsonl", {"text_column": "x"}, "conflicting_options", "a column of `--format flat`"),
        ("a.jsonl", {"format": "flat", "text_column": "status"}, "invalid_option", "cannot be 'status'"),
        ("a.jsonl", {"judge": "j", "where": "text"}, "conflicting_options", "--judge has no effect"),
        ("a.jsonl", {"judge": "j", "where": "judge", "follow": True}, "conflicting_options", "judged later"),
        ("a.jsonl", {"follow": True}, "conflicting_options", "needs --shard-rows"),
        ("a.jsonl", {"where": "{{ text }}"}, "invalid_expression", "without braces"),
        ("a.jsonl", {"where": "score = 5"}, "invalid_expression", "compare with =="),
        ("a.jsonl", {"where": ""}, "invalid_expression", "not a valid"),
        ("a.jsonl", {"where": "a }}{{ b"}, "invalid_expression", "one expression"),
        ("a.jsonl", {"where": "text | lenght"}, "invalid_expression", "lenght"),
        ("a.jsonl", {"where": "'text' == 'yes'"}, "invalid_expression", "uses no variable"),
        ("a.jsonl", {"where": "(" * 500 + "a" + ")" * 500}, "invalid_expression", "too deep"),
        ("-", {"shard_rows": 5}, "conflicting_options", "numbered files"),
        ("a.jsonl", {"shard_rows": 0}, "invalid_option", "1 or more"),
        ("a.jsonl", {"statuses": "failed, fine"}, "invalid_option", "no status 'fine'"),
        (".", {}, "output_not_writable", "is a folder"),
        ("missing/a.json", {}, "output_not_writable", "missing is not a folder"),
    ],
)
def test_a_plan_that_cannot_succeed_is_refused(target, arguments, code, words, caplog):
    with pytest.raises(InputError, match=words) as refusal:
        plan(target, **arguments)
    assert refusal.value.code == code
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("format", "statuses", "finish_reasons", "per_choice", "words"),
    [
        ("sft", (), "length", False, "--finish-reason selects none with length."),
        ("sft", (), "stop,timeout,length", False, "--finish-reason selects none with length and timeout."),
        ("sft", "queued", (), False, "--status selects none with queued"),
        ("jsonl", "running,succeeded", (), True, "--status selects none with running in"),
        ("openai", "queued", "stop", False, "--status selects none with queued"),
        ("sft", "succeeded", "stop", False, None),
        ("jsonl", "queued", (), False, None),
        ("openai", (), "length", False, None),
    ],
)
def test_a_filter_that_can_select_nothing_gets_a_warning(format, statuses, finish_reasons, per_choice, words, caplog):
    ExportPlan.from_arguments("a.jsonl", format, statuses, finish_reasons, per_choice, None)
    assert [words in message for message in caplog.messages] == ([True] if words else [])
