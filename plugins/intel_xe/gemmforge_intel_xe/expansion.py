"""Bursts, whose fragments are several atoms deep, and the expansion of narrow codes in registers.

A burst's codes are 32 bytes of each row, so they are loaded as any other atom's operand is. They are the second
operand, in which a lane has one row: its scale and zero point are then one element of a vector.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from gemmforge.core import ir
from gemmforge.core.codes import FORMATS, SIGN, limits, shr, times
from gemmforge.core.edges import Access
from gemmforge.core.expr import maximum, minimum
from gemmforge.core.formula import Formula, apply, constant, widen
from gemmforge.core.lanes import pack
from gemmforge.core.problem import K
from gemmforge.core.spelling import spell
from gemmforge.core.strategy import Route
from gemmforge.core.target import Target
from gemmforge.core.types import E2M1, E4M3, E5M2, F16, F32, I32, DType
from gemmforge.errors import Refusal
from gemmforge_intel_xe.chips import DEPTH
from gemmforge_intel_xe.context import Context
from gemmforge_intel_xe.formulas import Formulas, Leaf
from gemmforge_intel_xe.gather import Reach
from gemmforge_intel_xe.isa import ELEMENTS, Region

_WORD, _SCALE, _ZERO = (Formula("lane", (), *each) for each in (("codes", I32), ("scale", F32), ("zero", F32)))
_MAGIC = (1024.0, 64.0)  # the f16 in which bit 0, and bit 4, is worth 1


@attrs.frozen
class Expand(ir.Op):
    """Fills a fragment for each atom of a burst with the values of the codes that were loaded from a window."""

    codes: ir.Fragment
    source: ir.Window
    values: tuple[ir.Fragment, ...]


def refusal(access: Access) -> str | None:
    atom, bits = access.atom, access.dtype.bits
    if "ab".index(access.name) == access.strategy.swap:
        return "it expands the atom's second operand only"
    if atom.burst == 1 or atom.shape[2] * atom.burst * bits != 8 * DEPTH:
        return f"it expands {DEPTH} bytes of 4- or 8-bit codes, for a burst of 16-bit atoms"
    if access.scaling and access.scaling.block[1] % atom.shape[2]:
        return f"a block of scales is a multiple of {atom.shape[2]} along k"
    return None


def instructions(access: Access) -> float:
    """About how many it takes for a vector of values, one in each lane."""
    scale, zero = (access.scaling.scale, access.scaling.zero) if access.scaling else (None, None)
    if _in_pairs(access.dtype, access.fed, zero):
        return 2 + bool(scale) / 2
    decoding = 2 + bool(zero and not zero.integer) if access.dtype.integer else 4 if access.dtype == E2M1 else 6
    return decoding + bool(scale) + 1.5 * (access.fed == F16) + 0.25


def _in_pairs(dtype: DType, fed: DType, zero: DType | None) -> bool:
    """Whether f16 arithmetic will do, which takes two values of a lane at once."""
    return dtype.integer and dtype.bits == 4 and fed == F16 and (zero is None or zero.integer)


def split(context: Context, op: ir.Op) -> Iterator[ir.Op]:
    """The same on fragments that are one atom deep."""
    atom = context.program.atom
    depth = atom.shape[2]

    def parts(whole: ir.Fragment) -> tuple[ir.Fragment, ...]:
        shape = (whole.shape[0], depth)
        return tuple(attrs.evolve(whole, name=f"{whole.name}/{i}", shape=shape) for i in range(atom.burst))

    match op:
        case ir.Copy(operand, _, ir.Fragment() as whole) if operand.route == Route.REGISTERS:
            window, view = op.source, None
        case ir.Read(view, whole) if view.source:
            operand, start = view.operand, (view.origin[0] % view.source.shape[0], view.origin[1] + view.skip)
            window = view.source.part(start, view.shape)
            if operand.scales and start[0] + view.shape[0] > view.source.shape[0]:
                raise Refusal("each half of a gated product has scales of its own, so a subtile lies within one")
        case ir.Mask():
            yield from (ir.Mask(each, op.valid - i * depth) for i, each in enumerate(parts(op.fragment)))
            return
        case ir.Mma(a=ir.Fragment() as a, b=ir.Fragment() as b):
            yield from (attrs.evolve(op, a=x, b=y) for x, y in zip(parts(a), parts(b), strict=True))
            return
        case ir.Zero(whole) if whole.operand and whole not in context.staged:
            yield from map(ir.Zero, parts(whole))
            return
        case _:
            yield op
            return
    if operand.matrix.dtype != whole.dtype:
        codes = attrs.evolve(whole, dtype=operand.matrix.dtype)
        yield from (attrs.evolve(op, destination=codes), Expand(codes, window, parts(whole)))
        return
    for i, each in enumerate(parts(whole)):
        if view:
            yield ir.Read(
                attrs.evolve(view, origin=(view.origin[0], view.origin[1] + i * depth), shape=each.shape), each
            )
        else:
            yield ir.Copy(operand, window.part((0, i * depth), each.shape), each)


def _sign(dtype: DType) -> int:
    """Flipping this bit of an integer code adds as much to it, and leaves it unsigned."""
    return int(-limits(dtype)[0])


def _decoded(dtype: DType, place: int, zero: DType | None) -> Formula:
    """The code at this bit of a word, less its zero point."""
    if dtype.integer:  # it becomes the last bits of a float's whole part
        word, place = (shr(_WORD, 16), place - 16) if place >= 16 else (_WORD, place)
        magic = constant(2.0 ** (23 - place) + _sign(dtype), F32)
        biased = (word & (1 << dtype.bits) - 1 << place ^ magic.detail).bits
        if zero and zero.integer:
            return apply("sub", biased, apply("add", _ZERO, magic))
        return apply("sub", biased - float(magic.value), _ZERO) if zero else biased - float(magic.value)
    if dtype == E5M2:
        return widen((shr(_WORD, place - 8) if place else _WORD << 8) & 0xFF00, F16)
    if dtype not in (E2M1, E4M3):
        return widen(shr(_WORD, place), dtype)
    # Its exponent goes to the bottom of an f32's, so that subnormals stay subnormal until they are multiplied.
    form = FORMATS[dtype]
    fields = (1 << dtype.bits - 1) - 1 << form.dropped
    moved = _WORD << 32 - dtype.bits - place >> 9 + form.mantissa - dtype.bits
    value = times((moved & (SIGN | fields)).bits, 2.0 ** (127 - form.bias))
    if not form.nan:
        return value
    # Only NaN's code lies above the largest value. It alone overflows here, and infinity × 0 is NaN.
    return apply("fma", times(value, 2.0**128 / (form.largest + 1)), 0.0, value)


@functools.cache
def _value(target: Target, dtype: DType, place: int, scaled: bool, zero: DType | None) -> Formula:
    value = _decoded(dtype, place, zero)
    return spell(times(value, _SCALE) if scaled else value, target.operations, target.name)


def expand(context: Context, op: Expand) -> None:
    assert op.codes.operand
    axis, dtype, fed, grf = op.codes.operand.axis, op.codes.dtype, op.values[0].dtype, context.code.grf
    spread, scales, (rows, depth) = context.spreads[axis], op.source.matrix.scales, op.values[0].shape
    matrices = {leaf: each for leaf, each in ((_SCALE, scales.scale), (_ZERO, scales.zero)) if each} if scales else {}
    shared = math.gcd(op.source.shape[1], *(each.block[1] for each in matrices.values()))
    zero = matrices[_ZERO].dtype if _ZERO in matrices else None
    for atom, start in itertools.product(range(spread.atoms(rows)), range(0, op.source.shape[1], shared)):
        formulas, within = Formulas(context), atom * spread.atom_bytes
        factors = _factors(formulas, op.source.part((0, start), (rows, 1)), matrices, axis, atom)
        paired = _paired_factors(formulas, dtype, factors) if _in_pairs(dtype, fed, zero) else None
        for first in range(start, start + shared, spread.packed):
            word = context.image(op.codes).view(skip=within + first // spread.packed * grf)
            leaves, values = {**factors, _WORD: word}.__getitem__, context.image(op.values[first // depth])
            places = (within + k % depth // 2 * grf + k % 2 * 2 for k in range(first, first + spread.packed))
            targets = [values.view(ELEMENTS[fed.name], place) for place in places]
            if paired:
                _expand_pairs(formulas, dtype, leaves, paired, targets[::2])
            else:
                bits = range(0, 32, dtype.bits)
                jobs = [(_value(context.program.target, dtype, bit, _SCALE in matrices, zero), leaves) for bit in bits]
                formulas.write(jobs, targets)


def _paired_factors(formulas: Formulas, dtype: DType, factors: Mapping[Formula, Region]) -> dict[str, Region]:
    """Pairs of f16, by the instruction that applies them."""
    zero = _ZERO if _ZERO in factors else constant(0, F32)
    pairs = {"add": [apply("sub", -magic - _sign(dtype), zero) for magic in _MAGIC]}
    pairs |= {"mul": [_SCALE] * 2} if _SCALE in factors else {}
    words = {name: formulas.value(pack(each, F16)[0], factors.__getitem__) for name, each in pairs.items()}
    return {name: formulas.vector(word).view("hf", stride=1) for name, word in words.items()}


def _expand_pairs(
    formulas: Formulas, dtype: DType, leaves: Leaf, paired: Mapping[str, Region], targets: Sequence[Region]
) -> None:
    """A byte is copied to both halves of a word. Its low code stays in one, and its high code in the other."""
    code, doubled = formulas.code, (_WORD & 0xFFFF | _WORD << 16, _WORD & 0xFFFF_0000 | shr(_WORD, 16))
    magic = int((np.array(_MAGIC, np.float16) + _sign(dtype)).view(np.uint32)[0])
    jobs = [(shr(half, bit) & 0x00F0_000F ^ magic, leaves) for half in doubled for bit in (0, 8)]
    values = [formulas.vector(each) for each in formulas.compute(jobs)]
    for name, factor in paired.items():
        results = targets if name == [*paired][-1] else [code.vector() for _ in targets]
        values = [
            code.emit(name, result.view("hf", stride=1), value.view("hf", stride=1), factor, lanes=2 * code.lanes)
            for result, value in zip(results, values, strict=True)
        ]


def _factors(
    formulas: Formulas, window: ir.Window, matrices: Mapping[Formula, ir.Matrix], axis: int, atom: int
) -> dict[Formula, Region]:
    """For the rows of one atom, at a window's first column. Past K's end they are its last: the values are masked."""
    context, column = formulas.context, maximum(window.origin[1], 0)
    column = column if window.valid[1] is None else maximum(minimum(column, K - 1), 0)
    window = attrs.evolve(window, origin=(window.origin[0], column), valid=(window.valid[0], None))
    row = context.spreads[axis].row(context.wave_along(axis), atom) + context.lane
    loaded = {leaf: Reach(context, window, each, None).elements(row, 0) for leaf, each in matrices.items()}
    numbers = {leaf: formulas.number(words, matrices[leaf].dtype) for leaf, words in loaded.items()}
    return {leaf: formulas.register(formulas.convert(each, F32)) for leaf, each in numbers.items()}
