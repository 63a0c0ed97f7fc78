"""The logits processor for `logit_bias`, and for `min_tokens`, which is an infinite bias against the EOS tokens."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.core.step import LogitsProcessorSlot
from engine.model.sampling.logits_processors.base import LogitsProcessor, Rows
from engine.model.transfer import upload


class _Biases(NamedTuple):
    """One sequence's biases: first those of `logit_bias`, and then any bans of the EOS tokens."""

    tokens: np.ndarray
    amounts: np.ndarray


class Bias(LogitsProcessor):
    """Adds fixed amounts to the logits of chosen tokens."""

    def __init__(self) -> None:
        self._biases_by_slot: dict[int, _Biases] = {}

    def admit(self, sequence: LogitsProcessorSlot) -> bool:
        biases = list(sequence.logits_options.logit_bias)
        if sequence.logits_options.min_tokens:
            biases += [(token, -np.inf) for token in sequence.spec.ending_token_ids]
        if not biases:
            return False
        tokens = np.array([token for token, _ in biases])
        amounts = np.array([amount for _, amount in biases], np.float32)
        self._biases_by_slot[sequence.slot] = _Biases(tokens, amounts)
        return True

    def apply(self, logits: Tensor, rows: Rows) -> None:
        tokens_by_row = []
        amounts_by_row = []
        for sequence, length in zip(rows.sequences, rows.lengths, strict=True):
            options = sequence.logits_options
            tokens, amounts = self._biases_by_slot[sequence.slot]
            output_tokens = length - len(sequence.spec.prompt)
            if output_tokens >= options.min_tokens:  # The sequence may end, so the bans are left out.
                tokens = tokens[: len(options.logit_bias)]
                amounts = amounts[: len(options.logit_bias)]
            tokens_by_row.append(tokens)
            amounts_by_row.append(amounts)
        vocab_size = logits.shape[1]
        row_of_each_bias = np.repeat(rows.host_index, [len(tokens) for tokens in tokens_by_row])
        flat_index = row_of_each_bias * vocab_size + np.concatenate(tokens_by_row)
        all_amounts = np.concatenate(amounts_by_row)
        logits.view(-1).index_add_(0, upload(flat_index, logits.device), upload(all_amounts, logits.device))
