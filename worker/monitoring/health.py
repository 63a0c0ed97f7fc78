"""How a worker is doing, for its heartbeat, Flower, Prometheus and the health route alike."""

import time
from collections import deque
from dataclasses import asdict, dataclass, replace
from typing import Any

from fleet.store.database import Database
from fleet.store.workers import LEASE_S, State, Worker, beat
from worker.backends.supervisor import Supervisor
from worker.leases.manager import LeaseManager
from worker.reloader import Reloader

_WINDOW = 6  # heartbeats, over which the speeds are taken
_STUCK_S = 30


@dataclass(frozen=True, slots=True)
class ServingParts:
    supervisor: Supervisor
    lease_manager: LeaseManager
    weights: Reloader


class WorkerHealth:
    def __init__(self, db: Database, me: Worker) -> None:
        self._db, self.me = db, me
        self.parts: ServingParts | None = None
        """None until the model is loaded."""
        self._samples: deque[tuple[float, int, int]] = deque(maxlen=_WINDOW)  # time, tokens out, FLOPs
        self._last_beat = time.monotonic()

    def beat(self) -> None:
        if self.parts:
            load, info = self.parts.supervisor.backend.load, self.parts.supervisor.backend.info
            flops = load.computed_tokens * info.token_flops + load.output_tokens * info.logit_flops
            if self._samples and flops < self._samples[-1][2]:  # A new engine counts from zero.
                self._samples.clear()
            self._samples.append((time.monotonic(), load.output_tokens, flops))
        beat(self._db, self.describe())
        self._last_beat = time.monotonic()

    def describe(self) -> Worker:
        if not (parts := self.parts):
            return self.me
        load, info = parts.supervisor.backend.load, parts.supervisor.backend.info
        state, trouble = self._state(parts)
        return replace(
            self.me,
            device=info.device,
            ready=state == "ready",
            hungry=parts.lease_manager.hungry,
            state=state,
            trouble=trouble,
            revision=info.revision,
            tried=parts.weights.tried,
            running=load.running,
            waiting=load.waiting,
            max_sequences=info.max_sequences,
            kv_use=round(load.used_blocks / info.cache_blocks, 3),
            prefix_hit_rate=round(load.cached_tokens / max(1, load.prompt_tokens), 3),
            tokens_per_second=round(self.speeds()[0], 1),
        )

    def figures(self) -> dict[str, Any]:
        """For Flower, with the engine's totals."""
        totals = asdict(self.parts.supervisor.backend.load) if self.parts else {}
        shown = {name: value for name, value in asdict(self.describe()).items() if name not in ("name", "pid")}
        return shown | totals

    def _state(self, parts: ServingParts) -> tuple[State, str | None]:
        if parts.lease_manager.draining:
            return "draining", None
        if failure := parts.supervisor.backend.failure:
            return "restarting", str(failure)
        if parts.supervisor.quiet_s >= _STUCK_S:
            return "stuck", f"Its engine has made no step for {parts.supervisor.quiet_s:.0f} s."
        if time.monotonic() - self._last_beat > LEASE_S:
            return "stuck", "It cannot reach Postgres."
        if trouble := parts.weights.trouble:
            return "unfit", trouble
        return "ready" if parts.lease_manager.is_open else "reloading", None

    def speeds(self) -> tuple[float, float]:
        """Tokens and FLOPs."""
        if len(samples := list(self._samples)) < 2:
            return 0, 0
        seconds, tokens, flops = (last - first for first, last in zip(samples[0], samples[-1], strict=True))
        return tokens / seconds, flops / seconds
