"""Checked rows as the store takes them: cut into chunks."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from fleet.jobs import CHUNK_JOBS
from fleet.outcomes import Failure, Outcome
from fleet.store.intake import Batch
from producer.bars import bar
from producer.intake.spool import Spool

_CHUNK_TOKENS = 16_384


def make_batches(spool: Spool, workers: int) -> Iterator[Batch]:
    """A small run is cut finer, so that every worker gets a part."""
    chunk_jobs = min(CHUNK_JOBS, -(-spool.total // max(1, workers)))
    pages = spool.pages()

    def prepare() -> tuple[Batch, int] | None:
        if (page := next(pages, None)) is None:
            return None
        skipped = [
            (number, Outcome.failed(Failure("invalid_row", f"{spool.name_lines(line)}: {cause}")))
            for number, line, cause in page.problems
        ]
        return Batch(page.jobs, _cut(page.sketches, chunk_jobs), skipped), page.last

    # The next batch is prepared while Postgres takes this one.
    with bar(spool.total) as show, ThreadPoolExecutor(1) as thread:
        coming = thread.submit(prepare)
        while ready := coming.result():
            coming = thread.submit(prepare)
            yield ready[0]
            show(ready[1], f"storing row {ready[1]:,} of {spool.total:,}")


def _cut(sketches: list[tuple[int, int, int]], chunk_jobs: int) -> list[list[int]]:
    """Rows that begin alike go together, so that one worker computes their prefix. Otherwise the order stays."""
    groups = defaultdict(list)
    for sketch in sketches:
        groups[sketch[1]].append(sketch)
    chunks: list[list[int]] = []
    size = 0
    for number, _, tokens in chain.from_iterable(groups.values()):
        if not chunks or len(chunks[-1]) == chunk_jobs or size + tokens > _CHUNK_TOKENS:
            chunks.append([])
            size = 0
        chunks[-1].append(number)
        size += tokens
    return chunks
