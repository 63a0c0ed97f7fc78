"""Log-probabilities: of sampled tokens, of a prompt's tokens, and of a beam's best continuations."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engine.core.messages import PROMPT, Note, Scores
from engine.core.step import ProcessedSlot, Scored
from engine.model.sampling.logits_processors.base import LogitsProcessor, Notes, Rows
from engine.model.transfer import download, upload

_IMPOSSIBLE = -9999.0  # as OpenAI writes it, since JSON has no infinity
_SCORED_AT_ONCE = 128  # prompt tokens, each with a row of logits


class LogprobsProcessor(LogitsProcessor):
    """They are the model's own, so this piece comes before any that changes the logits."""

    def admit(self, seat: ProcessedSlot) -> bool:
        return seat.logits_options.top_logprobs is not None

    def shape(self, logits: Tensor, rows: Rows) -> None:
        self._unshaped = [logits[rows.index].log_softmax(-1)]

    def observe(self, logits: Tensor, tokens: Tensor, rows: Rows) -> Notes:
        return _read(self._unshaped.pop(), tokens, _labels(rows, lambda seat: seat.logits_options.top_logprobs or 0))


class BeamCandidates(LogitsProcessor):
    """As in transformers, the other pieces act on a beam's log-probabilities and not on its logits."""

    def admit(self, seat: ProcessedSlot) -> bool:
        return seat.spec.beams is not None

    def shape(self, logits: Tensor, rows: Rows) -> None:
        logits[rows.index] = logits[rows.index].log_softmax(-1)

    def observe(self, logits: Tensor, tokens: Tensor, rows: Rows) -> Notes:
        labels = _labels(rows, lambda seat: seat.spec.beams.candidates if seat.spec.beams else 0)
        return _read(logits[rows.index], tokens, labels)


def score_prompt(head: Callable[[Tensor], Tensor], states: Tensor, scored: Scored) -> list[Notes]:
    notes = []
    for start in range(0, len(scored.tokens), _SCORED_AT_ONCE):
        tokens = scored.tokens[start : start + _SCORED_AT_ONCE]
        logprobs = head(states[scored.first_row + start :][: len(tokens)]).float().log_softmax(-1)
        labels = [(scored.job_id, PROMPT, scored.position + start + i, scored.top) for i in range(len(tokens))]
        notes.append(_read(logprobs, upload(np.array(tokens), states.device), labels))
    return notes


def _labels(rows: Rows, top: Callable[[ProcessedSlot], int]) -> list[tuple[int, int, int, int]]:
    return [(s.spec.job_id, s.choice, n, top(s)) for s, n in zip(rows.seats, rows.lengths.tolist(), strict=True)]


def _read(logprobs: Tensor, tokens: Tensor, labels: list[tuple[int, int, int, int]]) -> Notes:
    """A label is a row's job, choice, position and count of alternatives."""
    best = logprobs.topk(min(logprobs.shape[1], max(label[3] for label in labels)))
    values = torch.cat([logprobs.gather(1, tokens[:, None]), best.values], 1)
    read_values, read_ids = download(values.nan_to_num(_IMPOSSIBLE, neginf=_IMPOSSIBLE)), download(best.indices)

    def notes() -> list[Note]:
        return [
            Scores(job_id, choice, position, row[0], tuple(ids[:top]), tuple(row[1 : top + 1]))
            for (job_id, choice, position, top), row, ids in zip(labels, read_values(), read_ids(), strict=True)
        ]

    return notes
