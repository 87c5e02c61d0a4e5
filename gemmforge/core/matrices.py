"""A call's arrays as matrices of the tile IR, and one of a stack of them."""

from collections.abc import Mapping

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, argument, bounded, maximum, round_up, select, variable, wrap
from gemmforge.core.problem import LINE, MAX_ADDRESS, MAX_GROUPS, MAX_PITCH, MAX_SIZE, MAX_STRIDE, NARROW_PITCH, K, M, N
from gemmforge.core.state import State
from gemmforge.core.types import DType

GROUPS = variable("groups", lo=1, hi=MAX_GROUPS)
HALF = "half"  # the layer that tells a gated product's two matrices apart

# Which matrix of each stack a tile uses, by the layers' names; and the addresses that it read from arrays of pointers.
Place = Mapping[str, Expr]


def batch(state: State) -> dict[str, Expr]:
    """The extents of the batch's dimensions by name, the innermost last."""
    names = (f"batch{each}" for each in range(state.problem.batching.dimensions))
    return {name: variable(name, lo=1, hi=MAX_SIZE) for name in names}


def stack(state: State, array: str, alignment: int) -> tuple[ir.Layer, ...]:
    extents = {"group": GROUPS} if state.problem.batching.groups else batch(state)

    def layer(distance: str) -> ir.Layer:
        name, extent = (HALF, wrap(2)) if distance.endswith("_gap") else list(extents.items())[int(distance[-1])]
        return ir.Layer(wrap(0), extent, variable(distance, hi=MAX_STRIDE, divisor=alignment), name)

    return tuple(map(layer, state.problem.distances(array)))


def matrix(state: State, name: str, axes: str) -> ir.Matrix:
    """A, B, C or D, with these dimensions as its axes and the entry's facts in its expressions."""
    dtype, alignment = state.problem.dtype(name), state.facts.alignment(state.problem, name)
    limit = dtype.elements(NARROW_PITCH - 1 if state.facts.ordinary else MAX_PITCH)
    rows, columns = ({"m": M, "n": N, "k": K}[letter] for letter in axes)
    address = variable(name, hi=MAX_ADDRESS, divisor=alignment)
    pitch = variable(f"ld{name}", hi=limit, divisor=dtype.aligned(alignment))
    contiguous, layers = axes.index(state.problem.dimensions(name)[1]), stack(state, name, alignment)
    return ir.Matrix(name, dtype, address, (rows, columns), contiguous, pitch, alignment, stack=layers)


def companion(state: State, name: str, dtype: DType, along: str) -> ir.Matrix:
    """An array that the epilogue reads, aligned only to its element, which varies along these of D's dimensions."""
    address, layers = variable(name, hi=MAX_ADDRESS, divisor=dtype.size), stack(state, name, dtype.size)
    contiguous = "mn".index(state.problem.dimensions("d")[1] if along == "mn" else along or "n")
    pitch = variable(f"ld{name}", hi=dtype.elements(MAX_PITCH)) if along == "mn" else wrap(0)
    spacing = wrap(int(bool(along)))
    return ir.Matrix(name, dtype, address, (M, N), contiguous, pitch, dtype.size, stack=layers, spacing=spacing)


def placed(matrix: ir.Matrix, place: Place) -> ir.Matrix:
    """The matrix of its stack that a tile uses, with that one's scales."""
    if not place:
        return matrix
    layers = tuple(layer._replace(at=place[layer.name]) for layer in matrix.stack)
    address = sum((layer.at * layer.stride for layer in layers), place.get(matrix.name, matrix.base))
    scales = matrix.scales and ir.Scales(*(x and placed(x, place) for x in (matrix.scales.scale, matrix.scales.zero)))
    return attrs.evolve(matrix, address=address, stack=layers, scales=scales)


def pointed(state: State, matrix: ir.Matrix) -> bool:
    """Whether its address is that of an array of pointers."""
    return state.problem.batching.pointers and matrix.name in ("a", "b", "c", "d")


def copy_pitch(dtype: DType, width: Expr, alignment: int) -> Expr:
    """For a copy's rows: whole cache lines, unless that would double them or take them past NARROW_PITCH."""
    tight, lined = (round_up(maximum(width, 1), dtype.aligned(each)) for each in (alignment, LINE))
    return select((lined < 2 * tight) & (dtype.bytes(lined) < NARROW_PITCH), lined, tight)


def copy_stack(state: State, matrix: ir.Matrix, size: Expr) -> tuple[tuple[ir.Layer, ...], Expr]:
    """For a dense copy of the matrix's stack with `size` bytes for each: its layers, and the number of its matrices.

    What is broadcast is copied once.
    """
    table = [ir.Layer(wrap(0), extent, wrap(1), name) for name, extent in batch(state).items()] * pointed(state, matrix)
    layers, count = [], wrap(1)
    for layer in reversed([*table, *matrix.stack]):
        extent, stride = select(layer.stride > 0, layer.extent, 1), select(layer.stride > 0, size * count, 0)
        state.require(stride <= MAX_STRIDE)
        layers.append(layer._replace(extent=argument(extent), stride=argument(bounded(stride, 0, MAX_STRIDE))))
        count *= extent
    return tuple(layers[::-1]), count


def numbered(extents: Mapping[str, Expr], number: Expr) -> dict[str, Expr]:
    """The place of one in a dense stack."""
    place = {}
    for position, (name, extent) in reversed(list(enumerate(extents.items()))):
        place[name] = number % extent if position else bounded(number, 0, extent.hi - 1)
        number //= extent
    return place
