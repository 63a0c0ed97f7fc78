"""Which sequences are in the batch, each with a slot and its blocks, and which wait."""

from collections import deque
from collections.abc import Callable

from engine.config import BLOCK_TOKENS
from engine.core.block_pool import BlockPool, blocks_for
from engine.core.sequence import Sequence, compact
from engine.core.step import ProcessedSlot, StepDraft


class KvCacheManager:
    def __init__(self, blocks: int, slots: int, clock: Callable[[], float], paged: bool) -> None:
        self.pool = BlockPool(blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # by slot, oldest first
        self.released: list[int] = []
        self.preemptions = 0
        self._free_slots = list(reversed(range(slots)))
        self._clock, self._paged = clock, paged

    def make_room(self, sequence: Sequence, draft: StepDraft) -> bool:
        """Give the sequence a block for its next token, at the cost of the newest, which may be itself."""
        if sequence.computed < len(sequence.blocks) * BLOCK_TOKENS:
            return True
        while not self.pool.free:
            if self.pool.drop_oldest_hold():
                continue
            newest = next(reversed(self.running.values()))
            self.pool.publish(newest)  # What is not overwritten meanwhile need not be computed again.
            self._evict(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        sequence.blocks.append(self.pool.allocate())
        draft.new_blocks += sequence.slot, len(sequence.blocks) - 1, sequence.blocks[-1]
        return True

    def admit(self, draft: StepDraft) -> Sequence | None:
        # A preempted sequence has lost its slot, and with it any token that has not reached the host.
        if not self.waiting or not self._free_slots or self.waiting[0].pending:
            return None
        sequence, job = self.waiting[0], self.waiting[0].job
        shared = self.pool.find_prefix(sequence) if self._paged else []
        while not self._has_room(self.pool.cost(shared, len(sequence.tokens))):
            if (self.running and not job.spec.urgent) or not self.pool.drop_oldest_hold():
                return None
        tail = self.pool.find_tail(sequence, len(shared)) if self._paged and job.spec.keeps_tail else None
        self._seat(shared, draft)
        if tail:
            source, sequence.computed = tail
            draft.restores.append((source, sequence.blocks[len(shared)]))
        return sequence

    def fork(self, parent: Sequence, draft: StepDraft) -> list[Sequence]:
        """Start as many of the job's other choices as fit, from the prompt that `parent` completes."""
        full, rest = divmod(parent.computed, BLOCK_TOKENS)
        forks = []
        while self.waiting and self._free_slots and self._has_room(1):
            if self.waiting[0].job is not parent.job or self.waiting[0].has_output:
                break
            fork = self._seat(parent.blocks[:full], draft)
            fork.computed, fork.digests = parent.computed, parent.digests[:full]
            if rest:
                draft.copies.append((parent.blocks[full], fork.blocks[full]))
            forks.append(fork)
        return forks

    def _has_room(self, blocks: int) -> bool:
        # One spare block for each running sequence, or a newcomer would be preempted at once.
        return blocks + len(self.running) <= self.pool.free

    def _seat(self, shared: list[int], draft: StepDraft) -> Sequence:
        """Move the first waiting sequence into the batch, with blocks for all its tokens."""
        sequence = self.waiting.popleft()
        self.pool.share(shared)
        own = [self.pool.allocate() for _ in range(blocks_for(len(sequence.tokens)) - len(shared))]
        sequence.blocks = shared + own
        sequence.published = len(shared)
        sequence.computed = len(shared) * BLOCK_TOKENS
        sequence.slot = slot = self._free_slots.pop()
        sequence.job.enter_batch(self._clock())
        self.running[slot] = sequence
        spec = sequence.job.spec
        draft.admitted.append((slot, spec.sampling, sequence.index))
        if spec.logits_options:
            draft.steered.append(ProcessedSlot(slot, spec, spec.logits_options, sequence.index, tuple(sequence.tokens)))
        draft.block_tables.append((slot, compact(sequence.blocks)))
        return sequence

    def _evict(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del self.running[sequence.slot]
        self._free_slots.append(sequence.slot)
        self.released.append(sequence.slot)
        sequence.job.leave_batch(self._clock())
        sequence.slot, sequence.blocks, sequence.computed = -1, [], 0

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            if sequence.job.spec.keeps_tail:
                self.pool.publish_tail(sequence)
            if sequence.job.spec.hold:
                self.pool.hold(sequence.job.spec.hold, sequence.blocks)
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)
        sequence.finished = True
        del sequence.job.unfinished[sequence.index]
