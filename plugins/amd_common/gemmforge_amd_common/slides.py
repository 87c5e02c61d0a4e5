"""Selects a Shift: results move to their owners one place at a time, across registers and lanes.

A vector's rows lie within one wave, so only the wave and the atoms that hold the last vector do any work.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from gemmforge.core import ir
from gemmforge.core.expr import Level, all_of, equal, variable, wrap
from gemmforge.machine.program import Register
from gemmforge_amd_common.context import Context
from gemmforge_amd_common.isa import MOVE, VGPR


@attrs.frozen
class Slide(ir.Op):
    """A Shift by one, within some atoms along its axis."""

    shift: ir.Shift
    atoms: range


def expand(context: Context, op: ir.Shift) -> Iterator[ir.Op]:
    spread = context.storage["ab"[op.axis]].spread
    wave, rows = context.wave_along(context.wave * context.lanes, op.axis), spread.grain // spread.waves
    assert rows % op.width == 0
    counter = variable("slide", hi=op.width, level=Level.WAVE)
    for start in range(0, spread.rows, spread.grain):
        loop = ir.Loop(counter, wrap(0), op.by, wrap(1), (Slide(op, spread.atoms(start, spread.grain)),))
        yield ir.If(equal(op.start // rows, wave + start // rows), (loop,))


def slide(context: Context, op: Slide) -> None:
    code, integers, layout, axis = context.code, context.integers, context.accumulator_layout, op.shift.axis
    name, width, lane = context.accumulator_inputs[axis], op.shift.width, context.thread % context.lanes
    wave, lanes = context.wave_along(context.thread, axis), np.arange(context.lanes)

    def neighbour(lane: Any, atom: int, register: int) -> tuple[Any, dict[str, Any]]:
        """An element's place along the axis, and who holds the next; the last of a vector gets its first."""
        position = list(layout.coordinates(lane=lane, register=register, **{name: atom}))
        own = position[axis]
        position[axis] = own - own % width + (own + 1) % width
        return own, layout.locate(*position)

    def moves(atom: int, register: int) -> Iterator[tuple[tuple[int, int], Any, Any]]:
        """Each atom and register that some lanes take from, the condition of those lanes, and their source lane."""
        (own, found), (place, source) = neighbour(lanes, atom, register), neighbour(lane, atom, register)
        needed = (own + 0 * lanes) % width < width - 1
        pairs = np.stack([found[name] + 0 * lanes, found["register"] + 0 * lanes], axis=1)[needed]
        distinct = list(dict.fromkeys(map(tuple, pairs.tolist())))
        moved = wrap(place + layout.coordinates(**{f"{name}_wave": wave})[axis]) >= op.shift.start
        for each in distinct:
            its = [equal(source[name], each[0]), equal(source["register"], each[1])] * (len(distinct) > 1)
            crosses = (found["lane"] != lanes)[needed].any()
            yield each, all_of([moved, *its]), wrap(source["lane"]) * 4 if crosses else None

    plan = {at: list(moves(*at)) for at in itertools.product(op.atoms, range(layout.size("register")))}
    other = context.storage["ba"[axis]].spread

    def words(atom: int, register: int, line: int) -> list[Register]:
        element = context.sum(line, atom, register) if axis else context.sum(atom, line, register)
        return [word for part in element.parts for word in part]

    for line in other.atoms(0, other.rows):
        old = functools.cache(functools.partial(_read, context))
        homes = {word.units: word for at in plan for word in words(*at, line)}
        new: dict[tuple[int, ...], Register] = {}
        for at, sources in plan.items():
            for source, condition, address in sources:
                for target, word in zip(words(*at, line), words(*source, line), strict=True):
                    value, current = old(homes[word.units]), new.get(target.units) or old(homes[target.units])
                    if address is not None:
                        value = code.vector("ds_bpermute_b32", integers.vector(address), value)
                    if context.sum_bits < 32:
                        value = code.vector("v_perm_b32", value, current, integers.constant(_half(source[1], at[1])))
                    new[target.units] = code.vector("v_cndmask_b32", current, value, integers.mask(condition))
        for units, value in new.items():
            code.emit(MOVE, homes[units], value)


def _read(context: Context, word: Register) -> Register:
    return word if word.files == (VGPR,) else context.code.vector(MOVE, word)


def _half(source: int, target: int) -> int:
    """The v_perm_b32 selector that puts one element of its first source in the place of one of its second."""
    half = 0x0706 if source % 2 else 0x0504
    return half << 16 | 0x0100 if target % 2 else 0x03020000 | half
