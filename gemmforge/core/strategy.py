"""How to compute, and its text form: `tile=256x256x64,waves=2x2,remainders=split/split/halving`."""

import enum
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from gemmforge.errors import RequestError


class Mode(enum.StrEnum):
    """What the remainder driver does about one dimension."""

    IGNORE = "ignore"  # the entry serves only multiples of the tile
    GENERAL = "general"  # one guarded body
    SPLIT = "split"  # a clean body and a guarded one, behind a branch
    KNOWN = "known"  # the entry serves only the remainder of the problem's shape, as a constant
    HALVING = "halving"  # a clean body, then the smallest of a chain of halved bodies that covers the remainder


class Route(enum.StrEnum):
    """An operand's hops from global memory to the matrix unit."""

    SHARED = "shared"  # the matrix unit reads shared memory
    DIRECT = "direct"  # shared memory, then registers
    STAGED = "staged"  # registers, shared memory, registers
    REGISTERS = "registers"  # no shared memory


class Lowering(enum.StrEnum):
    SKEWED = "skewed"  # every wave copies and multiplies, the copies running ahead
    ROLES = "roles"  # one more wave does all the copying


class Overlap(enum.StrEnum):
    """What a persistent workgroup does about the gap between two tiles."""

    NONE = "none"
    DEFERRED = "deferred"  # a finished tile waits in registers and is stored during the next one's first steps
    TURNS = "turns"  # two sets of `waves` take tiles in turn, so that one multiplies while the other finishes


class Order(enum.StrEnum):
    """In which a workgroup's walk, and the chip as a whole, takes the tiles."""

    LINEAR = "linear"  # row by row
    GROUPED = "grouped"  # down `group` rows of tiles before each move along n
    SERPENTINE = "serpentine"  # the same, every other group from right to left
    HILBERT = "hilbert"  # the same, along a Hilbert curve through each square of `group` × `group` tiles


AUTO = "auto"
MAX_STEPS = 32  # in a ring, a prefetch or an unrolled loop: code is written for each


def _count(text: str, least: int = 1, most: int = 4096) -> int:
    if not least <= int(text) <= most:
        raise ValueError(f"{text} is not from {least} to {most}")
    return int(text)


def _steps(text: str, least: int = 0) -> int:
    return _count(text, least, MAX_STEPS)


def _flag(text: str) -> bool:
    if text not in ("yes", "no", "true", "false", "1", "0"):
        raise ValueError("it is yes or no")
    return text in ("yes", "true", "1")


def _field(read: Callable[[str], Any], default: Any = attrs.NOTHING, length: int = 0, separator: str = "x") -> Any:
    def parse(text: str) -> Any:
        parts = text.split(separator)
        parts *= length if len(parts) == 1 and separator == "/" else 1
        if len(parts) != length:
            raise ValueError(f"it takes {length} values joined by {separator!r}")
        return tuple(map(read, parts))

    return attrs.field(default=default, metadata={"parse": parse if length else read, "separator": separator})


@attrs.frozen(cache_hash=True)
class Strategy:
    """Pairs run over (m, n) or (A, B), triples over (m, n, k) or (A, B, D)."""

    tile: tuple[int, int, int] = _field(_count, length=3)
    waves: tuple[int, int] = _field(_count, length=2)  # that multiply; they take turns by atoms along m and n
    atom: str = _field(str)
    swap: bool = _field(_flag, False)  # B is the atom's first operand
    lowering: Lowering = _field(Lowering, Lowering.SKEWED)
    routes: tuple[Route, Route] = _field(Route, (Route.DIRECT, Route.DIRECT), 2, "/")
    stages: int = _field(lambda text: _steps(text, 1), 2)  # slots of the ring
    prefetch: int = _field(_steps, 1)  # steps by which the skewed lowering's copies run ahead
    # Steps by which it prefetches into the nearest cache, and into the last level; 0: not at all.
    lookahead: tuple[int, int] = _field(_steps, (0, 0), 2, "/")
    warm: bool = _field(_flag, False)  # the skewed lowering starts by touching the operands' pages
    unroll: int = _field(_steps, 0)  # steps in a trip of its unguarded loop; 0: it has none
    subtile: tuple[int, int] = _field(lambda text: _count(text, 0), (0, 0), 2)  # rows of a fragment; 0: the whole tile
    cluster: tuple[int, int] = _field(_count, (1, 1), 2)
    resident: int = _field(lambda text: _count(text, 0), 1)  # workgroups a compute unit; 0: one for each tile
    split: int = _field(lambda text: _count(text, 0), 1)  # parts of K for separate workgroups; 0: to fill the chip
    stream: bool = _field(_flag, False)  # the tiles of a last, partial round share their steps evenly among workgroups
    atomic: bool = _field(_flag, False)  # parts of K are added to D as they finish, in any order
    teams: int = _field(lambda text: _count(text, 1, 16), 1)  # sets of `waves`, which share out each step's range of k
    walk: Order = _field(Order, Order.SERPENTINE)
    group: int = _field(_count, 8)  # the walk goes down this many tiles along m before it moves along n
    overlap: Overlap = _field(Overlap, Overlap.NONE)
    chunk: int = _field(lambda text: _count(text, 0), 0)  # stored at a time, along the atom's second axis; 0: all
    remainders: tuple[Mode, Mode, Mode] = _field(Mode, (Mode.SPLIT,) * 3, 3, "/")
    edges: tuple[str, str, str] = _field(str, (AUTO,) * 3, 3, "/")
    scales: tuple[str, str, str] = _field(str, (AUTO,) * 3, 3, "/")  # the way in which each matrix's scales are applied

    @property
    def turns(self) -> int:
        """The sets of `waves` that have a tile of their own."""
        return 2 if self.overlap == Overlap.TURNS else 1

    def __str__(self) -> str:
        def spell(field: Any) -> str:
            value = getattr(self, field.name)
            if isinstance(value, tuple):
                return str(field.metadata["separator"].join(map(str, value)))
            return ("no", "yes")[value] if isinstance(value, bool) else str(value)

        return ",".join(f"{field.name}={spell(field)}" for field in attrs.fields(Strategy))


Wishes = Mapping[str, Any]  # the fields of a strategy that the user has fixed


def parse_wishes(text: str) -> dict[str, Any]:
    """The fields that a text form sets. `Strategy(**parse_wishes(str(strategy)))` gives the strategy back."""
    fields, wishes = attrs.fields_dict(Strategy), {}
    for item in filter(str.strip, text.split(",")):
        name, _, value = (part.strip() for part in item.partition("="))
        if name not in fields:
            raise RequestError(f"a strategy has no field {name!r}; its fields are {', '.join(fields)}")
        try:
            wishes[name] = fields[name].metadata["parse"](value.lower())
        except ValueError as error:
            raise RequestError(f"strategy field {name}={value} is wrong: {error}") from None
    return wishes
