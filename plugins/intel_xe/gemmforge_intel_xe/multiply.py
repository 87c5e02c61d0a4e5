"""The products: runs of DPAS, or a multiply-add for each row and word; and the mask on K's tail."""

import functools

from gemmforge.core import ir
from gemmforge.core.expr import Expr, maximum, minimum, wrap
from gemmforge.core.strategy import Route
from gemmforge.machine.program import Pipe
from gemmforge_intel_xe.chips import DEPTH, ROWS, opcode
from gemmforge_intel_xe.code import immediate
from gemmforge_intel_xe.context import Context
from gemmforge_intel_xe.isa import ELEMENTS, MATRIX, NULL, Op, Region

_LONGEST_RUN = 16


@functools.cache
def _pipe(cycles: int) -> Pipe:
    return Pipe("matrix", issue=2, latency=cycles + 32, interval=cycles, matrix=True, early_write=True)


def multiply(context: Context, op: ir.Mma) -> None:
    """The first operand's atoms change fastest: within a run, the hardware reads a repeated second one only once."""
    atom, axes = context.program.atom, (context.first, 1 - context.first)
    name, lanes, runs = opcode(atom), context.lanes, []
    types = [ELEMENTS[each.name] for each in atom.types]
    if name == "dp4a":
        types = [{"b": "d", "ub": "ud"}.get(each, each) for each in types]
    for axis, type in zip(axes, types, strict=False):
        fragment, spread = (op.a, op.b)[axis], context.spreads[axis]
        assert isinstance(fragment, ir.Fragment)
        image, before = context.image(fragment).view(type, stride=1), spread.atoms(op.origin[axis])
        runs.append(
            [(before + i, image.view(skip=i * spread.atom_bytes)) for i in range(spread.atoms(fragment.shape[0]))]
        )

    word = context.spreads[0].word
    products = [(context.sums(op.accumulator, i, j).view(types[2]), y, x) for j, y in runs[1] for i, x in runs[0]]
    # Shorter runs let reads of SLM, which are quick, reuse the registers of fragments sooner.
    longest = _LONGEST_RUN // (2 if Route.STAGED in context.program.strategy.routes else 1)
    for start in range(0, len(products), longest):
        run = products[start : start + longest]
        if name in MATRIX:
            ops = [
                Op(name, lanes, sums, (NULL.view(sums.type) if sums in context.cleared else sums, *factors))
                for sums, *factors in run
            ]
            context.cleared -= {sums for sums, *_ in run}
        else:
            ops = [
                Op(name, lanes, row, (row, second.view(skip=k * lanes), first.view(skip=i * DEPTH + k, stride=0)))
                for k in range(0, DEPTH, word)
                for sums, second, first in run
                for i in range(ROWS)
                for row in [sums.view(skip=i * lanes * word)]
            ]
        context.code.group(ops, _pipe(int(atom.cycles) * len(run)), writes=[context.order])


def mask(context: Context, op: ir.Mask) -> None:
    """Clears the bits of each dword that lie past K's end."""
    assert op.fragment.operand
    axis, code = op.fragment.operand.axis, context.code
    spread, image = context.spreads[axis], context.image(op.fragment)
    valid = maximum(minimum(op.valid, op.fragment.shape[1]), 0) * op.fragment.dtype.bits
    for offset in range(0, context.image_bytes(op.fragment), code.grf):
        word = context.place(axis, (offset // 4 + context.lane) // (spread.word // 4))[1]
        bits = maximum(minimum(valid - word * 8 * spread.word, 32), 0)
        kept = context.integers.shared((bits, "ones"), bits.variables, functools.partial(_ones, context, bits))
        code.emit("and", image.view(skip=offset), image.view(skip=offset), kept)


def _ones(context: Context, bits: Expr) -> Region:
    """A dword with this many low bits set. A shift takes its count modulo 32, so it takes two."""
    code, integers = context.code, context.integers
    half = code.compute("shl", integers.register(wrap(1)), integers.word(bits // 2))
    return code.compute("add", code.compute("shl", half, integers.word(bits - bits // 2)), immediate(-1))
