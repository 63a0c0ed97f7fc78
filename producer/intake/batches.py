"""Checked rows as the store takes them: with seeds, and cut into chunks."""

from collections import defaultdict
from hashlib import blake2b

from fleet.json_text import to_json
from fleet.outcomes import Failure, Outcome
from fleet.store.intake import Batch
from producer.intake.spool import Row

_CHUNK_JOBS, _CHUNK_TOKENS = 32, 16_384


def make_batch(rows: list[Row], run_seed: int) -> Batch:
    jobs = [(r.number, r.line, to_json(r.custom_id), _seed(r, run_seed), r.input, r.request) for r in rows]
    skipped = [
        (r.number, Outcome.failed(Failure("invalid_row", f"line {r.line}: {r.problem}"))) for r in rows if r.problem
    ]
    return Batch(jobs, _cut([row for row in rows if not row.problem]), skipped)


def _seed(row: Row, run_seed: int) -> int:
    """53 bits, so that a reader with only floats gets it back whole."""
    if row.seed is not None:
        return row.seed
    return int.from_bytes(blake2b(b"%d,%d" % (run_seed, row.number), digest_size=8).digest()) >> 11


def _cut(rows: list[Row]) -> list[list[int]]:
    """Rows that begin alike go together, so that one worker computes their prefix. Otherwise the order stays."""
    groups: dict[int, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.prefix].append(row)
    chunks: list[list[int]] = []
    tokens = 0
    for row in (row for group in groups.values() for row in group):
        if not chunks or len(chunks[-1]) == _CHUNK_JOBS or tokens + row.tokens > _CHUNK_TOKENS:
            chunks.append([])
            tokens = 0
        chunks[-1].append(row.number)
        tokens += row.tokens
    return chunks
