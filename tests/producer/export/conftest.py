"""Exports of made-up jobs, without a store or a worker."""

from types import SimpleNamespace

import pytest

from fleet.store.runs import StoredRun
from producer.export import writing
from producer.export.plan import ExportPlan


@pytest.fixture
def export_jobs(tmp_path, monkeypatch):
    """Return a function that exports the records that `tests.producer.export.jobs.job` makes."""
    monkeypatch.setattr(writing, "read_details", lambda *_: SimpleNamespace(created_at="2025-01-01T00:00:00+00:00"))

    def export_jobs(jobs, name="out.jsonl", format=None, per_choice=False, shard_rows=None, with_prompt=False):
        def read_pages(db, run, requests):
            records = [job._replace(number=n, custom_id_json=f'"job {n}"') for n, job in enumerate(jobs, 1)]
            return [[record if requests else record._replace(request_json=None) for record in records]]

        monkeypatch.setattr(writing, "read_pages", read_pages)
        target = name if name == "-" else str(tmp_path / name)
        plan = ExportPlan.from_arguments(target, format, (), (), per_choice, shard_rows, with_prompt)
        return writing.write_export(None, StoredRun(1, "my run", "model", len(jobs)), plan)

    return export_jobs
