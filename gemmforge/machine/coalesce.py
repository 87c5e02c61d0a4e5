"""Removes copies by having the instruction that makes a value write it where it is copied to."""

from collections import Counter
from collections.abc import Callable

from gemmforge.machine.program import Instruction, Program, Register


def coalesce(program: Program, is_copy: Callable[[Instruction], bool]) -> None:
    """Handles single registers that are written once, in the block of the copy `operands[0] = operands[1]`."""
    mentions = Counter(
        unit for block in program.blocks for each in block for unit in (*each.reads, *each.writes)
    )  # fmt: skip
    for block in program.blocks:
        instructions = block.instructions
        touched: dict[int, list[int]] = {}  # the positions that mention each unit
        removed = set()
        for position, copy in enumerate(instructions):
            if is_copy(copy) and (pair := _interchangeable(copy)):
                target, source = pair
                old, new = source.units[0], target.units[0]
                users = touched.get(old, [])
                if len(users) == mentions[old] - 1 > 0 and _free_from(instructions, touched.get(new), users[0], new):
                    for user in users:
                        _rename(instructions[user], old, target)
                    touched.setdefault(new, []).extend(users)
                    mentions[new] += len(users) - 1
                    removed.add(position)
                    continue
            for unit in (*copy.reads, *copy.writes):
                touched.setdefault(unit, []).append(position)
        block.instructions = [each for position, each in enumerate(instructions) if position not in removed]


def _interchangeable(copy: Instruction) -> tuple[Register, Register] | None:
    target, source = copy.operands
    if not isinstance(target, Register) or not isinstance(source, Register):
        return None
    return (target, source) if source.root.size == 1 and source.files == target.files and not source.pinned else None


def _free_from(instructions: list[Instruction], positions: list[int] | None, start: int, unit: int) -> bool:
    """Whether the instruction at `start` may overwrite the unit: nothing later mentions it."""
    if not positions or positions[-1] < start:
        return True
    first = instructions[start]
    return positions[-1] == start and unit not in first.writes and not first.pipe.early_write


def _rename(instruction: Instruction, old: int, target: Register) -> None:
    new = target.units[0]
    instruction.reads = [new if unit == old else unit for unit in instruction.reads]
    instruction.writes = [new if unit == old else unit for unit in instruction.writes]
    instruction.operands = [
        target if isinstance(operand, Register) and operand.units == (old,) else operand
        for operand in instruction.operands
    ]
