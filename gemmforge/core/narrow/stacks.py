"""The call's arrays as a pass sees them: whole stacks of matrices, of which each workgroup takes one."""

import math
from collections.abc import Sequence

import attrs

from gemmforge.core import batching, ir, matrices
from gemmforge.core.expr import Expr, argument, bounded, maximum, round_up, select, variable, wrap
from gemmforge.core.matrices import HALF
from gemmforge.core.problem import MAX_ADDRESS, MAX_PITCH, MAX_SIZE, MAX_STRIDE, NARROW_PITCH, VECTOR, K, M, N
from gemmforge.core.scaling import Scaling
from gemmforge.core.state import State
from gemmforge.core.types import DType

Bindings = dict[str, Expr]


def word(name: str) -> Expr:
    """The address of an array of 32-bit elements."""
    return variable(name, hi=MAX_ADDRESS, divisor=4)


def operand(state: State, name: str) -> ir.Matrix:
    """A or B as rows × k, or D; with all their rows, of which `gather` and `scatter` pick some."""
    matrix, listed = matrices.matrix(state, name, {"a": "mk", "b": "nk", "d": "mn"}[name]), state.problem.batching
    if {"a": listed.gather, "d": listed.scatter}.get(name):
        return attrs.evolve(matrix, extents=(variable(f"{name}_rows", hi=MAX_SIZE), matrix.extents[1]))
    return matrix


def blocks(state: State, name: str, dtype: DType, scaling: Scaling, pitch: Expr | None = None) -> ir.Matrix:
    """An array with an element for each block of A, B or D, to be read at that matrix's own rows and columns."""
    limit = dtype.elements(NARROW_PITCH - 1 if state.facts.ordinary and name[0] != "d" else MAX_PITCH)
    return attrs.evolve(
        matrices.companion(state, name, dtype, "n"),
        extents={"a": (M, K), "b": (N, K), "d": (M, N)}[name[0]],
        contiguous=int(scaling.layout == "r"),
        pitch=variable(f"ld{name}", hi=limit) if pitch is None else pitch,
        block=scaling.block,
    )


def scales(state: State, name: str, scaling: Scaling | None) -> dict[str, ir.Matrix]:
    """The scales and zero points of A, B or D."""
    return (
        {part: blocks(state, f"{name}_{part}", each, scaling) for part, each in scaling.parts.items()}
        if scaling
        else {}
    )


class Stack:
    """The dimensions of a batch, the groups of B, and the two halves of a gated one; for A, B or D."""

    def __init__(self, state: State, name: str, sources: Sequence[ir.Matrix] = ()) -> None:
        """A dimension along which none of the `sources` moves has one matrix."""
        self.state, self.layers = state, matrices.stack(state, f"{name}_scale", 1)
        self.extents: list[Expr] = []
        for layer in self.layers:
            strides = [each.stride for source in sources for each in source.stack if each.name == layer.name]
            moves = wrap(sum(strides)) > 0 if sources and not state.problem.batching.pointers else 1
            self.extents.append(argument(select(moves, layer.extent, 1)))

    def matrix(self, state: State, at: Sequence[Expr], first: ir.Matrix) -> ir.Matrix:
        place = {HALF: wrap(0)} | {layer.name: each for layer, each in zip(self.layers, at, strict=True)}
        return matrices.placed(first, place | batching.pointers(state, [first], place))

    def reserve(self, like: ir.Matrix, dtype: DType, pitch: Expr, contiguous: int = 1) -> tuple[ir.Matrix, Bindings]:
        """The first of a stack in the workspace, and what makes the call's array of that name mean it."""
        size = bounded(round_up(like.extents[1 - contiguous] * dtype.bytes(pitch), VECTOR), 0, MAX_STRIDE)
        layers: list[ir.Layer] = []
        for layer, extent in zip(self.layers[::-1], self.extents[::-1], strict=True):
            layers.insert(0, layer._replace(extent=extent, stride=argument(select(extent > 1, size, 0))))
            size = bounded(size * extent, 0, MAX_STRIDE)
        name, start = like.name, self.state.reserve(maximum(size, VECTOR))
        alignment = max(math.gcd(dtype.bytes(pitch).divisor, VECTOR), dtype.size)
        first = ir.Matrix(f"{name}_copy", dtype, start, like.extents, contiguous, pitch, alignment, stack=tuple(layers))
        strides = zip(reversed(self.state.problem.distances(name)), reversed(layers), strict=False)
        return first, {name: start, f"ld{name}": pitch} | {distance: layer.stride for distance, layer in strides}
