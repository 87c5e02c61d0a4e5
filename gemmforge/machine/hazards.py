"""Pads the final instruction stream wherever the hardware does not interlock."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from gemmforge.machine.program import Block, Instruction, Program


class HazardRules(Protocol):
    """How many wait states must lie between two instructions that touch one physical unit."""

    @property
    def window(self) -> int:
        """The most that any rule asks for."""

    def after_write(self, first: Instruction, second: Instruction, unit: int) -> int:
        """`first` writes the unit; `second` reads or writes it."""

    def after_read(self, first: Instruction, second: Instruction, unit: int) -> int:
        """`first` reads the unit; `second` writes it."""


def pad_hazards(
    program: Program,
    rules: HazardRules,
    make_padding: Callable[[int], Iterable[Instruction]],
    counts: Callable[[Instruction], bool] = lambda instruction: True,
) -> None:
    """Inserts `make_padding(wait_states)` where the rules ask for more distance than some path gives.

    Only the instructions that `counts` picks are wait states, or have hazards; every loop must hold one.
    """
    predecessors = program.predecessors()
    padded = {}
    for block in program.blocks:
        writers: dict[int, list[tuple[int, Instruction]]] = {}
        readers: dict[int, list[tuple[int, Instruction]]] = {}
        recent = _recent(block, predecessors, 0, rules.window, counts)
        for between, earlier in sorted(recent, key=lambda seen: -seen[0]):
            for table, units in ((writers, earlier.writes), (readers, earlier.reads)):
                for unit in units:
                    table.setdefault(unit, []).append((-between, earlier))

        result: list[Instruction] = []
        now = 0  # wait states so far; an instruction is recorded with the count just after it
        for instruction in block:
            if not instruction.pipe.issue:
                continue
            if not counts(instruction):
                result += [instruction] * (instruction is not block.branch)
                continue
            due, horizon = now, now - rules.window
            for table, units, rule in (
                (writers, (*instruction.reads, *instruction.writes), rules.after_write),
                (readers, instruction.writes, rules.after_read),
            ):
                for unit in units:
                    for then, earlier in reversed(table.get(unit, ())):
                        if then <= horizon:
                            break
                        due = max(due, then + rule(earlier, instruction, unit))
            if due > now:
                result += make_padding(due - now)
            if instruction is not block.branch:
                result.append(instruction)
            now = due + 1
            event = (now, instruction)
            for table, units in ((readers, instruction.reads), (writers, instruction.writes)):
                for unit in units:
                    table.setdefault(unit, []).append(event)
        padded[block] = result
    for block, instructions in padded.items():
        block.instructions = instructions


def _recent(
    block: Block,
    predecessors: Mapping[Block, list[Block]],
    distance: int,
    window: int,
    counts: Callable[[Instruction], bool],
) -> Iterator[tuple[int, Instruction]]:
    """The instructions that can run within `window` before the block, each with the wait states in between."""
    for predecessor in predecessors[block]:
        between = distance
        for instruction in reversed(list(predecessor)):
            if between >= window:
                break
            if instruction.pipe.issue and counts(instruction):
                yield between, instruction
                between += 1
        else:
            yield from _recent(predecessor, predecessors, between, window, counts)
