"""The passes before a GEMM: exact copies of operands in types that the chip has, and the sums of their codes.

Each returns bindings: what the call's names mean for the GEMM that follows.
"""

import attrs

from gemmforge.core import ir, lanes, matrices
from gemmforge.core.codes import times
from gemmforge.core.expr import Expr, Level, argument, bounded, ceil_div, equal, maximum, round_up, wrap
from gemmforge.core.formula import Formula, apply, choose, integer
from gemmforge.core.narrow import stacks
from gemmforge.core.narrow.stacks import Bindings, Stack
from gemmforge.core.narrow.sweep import Piece, Sweep, code, number
from gemmforge.core.narrow.ways import Way
from gemmforge.core.problem import LINE, MAX_ADDRESS, MAX_SIZE, K
from gemmforge.core.scaling import WHOLE, Scaling, sum_block
from gemmforge.core.state import State
from gemmforge.core.types import F32, I32


def copy(state: State, way: Way, name: str) -> Bindings:
    """The operand with k contiguous, rows on whole lines, and all applied that the way does not leave to the GEMM."""
    problem, scaling, (dtype, applied) = state.problem, way.scaling(name), way.step(name)
    assert dtype
    source = stacks.operand(state, name)
    wanted = ("scale",) * (applied == "plain") + ("zero",) * (not way.accumulate.integer)
    parts = {part: each for part, each in stacks.scales(state, name, scaling).items() if part in wanted}
    owner = name if scaling and scaling.ordered else "ba"["ab".index(name)] if way.reordered(name) else ""
    if owner:
        parts["order"] = matrices.companion(state, f"{owner}_order", I32, "n")
    stack = Stack(state, name, [source, *parts.values()])
    pitch = argument(round_up(maximum(K, 1), dtype.aligned(LINE)))
    target, bindings = stack.reserve(source, dtype, pitch)
    sweep = Sweep(source.extents, stack.extents, upright=not source.contiguous)

    def column(state: State, piece: Piece, element: int, place: Formula) -> Piece:
        moved = lanes.index(state, apply("min", apply("max", place, 0), MAX_SIZE), 0, MAX_SIZE)
        return Piece(piece.row, moved, 1, piece.inside(element) & (moved < K), None)

    def codes(state: State, piece: Piece) -> list[Formula]:
        words = piece.read(state, own[name])
        if way.halved(name):
            return [choose("eq", x & 0x7F, 0x7F, 0x80, choose("eq", x & 0xFF, 0x80, 0, x & 0xFF)) for x in words]
        if dtype == source.dtype and not {"scale", "zero"} & {*parts}:
            return [x & (1 << dtype.bits) - 1 for x in words]
        values = [number(word, source.dtype) for word in words]
        if "zero" in parts:
            values = [apply("sub", *pair) for pair in zip(values, piece.numbers(state, own["zero"]), strict=True)]
        if "scale" in parts:
            values = [times(*pair) for pair in zip(values, piece.numbers(state, own["scale"]), strict=True)]
        return [code(value, dtype) for value in values]

    def read(state: State, piece: Piece) -> list[tuple[Piece, list[Formula]]]:
        """Where in the copy which codes go."""
        places = enumerate(piece.read(state, own["order"])) if owner else ()
        singles = [column(state, piece, *each) for each in places]
        if owner == name:
            return [(single, [each]) for single, each in zip(singles, codes(state, piece), strict=True)]
        found = [codes(state, single)[0] for single in singles] if owner else codes(state, piece)
        return [(piece._replace(end=None), found)]  # its rows have room for whole pieces

    def write(state: State, found: list[tuple[Piece, list[Formula]]]) -> None:
        for piece, each in found:
            piece.write(state, own["copy"], each)

    state.decide(f"{name.upper()} is copied to {dtype} before the GEMM")
    with state.before(f"copy_{name}", sweep.grid) as body:
        own = {
            part: stack.matrix(body, sweep.at, each) for part, each in {name: source, "copy": target, **parts}.items()
        }
        if problem.batching.pointers:
            bindings[name] = _tabulate(body, stack, sweep, own["copy"])
        with body.when(_has_rows(body, name, sweep)) as needed:
            sweep.cases(needed, lambda state, whole: sweep.pieces(state, whole, read, write))
    return bindings


def _tabulate(state: State, stack: Stack, sweep: Sweep, copied: ir.Matrix) -> Expr:
    """The address of an array of pointers to the copies."""
    table, address = state.reserve(8 * stack.extents[0]), bounded(copied.address, 0, MAX_ADDRESS)
    words = (
        integer(address % (1 << 16)) | integer(address // (1 << 16) % (1 << 16)) << 16,
        integer(address // (1 << 32)),
    )
    first = equal(lanes.thread() + sum(sweep.at[1:]), 0) & sweep.leader.guard & equal(sum(sweep.origin), 0)
    state.emit(lanes.Put(words, table + 8 * sweep.at[0], 8, first))
    return table


def _has_rows(state: State, name: str, sweep: Sweep) -> Expr:
    """0 for the matrix of a group that ends no later than the one before it. Most experts have no rows in decoding."""
    if name != "b" or not state.problem.batching.groups:
        return wrap(1)
    group, offsets = sweep.at[0], stacks.word("offsets")
    (end,), (start,) = (lanes.fetch(state, I32, offsets + 4 * (group - back), group >= back) for back in (0, 1))
    shared = equal(sweep.layers[0], 1)
    return (lanes.index(state, start < end, 0, 1, Level.WAVE) > 0) | shared


def sums(state: State, way: Way, name: str) -> Bindings:
    """Of each row's codes, over each range of k that shares its scales and zero points; unless the call has them."""
    source, block = stacks.operand(state, name), sum_block(way.inner)
    stack, across = Stack(state, name, [source]), argument(ceil_div(K, block)) if block else wrap(1)
    if (scaling := way.scaling(name)) and scaling.summed:
        return {f"ld{name}_sums": across}
    target, bindings = stack.reserve(attrs.evolve(source, name=f"{name}_sums"), I32, across)
    _add(state, stack, source, attrs.evolve(target, block=(1, block)))
    return bindings


def totals(state: State, name: str) -> None:
    """Of each row's codes, for the caller."""
    source = stacks.operand(state, name)
    dtype = I32 if source.dtype.integer else F32
    _add(state, Stack(state, name), source, stacks.blocks(state, f"{name}_total", dtype, Scaling((1, WHOLE)), wrap(1)))


def _add(state: State, stack: Stack, source: ir.Matrix, target: ir.Matrix) -> None:
    sweep = Sweep(source.extents, stack.extents, target.block, upright=not source.contiguous)
    with state.before(target.name, sweep.grid) as body:
        matrix, total = stack.matrix(body, sweep.at, source), lanes.let(body, lanes.zero(target.dtype))

        def read(state: State, piece: Piece) -> list[Formula]:
            return piece.masked(piece.numbers(state, matrix))

        def add(state: State, values: list[Formula]) -> None:
            state.emit(lanes.Let(total, sum(values, total)))

        sweep.cases(body, lambda state, whole: sweep.pieces(state, whole, read, add))
        own = stack.matrix(body, sweep.at, target)
        sweep.leader.write(body, own, [code(sweep.combined(body, "add", total), target.dtype)])
