"""Layouts: which element of a tile a wave, lane and register, or a memory offset, stands for.

Each input is read as mixed-radix digits, lowest first, and each digit moves along one axis of the tile. Here
lane = i + 16 × (k // 4) and register = k % 4 hold element (i, k) of a 16×16 fragment:

>>> fragment = Layout.of(lane=[(16, ROW, 1), (4, COLUMN, 4)], register=[(4, COLUMN, 1)])
>>> fragment.shape, fragment.coordinates(lane=35, register=2)
((16, 16), (3, 10))
>>> fragment.locate(3, 10)
{'lane': 35, 'register': 2}

Memory is a layout with the one input `offset`, in elements. A swizzle XORs one field of it into another; this one
rotates the 8-element chunks of 64-element rows:

>>> memory = Layout.of(offset=[(64, COLUMN, 1), (16, ROW, 1)], swizzle=Swizzle(source=64, target=8, size=8))
>>> memory.offset(*fragment.coordinates(lane=35, register=2))
210

The same calls take expressions, which gives addresses and masks, and numpy arrays, which gives bank conflicts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

ROW, COLUMN = 0, 1


class Digit(NamedTuple):
    size: int
    axis: int | None  # None: every value of this digit holds a copy of the same element
    stride: int


class Swizzle(NamedTuple):
    """offset ^ (offset // source % size × target), which is its own inverse."""

    source: int
    target: int
    size: int

    def __call__(self, offset: Any) -> Any:
        return offset ^ (offset // self.source % self.size * self.target)


@attrs.frozen(cache_hash=True)
class Layout:
    inputs: tuple[tuple[str, tuple[Digit, ...]], ...]
    swizzle: Swizzle | None = None

    def __attrs_post_init__(self) -> None:
        for axis in (ROW, COLUMN):
            covered = 1
            for digit in sorted((d for _, ds in self.inputs for d in ds if d.axis == axis), key=lambda d: d.stride):
                if digit.stride != covered:
                    raise ValueError(f"{self} leaves a gap or an overlap at {covered} along axis {axis}")
                covered *= digit.size

    @classmethod
    def of(cls, *, swizzle: Swizzle | None = None, **inputs: Iterable[tuple[int, int | None, int]]) -> Layout:
        return cls(tuple((name, tuple(Digit(*d) for d in ds if d[0] > 1)) for name, ds in inputs.items()), swizzle)

    def digits(self, name: str) -> tuple[Digit, ...]:
        return dict(self.inputs).get(name, ())

    def size(self, name: str) -> int:
        """How many values that input takes."""
        return math.prod(digit.size for digit in self.digits(name))

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = (math.prod(d.size for _, ds in self.inputs for d in ds if d.axis == axis) for axis in (0, 1))
        return rows, columns

    def coordinates(self, **inputs: Any) -> tuple[Any, Any]:
        """(row, column); an input that is left out counts as 0."""
        position: list[Any] = [0, 0]
        for name, digits in self.inputs:
            value, below = inputs.get(name, 0), 1
            if self.swizzle and name == "offset":
                value = self.swizzle(value)
            for digit in digits:
                if digit.axis is not None:
                    position[digit.axis] = position[digit.axis] + value // below % digit.size * digit.stride
                below *= digit.size
        return position[ROW], position[COLUMN]

    def locate(self, row: Any, column: Any) -> dict[str, Any]:
        """The inputs that hold an element; the first, where several hold copies."""
        found = {}
        for name, digits in self.inputs:
            value, below = 0, 1
            for digit in digits:
                if digit.axis is not None:
                    value = value + (row, column)[digit.axis] // digit.stride % digit.size * below
                below *= digit.size
            found[name] = self.swizzle(value) if self.swizzle and name == "offset" else value
        return found

    def offset(self, row: Any, column: Any) -> Any:
        return self.locate(row, column)["offset"]

    def run(self, name: str, axis: int) -> int:
        """How many consecutive values of an input are neighbours along `axis`: the widest access that fits."""
        length = 1
        for digit in self.digits(name):
            if (digit.axis, digit.stride) != (axis, length):
                break
            length *= digit.size
        return min(length, self.swizzle.target) if self.swizzle and name == "offset" else length

    def repeat(self, name: str, size: int, axis: int | None) -> Layout:
        """`size` of these side by side along `axis` (None: copies), told apart by a new top digit of input `name`."""
        digit = (size, axis, 0 if axis is None else self.shape[axis])
        return Layout.of(swizzle=self.swizzle, **(dict(self.inputs) | {name: (*self.digits(name), digit)}))

    def transposed(self) -> Layout:
        flip = {ROW: COLUMN, COLUMN: ROW, None: None}
        inputs = {name: [(d.size, flip[d.axis], d.stride) for d in digits] for name, digits in self.inputs}
        return Layout.of(swizzle=self.swizzle, **inputs)

    def dealt(self, axis: int, hands: int, span: int, low: int = 1) -> Layout:
        """Renumbers `axis` as cards are dealt: within each `span`, packets of `low` neighbours go round `hands` piles.

        Position ((pile × span/hands/low) + packet) × low + i becomes (packet × hands + pile) × low + i. Applied to an
        accumulator and to the operand along the same axis, it leaves the product unchanged.
        """
        pile = span // hands

        def renumber(digit: Digit) -> Iterable[tuple[int, int | None, int]]:
            if digit.axis != axis:
                return [digit]
            end = digit.stride * digit.size
            cuts = sorted({digit.stride, end} | {cut for cut in (low, pile, span) if digit.stride < cut < end})
            return [
                (
                    stop // start,
                    axis,
                    start if not low <= start < span else start * hands if start < pile else start // pile * low,
                )
                for start, stop in itertools.pairwise(cuts)
            ]

        inputs = {name: [piece for digit in digits for piece in renumber(digit)] for name, digits in self.inputs}
        return Layout.of(swizzle=self.swizzle, **inputs)


def conflict_degree(addresses: np.ndarray, width: int, banks: int, phases: Iterable[Sequence[int]]) -> int:
    """Most turns that one phase of lanes needs to access `width` bytes at these byte addresses; 1 is conflict-free."""
    worst = 1
    for lanes in phases:
        words = np.unique(addresses[list(lanes), None] // 4 + np.arange(max(width // 4, 1)))
        worst = max(worst, int(np.bincount(words % banks).max()))
    return worst
