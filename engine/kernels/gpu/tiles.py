"""Attention's tile sizes, by card and head size. They are kept in `tiles.json`, beside this file.

The file has an entry for each architecture, such as `sm_90`, whose tiles compile without spilling registers.
`python -m benchmarks.gpu.check` times other tiles on a card, and adds the fastest under that card's name.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

TILES_FILE = Path(__file__).with_name("tiles.json")


class Tile(NamedTuple):
    rows: int
    """Pairs of a token and a query head in one program."""
    keys: int
    """Keys in one turn of the program's loop."""
    warps: int
    stages: int
    """Triton's `num_stages`. It is shared between the block table's load and the keys' load, which depends on it,
    so keys are first prefetched at 5."""


class Tiles(NamedTuple):
    prefill: Tile
    """For the spans of many queries: prompts and shared prefixes."""
    decode: Tile
    """For the sequences that have one query."""


TileTable = dict[int, Tiles]
"""One card's tiles, by the largest head size that each is for."""


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    capability: int
    """The compute capability without its point: 90 for an H100."""
    processors: int
    """Its streaming multiprocessors."""


# For float32, which has no use for tensor cores, and for heads that are larger than any in the table.
_SMALLEST = Tile(rows=16, keys=16, warps=4, stages=2)


def read_tiles(card: Card, path: Path = TILES_FILE) -> TileTable:
    """The tiles that were measured on this card, and for other head sizes those of its architecture."""
    entries = json.loads(path.read_bytes())
    # Of the architectures with tensor cores, sm_89 has the least shared memory, so its tiles fit the unlisted ones.
    nearest = "sm_89" if card.capability >= 80 else "sm_75"
    of_architecture = entries.get(f"sm_{card.capability}", entries[nearest])
    return {
        int(head_size): Tiles(Tile(**tiles["prefill"]), Tile(**tiles["decode"]))
        for head_size, tiles in (of_architecture | entries.get(card.name, {})).items()
    }


def choose_tiles(table: TileTable, head_size: int, item_bytes: int) -> Tiles:
    large_enough = [size for size in table if size >= head_size]
    if item_bytes > 2 or not large_enough:
        return Tiles(_SMALLEST, _SMALLEST)
    return table[min(large_enough)]
