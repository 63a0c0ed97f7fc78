"""The description of one forward pass, from the scheduler to the runner."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter

from engine.core.messages import LogitsOptions, Sampling, Submit


@dataclass(frozen=True, slots=True)
class ProcessedSlot:
    """A steered sequence as it takes a slot."""

    slot: int
    spec: Submit
    logits_options: LogitsOptions
    choice: int
    tokens: tuple[int, ...]
    """The prompt, and any output from before."""


@dataclass(frozen=True, slots=True)
class Scored:
    """Prompt tokens from `position` on, to be scored by the logit rows from `first_row` on."""

    job_id: int
    first_row: int
    position: int
    tokens: tuple[int, ...]
    top: int


@dataclass(frozen=True, slots=True)
class Step:
    """A running sequence owns a slot: its row in each of the runner's tables. A step has only the changes."""

    # Most sequences only compute the token that was last sampled for their slot, which the host has
    # not seen yet, and sample the next. These are their slots, and the token's position.
    carried_slots: tuple[int, ...]
    carried_starts: tuple[int, ...]
    # One entry for each other sequence in the pass.
    slots: tuple[int, ...]
    starts: tuple[int, ...]
    lengths: tuple[int, ...]
    # The sequences' tokens, end to end.
    token_ids: tuple[int, ...]
    # The places in `token_ids` that need logits.
    logit_rows: tuple[int, ...]
    # One entry for each token that they sample, before the carried ones. Forked choices share a logit row.
    sample_rows: tuple[int, ...]
    sample_slots: tuple[int, ...]
    # (slot, sampling, choice index) for each slot with a new owner.
    admitted: tuple[tuple[int, Sampling, int], ...]
    steered: tuple[ProcessedSlot, ...]
    # The slots that have lost their owner since the last step. Some may have a new one.
    released: tuple[int, ...]
    scored: tuple[Scored, ...]
    # (slot, blocks) for each slot with a new owner.
    block_tables: tuple[tuple[int, "array[int]"], ...]
    # Slot, place in its block table, and block, for each block in turn that a running sequence gains.
    new_blocks: tuple[int, ...]
    # (source, target) blocks, copied before the pass, and after it.
    restores: tuple[tuple[int, int], ...]
    copies: tuple[tuple[int, int], ...]


_step_columns = attrgetter(*(column.name for column in fields(Step)))


@dataclass(slots=True)
class StepDraft:
    """A step while it is being planned."""

    carried_slots: list[int] = field(default_factory=list)
    carried_starts: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)
    sample_rows: list[int] = field(default_factory=list)
    sample_slots: list[int] = field(default_factory=list)
    admitted: list[tuple[int, Sampling, int]] = field(default_factory=list)
    steered: list[ProcessedSlot] = field(default_factory=list)
    released: list[int] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    restores: list[tuple[int, int]] = field(default_factory=list)
    block_tables: list[tuple[int, "array[int]"]] = field(default_factory=list)
    new_blocks: list[int] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.token_ids) + len(self.carried_slots)

    def add_tokens(self, slot: int, start: int, token_ids: Sequence[int]) -> None:
        self.slots.append(slot)
        self.starts.append(start)
        self.lengths.append(len(token_ids))
        self.token_ids += token_ids

    def add_logits(self) -> None:
        """Ask for the logits of the token that was added last."""
        self.logit_rows.append(len(self.token_ids) - 1)

    def add_guessing(self, slot: int, start: int, token_ids: Sequence[int]) -> None:
        """Add tokens, and sample after each."""
        self.add_tokens(slot, start, token_ids)
        for row in range(len(self.token_ids) - len(token_ids), len(self.token_ids)):
            self.logit_rows.append(row)
            self.add_sample(slot)

    def add_scores(self, spec: Submit, first: int, end: int) -> None:
        """Score the prompt's tokens that follow its positions from `first` on, among those that were added last."""
        rows = range(len(self.token_ids) - (end - first), len(self.token_ids))
        if tokens := spec.prompt[first + 1 : end + 1]:
            self.scored.append(Scored(spec.job_id, len(self.logit_rows), first + 1, tokens, spec.prompt_logprobs or 0))
            self.logit_rows += rows[: len(tokens)]

    def add_sample(self, slot: int) -> None:
        """Sample for `slot` from the logits that were asked for last."""
        self.sample_rows.append(len(self.logit_rows) - 1)
        self.sample_slots.append(slot)

    def freeze(self) -> Step:
        return Step(*map(tuple, _step_columns(self)))
