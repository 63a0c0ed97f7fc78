"""The Prometheus metrics that are recorded for each job when its result is stored: status, length and latencies."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram

from engine.results import Result

_LATENCY_BUCKETS_S = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
_QUEUE_WAIT_BUCKETS_S = (0.1, 1, 10, 60, 600, 3600, 6 * 3600, 24 * 3600)
_LENGTH_BUCKETS = (4, 16, 64, 256, 1024, 4096, 16384, 65536)
_STAGES = ("tokenize", "admission", "prefill", "decode", "store")


@dataclass(slots=True)
class JobTimes:
    """How long a job was queued, and when it passed each later point by `time.monotonic`, or 0 if it has not."""

    queued_s: float
    submit_began_at: float = 0.0
    submitted_at: float = 0.0
    first_text_at: float = 0.0
    ended_at: float = 0.0


class JobMetrics:
    """Owns the worker's Prometheus registry, and the counter and histograms of its jobs."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._jobs = Counter("tokenmill_jobs", "The results that were stored.", ["status"], registry=self.registry)
        self._jobs_with_status = cache(self._jobs.labels)
        self._queue_wait = self._histogram(
            "queue_wait_seconds", "The time from a job's enqueue until a worker takes it.", _QUEUE_WAIT_BUCKETS_S
        )
        self._time_to_first_token = self._histogram(
            "time_to_first_token_seconds",
            "The time from a job's admission to the batch until its first token.",
            _LATENCY_BUCKETS_S,
        )
        self._length = self._histogram(
            "generation_length_tokens", "The mean length of a job's choices.", _LENGTH_BUCKETS
        )
        stage_seconds = self._histogram(
            "stage_seconds", "The time that a job spends in each stage.", _LATENCY_BUCKETS_S, labels=["stage"]
        )
        self._stages = {stage: stage_seconds.labels(stage) for stage in _STAGES}

    def record(self, result: Result, times: JobTimes) -> None:
        """Count a stored result. Its length and its latencies count only if the job generated a token."""
        self._jobs_with_status(result.status).inc()
        self._queue_wait.observe(times.queued_s)
        prefill_s = result.usage.time_to_first_token_s
        if prefill_s is None or not times.ended_at:
            return
        self._time_to_first_token.observe(prefill_s)
        self._length.observe(result.usage.completion_tokens / max(1, len(result.choices)))
        first_text_at = times.first_text_at or times.ended_at
        seconds_by_stage = {
            "tokenize": times.submitted_at - times.submit_began_at,
            "admission": first_text_at - times.submitted_at - prefill_s,
            "prefill": prefill_s,
            "decode": times.ended_at - first_text_at,
            "store": time.monotonic() - times.ended_at,
        }
        for stage, seconds in seconds_by_stage.items():
            self._stages[stage].observe(max(0, seconds))

    def _histogram(
        self, name: str, description: str, buckets: Sequence[float], labels: Sequence[str] = ()
    ) -> Histogram:
        return Histogram(f"tokenmill_{name}", description, labels, buckets=buckets, registry=self.registry)
