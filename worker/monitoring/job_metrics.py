"""What a worker counts of its jobs as it stores them."""

import time
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from engine.results import Result

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
_HOURS = (0.1, 1, 10, 60, 600, 3600, 6 * 3600, 24 * 3600)
_STAGES = ("tokenize", "admission", "prefill", "decode", "store")


@dataclass(slots=True)
class JobTimes:
    """A job's moments on the monotonic clock. Zero is never."""

    queued_s: float
    begun: float = 0.0
    submitted: float = 0.0
    first_text: float = 0.0
    ended: float = 0.0


class JobMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"tokenmill_{name}", meaning, labels, buckets=buckets, registry=registry)

        self._jobs = Counter("tokenmill_jobs", "Results stored.", ["status"], registry=registry)
        self._queued = histogram("queue_wait_seconds", "From a job's enqueue until a worker takes it.", _HOURS)
        self._first = histogram("time_to_first_token_seconds", "From a job's admission to the batch.", _SECONDS)
        self._length = histogram("generation_length_tokens", "Of a job's choices.", tuple(4**i for i in range(1, 9)))
        stages = histogram("stage_seconds", "A job's time in each stage.", _SECONDS, "stage")
        self._stages = [stages.labels(stage) for stage in _STAGES]

    def note(self, outcome: Result, times: JobTimes) -> None:
        self._jobs.labels(outcome.status).inc()
        self._queued.observe(times.queued_s)
        if (prefill_s := outcome.usage.time_to_first_token_s) is None or not times.ended:
            return
        self._first.observe(prefill_s)
        self._length.observe(outcome.usage.completion_tokens / max(1, len(outcome.choices)))
        first = times.first_text or times.ended
        spans = (times.submitted - times.begun, first - times.submitted - prefill_s, prefill_s, times.ended - first)
        for stage, seconds in zip(self._stages, (*spans, time.monotonic() - times.ended), strict=True):
            stage.observe(max(0, seconds))
