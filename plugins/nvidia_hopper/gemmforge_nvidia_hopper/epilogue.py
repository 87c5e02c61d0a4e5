"""Evaluates a formula on the registers of a fragment that is laid out as the accumulator."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Integer, Level, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.problem import LINE
from gemmforge.core.types import F32, DType
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper import formulas
from gemmforge_nvidia_hopper.ptx import HALVES, Register
from gemmforge_nvidia_hopper.target import WARP, WARPGROUP
from gemmforge_nvidia_hopper.tma import in_memory_order

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector

Place = tuple[int, int]  # of one of a lane's elements, from its first
BOTH = frozenset((0, 1))


def _varying(matrix: ir.Matrix) -> frozenset[int]:
    strides = (matrix.pitch, matrix.spacing)[:: 1 if matrix.contiguous else -1]
    return frozenset(axis for axis in BOTH if matrix.block[axis] and strides[axis].constant != 0)


@functools.lru_cache(maxsize=256)
def _axes(formula: Formula) -> dict[Formula, frozenset[int]]:
    """For each node, after its arguments: the axes of the tile along which its value changes."""
    axes: dict[Formula, frozenset[int]] = {}
    for node in formula.nodes():
        if node.op in ("load", "position"):
            axes[node] = _varying(node.detail) if node.op == "load" else frozenset([node.detail])
        elif node.op in ("accumulator", "element", "lane") or (
            node.op == "integer" and node.detail.level == Level.LANE
        ):
            axes[node] = BOTH
        else:
            axes[node] = frozenset().union(*(axes[arg] for arg in node.args))
    return axes


class Epilogue:
    """`window` places the whole tile, for the formula's loads. Elements are named by their place."""

    def __init__(
        self, selector: Selector, formula: Formula, source: ir.Fragment, window: ir.Window, dtype: DType
    ) -> None:
        self.selector, self.writer, self.source = selector, selector.writer, source
        self.window, self.dtype = window, dtype
        self.finished = formula.op == "accumulator" and source.dtype == dtype
        self.paired = dtype.bits == 8 and formula.name in (f"narrow.{each}" for each in formulas.PAIRED)
        self.formula = formula.args[0] if self.paired else formula
        self.layout, self.axes = selector.accumulator_layout, _axes(self.formula)
        self.own = self.layout.coordinates(wave=selector.wave, lane=selector.lane)
        self._loaded: dict[tuple[Expr, DType, DType], list[Register]] = {}
        self._values: dict[tuple[Formula, tuple[int, ...]], Register] = {}
        self._kept: dict[tuple[Formula, tuple[int, ...]], Register] = {}
        self._spread: dict[Formula, dict[int, Register]] = {}

    def start(self, places: Sequence[Place]) -> None:
        """Begins all the loads of vectors and scalars at once, so that their latencies overlap.

        A lane needs few elements of a vector along the atom's first axis, and a quarter of one along its second. So the
        lanes of a warp each work on one in every 32 of those, and later hand the results round.
        """
        selector = self.selector
        second = 1 - selector.first
        for node in self.axes if selector.atom.asynchronous else ():
            if node.op == "load" and self.axes[node] == BOTH and node.detail.plain:
                self._prefetch(node.detail)
        whole = (node for node, axes in self.axes.items() if axes == BOTH)
        for node in dict.fromkeys(arg for each in whole for arg in each.args):
            if self.axes[node] == BOTH or not node.leaves("load"):
                continue
            if self.axes[node] == {second} and selector.atom.asynchronous and node.dtype.bits == 32:
                starts = sorted({place[second] // WARP for place in places})
                self._spread[node] = {each: self._one_each(node, each * WARP + selector.lane % WARP) for each in starts}
            elif selector.atom.asynchronous or not self.axes[node]:
                self._kept |= {self._key(node, place): self._value(node, place) for place in places}

    def _prefetch(self, matrix: ir.Matrix) -> None:
        """Asks for each line of the tile, since the registers hold only a part's loads at a time."""
        selector, window, line = self.selector, self.window, matrix.dtype.elements(LINE)
        (rows, width), threads = in_memory_order(matrix, window.shape), selector.waves * WARPGROUP
        for top, column in itertools.product(range(0, rows, threads), range(0, width, line)):
            row = selector.wave * WARPGROUP + selector.lane + top
            place = in_memory_order(matrix, (row, column))
            address = self.writer.address(matrix.address + matrix.locate(*window.position(*place)), 64)
            guard = self.writer.guard(window.inside(*place) & (row < rows))
            self.writer.emit("prefetch.global.L2", address, guard=guard)

    def _one_each(self, node: Formula, index: Expr) -> Register:
        second = 1 - self.selector.first
        position = (wrap(0), index) if second else (index, wrap(0))
        wanted = index < self.window.shape[second]
        return formulas.evaluate(self.writer, node, lambda leaf: self._located(leaf, position, wanted)[0])

    def forget(self) -> None:
        """Frees the registers of what elements have shared so far, but for what `start` began."""
        self._loaded, self._values = {}, dict(self._kept)

    def words(self, places: Sequence[Place]) -> list[Register]:
        """These elements of the result, packed."""
        count = max(4 // self.dtype.size, 1)
        if self.finished:
            registers = self.selector.registers(self.source)
            return [registers[self._index(self.source, place) // count] for place in places[::count]]
        if count == 1:
            return list(map(self.element, places))
        pairs = list(map(self.pair, places[::2], places[1::2]))
        if count == 2:
            return pairs
        return [self.writer.make("prmt.b32", *two, HALVES[0]) for two in zip(pairs[::2], pairs[1::2], strict=True)]

    def pair(self, *places: Place) -> Register:
        """Two elements of 8 or 16 bits, at the bottom of a word."""
        writer, dtype = self.writer, self.formula.dtype
        if self.dtype.bits == 8 and not self.paired:
            return writer.make("prmt.b32", *map(self.element, places), "0x0040")
        if dtype.bits == 64:
            return writer.make("mov.b32", list(map(self.element, places)))
        numbers = (formulas.convert(writer, self._value(self.formula, place), dtype, F32) for place in places)
        return formulas.narrow(writer, self.dtype, *numbers)

    def element(self, place: Place) -> Register:
        """One element of the result, in a register of its own size or, if that is 8 bits, at the bottom of a word."""
        value = self._value(self.formula, place)
        if self.dtype.bits == 8:
            return formulas.narrow(self.writer, self.dtype, value) if self.paired else value
        return formulas.convert(self.writer, value, self.formula.dtype, self.dtype)

    def _key(self, node: Formula, place: Place) -> tuple[Formula, tuple[int, ...]]:
        return node, tuple(place[axis] for axis in sorted(self.axes[node]))

    def _value(self, root: Formula, place: Place) -> Register:
        """Each node is computed once for all the places that it has the same value in."""
        values, waiting = self._values, [root]
        while waiting:
            node, key = waiting[-1], self._key(waiting[-1], place)
            args = [] if key in values or node in self._spread else [self._key(arg, place) for arg in node.args]
            if missing := [arg for arg in args if arg not in values]:
                waiting.append(missing[0][0])
                continue
            waiting.pop()
            if key not in values and node in self._spread:
                word, lane = divmod(key[1][0], WARP)
                holder = self.writer.integer(self.own[1 - self.selector.first] + lane)
                values[key] = self.writer.make("shfl.sync.idx.b32", self._spread[node][word], holder, 31, "0xffffffff")
            elif key not in values:
                leaves = functools.partial(self._leaf, place)
                values[key] = formulas.instruction(self.writer, node, [values[arg] for arg in args], leaves)
        return values[self._key(root, place)]

    def _leaf(self, place: Place, node: Formula) -> Register:
        if node.op in ("accumulator", "element"):
            fragment, rows, columns = node.detail or (self.source, 0, 0)
            return self._read(fragment, (place[0] + rows, place[1] + columns), node.dtype)
        count, odd, first = 1, 0, list(place)
        if node.op == "load" and node.detail.plain and node.detail.alignment >= 2 * node.detail.dtype.size:
            axis, window = node.detail.contiguous, self.window
            even = window.origin[axis].divisor % 2 == 0 and window.step[axis] == 1
            count = 2 if self.layout.run("register", axis) > 1 and even else 1
            odd = place[axis] % count
            first[axis] -= odd
        return self._located(node, (self.own[0] + first[0], self.own[1] + first[1]), 1, count)[odd]

    def _located(self, node: Formula, position: tuple[Expr, Expr], wanted: Integer, count: int = 1) -> list[Register]:
        """Each address is loaded once, and two neighbours together where they are aligned."""
        window, matrix = self.window, node.detail
        if node.op == "position":
            return [self.writer.register(window.position(*position)[node.detail])]
        address = matrix.address + matrix.locate(*window.position(*position))
        key = (address, matrix.dtype, node.dtype)
        if key not in self._loaded:
            varying = _varying(matrix)  # along another axis, one element serves all
            top, left = (window.origin[axis] if axis in varying else wrap(0) for axis in (0, 1))
            rows, columns = (window.valid[axis] if axis in varying else None for axis in (0, 1))
            inside = attrs.evolve(window, origin=(top, left), valid=(rows, columns)).inside(*position) & wanted
            self._loaded[key] = formulas.load(self.writer, matrix, address, inside, count, node.dtype)
        return self._loaded[key]

    def _index(self, fragment: ir.Fragment, place: Place) -> int:
        index = self.selector.places(fragment).get(place)
        if index is None:
            raise Refusal(f"element {place} of {fragment.name} is not in the registers of the lane that needs it")
        return index

    def _read(self, fragment: ir.Fragment, place: Place, dtype: DType) -> Register:
        writer, bits = self.writer, fragment.dtype.bits
        word, part = divmod(self._index(fragment, place), max(32 // bits, 1))
        value = self.selector.registers(fragment)[word]
        if bits >= 32:
            return formulas.convert(writer, value, fragment.dtype, dtype)
        code = writer.make("shr.u32", value, part * bits) if part else value
        return code if self.finished and bits == 8 else formulas.decode(writer, code, fragment.dtype, dtype)
