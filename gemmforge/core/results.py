"""From a tile's sums to D: the epilogue as a formula, and its results stored by lanes where no Store will do."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from gemmforge.core import batching, ir, lanes, matrices
from gemmforge.core.expr import Expr, Integer, all_of, variable, wrap
from gemmforge.core.formula import Formula, integer, narrow
from gemmforge.core.layout import Layout
from gemmforge.core.matrices import HALF
from gemmforge.core.narrow import result_passes
from gemmforge.core.narrow.gemm_scales import Factors
from gemmforge.core.problem import MAX_PITCH, READS_C, VECTOR, N, Problem
from gemmforge.core.spelling import spell
from gemmforge.core.state import State
from gemmforge.core.target import Target
from gemmforge.core.types import I32
from gemmforge.core.walk import Tile

_KEPT = 24  # loads that a lane holds for later results to use


def function_operations(target: Target, problem: Problem) -> list[str]:
    """What the target computes for one result of the epilogue's function, by which to estimate its time or length."""
    epilogue = problem.epilogue
    values = [Formula("scalar", (), each, problem.scale) for each in range(1 + epilogue.gated + len(epilogue.inputs))]
    return [node.op for node in spell(epilogue(*values), target.operations, target.name).nodes() if node.args]


class Run(NamedTuple):
    """One lane's neighbours along D's contiguous dimension, from a multiple of their number on."""

    row: Expr  # in the tile
    column: Expr
    sums: Sequence[Sequence[Formula]]  # for each: its sum, or a gated product's two


def runs(state: State, layout: Layout, sums: Sequence[Formula], contiguous: int) -> Iterator[Run]:
    """Those of an Elements, column by column."""
    own = layout.coordinates(thread=lanes.thread(layout.size("thread") * state.strategy.teams))
    length = layout.run("register", contiguous)
    length = min(length & -length, sums[0].dtype.elements(VECTOR))
    for first in sorted(range(0, len(sums), length), key=lambda each: layout.coordinates(register=each)[::-1]):
        row, column = (wrap(x + more) for x, more in zip(own, layout.coordinates(register=first), strict=True))
        yield Run(row, column, [[each] for each in sums[first : first + length]])


def _own(tile: Tile, matrix: ir.Matrix) -> ir.Matrix:
    return attrs.evolve(matrices.placed(matrix, tile.place), extents=(tile.end, N))


class Result:
    def __init__(self, state: State) -> None:
        problem = self.problem = state.problem
        self.matrix = matrices.matrix(state, "d", "mn")
        self.c = matrices.matrix(state, "c", "mn") if problem.c else None
        self.bias = matrices.companion(state, "bias", problem.bias, "n") if problem.bias else None
        if self.bias and problem.epilogue.gated:
            self.bias = attrs.evolve(self.bias, spacing=variable("bias_spacing", hi=MAX_PITCH))
        self.inputs = [
            matrices.companion(state, f"x{i}", x.dtype, x.along) for i, x in enumerate(problem.epilogue.inputs)
        ]
        row_scale = problem.batching.row_scale
        self.row_scale = matrices.companion(state, "row_scale", row_scale, "m") if row_scale else None
        self.by_lanes = problem.batching.scatter or state.strategy.atomic  # whether no Store can write any tile
        self.factors = Factors(state)
        self.measure = result_passes.measure if problem.output.amax else None  # tile IR that follows the epilogue
        if self.measure:
            with state.before("start", 1) as body:
                result_passes.clear_amax(body)
        self.sums_type = self.factors.sums_type  # in which `formula` wants the sums

    def placed(self, matrix: ir.Matrix, tile: Tile, half: int = 0) -> ir.Matrix:
        """D, or a matrix that the epilogue reads, as a tile sees it."""
        place = {**tile.place, HALF: wrap(half)} if self.problem.epilogue.gated else tile.place
        return attrs.evolve(matrices.placed(matrix, place), extents=(tile.end, N))

    def formula(self, tile: Tile, sums: Sequence[Formula], reads_c: bool, adds: bool = True) -> Formula:
        """Of a sum, or a gated product's two. Without `adds`, it leaves out C and the bias."""
        scale, values = self.problem.scale, []
        for half, total in enumerate(sums):
            product = self.factors.finished(functools.partial(self.placed, tile=tile, half=half), total)
            value = Formula("scalar", (), "alpha", scale) * product
            if self.c and reads_c and adds:
                value += Formula("scalar", (), "beta", scale) * self._load(self.c, tile)
            values.append(value + self._load(self.bias, tile, half) if self.bias and adds else value)
        value = self.problem.epilogue(*values, *(self._load(each, tile) for each in self.inputs))
        value = value * self._load(self.row_scale, tile) if self.row_scale else value
        return value if self.measure else self._encoded(tile, value)

    def _encoded(self, tile: Tile, value: Formula) -> Formula:
        return self.factors.encoded(functools.partial(self.placed, tile=tile), value)

    def held(self, tile: Tile, value: Formula) -> Formula:
        """For the Store of values that tile IR has seen in registers: those to `measure` are not yet coded."""
        return self._narrowed(self._encoded(tile, value)) if self.measure else value

    def _load(self, matrix: ir.Matrix, tile: Tile, half: int = 0) -> Formula:
        return Formula("load", (), self.placed(matrix, tile, half), self.problem.scale)

    def promoted(self, tile: Tile, total: ir.Fragment, k: Expr) -> Formula:
        """The sums so far, with those added that were made apart from them for the block that has column `k`."""
        so_far, partial = Formula("element", (), (total, 0, 0), total.dtype), Formula("accumulator", dtype=total.dtype)
        return self.factors.promoted(functools.partial(_own, tile), so_far, partial, k)

    def centred(self, tile: Tile, k: Expr) -> Formula:
        """The integer sums, less what the zero points of the block that starts at column `k` take from them."""
        return self.factors.centred(functools.partial(_own, tile), Formula("accumulator", dtype=I32), k)

    def coded(self, value: Formula) -> Formula:
        """As a Store wants it."""
        return value if self.measure else self._narrowed(value)

    def _narrowed(self, value: Formula) -> Formula:
        return narrow(value, self.matrix.dtype) if self.matrix.dtype.bits == 8 else value

    def put(self, state: State, tile: Tile, runs: Iterable[Run], adding: bool = False) -> None:
        """Applies the epilogue and stores. With `adding`, it adds alpha times the sums to D instead, atomically."""
        matrix, loads = self.placed(self.matrix, tile), _Loads(state, tile)
        dtype, axis = matrix.dtype, matrix.contiguous
        for run in runs:
            width = 1 if adding or self.problem.triangle else min(len(run.sums), dtype.elements(matrix.alignment))
            places = [(run.row + each * (1 - axis), run.column + each * axis) for each in range(len(run.sums))]
            values = [
                loads.resolve(self.formula(tile, sums, True, not adding), *place)
                for sums, place in zip(run.sums, places, strict=True)
            ]
            for first in range(0, len(values), width):  # after the run's loads, as C may be D
                position, wanted = loads.destination(*places[first])
                address = matrix.address + matrix.locate(*position)
                if adding:
                    state.emit(lanes.Atomic("add", values[first], address, wanted))
                else:
                    lanes.put(state, dtype, address, values[first : first + width], wanted)


class _Loads:
    """Fetches what a formula loads, keeping the last few, since many results share a row's or a column's."""

    def __init__(self, state: State, tile: Tile) -> None:
        self.state, self.tile = state, tile
        self.kept: dict[tuple[Expr, Expr], Formula] = {}
        self.rows: dict[Expr, tuple[Expr, Expr]] = {}

    def _inside(self, *place: Integer | None) -> Expr:
        return all_of(wrap(x) < end for x, end in zip(place, self.tile.remaining, strict=True) if x is not None)

    def destination(self, row: Expr, column: Expr) -> tuple[tuple[Expr, Expr], Expr]:
        """Where an element of the tile lies in C and D, and whether it is to be written."""
        problem, (y, x) = self.state.problem, (self.tile.origin[0] + row, self.tile.origin[1] + column)
        wanted = self._inside(row, None)
        if problem.batching.scatter:
            if row not in self.rows:
                self.rows[row] = batching.listed_row(self.state, "scatter", y, wanted)
            y, wanted = self.rows[row]
        side = {"": wrap(1), "lower": y >= x, "upper": y <= x}[problem.triangle]
        return (y, x), wanted & self._inside(None, column) & side

    def resolve(self, formula: Formula, row: Expr, column: Expr) -> Formula:
        """The formula at one element of the tile, in lane variables."""
        position = (self.tile.origin[0] + row, self.tile.origin[1] + column)

        def change(node: Formula) -> Formula:
            if node.op == "position":
                return integer(position[node.detail])
            if node.op != "load":
                return node
            matrix = node.detail
            if matrix.name == "c":
                at, wanted = self.destination(row, column)
                return self._fetch(matrix, at, wanted & (READS_C > 0)).to(node.dtype)
            varies = (matrix.locate(*each).constant != 0 for each in ((row + N, 0), (0, column + N)))
            wanted = self._inside(*(x if used else None for x, used in zip((row, column), varies, strict=True)))
            return self._fetch(matrix, position, wanted).to(node.dtype)

        return formula.rewrite(change)

    def _fetch(self, matrix: ir.Matrix, position: tuple[Expr, Expr], wanted: Expr) -> Formula:
        key = (matrix.address + matrix.locate(*position), wanted)
        value = self.kept.pop(key) if key in self.kept else lanes.fetch(self.state, matrix.dtype, *key)[0]
        self.kept = dict([*self.kept.items(), (key, value)][-_KEPT:])
        return value
