"""A worker's state and its engine's totals, read whenever Prometheus asks."""

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from fleet.errors import UnavailableError
from fleet.store.database import Database
from fleet.store.runs import open_runs
from worker.monitoring.health import WorkerHealth


class Gauges:
    def __init__(self, db: Database, health: WorkerHealth) -> None:
        self._db, self._health = db, health

    def collect(self) -> Iterator[Metric]:
        me = self._health.describe()
        labels = {"worker": me.name, "model": me.model, "device": me.device or "", "revision": me.revision or ""}
        about = GaugeMetricFamily("tokenmill_worker_info", "Always 1.", labels=[*labels, "state"])
        about.add_metric([*labels.values(), me.state], 1)
        yield about
        yield GaugeMetricFamily("tokenmill_ready", "Whether the worker serves.", me.ready)
        with suppress(UnavailableError):
            runs = [each for each in open_runs(self._db) if (each.run.model, each.run_state) == (me.model, "active")]
            depth = GaugeMetricFamily("tokenmill_queue_depth", "Jobs that wait, in the whole fleet.", labels=["model"])
            depth.add_metric([me.model], sum(each.counts["queued"] for each in runs))
            yield depth
        if not (parts := self._health.parts):
            return
        load, info = parts.supervisor.backend.load, parts.supervisor.backend.info
        for name, meaning, value in (
            ("batch_size", "Sequences in the batch.", me.running),
            ("batch_limit", "The most sequences in the batch.", me.max_sequences),
            ("waiting_sequences", "Sequences in the engine and not in the batch.", me.waiting),
            ("kv_use_ratio", "The share of the KV cache that running sequences hold.", me.kv_use),
            ("flops_per_second", "In the model's matrix products, lately.", self._health.speeds()[1]),
            ("warm_up_seconds", "Compiling, checking and recording at the last load.", info.warm_up_s),
        ):
            yield GaugeMetricFamily(f"tokenmill_{name}", meaning, value)
        for name, meaning, value in (
            ("preemptions", "Sequences taken out of the batch for lack of KV cache.", load.preemptions),
            ("prompt_tokens", "Tokens in, the cached included.", load.prompt_tokens),
            ("cached_tokens", "Tokens in that came from the prefix cache.", load.cached_tokens),
            ("output_tokens", "Tokens out.", load.output_tokens),
        ):
            yield CounterMetricFamily(f"tokenmill_{name}", meaning, value)
