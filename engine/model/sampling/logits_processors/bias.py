"""`logit_bias`, and `min_tokens`, which is an infinite bias against the tokens that end a choice."""

import numpy as np
from torch import Tensor

from engine.core.step import ProcessedSlot
from engine.model.sampling.logits_processors.base import LogitsProcessor, Rows
from engine.model.transfer import upload


class Bias(LogitsProcessor):
    def __init__(self) -> None:
        self._biases: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by slot: tokens and amounts, the bans last

    def admit(self, seat: ProcessedSlot) -> bool:
        bans = [(token, -np.inf) for token in seat.spec.eos_token_ids] if seat.logits_options.min_tokens else []
        if pairs := [*seat.logits_options.logit_bias, *bans]:
            tokens, amounts = zip(*pairs, strict=True)
            self._biases[seat.slot] = np.array(tokens), np.array(amounts, np.float32)
        return bool(pairs)

    def shape(self, logits: Tensor, rows: Rows) -> None:
        tokens, amounts = [], []
        for seat, length in zip(rows.seats, rows.lengths, strict=True):
            too_short = length - len(seat.spec.prompt) < seat.logits_options.min_tokens
            part = slice(None if too_short else len(seat.logits_options.logit_bias))
            tokens.append(self._biases[seat.slot][0][part])
            amounts.append(self._biases[seat.slot][1][part])
        places = np.repeat(rows.places, list(map(len, tokens))) * logits.shape[1] + np.concatenate(tokens)
        logits.view(-1).index_add_(0, upload(places, logits.device), upload(np.concatenate(amounts), logits.device))
