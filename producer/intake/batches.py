"""Checked rows as the store takes them: cut into chunks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from engine.errors import RequestError
from fleet.protocol.jobs import CHUNK_JOBS
from fleet.protocol.results import failed_result
from fleet.store.intake import EncodedJobs
from producer.bars import bar
from producer.intake.rows import Sketch
from producer.intake.spool import Spool

_CHUNK_TOKENS = 16_384


def make_batches(spool: Spool, workers: int) -> Iterator[EncodedJobs]:
    """A small run is cut finer, so that every worker gets a part."""
    chunk_jobs = min(CHUNK_JOBS, -(-spool.total // max(1, workers)))
    pages = spool.pages()

    def prepare() -> tuple[EncodedJobs, int] | None:
        if (page := next(pages, None)) is None:
            return None
        skipped = [
            (number, failed_result(RequestError(f"{spool.name_lines(line)}: {cause}", "invalid_row")))
            for number, line, cause in page.problems
        ]
        # Only a run's end can leave the batch thin. In a small run, one worker would get all the long jobs.
        long_first = page.last == spool.total and chunk_jobs == CHUNK_JOBS
        return EncodedJobs(page.jobs, _cut(_arrange(page.sketches, long_first), chunk_jobs), skipped), page.last

    # The next batch is prepared while Postgres takes this one.
    with bar(spool.total) as show, ThreadPoolExecutor(1) as thread:
        coming = thread.submit(prepare)
        while ready := coming.result():
            coming = thread.submit(prepare)
            yield ready[0]
            show(ready[1], f"storing row {ready[1]:,} of {spool.total:,}")


def _arrange(sketches: list[tuple[int, Sketch]], long_first: bool) -> Iterator[tuple[int, Sketch]]:
    """Rows that begin alike go together, so that one worker computes their prefix. Otherwise the order stays."""
    groups = defaultdict(list)
    for number, sketch in sorted(sketches, key=lambda row: -row[1][2]) if long_first else sketches:
        groups[sketch[0]].append((number, sketch))
    return chain.from_iterable(groups.values())


def _cut(sketches: Iterable[tuple[int, Sketch]], chunk_jobs: int) -> list[list[int]]:
    chunks: list[list[int]] = []
    size = 0
    for number, (_, tokens, _) in sketches:
        if not chunks or len(chunks[-1]) == chunk_jobs or size + tokens > _CHUNK_TOKENS:
            chunks.append([])
            size = 0
        chunks[-1].append(number)
        size += tokens
    return chunks
