"""Workers with endless jobs on a simulated server, in simulated time."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field

from worker.backends.remote.client.concurrency.controller import ConcurrencyController
from worker.backends.remote.client.flight import Flight

TICK_S = 0.1


@dataclass
class Model:
    """A server that takes requests into `slots` in order. Its streams share a throughput that levels off."""

    slots: float = math.inf
    token_s: float = 0.02
    """The time for a token of one stream alone."""
    half_speed_at: float = math.inf
    """With this many streams, each is half as fast, and the throughput is half of its limit."""
    tokens: float = 100
    spread: float = 0.5
    """The sigma of the log-normal lengths of answers, and of the silences."""
    silence_s: float = 0.05
    """The time from getting a slot to the first token."""
    prefills_per_s: float = math.inf
    answers_whole: bool = False
    refuses_above: float = math.inf

    def speed(self, streams):
        return 1 / (self.token_s * (1 + streams / self.half_speed_at))


@dataclass(eq=False)
class Worker:
    controller: ConcurrencyController
    joins_at: float = 0
    streams: dict = field(default_factory=dict)
    tokens: float = 0
    refusals: int = 0


@dataclass
class Period:
    tokens_per_s: float
    shares: list
    most_in_flight: int


class Simulation:
    def __init__(self, model, joins_at=(0,), most=4096, seed=0, steps_per_tick=2, **settings):
        self.model = model
        self.workers = [Worker(ConcurrencyController(most, **settings), at) for at in joins_at]
        self.now = 0.0
        self._steps_per_tick = steps_per_tick
        self._random = random.Random(seed)
        self._order = itertools.count()
        self._queue = deque()
        self._prefilling = []
        self._prefill_credit = 0.0
        self._decoding = []
        self._progress = 0.0

    @property
    def in_flight(self):
        return sum(worker.controller.in_flight for worker in self.workers)

    def run(self, seconds):
        before = [worker.tokens for worker in self.workers]
        most_in_flight = 0
        for _ in range(round(seconds / TICK_S)):
            for _ in range(self._steps_per_tick):
                self._step(TICK_S / self._steps_per_tick)
            for worker in self.workers:
                worker.controller.tick(self.now)
            most_in_flight = max(most_in_flight, self.in_flight)
        tokens = [worker.tokens - earlier for worker, earlier in zip(self.workers, before, strict=True)]
        return Period(sum(tokens) / seconds, [part / (sum(tokens) or 1) for part in tokens], most_in_flight)

    def _vary(self, mean):
        return mean * self._random.lognormvariate(-(self.model.spread**2) / 2, self.model.spread)

    def _step(self, seconds):
        for worker in self.workers:
            self._send(worker)
        self._start_queued(seconds)
        self.now += seconds
        self._decode(seconds)

    def _send(self, worker):
        controller = worker.controller
        refused = []
        while self.now >= worker.joins_at and controller.in_flight < controller.limit:
            flight = Flight(self.now)
            controller.note_sent(flight)
            if self.in_flight > self.model.refuses_above:
                refused.append(flight)
            else:
                self._queue.append((worker, flight))
        for flight in refused:
            worker.refusals += 1
            controller.note_end(self.now, flight)
            controller.note_overload(self.now + 1e-6, None)

    def _start_queued(self, seconds):
        self._prefill_credit = min(self._prefill_credit, 1) + self.model.prefills_per_s * seconds
        while self._queue and self._prefill_credit >= 1 and self._has_free_slot():
            self._prefill_credit -= 1
            ready_at = self.now + self._vary(self.model.silence_s)
            heapq.heappush(self._prefilling, (ready_at, next(self._order), *self._queue.popleft()))

    def _has_free_slot(self):
        return len(self._prefilling) + len(self._decoding) < self.model.slots

    def _decode(self, seconds):
        while self._prefilling and self._prefilling[0][0] <= self.now:
            _, order, worker, flight = heapq.heappop(self._prefilling)
            heapq.heappush(self._decoding, (self._progress + self._vary(self.model.tokens), order, worker, flight))
            worker.streams[flight] = None
            if not self.model.answers_whole:
                worker.controller.note_tokens(self.now, flight, 1)
        tokens_each = seconds * self.model.speed(len(self._decoding))
        self._progress += tokens_each
        for worker in self.workers:
            tokens = tokens_each * len(worker.streams)
            worker.tokens += tokens
            if tokens and not self.model.answers_whole:
                worker.controller.note_tokens(self.now, next(reversed(worker.streams)), tokens)
        while self._decoding and self._decoding[0][0] <= self._progress:
            _, _, worker, flight = heapq.heappop(self._decoding)
            del worker.streams[flight]
            if self.model.answers_whole:
                worker.controller.note_tokens(self.now, flight, self.model.tokens)
            worker.controller.note_end(self.now, flight)


class FixedLimit(ConcurrencyController):
    """A plain concurrent client."""

    @property
    def limit(self):
        return self._most

    def tick(self, now):
        pass


def plain_client(model, concurrency):
    simulation = Simulation(model)
    simulation.workers = [Worker(FixedLimit(concurrency))]
    return simulation
