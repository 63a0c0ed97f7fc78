"""Times attention's tiles on this card, and writes the fastest into the table that the engine reads.

Compiling takes far longer than timing. So many tasks first compile the candidates and check their results,
which fills Triton's cache on disk. One task then has the card alone, and times those that passed.
"""

import json
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from triton.runtime.errors import OutOfResources

from benchmarks.gpu.attention_work import AttentionWork, attention_cases
from benchmarks.gpu.machine import Machine
from benchmarks.kernel_checks import close_by_token
from engine.kernels.gpu.kernels import TritonKernels
from engine.kernels.gpu.tiles import TILES_FILE, Tile, Tiles, choose_tiles, read_tiles

Candidate = tuple[str, Tile]
"""A field of `Tiles`, and a tile for it."""

_SHARES_OF_A_HEAD_SIZE = 4


@dataclass(frozen=True, slots=True)
class Share:
    """One task's part of a head size's candidates."""

    head_size: int
    index: int
    count: int

    def __str__(self) -> str:
        return f"heads of {self.head_size}, part {self.index + 1}"

    def file(self, machine: Machine) -> Path:
        return machine.scratch / f"tiles-{self.head_size}-{self.index}.jsonl"


def shares(machine: Machine) -> list[Share]:
    if machine.smoke:
        return [Share(64, 0, 1)]
    count = _SHARES_OF_A_HEAD_SIZE
    return [Share(head_size, index, count) for head_size in (128, 64, 256) for index in range(count)]


def _current_tiles(machine: Machine, head_size: int) -> Tiles:
    return choose_tiles(read_tiles(machine.card), head_size, machine.dtype.itemsize)


def _candidates(machine: Machine, head_size: int) -> list[Candidate]:
    """The tiles in use come first. Tiles that could only spill registers or overflow shared memory are left out."""
    current = _current_tiles(machine, head_size)
    found = [("prefill", current.prefill), ("decode", current.decode)]
    if machine.smoke:
        return [*found, ("prefill", Tile(64, 16, 4, 5)), ("decode", Tile(16, 16, 4, 5))]
    key_counts = [keys for keys in (32, 64, 128) if keys * head_size <= 128 * 128]
    for rows, keys, warps, stages in product((64, 128), key_counts, (4, 8), (5, 3)):
        output_registers = rows * head_size // (32 * warps)
        if output_registers <= 128:
            found.append(("prefill", Tile(rows, keys, warps, stages)))
    for keys, warps, stages in product(key_counts, (2, 4, 8), (5, 3, 7)):
        found.append(("decode", Tile(16, keys, warps, stages)))
    return list(dict.fromkeys(found))


def _kernels(machine: Machine, head_size: int, candidate: Candidate) -> TritonKernels:
    """They never split a sequence's keys, so small batches and large ones use the same compiled code."""
    kind, tile = candidate
    return TritonKernels(0, {head_size: _current_tiles(machine, head_size)._replace(**{kind: tile})})


def check_candidates(machine: Machine, share: Share) -> None:
    cases = attention_cases(machine.smoke)
    works = {kind: AttentionWork(machine, replace(cases[kind], sequences=2), share.head_size) for kind in Tiles._fields}
    passed, too_large, wrong = 0, 0, []
    for kind, tile in _candidates(machine, share.head_size)[share.index :: share.count]:
        work = works[kind]
        expected = work.run_sdpa(*(tensor.float() for tensor in work.unpaged())).flatten(0, 1)
        try:
            close_by_token(work.run(_kernels(machine, share.head_size, (kind, tile))), expected)
        except OutOfResources:
            too_large += 1
        except AssertionError:
            wrong.append(f"{kind} {tile}")
        else:
            passed += 1
            with share.file(machine).open("a") as file:
                print(json.dumps([kind, tile]), file=file)
    print(f"{passed} tiles give the right result, and {too_large} do not fit this card.")
    if wrong:
        raise RuntimeError(f"These tiles give a wrong result: {', '.join(wrong)}.")


def time_candidates(machine: Machine, report_folder: Path) -> None:
    """A smoke test leaves the engine's own table as it is."""
    entries = json.loads(TILES_FILE.read_bytes())
    targets = [report_folder / TILES_FILE.name] if machine.smoke else [report_folder / TILES_FILE.name, TILES_FILE]
    for head_size in dict.fromkeys(share.head_size for share in shares(machine)):
        winners = {kind: _fastest(machine, head_size, kind)._asdict() for kind in Tiles._fields}
        entries.setdefault(machine.card.name, {})[str(head_size)] = winners
        for path in targets:
            path.write_text(json.dumps(entries, indent=2) + "\n")
    print(f"The winners are in {' and '.join(map(str, targets))}, under {machine.card.name!r}.")


def _fastest(machine: Machine, head_size: int, kind: str) -> Tile:
    """Both kinds of tile also serve sequences that share a prefix, so the time of that case is added."""
    cases = [case for name, case in attention_cases(machine.smoke).items() if name in (kind, "shared prefix")]
    works = [AttentionWork(machine, case, head_size) for case in cases]
    current: Tile = getattr(_current_tiles(machine, head_size), kind)
    times = {}
    for tile in dict.fromkeys([current, *_passed_tiles(machine, head_size, kind)]):
        kernels = _kernels(machine, head_size, (kind, tile))
        times[tile] = sum(machine.seconds(partial(work.run, kernels)) for work in works)
    ranked = sorted(times, key=times.__getitem__)
    print(f"Heads of {head_size}, {kind}: of {len(times)} tiles, the one in use takes {times[current] * 1e6:,.0f} us.")
    for tile in ranked[:3]:
        print(f"    {times[tile] * 1e6:,.0f} us: {tile}")
    return ranked[0]


def _passed_tiles(machine: Machine, head_size: int, kind: str) -> list[Tile]:
    files = [share.file(machine) for share in shares(machine) if share.head_size == head_size]
    lines = [line for file in files if file.exists() for line in file.read_text().splitlines()]
    return [Tile(*tile) for its_kind, tile in map(json.loads, lines) if its_kind == kind]
