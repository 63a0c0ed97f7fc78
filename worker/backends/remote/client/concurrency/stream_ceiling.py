"""`StreamCeiling`, which stops adding streams when more of them give no more tokens a second.

It matters for a server that takes every request at once, and only gets slower for each.
"""

from typing import NamedTuple

_LOWEST_CEILING = 128
"""Throughput is too noisy to show the last few percent that a larger batch gives, and this many streams do no harm."""
_GROWTH = 2
_MORE_TOKENS = 1.05
_MORE_STREAMS = 1.2

_SHORTEST_SAMPLE_S = 0.3
_LONGEST_SAMPLE_S = 5.0
_SAMPLE_TOKENS_PER_STREAM = 3

_PROBE_INTERVAL_S = 60
_PROBE_S = 10


class _Sample(NamedTuple):
    tokens_per_s: float
    streams: int


class StreamCeiling:
    """It is twice the number of streams that last raised the throughput. Now and then it tries twice as many again."""

    def __init__(self) -> None:
        self._ceiling = _LOWEST_CEILING
        self._record = _Sample(0, 0)
        self._recent_best = _Sample(0, 0)
        self._next_probe_at = 0.0
        self._probe_ends_at: float | None = None
        self._sample_began_at: float | None = None
        self._tokens = 0
        self._most_streams = 0

    @property
    def value(self) -> int:
        if self._probe_ends_at is None:
            return self._ceiling
        return _GROWTH * self._ceiling

    def note_tokens(self, count: int) -> None:
        self._tokens += count

    def tick(self, now: float, streaming: int) -> None:
        self._most_streams = max(self._most_streams, streaming)
        if self._sample_began_at is not None and self._most_streams:
            seconds = now - self._sample_began_at
            has_enough_tokens = self._tokens >= _SAMPLE_TOKENS_PER_STREAM * self._most_streams
            if seconds < (_SHORTEST_SAMPLE_S if has_enough_tokens else _LONGEST_SAMPLE_S):
                return
            self._judge(now, _Sample(self._tokens / seconds, self._most_streams))
        self._sample_began_at = now
        self._tokens = 0
        self._most_streams = streaming

    def _judge(self, now: float, sample: _Sample) -> None:
        self._recent_best = max(self._recent_best, sample)
        has_more_tokens = sample.tokens_per_s > _MORE_TOKENS * self._record.tokens_per_s
        if has_more_tokens and sample.streams > _MORE_STREAMS * self._record.streams:
            self._record = sample
            self._ceiling = max(self._ceiling, _GROWTH * sample.streams)
            self._wait_for_next_probe(now)
        elif self._probe_ends_at is not None:
            if now >= self._probe_ends_at:
                self._wait_for_next_probe(now)
        elif now >= self._next_probe_at:
            # The jobs or the server may have changed, so the probe is compared with recent samples only.
            self._record = _Sample(self._recent_best.tokens_per_s, max(self._recent_best.streams, sample.streams))
            self._probe_ends_at = now + _PROBE_S

    def _wait_for_next_probe(self, now: float) -> None:
        self._probe_ends_at = None
        self._next_probe_at = now + _PROBE_INTERVAL_S
        self._recent_best = _Sample(0, 0)
