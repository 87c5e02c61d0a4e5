"""Where a tile's elements lie: in fragments, in the accumulator and in LDS. All of it is derived from the atom.

An operand's axes are ROW, along m or n, and COLUMN, along k. The accumulator's are the atom's first operand's rows and
its second's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import attrs
import numpy as np

from gemmforge.core.expr import Expr, wrap
from gemmforge.core.layout import COLUMN, ROW, Digit, Layout, Swizzle, conflict_degree
from gemmforge.core.problem import VECTOR
from gemmforge.core.target import Atom, CopyAtom
from gemmforge.core.types import DType

_LINE = 128  # bytes of one cache line


@attrs.frozen(eq=False)
class Banks:
    """LDS's 4-byte banks, and the lanes that a read serves together: by width, the first lanes of groups of four."""

    count: int
    quads: Mapping[int, Sequence[Sequence[int]]]

    def phases(self, lanes: int, width: int) -> list[list[int]]:
        quads = self.quads.get(width, [range(0, 32, 4)])
        halves = range(0, lanes, 32)
        return [[half + first + i for first in phase for i in range(4)] for half in halves for phase in quads]

    def conflicts(self, addresses: np.ndarray, width: int) -> int:
        return conflict_degree(addresses, width, self.count, self.phases(len(addresses), width))


@attrs.frozen
class Spread:
    """How one operand's `rows` go to `waves` and their atoms.

    Rows are renumbered so that a lane's results lie in runs `hands` times as long as the atom gives.
    """

    atom: Atom
    rows: int
    waves: int
    hands: int = 1
    side: int = 0  # 1 for the atom's second operand

    @property
    def run(self) -> int:
        return self.atom.accumulator.run("register", ROW)

    @property
    def span(self) -> int:
        """The rows among which dealing permutes."""
        groups = (digit.size for digit in self.atom.accumulator.digits("lane") if digit.axis == ROW)
        return self.hands * self.run * math.prod(groups)

    @property
    def together(self) -> int:
        """The atoms of one wave that lie side by side."""
        return max(1, self.span // self.atom.shape[0]) if self.hands > 1 else 1

    @property
    def grain(self) -> int:
        """Sub-tiles of a multiple of this many rows are whole atoms of every wave."""
        return self.atom.shape[0] * self.together * self.waves

    def atoms(self, start: int, rows: int) -> range:
        """A wave's atoms in the sub-tile of these rows."""
        each = self.atom.shape[0] * self.waves
        return range(start // each, (start + rows) // each)

    def over(self, layout: Layout, axis: int, atom: str, wave: str) -> Layout:
        """One atom's layout, repeated over the tile along `axis` by two new inputs."""
        layout = layout.repeat(atom, self.together, axis)
        if self.hands > 1:
            layout = layout.dealt(axis, self.hands, self.span, self.run)
        return layout.repeat(wave, self.waves, axis).repeat(atom, self.rows // self.grain, axis)

    def fragments(self, depth: int) -> Layout:
        """Inputs lane, register, wave, atom and step, the last along k.

        A lane holds a whole burst, in vectors of neighbouring columns, which reorders k, alike for both operands.
        """
        factor = (self.atom.first, self.atom.second)[self.side]
        assert factor
        if self.atom.scale_block and not self.atom.float_scales:
            return self._tiled(self._burst(factor, self.atom.scale_block), depth)
        rows = [digit for digit in factor.digits("register") if digit.axis == ROW]
        held = factor.size("register") // math.prod(digit.size for digit in rows) * self.atom.burst
        run = min(held, self.atom.types[self.side].elements(VECTOR))
        lane = [digit._replace(stride=run) if digit.axis == COLUMN else digit for digit in factor.digits("lane")]
        groups = math.prod(digit.size for digit in lane if digit.axis == COLUMN)
        layout = Layout.of(lane=lane, register=[(run, COLUMN, 1), (held // run, COLUMN, run * groups), *rows])
        return self._tiled(layout, depth)

    def scales(self) -> Layout:
        """Over rows and blocks of k: which scales of a fragment each lane holds."""
        if self.atom.float_scales or not self.atom.scale_block:
            return self.lane_rows()
        return self.over(self._burst(self.atom.details.scales, 1), ROW, "atom", "wave")

    def lane_rows(self) -> Layout:
        """The row that each lane holds of a matrix instruction's factor."""
        factor = (self.atom.first, self.atom.second)[self.side]
        assert factor
        lane = [digit if digit.axis == ROW else (digit.size, None, 0) for digit in factor.digits("lane")]
        return self.over(Layout.of(lane=lane), ROW, "atom", "wave")

    def _burst(self, layout: Layout, block: int) -> Layout:
        """The atoms of a burst take turns by blocks, so a lane's scales are neighbours and one read fetches them."""
        burst, inputs = self.atom.burst, {}
        for name, digits in layout.inputs:
            inputs[name] = [
                (size, axis, stride * burst if axis == COLUMN and stride >= block else stride)
                for size, axis, stride in digits
            ]
        inputs["register"] = [*inputs.get("register", ()), (burst, COLUMN, block)]
        return Layout.of(swizzle=None, **inputs)

    def _tiled(self, layout: Layout, depth: int) -> Layout:
        layout = self.over(layout, ROW, "atom", "wave")
        return layout.repeat("step", depth // layout.shape[COLUMN], COLUMN)


def in_bytes(layout: Layout, dtype: DType) -> Layout:
    """The same with its columns counted in bytes, for elements that share theirs."""

    def converted(digit: Digit) -> Digit:
        if digit.axis != COLUMN:
            return digit
        size, axis, stride = digit
        return Digit(dtype.bytes(size), axis, 1) if stride == 1 else Digit(size, axis, dtype.bytes(stride))

    return Layout.of(swizzle=None, **{name: map(converted, digits) for name, digits in layout.inputs})


def read_width(reads: Layout, inner: int, dtype: DType) -> int:
    """Bytes that a lane reads at once."""
    return math.gcd(dtype.bytes(reads.run("register", inner)), VECTOR)


def accumulator_layout(first: Spread, second: Spread) -> Layout:
    """Inputs lane, register, first, first_wave, second and second_wave."""
    layout = first.over(first.atom.accumulator, ROW, "first", "first_wave")
    return second.over(layout, COLUMN, "second", "second_wave")


def fetched_by(read: CopyAtom, fragments: Layout) -> Layout:
    """What each lane must address, so that a transposing read delivers `fragments`."""
    assert read.fetched
    inputs = dict(fragments.inputs)
    for name in ("lane", "register"):
        (size, axis, stride), *higher = inputs[name]
        traded = read.fetched.size(name)
        inputs[name] = (*read.fetched.digits(name), Digit(size // traded, axis, stride * traded), *higher)
    return Layout.of(swizzle=None, **inputs)


@lru_cache(maxsize=256)
def lds_layout(reads: Layout, inner: int, dtype: DType, banks: Banks) -> Layout:
    """A layout that is contiguous along `inner` and serves `reads` with the fewest bank conflicts.

    The lines that one read touches lie next to each other, and VECTOR bytes always stay together.
    """
    extent = reads.shape[inner]
    whole = reads.run("register", inner) % 3 == 0  # 6-bit codes fill no power of two, and their rows stay in one piece
    line = extent if whole else min(extent & -extent, dtype.elements(_LINE))
    across = [digit for digit in reads.digits("lane") if digit.axis == 1 - inner]
    others = (digit for name, digits in reads.inputs if name != "lane" for digit in digits if digit.axis != inner)
    digits = [*across, *sorted(others, key=lambda digit: digit.stride), (extent // line, inner, line)]

    vector, orders = dtype.elements(VECTOR), [[(line, inner, 1)]]
    if line % (4 * vector) == 0:  # for lanes that each take two vectors in a row: the even ones, and then the odd ones
        orders.append([(vector, inner, 1), (line // vector // 2, inner, 2 * vector), (2, inner, vector)])
    swizzles = (None, *_swizzles(line, vector))
    layouts = (Layout.of(offset=[*order, *digits], swizzle=swizzle) for order in orders for swizzle in swizzles)
    return fewest_conflicts(layouts, reads, inner, dtype, banks)


def fewest_conflicts(layouts: Iterable[Layout], reads: Layout, inner: int, dtype: DType, banks: Banks) -> Layout:
    """The first of the LDS layouts that serve `reads` best."""
    position = reads.coordinates(lane=np.arange(reads.size("lane")))
    width, tried = read_width(reads, inner, dtype), {}
    for layout in layouts:
        tried[layout] = banks.conflicts(dtype.bytes(layout.offset(*position)), width)
        if tried[layout] == 1:
            break
    return min(tried, key=tried.__getitem__)


def _swizzles(line: int, least: int) -> Iterator[Swizzle]:
    for size in (2, 4, 8):
        for target in (least, 2 * least, 4 * least):
            if line % (size * target) == 0:
                yield from (Swizzle(line << shift, target, size) for shift in range(4))


def families(
    where: Callable[[Any, Any], Sequence[Any]], indices: Sequence[Any], thread: Expr, threads: int
) -> Iterator[tuple[tuple[Expr, ...], tuple[int, ...]]]:
    """`where(thread, index)` for each index, as expressions and constants to add to them.

    Indices whose values differ only by constants get the same expressions, and so share their registers.
    """
    everyone = np.arange(threads)
    values = [np.stack([each + 0 * everyone for each in where(everyone, index)]) for index in indices]
    patterns = [(value - value[:, :1]).tobytes() for value in values]
    lowest: dict[bytes, int] = {}
    for i in sorted(range(len(values)), key=lambda i: values[i][:, 0].tolist()):
        lowest.setdefault(patterns[i], i)
    bases = {i: tuple(map(wrap, where(thread, indices[i]))) for i in lowest.values()}
    for value, pattern in zip(values, patterns, strict=True):
        yield bases[lowest[pattern]], tuple((value[:, 0] - values[lowest[pattern]][:, 0]).tolist())
