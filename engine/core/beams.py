"""Beam search, by the rules of transformers.

A beam is an ordinary sequence that computes one token, gives its best continuations and ends. The next beams
find its blocks in the pool: they share the full ones and copy the last. So beams hold no place in the batch
while they wait for each other, and a search survives preemption and a batch narrower than itself.
"""

from collections.abc import Iterator
from heapq import nlargest
from operator import itemgetter

from engine.core.messages import Beams, Scores, Submit

Beam = tuple[float, tuple[int, ...]]
"""A score, and the output so far."""

_by_score = itemgetter(0)


class BeamSearch:
    def __init__(self, spec: Submit, rules: Beams) -> None:
        self._spec, self._rules = spec, rules
        self._running: list[Beam] = [(0.0, ())]
        self._finished: list[Beam] = []
        self._candidates: list[tuple[float, int, int]] = []  # score, beam and token

    def add(self, scores: Scores) -> None:
        score = self._running[scores.choice][0]
        best = zip(scores.top_logprobs, scores.top_ids, strict=True)
        self._candidates += [(score + logprob, scores.choice, token) for logprob, token in best]

    def advance(self) -> list[tuple[int, tuple[int, ...]]]:
        """Once every beam has been added: the next beams' numbers and outputs, or none if the search is over."""
        rules, spec = self._rules, self._spec
        candidates, self._candidates = sorted(self._candidates, key=_by_score, reverse=True), []
        length, running = len(self._running[0][1]) + 1, list[Beam]()
        for rank, (score, beam, token) in enumerate(candidates):
            if token not in spec.eos_token_ids and length < spec.max_tokens:
                running.append((score, (*self._running[beam][1], token)))
            elif rank < rules.width:
                self._finished.append((score / length**rules.length_penalty, (*self._running[beam][1], token)))
            if len(running) == rules.width:
                break
        self._running, self._finished = running, nlargest(rules.width, self._finished, _by_score)
        if not self._running or not self._can_improve(length):
            return []
        return [(number, output) for number, (_, output) in enumerate(self._running)]

    def flat_tokens(self, complete: bool) -> Iterator[int]:
        """The job's choices, as a report has them. A search that was cut short gives its best beginnings."""
        beams = self._finished if complete else self._running
        for (index, _), (_, output) in zip(self._spec.choices, beams, strict=False):
            for token in output:
                yield from (self._spec.job_id, index, token)

    def _can_improve(self, length: int) -> bool:
        rules = self._rules
        if len(self._finished) < rules.width:
            return True
        if rules.early_stopping == "never" and rules.length_penalty > 0:
            length = self._spec.max_tokens
        best: float = self._running[0][0] / length**rules.length_penalty
        return rules.early_stopping is not True and best > self._finished[-1][0]
