"""Gives sequences their slots and KV cache blocks, and preempts sequences when the blocks run out."""

from collections import deque
from collections.abc import Callable

from engine.config import BLOCK_TOKENS
from engine.core.block_pool import BlockPool, blocks_for
from engine.core.sequence import NO_SLOT, Sequence, int_array
from engine.core.sessions import SessionPins
from engine.core.step import LogitsProcessorSlot, StepBuilder


class KvCacheManager:
    """Moves sequences between the waiting queue and the running batch.

    Each method that takes a `builder` records there what the runner must know of the change.
    Without `prefix_caching`, blocks only account for memory, and none is ever found again.
    """

    def __init__(self, blocks: int, slots: int, clock: Callable[[], float], prefix_caching: bool) -> None:
        self.pool = BlockPool(blocks)
        self.sessions = SessionPins(self.pool)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # The keys are slots, and the oldest sequence comes first.
        self.preemptions = 0
        self._released_slots: list[int] = []
        self._free_slots = list(reversed(range(slots)))
        self._clock = clock
        self._prefix_caching = prefix_caching

    def admit(self, builder: StepBuilder) -> Sequence | None:
        """Move the first waiting sequence into the batch and return it, or return None if it must go on waiting."""
        if not self.waiting or not self._free_slots:
            return None
        sequence = self.waiting[0]
        if sequence.pending:
            # It was preempted, and lost with its slot a token that has not reached the host yet.
            return None
        spec = sequence.job.spec
        shared = self.pool.find_prefix(sequence) if self._prefix_caching else []
        while not self._has_room(self.pool.free_blocks_needed(shared, len(sequence.tokens))):
            can_wait_for_blocks = bool(self.running) and not spec.urgent
            if can_wait_for_blocks or not self.sessions.unpin_oldest():
                return None
        partial_hit = None
        if self._prefix_caching and spec.caches_partial_block:
            partial_hit = self.pool.find_partial_block(sequence, len(shared))
        self._start_first_waiting(shared, builder)
        if partial_hit:
            sequence.computed = partial_hit.cached_tokens
            builder.copies_before.append((partial_hit.block, sequence.blocks[len(shared)]))
        return sequence

    def fork(self, parent: Sequence, builder: StepBuilder) -> list[Sequence]:
        """Start as many of the job's other choices as fit, from the prompt that `parent` completes in this step."""
        full_blocks, remainder = divmod(parent.computed, BLOCK_TOKENS)
        forks = []
        while self.waiting and self._free_slots and self._has_room(1):
            candidate = self.waiting[0]
            if candidate.job is not parent.job or candidate.has_output:
                break
            fork = self._start_first_waiting(parent.blocks[:full_blocks], builder)
            fork.computed = parent.computed
            fork.block_hashes = parent.block_hashes[:full_blocks]
            if remainder:
                builder.copies_after.append((parent.blocks[full_blocks], fork.blocks[full_blocks]))
            forks.append(fork)
        return forks

    def reserve_next_token(self, sequence: Sequence, builder: StepBuilder) -> bool:
        """Make sure that a running sequence has a block for its next token, by preempting the newest if need be.

        Returns False if the sequence itself was preempted.
        """
        if sequence.computed < len(sequence.blocks) * BLOCK_TOKENS:
            return True
        while not self.pool.free:
            if self.sessions.unpin_oldest():
                continue
            if self._preempt_newest() is sequence:
                return False
        block = self.pool.allocate()
        builder.new_blocks += (sequence.slot, len(sequence.blocks), block)
        sequence.blocks.append(block)
        return True

    def finish(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch or the waiting queue for good."""
        if sequence.slot == NO_SLOT:
            self.waiting.remove(sequence)
        else:
            if sequence.job.spec.caches_partial_block:
                self.pool.cache_all_blocks(sequence)
            self.sessions.pin(sequence)
            self._free_slot_and_blocks(sequence)
        sequence.finished = True
        del sequence.job.unfinished[sequence.index]

    def take_released_slots(self) -> list[int]:
        """The slots whose sequences have left the batch since the last call."""
        slots = self._released_slots
        self._released_slots = []
        return slots

    def _has_room(self, blocks: int) -> bool:
        # Leave one spare block for each running sequence, or the new sequence would be preempted at once.
        return blocks + len(self.running) <= self.pool.free

    def _start_first_waiting(self, shared: list[int], builder: StepBuilder) -> Sequence:
        """Give the first waiting sequence a slot, and blocks for all its tokens, beginning with the `shared` ones."""
        sequence = self.waiting.popleft()
        self.pool.share(shared)
        new_block_count = blocks_for(len(sequence.tokens)) - len(shared)
        sequence.blocks = shared + [self.pool.allocate() for _ in range(new_block_count)]
        sequence.cached_blocks = len(shared)
        sequence.computed = len(shared) * BLOCK_TOKENS

        slot = self._free_slots.pop()
        sequence.slot = slot
        sequence.job.enter_batch(self._clock())
        self.running[slot] = sequence

        spec = sequence.job.spec
        builder.admitted.append((slot, spec.sampling, sequence.index))
        if spec.logits_options:
            processed = LogitsProcessorSlot(slot, spec, spec.logits_options, sequence.index, tuple(sequence.tokens))
            builder.with_logits_processors.append(processed)
        builder.block_tables.append((slot, int_array(sequence.blocks)))
        return sequence

    def _preempt_newest(self) -> Sequence:
        """Send the newest running sequence back to the front of the waiting queue, and return it."""
        newest = next(reversed(self.running.values()))
        self.pool.cache_full_blocks(newest)  # Those that are not evicted meanwhile need not be computed again.
        self._free_slot_and_blocks(newest)
        self.waiting.appendleft(newest)
        self.preemptions += 1
        return newest

    def _free_slot_and_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del self.running[sequence.slot]
        self._free_slots.append(sequence.slot)
        self._released_slots.append(sequence.slot)
        sequence.job.leave_batch(self._clock())
        sequence.slot = NO_SLOT
        sequence.blocks = []
        sequence.computed = 0
