"""The kinds of case: each provokes one way in which GEMM libraries have failed in the field."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from gemmforge.core.launch import Entry
from gemmforge.core.problem import MAX_GROUPS, NARROW_PITCH, Problem
from gemmforge.core.scaling import Scaling
from gemmforge.device import Device
from gemmforge.verify import Case, Placement, Values

_SCALES = ((1.0, 1.0), (-1.5, 0.25), (2.0, -3.0), (0.75, 1.0))  # alpha and beta, short enough to keep sums exact
_WHOLE_SCALES = ((1.0, 1.0), (2.0, -3.0), (-7.0, 5.0))
_COMPLEX_SCALES = ((1.0, 1.0), (2 - 1j, -3j), (-0.5j, 1 + 2j))
_GRID_LIMIT = 1 << 16
_FILLED = 1 / 8  # of the kernels fill a chip whatever that costs,
_CHEAP_RESULT = 1 << 19  # and the others with about so many elements


@attrs.frozen
class Setting:
    """One entry of a kernel on one device."""

    problem: Problem
    entry: Entry
    device: Device
    full: bool
    random: random.Random
    walking: bool = False  # the kernel is there to test the loop over tiles

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.entry.strategy.tile

    @property
    def thorough(self) -> bool:
        """On a chip a case costs next to nothing."""
        return self.full or not self.device.emulated

    @property
    def ring(self) -> int:
        """A k that has been through every slot, and one more."""
        strategy = self.entry.strategy  # an unrolled loop runs only if its copies and prefetches stay within K
        return (max(strategy.stages, *strategy.lookahead) + strategy.unroll + 1) * self.tile[2]

    @property
    def block(self) -> tuple[int, int, int]:
        """The sides of the operands' blocks of scales; 0 where there are none."""
        (m, a_depth), (n, b_depth) = ((each or Scaling()).block for each in self.problem.scaling)
        return m, n, max(a_depth, b_depth)

    def case(self, m: int | None = None, n: int | None = None, k: int | None = None, **changes: Any) -> Case:
        """The nearest case that the entry serves. A size that is left out is drawn, and leaves a remainder."""
        draw, (tile_m, tile_n, tile_k) = self.random.randrange, self.tile
        drawn = (draw(2, tile_m), draw(2, tile_n), max(tile_k, self.block[2]) + draw(1, tile_k))
        shape = [own if size is None else size for size, own in zip((m, n, k), drawn, strict=True)]
        scale = self.problem.scale
        scales: Any = _WHOLE_SCALES if scale.integer else _COMPLEX_SCALES if scale.complex else _SCALES
        alpha, beta = self.random.choice(scales)
        c = self.random.choice((None, Placement.DENSE)) if self.problem.c == self.problem.d else Placement.DENSE
        case = Case(self.problem, shape, c=c, alpha=alpha, beta=beta, seed=draw(1 << 16))
        if not self.problem.plain:
            others = self.random.choice((Placement.LAST, Placement.ODD))
            case = attrs.evolve(case, others=others, interleave=bool(draw(2))).tempered()
        stack = {name: changes.pop(name) for name in ("count", "ends") if name in changes}
        return attrs.evolve(attrs.evolve(case, **stack).fitted(self.entry), **changes)

    def loose(self, placement: Placement) -> dict[str, Any]:
        """That placement for each matrix of whose alignment the entry assumes nothing."""
        problem, facts = self.problem, self.entry.facts
        names = [name for name in "abd" if facts.alignment(problem, name) == problem.dtype(name).size]
        return dict.fromkeys([*names, "others"], placement)

    def some(self, cases: list[Case], count: int) -> list[Case]:
        return cases if self.thorough else self.random.sample(cases, min(count, len(cases)))


Kind = Callable[[Setting], Iterator[Case]]
USUAL: dict[str, Kind] = {}  # run on every kernel
SLOW: dict[str, Kind] = {}  # the same, but an emulator's default run has them only for the kernels that ask
SPECIAL: dict[str, Kind] = {}  # only for the kernels that ask


def _kind(table: dict[str, Kind]) -> Callable[[Kind], Kind]:
    return lambda function: table.setdefault(function.__name__.replace("_", "-"), function)


@_kind(USUAL)
def edges(at: Setting) -> Iterator[Case]:
    """An edge smaller than the tile or a vector."""
    ms, ns = ((1, 3, 17, size - 1, size + 1) for size in at.tile[:2])
    yield at.case(at.tile[0] + 1, at.tile[1] + 1)
    if at.thorough:
        yield from (at.case(m, n) for m in ms for n in ns)
        yield at.case(*at.tile)
        # Each place where a remainder picks another body, or another wave.
        yield from (at.case(m=size * at.tile[0] // 8 + 1) for size in range(1, 8))
        yield from (at.case(n=size * at.tile[1] // 8 + 1) for size in range(1, 8))
    else:
        yield at.case(at.random.choice(ms[:4]), at.random.choice(ns[:4]))


@_kind(USUAL)
def k_tail(at: Setting) -> Iterator[Case]:
    depth = at.tile[2]
    sizes = (1, 2, 7, depth // 2 + 1, depth - 1, depth, depth + 1, 2 * depth, 2 * depth + 9, at.ring - 1, at.ring)
    yield from at.some([at.case(k=k) for k in sizes], 1)


@_kind(USUAL)
def nan_leak(at: Setting) -> Iterator[Case]:
    """Only the rows and columns that hold an infinity or a NaN give one."""
    yield at.case(at.tile[0] - 1, at.tile[1] - 1, 37, values=Values.POISONED)
    if at.thorough:
        yield at.case(at.tile[0] + 9, at.tile[1] + 9, at.ring + 5, values=Values.POISONED)
        yield at.case(17, 19, 37, values=Values.POISONED, **at.loose(Placement.DENSE))


@_kind(USUAL)
def alignment(at: Setting) -> Iterator[Case]:
    """Alignment assumed, and a read past the allocation."""
    for placement in (Placement.LAST, Placement.SHIFTED, Placement.DENSE)[: 3 if at.thorough else 1]:
        yield at.case(**at.loose(placement))


@_kind(USUAL)
def beta_zero(at: Setting) -> Iterator[Case]:
    """D, C if there is one and, in an emulator, the workspace are full of NaN. An unrolled loop gets a trip too."""
    yield at.case(k=at.ring + 1 if at.entry.strategy.unroll else None, beta=0.0)


@_kind(SLOW)
def offsets(at: Setting) -> Iterator[Case]:
    """32-bit offsets wrap: few rows far apart where the entry takes those, or else many at its largest pitch."""
    far = (Placement.FAR, Placement.FARTHER) if at.full or at.device.emulated else (Placement.FAR,)
    ordinary, cases = at.entry.facts.ordinary, []
    for name in "abdc" if at.problem.c else "abd":
        sizes: dict[str, Any] = {"m": 5, "n": 6, "k": 24, "count": (1,) * max(at.problem.batching.dimensions, 1)}
        if ordinary and name == "b" and at.problem.epilogue.gated:
            continue  # whose pitch doubles if it is interleaved
        if ordinary:
            sizes[at.problem.dimensions(name)[0]] = 2**32 // NARROW_PITCH + 17
        for placement in (Placement.WIDE,) if ordinary else far:
            sizes[name] = placement
            cases.append(at.case(**sizes))
    yield from at.random.sample(cases, 1) if ordinary else cases
    if not (ordinary or at.problem.plain):
        yield at.case(5, 6, 24, others=Placement.FAR)


@_kind(SPECIAL)
def strides(at: Setting) -> Iterator[Case]:
    """Rows that share memory."""
    yield at.case(c=Placement.REPEATED)
    if not at.entry.facts.ordinary:
        yield at.case(a=Placement.REPEATED, b=Placement.OVERLAPPING)
        yield at.case(a=Placement.OVERLAPPING, b=Placement.REPEATED)


@_kind(SPECIAL)
def empty(at: Setting) -> Iterator[Case]:
    if not at.entry.facts.ordinary:
        yield at.case(k=0)
        if not at.problem.output.totals:  # which `matmul` refuses to take from no launch
            yield from (at.case(m=0), at.case(n=0))


@_kind(USUAL)
def rounding(at: Setting) -> Iterator[Case]:
    """Random values stay within the bound, with the same bits each time."""
    scales: dict[str, Any] = {} if at.problem.scale.integer else {"alpha": 0.7, "beta": -1.3}
    yield at.case(values=Values.RANDOM, runs=1 + at.full if at.device.emulated else 20, **scales).tempered()


@_kind(SPECIAL)
def extremes(at: Setting) -> Iterator[Case]:
    """Integers pass through floats: their sum is odd, and past 2²⁴."""
    if at.problem.scale.integer and at.problem.a.bits == 8:
        yield at.case(3, 5, 2049, values=Values.EXTREME)


@_kind(SLOW)
def few_units(at: Setting) -> Iterator[Case]:
    """Persistent loops wrap: the kernel is told that the device has room for two clusters."""
    (down, across), resident = at.entry.strategy.cluster, max(at.entry.strategy.resident, 1)
    m, n = down * at.tile[0] + 5, 2 * resident * across * at.tile[1] + 3
    yield at.case(m, n, at.ring + 1)
    if at.thorough:
        yield from (at.case(m, n, k) for k in (3, at.tile[2], at.tile[2] + 9, at.ring - at.tile[2]))
        yield at.case(9 * at.tile[0] + 5, n)


@_kind(SPECIAL)
def filling(at: Setting) -> Iterator[Case]:
    """On a chip: every compute unit gets several tiles, and the bits stay the same.

    The reference for so large a result takes longer than all other cases together, so most kernels get fewer tiles.
    """
    strategy, tiles = at.entry.strategy, 2 * at.device.units * max(at.entry.strategy.resident, 1)
    if not (at.walking or at.random.random() < _FILLED):
        tiles = min(tiles, _CHEAP_RESULT // (at.tile[0] * at.tile[1]))
    across = math.isqrt(tiles // math.prod(at.case().batch)) + 1
    yield at.case(across * at.tile[0] + 5, across * at.tile[1] + 3, at.ring + at.tile[2] + 7, runs=3)
    if at.full and (at.walking or strategy.split != 1 or strategy.stream or strategy.teams > 1):
        yield at.case(across * at.tile[0] - 1, across * at.tile[1] - 1, 1029, values=Values.RANDOM, runs=5)


@_kind(SPECIAL)
def every_k(at: Setting) -> Iterator[Case]:
    """Every k to past the end of the ring; in an emulator, by default, one from each step."""
    depth = at.tile[2]
    sizes = range(1, at.ring + 2)
    drawn = [start + at.random.randrange(1, depth) for start in range(0, at.ring + 1, depth)]
    yield from (at.case(19, 21, k) for k in (sizes if at.thorough else drawn))


@_kind(SPECIAL)
def grid_limits(at: Setting) -> Iterator[Case]:
    """More tiles along one dimension, or more matrices or groups, than a grid's second axis takes."""
    if dimensions := at.problem.batching.dimensions:
        yield at.case(2, 3, 4, count=(*[1] * (dimensions - 1), 70_000), **at.loose(Placement.DENSE))
        return
    if at.problem.batching.groups:
        yield at.case(300, 3, 4, count=(MAX_GROUPS,), **at.loose(Placement.DENSE))
        return
    long = at.problem.dimensions("d")[0 if at.entry.facts.ordinary else 1]  # rows so long have no ordinary pitch
    sizes: dict[str, Any] = {"m": 1, "n": 1, "k": 2, long: _GRID_LIMIT * at.tile["mn".index(long)] + 3}
    yield at.case(**sizes, **at.loose(Placement.DENSE))


@_kind(SPECIAL)
def lanes(at: Setting) -> Iterator[Case]:
    """Each result is one element of one operand, so a failure names the element that came in its place."""
    m, n, k = at.tile
    yield at.case(m, max(n, k), k, values=Values.PROBE_A, alpha=1.0, beta=0.0)
    yield at.case(max(m, k), n, k, values=Values.PROBE_B, alpha=1.0, beta=0.0)


@_kind(SPECIAL)
def parts(at: Setting) -> Iterator[Case]:
    """K is long enough to be shared out: evenly or not, and with fewer steps than parts."""
    (m, n, depth), ring = at.tile, at.ring
    yield at.case(m + 1, 19, 13 * depth + 5)
    if at.thorough:
        yield from (at.case(19, 21, k) for k in (1, 2 * depth, 3 * depth - 1, 12 * depth, 3 * ring + 1))
        yield at.case(2 * m + 1, 2 * n + 1, 9 * depth + 1, values=Values.POISONED)
        yield at.case(19, 21, 17 * depth + 3, values=Values.RANDOM, runs=2 if at.device.emulated else 20)


@_kind(SPECIAL)
def stacks(at: Setting) -> Iterator[Case]:
    """Matrices of a batch, or experts, lie more than 4 GiB apart; one operand serves a whole batch."""
    batching = at.problem.batching
    names = "b" if batching.groups else "abdc" if at.problem.c else "abd"
    count = (2,) * (1 if batching.groups else batching.dimensions)
    apart = (at.case(5, 6, 24, apart=name, count=count) for name in names)
    yield from at.some([case for case in apart if case.served(at.entry)], 1)
    if batching.dimensions and at.thorough:
        yield from (at.case(shared=name) for name in "ab")
        yield from (at.case(count=(extent, *count[1:])) for extent in (1, 7))


@_kind(SPECIAL)
def groups(at: Setting) -> Iterator[Case]:
    """Groups are empty, end on either side of a tile's edge, run backward or past m, and outnumber a pass's lanes."""
    tile = at.tile[0]
    cases = [
        at.case(9, 19, ends=(0, 0, 0)),
        at.case(tile + 9, 19, ends=(0, 0, tile + 1, tile + 1, 2**31 - 1, 3)),
        at.case(19, 19, ends=(-5, 7, 2, 11, -(2**31))),
        at.case(3 * tile + 1, 19, ends=(tile - 1, 2 * tile - 1, 3 * tile, 3 * tile + 1)),
        at.case(7, 3, 5, count=(300,)),
        at.case(count=(1,)),
    ]
    yield from at.some(cases, 1)
    # The walk goes down a run of one group's tiles before it moves along n. On a chip, the group outlasts a run.
    height, width = (side * count for side, count in zip(at.tile, at.entry.strategy.cluster, strict=False))
    rows = (1 if at.device.emulated else 18) * height + 2
    yield at.case(rows, width + 1, 9, ends=(1, rows))


@_kind(SPECIAL)
def scales(at: Setting) -> Iterator[Case]:
    """The last block is cut short along each side, and behind its scale lies 0xFF or the end of the memory."""
    m, n, k = (max(size, 32) for size in at.block)
    cases = [at.case(m + 1, n + 3, k + 1, others=placement) for placement in (Placement.ODD, Placement.LAST)]
    yield from at.some(cases, 1)
    if at.thorough:
        yield from (at.case(33, 35, size) for size in (k - 1, k, 2 * k - 1, 3 * k + 2, 5 * k - 31))
        yield at.case(
            2 * m + 1, 2 * n + 1, others=Placement.REPEATED if not at.problem.output.computed else Placement.ODD
        )


@_kind(SPECIAL)
def codes(at: Setting) -> Iterator[Case]:
    """Every code of a narrow type keeps its value: its flavour is not confused, and no subnormal is flushed."""
    for name, scaling in zip("ab", at.problem.scaling, strict=True):
        dtype = at.problem.dtype(name)
        if dtype.bits <= 8 and not (scaling and scaling.scale and scaling.scale.bits == 16):  # or they would be rounded
            sizes: dict[str, Any] = {"m": 3, "n": 3, "mn"[name == "b"]: 1 << dtype.bits}
            yield at.case(k=5, values=Values(f"codes-{name}"), alpha=1.0, beta=0.0, **sizes)
