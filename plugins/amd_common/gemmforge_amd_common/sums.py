"""The registers of fragments that are laid out as the accumulator, and the names that lane operations have for them."""

from __future__ import annotations

import itertools

import attrs
import numpy as np

from gemmforge.core import ir, lanes
from gemmforge.core.expr import wrap
from gemmforge.core.formula import ACCUMULATOR, Formula
from gemmforge.core.layout import Digit, Layout
from gemmforge.core.types import F32
from gemmforge.errors import Refusal
from gemmforge.machine.program import Register
from gemmforge_amd_common.context import Context, Element
from gemmforge_amd_common.isa import VGPR
from gemmforge_amd_common.numbers import variables

Position = tuple[int, int]  # of an element that the first lane holds; the other lanes' lie as far from their first


def multiplied(context: Context) -> ir.Fragment:
    """The one that the atoms add to."""
    products = (op.accumulator for op in ir.walk(context.program.body) if isinstance(op, ir.Mma))
    return context.remembered("multiplied", lambda: next(products))


def indices(context: Context) -> dict[Position, tuple[int, ...]]:
    """The atom along m, the atom along n, and the sum within it."""

    def make() -> dict[Position, tuple[int, ...]]:
        layout, names = context.accumulator_layout, (*context.accumulator_inputs, "register")
        found = list(itertools.product(*(range(layout.size(name)) for name in names)))
        inputs = dict(zip(names, np.array(found).T, strict=True))
        rows, columns = ((each + 0 * inputs["register"]).tolist() for each in layout.coordinates(**inputs))
        return dict(zip(zip(rows, columns, strict=True), found, strict=True))

    return context.remembered("sum indices", make)


def within(context: Context, origin: Position, shape: tuple[int, int]) -> list[Position]:
    """Counted from the origin."""
    moved = ((row - origin[0], column - origin[1]) for row, column in indices(context))
    return [at for at in moved if 0 <= at[0] < shape[0] and 0 <= at[1] < shape[1]]


def element(context: Context, fragment: ir.Fragment, at: Position) -> Element:
    """Other fragments than the multiplied one have a register for each part of a number, where the VALU reaches it."""
    if fragment == multiplied(context):
        return context.sum(*indices(context)[at])
    dtype, spare = fragment.dtype, context.code.dialect.accumulator_files
    files = (VGPR,) if spare == (VGPR,) or _fits(context) else spare[::-1]

    def make() -> Element:
        words = -(-dtype.part.size // 4)
        return Element(tuple(context.code.program.register(files, words, words) for _ in range(1 + dtype.complex)))

    return context.remembered((fragment, at), make)


def _fits(context: Context) -> bool:
    """Whether a second set of sums leaves half the VGPRs to all else."""
    return len(indices(context)) * context.sum_bits // 32 <= VGPR.count // 2


def registers(context: Context, fragment: ir.Fragment) -> list[Register]:
    if fragment == multiplied(context):
        return list(context.accumulators.values())
    return [part for at in within(context, (0, 0), fragment.shape) for part in element(context, fragment, at).parts]


def inlined(context: Context, block: ir.Block) -> ir.Block:
    """With what each Elements writes in its place, so that loops know all the variables that they change."""

    def inline(op: ir.Op) -> ir.Block:
        match op:
            case lanes.Elements() if op.fragment.dtype.bits < 32:
                return _widened(context, op)
            case lanes.Elements():
                return inlined(context, op.write(*_named(context, op.fragment)))
            case ir.Loop():
                return (attrs.evolve(op, body=inlined(context, op.body)),)
            case ir.If():
                return (ir.If(op.condition, inlined(context, op.then), inlined(context, op.otherwise)),)
        return (op,)

    return tuple(each for op in block for each in inline(op))


def _widened(context: Context, op: lanes.Elements) -> ir.Block:
    """Lanes read narrow sums in a copy."""
    copy = ir.Fragment(f"wide_{op.fragment.name}", F32, op.fragment.shape)
    layout, names = _named(context, copy)
    block = inlined(context, op.write(layout, names))
    if any(isinstance(each, lanes.Let) and each.name in names for each in ir.walk(block)):
        raise Refusal(f"lane operations cannot change sums of {op.fragment.dtype}")
    anywhere = ir.Window(context.program.operands[0].matrix, (wrap(0), wrap(0)), copy.shape, (None, None))
    return ir.Compute(ACCUMULATOR, op.fragment, anywhere, copy), *block


def _named(context: Context, fragment: ir.Fragment) -> tuple[Layout, list[Formula]]:
    whole, names = context.accumulator_layout, context.accumulator_inputs

    def cut(digit: Digit) -> Digit:
        return digit._replace(size=min(digit.size, -(-fragment.shape[digit.axis or 0] // digit.stride)))

    layout = Layout.of(
        thread=[digit for name in ("lane", *(f"{each}_wave" for each in names)) for digit in whole.digits(name)],
        register=[*whole.digits("register"), *(cut(digit) for name in names[::-1] for digit in whole.digits(name))],
    )

    def named(register: int) -> Formula:
        homes = element(context, fragment, layout.coordinates(register=register)).parts
        own = {f"{fragment.name}.{register}{mark}": home for mark, home in zip(("", "i"), homes, strict=False)}
        variables(context).update(own)
        parts = tuple(Formula("lane", (), name, lanes.number_type(fragment.dtype.part)) for name in own)
        return Formula("complex", parts, None, fragment.dtype) if fragment.dtype.complex else parts[0]

    return layout, [named(each) for each in range(layout.size("register"))]
