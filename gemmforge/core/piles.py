"""The call's arrays as a pass sees them: whole stacks of matrices, of which each workgroup takes one."""

import math
from collections.abc import Sequence

import attrs

from gemmforge.core import ir, lanes
from gemmforge.core.expr import Expr, argument, bounded, maximum, round_up, select, variable, wrap
from gemmforge.core.problem import MAX_ADDRESS, MAX_GROUPS, MAX_PITCH, MAX_SIZE, MAX_STRIDE, VECTOR, K, M, N, Problem
from gemmforge.core.scaling import Scaling
from gemmforge.core.state import State
from gemmforge.core.types import DType

Bindings = dict[str, Expr]
Extents = tuple[Expr, Expr]


def address(name: str, dtype: DType) -> Expr:
    return variable(name, hi=MAX_ADDRESS, divisor=dtype.size)


def array(name: str, dtype: DType, extents: Extents, pitch: Expr | None = None, contiguous: int = 1) -> ir.Matrix:
    """One that is aligned only to its element."""
    pitch = variable(f"ld{name}", hi=dtype.elements(MAX_PITCH), divisor=dtype.packing) if pitch is None else pitch
    return ir.Matrix(name, dtype, address(name, dtype), extents, contiguous, pitch, dtype.size)


def aligned(name: str, dtype: DType, extents: Extents, contiguous: int, alignment: int) -> ir.Matrix:
    pitch = variable(f"ld{name}", hi=MAX_PITCH * dtype.packing, divisor=dtype.aligned(alignment))
    start = variable(name, hi=MAX_ADDRESS, divisor=alignment)
    return ir.Matrix(name, dtype, start, extents, contiguous, pitch, alignment)


def operand(state: State, name: str) -> ir.Matrix:
    """A or B as rows × k, or D; with all their rows, of which `gather` and `scatter` pick some."""
    problem, (rows, columns) = state.problem, {"a": "mk", "b": "nk", "d": "mn"}[name]
    extents = {"m": M, "n": N, "k": K}
    if {"a": problem.batching.gather, "d": problem.batching.scatter}.get(name):
        extents["m"] = variable(f"{name}_rows", hi=MAX_SIZE)
    contiguous, alignment = int(problem.dimensions(name)[1] == columns), state.facts.alignment(problem, name)
    return aligned(name, problem.dtype(name), (extents[rows], extents[columns]), contiguous, alignment)


def scales(name: str, scaling: Scaling | None, extents: Extents) -> dict[str, ir.Matrix]:
    """The scales and zero points of a matrix, to be read at its own rows and columns."""
    if scaling is None:
        return {}
    return {
        part: attrs.evolve(
            array(f"{name}_{part}", dtype, extents, None, int(scaling.layout == "r")), block=scaling.block
        )
        for part, dtype in scaling.parts.items()
    }


@attrs.frozen
class Stack:
    """The dimensions of a batch, the groups of B, and the two halves of a gated one."""

    problem: Problem
    suffixes: tuple[str, ...]  # of the names of their strides
    extents: tuple[Expr, ...]

    @classmethod
    def of(cls, problem: Problem, name: str, arrays: Sequence[str] = ()) -> "Stack":
        """That of A, B or D. A dimension along which none of `arrays` moves has one matrix."""
        suffixes, extents = [each.rpartition("_")[2] for each in problem.distances(f"{name}_scale")], []
        for each in suffixes:
            count = variable(each.replace("stride", "batch"), lo=1, hi=MAX_SIZE)
            count = (
                wrap(2) if each == "gap" else variable("groups", hi=MAX_GROUPS) if problem.batching.groups else count
            )
            strides = [_stride(problem, array, each, 1) for array in arrays]
            moves = wrap(sum(strides)) > 0 if arrays and not problem.batching.pointers else wrap(1)
            extents.append(argument(select(moves, count, 1)))
        return cls(problem, tuple(suffixes), tuple(extents))

    def matrix(self, state: State, at: Sequence[Expr], first: ir.Matrix) -> ir.Matrix:
        """One of the call's."""
        start = first.address
        if self.problem.batching.pointers and first.name in "abcd":
            start = lanes.pointer(state, variable(first.name, hi=MAX_ADDRESS, divisor=8) + 8 * at[0], first.alignment)
        strides = (_stride(self.problem, first.name, each, first.alignment) for each in self.suffixes)
        return attrs.evolve(first, address=_moved(start, at, list(strides)))

    def reserve(
        self, state: State, name: str, dtype: DType, extents: Extents, pitch: Expr, contiguous: int = 1
    ) -> tuple[ir.Matrix, Bindings]:
        """The first of a stack in the workspace, for `within`; and what makes the call's array of that name mean it."""
        size = bounded(round_up(extents[1 - contiguous] * dtype.bytes(pitch), VECTOR), 0, MAX_STRIDE)
        layers = []
        for extent in reversed(self.extents):
            layers.insert(0, ir.Layer(wrap(0), extent, argument(select(extent > 1, size, 0))))
            size = bounded(size * maximum(extent, 1), 0, MAX_STRIDE)
        start = state.reserve(maximum(size, VECTOR))
        alignment = max(math.gcd(dtype.bytes(pitch).divisor, VECTOR), dtype.size)
        first = ir.Matrix(name, dtype, start, extents, contiguous, pitch, alignment, stack=tuple(layers))
        strides = {f"{name}_{each}": layer.stride for each, layer in zip(self.suffixes, layers, strict=True)}
        return first, {name: start, f"ld{name}": pitch} | strides

    def within(self, at: Sequence[Expr], first: ir.Matrix) -> ir.Matrix:
        return attrs.evolve(first, address=_moved(first.address, at, [each.stride for each in first.stack]), stack=())


def _stride(problem: Problem, array: str, suffix: str, alignment: int) -> Expr:
    name = f"{array}_{suffix}"
    return variable(name, hi=MAX_STRIDE, divisor=alignment) if name in problem.distances(array) else wrap(0)


def _moved(start: Expr, at: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return start + sum(bounded(x * stride, 0, MAX_ADDRESS) for x, stride in zip(at, strides, strict=True))
