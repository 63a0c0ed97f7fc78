"""`Gate`, where each try waits until the limit, the caps and the state of the server let it go."""

import asyncio
import heapq
import itertools
import math
import time
from dataclasses import dataclass, field

from worker.backends.remote.client.concurrency.controller import ConcurrencyController
from worker.backends.remote.client.flight import Flight
from worker.backends.remote.client.outage import Outage
from worker.backends.remote.client.rate_limit import Charge, RateLimit
from worker.backends.remote.server import Caps

_RESERVE_S = 0.5
"""The worker keeps the calls at hand that would start within this time, which is enough to lease more."""
_RESERVE_SHARE_OF_LIMIT = 0.25
_RATE_MEMORY_S = 2.0


@dataclass(frozen=True, slots=True)
class Admission:
    flight: Flight
    token_charge: Charge | None


@dataclass(order=True, slots=True)
class _Waiter:
    rank: tuple[bool, bool, int]
    tokens: int = field(compare=False)
    admitted: asyncio.Future[Admission] = field(compare=False)


class Gate:
    """Urgent calls go first, and the others in the order of their arrival. Only the event loop may change it."""

    def __init__(self, caps: Caps, controller: ConcurrencyController, outage: Outage) -> None:
        self.is_throttled = False
        """Whether calls are waiting although there is room for them: for a cap, a Retry-After or an outage."""
        self._controller = controller
        self._outage = outage
        self._requests = RateLimit(caps.requests_per_minute) if caps.requests_per_minute else None
        self._tokens = RateLimit(caps.tokens_per_minute) if caps.tokens_per_minute else None
        self._waiters: list[_Waiter] = []
        self._arrivals = itertools.count()
        self._starts_per_s = 0.0
        self._ticked_at = time.monotonic()

    @property
    def wanted_backlog(self) -> float:
        """How many calls should be waiting, so that the server never runs short and other workers get the rest."""
        if self._outage.is_on:
            return 0
        soon_started = self._starts_per_s * _RESERVE_S
        if self.is_throttled:
            return soon_started
        limit = self._controller.limit
        room = limit - self._controller.in_flight
        return max(0, room + _RESERVE_SHARE_OF_LIMIT * limit + soon_started)

    async def enter(self, urgent: bool, expected_tokens: int, is_first_retry: bool) -> Admission:
        """Wait for a place, which must be given back with `leave`."""
        # A retry has waited already. Later ones queue again, so that rows that always fail do not take every place.
        rank = (not urgent, not is_first_retry, next(self._arrivals))
        admitted: asyncio.Future[Admission] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiters, _Waiter(rank, expected_tokens, admitted))
        self.admit()
        try:
            return await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():
                self.leave(admitted.result(), used_tokens=0)
            raise

    def leave(self, admission: Admission, used_tokens: int) -> None:
        """Give a place back. The caller notes what the try has shown of the server, and then calls `admit`."""
        self._controller.note_end(time.monotonic(), admission.flight)
        if self._tokens and admission.token_charge:
            self._tokens.settle(admission.token_charge, used_tokens)

    def tick(self, now: float) -> None:
        self._starts_per_s *= math.exp((self._ticked_at - now) / _RATE_MEMORY_S)
        self._ticked_at = now
        self._controller.tick(now)
        self.admit()

    def admit(self) -> None:
        """Let as many waiting calls go as may."""
        now = time.monotonic()
        is_throttled = False
        while self._waiters and self._controller.in_flight < self._controller.limit:
            waiter = self._waiters[0]
            if not waiter.admitted.cancelled():
                is_throttled = not self._allows(now, waiter.tokens)
                if is_throttled:
                    break
                waiter.admitted.set_result(self._start(now, waiter.tokens))
            heapq.heappop(self._waiters)
        self.is_throttled = is_throttled

    def _allows(self, now: float, tokens: int) -> bool:
        if not self._outage.allows(now):
            return False
        if self._requests and not self._requests.allows(now, 1):
            return False
        return not self._tokens or self._tokens.allows(now, tokens)

    def _start(self, now: float, tokens: int) -> Admission:
        flight = Flight(now)
        self._controller.note_sent(flight)
        self._outage.note_sent(now)
        self._starts_per_s += 1 / _RATE_MEMORY_S
        if self._requests:
            self._requests.charge(now, 1)
        token_charge = self._tokens.charge(now, tokens) if self._tokens else None
        return Admission(flight, token_charge)
