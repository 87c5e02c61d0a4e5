"""The table of instructions, and their decoding into closures."""

import functools
import re
from collections.abc import Callable
from enum import Enum, auto

import numpy as np
from attrs import frozen

from gemmforge.emulation import at_line

from .parse import Entry, Instruction, Name
from .state import Step, Wait, Warps
from .values import LANES, POISON_WORD, Fault, choose, uniform

Decoder = Callable[..., Step]


class Scope(Enum):
    """Who must execute an instruction together."""

    LANE = auto()
    WARP = auto()
    WARPGROUP = auto()


@frozen
class _Row:
    pattern: re.Pattern[str]
    decoder: Decoder
    scope: Scope
    writes: bool


_TABLE: list[_Row] = []


def instruction(pattern: str, scope: Scope = Scope.LANE, writes: bool = False) -> Callable[[Decoder], Decoder]:
    """Registers a decoder, which takes the pattern's groups and then the operands. `writes`: the first is a result."""

    def register(decoder: Decoder) -> Decoder:
        _TABLE.append(_Row(re.compile(pattern), decoder, scope, writes))
        return decoder

    return register


def names(operand: Name | tuple[Name, ...]) -> tuple[Name, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


@functools.cache
def _look_up(opcode: str) -> tuple[_Row, tuple[str, ...]]:
    for row in _TABLE:
        if match := row.pattern.fullmatch(opcode):
            return row, match.groups("")
    raise Fault("unknown instruction")


def decode(entry: Entry) -> list[Step]:
    multiplies = [each for each in entry.instructions if each.opcode.startswith("wgmma.mma_async")]
    fragments = {name for each in multiplies for part in each.operands if isinstance(part, tuple) for name in part}
    program = []
    for each in entry.instructions:
        try:
            program.append(_decode(each, fragments))
        except Fault as fault:
            raise at_line(each.line, each.text, fault) from None
        except (TypeError, AttributeError, ValueError) as error:
            raise at_line(each.line, each.text, "unknown instruction: its operands do not fit") from error
    return program


def _decode(statement: Instruction, fragments: set[Name]) -> Step:
    row, groups = _look_up(statement.opcode)
    step = row.decoder(*groups, *statement.operands)
    if row.scope is Scope.WARPGROUP:
        step = _converged(step)
    elif touched := fragments.intersection(statement.registers()):
        step = _watched(step, touched)
    if statement.guard is None:
        return step
    results = names(statement.operands[0]) if row.writes else ()
    return _guarded(step, statement.guard, statement.negated, row.scope, results)


def _watched(step: Step, touched: set[Name]) -> Step:
    """An ordinary instruction on registers that some wgmma uses."""

    def watched(warps: Warps) -> Wait | None:
        warpgroup = warps.warpgroup
        if not warpgroup.busy.isdisjoint(touched):
            raise Fault(f"{min(map(str, warpgroup.busy & touched))} belongs to a wgmma in flight")
        if warpgroup.touched is not None:
            warpgroup.touched |= touched
        return step(warps)

    return watched


def _converged(step: Step) -> Step:
    """Warps that have branched apart meet again; the last to come runs the instruction for all."""

    def converged(warps: Warps) -> Wait | None:
        if len(warps.lanes) < LANES:
            warpgroup = warps.warpgroup
            if other := warpgroup.arrived:
                if other.next != warps.next:
                    raise Fault(f"other warps of the warpgroup execute line {other.line} instead")
                warps.absorb(other)
            warpgroup.arrived = warps if len(warps.lanes) < LANES else None
            if warpgroup.arrived:
                return lambda: False
        return step(warps)

    return converged


def _guarded(step: Step, guard: str, negated: bool, scope: Scope, results: tuple[Name, ...]) -> Step:
    def guarded(warps: Warps) -> Wait | None:
        registers = warps.registers
        condition = registers[guard]
        if uniform(condition):
            if condition == POISON_WORD:
                raise Fault(f"{guard} was never written")
            return step(warps) if bool(condition) != negated else None
        chosen = warps.present & (np.logical_not(condition) if negated else condition.astype(bool, copy=False))
        everyone, lanes = warps.lanes, chosen.nonzero()[0]
        if len(lanes) in (0, len(everyone)):
            return step(warps) if len(lanes) else None
        if scope is not Scope.LANE:
            warps.split(chosen)
            return None
        before = [registers[name] for name in results if name != "_"]
        warps.lanes = lanes
        wait = step(warps)
        warps.lanes = everyone
        for name, old in zip((name for name in results if name != "_"), before, strict=True):
            registers[name] = choose(chosen, registers[name], old)
        return wait

    return guarded
