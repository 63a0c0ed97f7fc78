"""How many tokens rows have, and which would not fit. A process of the worker's does it, since that needs torch."""

import json
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import IO

from fleet.errors import InputError, UnavailableError
from fleet.local.daemon import own_command
from producer.bars import bar
from producer.intake.spool import Spool

_MOST_MISFITS = 1000


@dataclass(frozen=True, slots=True)
class Misfit:
    custom_id: str
    place: str
    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Count:
    """All but `rows` and the misfits are of the rows that fit."""

    model: str
    context_tokens: int
    rows: int
    prompt_tokens: int
    most_completion_tokens: int
    shortest: int
    median: int
    longest: int
    histogram: dict[int, int]
    """Rows by the power of two that their prompt's tokens do not exceed."""
    misfit_rows: int
    misfits: list[Misfit]
    """The first thousand."""


def count_tokens(spool: Spool, model: str) -> Count:
    lengths, most_output, misfit_rows, misfits = Counter[int](), 0, 0, list[Misfit]()
    with tempfile.TemporaryFile() as requests, bar(spool.total) as show:
        requests.writelines(f"{job[5]}\n".encode() for job in spool.jobs() if job[5])
        answers = _measure(model, requests)
        context_tokens = int(next(answers))
        for answer, (number, line, custom_id, *_) in zip(answers, (job for job in spool.jobs() if job[5]), strict=True):
            if isinstance(found := json.loads(answer), dict):
                misfit_rows += 1
                misfits += [Misfit(json.loads(custom_id), spool.name_lines(line), **found)][
                    : _MOST_MISFITS - len(misfits)
                ]
            else:
                lengths[found[0]] += 1
                most_output += found[1]
            if number % 1000 == 0:
                show(number, f"counting row {number:,} of {spool.total:,}")
    ranked, histogram = sorted(lengths) or [0], Counter[int]()
    for length in sorted(lengths):
        histogram[1 << (length - 1).bit_length()] += lengths[length]
    so_far = accumulate(lengths[length] for length in ranked)
    median = next(length for length, rows in zip(ranked, so_far, strict=True) if 2 * rows >= lengths.total())
    tokens = sum(length * rows for length, rows in lengths.items())
    spread = (ranked[0], median, ranked[-1], dict(histogram))
    return Count(model, context_tokens, spool.total, tokens, most_output, *spread, misfit_rows, misfits)


def _measure(model: str, requests: IO[bytes]) -> Iterator[bytes]:
    requests.seek(0)
    command = own_command("worker", "measure", f"--model={model}")
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdin=requests, stdout=subprocess.PIPE, stderr=log) as child:
            try:
                yield from child.stdout or ()
            except BaseException:
                child.kill()
                raise
        if child.returncode:
            log.seek(0)
            cause = log.read().decode(errors="replace").rpartition("Error: ")[2].strip()[-1000:]
            raise (InputError if child.returncode == InputError.exit_status else UnavailableError)(cause)
