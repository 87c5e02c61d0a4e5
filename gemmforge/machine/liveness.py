"""Which units hold a value that is still needed, and the removal of instructions that make none."""

from gemmforge.machine.program import Block, Program


def live_out(program: Program) -> dict[Block, set[int]]:
    """The units that are live at the end of each block."""
    exposed: dict[Block, set[int]] = {}
    written: dict[Block, set[int]] = {}
    for block in program.blocks:
        reads: set[int] = set()
        writes: set[int] = set()
        for instruction in reversed(list(block)):
            reads.difference_update(instruction.writes)
            reads.update(instruction.reads)
            writes.update(instruction.writes)
        exposed[block], written[block] = reads, writes

    predecessors = program.predecessors()
    live: dict[Block, set[int]] = {block: set() for block in program.blocks}
    pending = dict.fromkeys(program.blocks)
    while pending:
        block, _ = pending.popitem()
        entering = exposed[block] | (live[block] - written[block])
        for predecessor in predecessors[block]:
            if not entering <= live[predecessor]:
                live[predecessor] |= entering
                pending[predecessor] = None
    return live


def remove_dead_code(program: Program) -> None:
    """Drops the instructions that have no effect and whose results nothing reads."""
    for block, live in live_out(program).items():
        live.update(block.branch.reads if block.branch else ())
        kept = []
        for instruction in reversed(block.instructions):
            if instruction.effect or not live.isdisjoint(instruction.writes):
                live.difference_update(instruction.writes)
                live.update(instruction.reads)
                kept.append(instruction)
        block.instructions = kept[::-1]
