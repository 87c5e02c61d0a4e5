"""From allocated functions to a zebin and its text: registers get their numbers, and instructions their waits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from gemmforge.core.kernel import Function, Module
from gemmforge.core.target import Target
from gemmforge.machine.program import Block, Register
from gemmforge_intel_xe import messages, scoreboard
from gemmforge_intel_xe.allocator import Thread
from gemmforge_intel_xe.code import Group
from gemmforge_intel_xe.encode import SIZE, encode
from gemmforge_intel_xe.isa import GRF, MATRIX, NULL, Op, Region, Waits, text
from gemmforge_intel_xe.zebin import Listing, zebin


@attrs.frozen
class XeAssembler:
    target: Target
    version: str = "own encoder"
    padded: bool = False

    def cautious(self) -> XeAssembler:
        """The same with every instruction finished before the next starts, for `gemmforge doctor`."""
        return attrs.evolve(self, padded=True)

    def assemble(self, functions: Sequence[Function]) -> Module:
        lines, listings, resources = [], [], {}
        for function in functions:
            thread: Thread = function.code
            blocks = _finish(thread)
            if self.padded:
                blocks = {block: [each for op in ops for each in _drained(op)] for block, ops in blocks.items()}
            starts = itertools.accumulate((SIZE * len(ops) for ops in blocks.values()), initial=0)
            labels = {block.label: start for block, start in zip(blocks, starts, strict=False)}
            ops = [op for each in blocks.values() for op in each]
            jumps = (labels.get(str(op.function), 0) - SIZE * number for number, op in enumerate(ops))
            code = b"".join(encode(op, thread.chip, jump) for op, jump in zip(ops, jumps, strict=True))
            listings.append(Listing(function.launch, code, _environment(function, ops)))
            lines += _lines(thread, blocks)
            resources[function.launch.function] = {
                "grfs": thread.vectors + thread.scalars,
                "grf_file": thread.file,
                "shared_bytes": thread.shared_bytes,
            }
        return Module("\n".join(lines), zebin(self.target.details, listings), resources, (".asm", ".zebin"))

    def check(self, module: Module) -> list[str]:
        from gemmforge_intel_xe.checks import check

        return check(module.binary, module.assembly)

    def stamp(self, binary: bytes) -> tuple[int, list[int]]:
        """For the C launcher: where the IP version is, and those of this chip's dies without their revisions."""
        from gemmforge_intel_xe.reader.chips import chip_named
        from gemmforge_intel_xe.reader.zebin import version_position

        dies = chip_named(self.target.name).versions
        return version_position(binary), [architecture << 8 | release for architecture, release in dies]


def _finish(thread: Thread) -> dict[Block, list[Op]]:
    grf = thread.chip.grf

    def physical(operand: Any) -> Any:
        if not (isinstance(operand, Region) and isinstance(operand.home, Register)):
            return operand
        file, index = operand.home.place
        start = index * grf if file is GRF else (thread.file - thread.scalars) * grf + 4 * index
        return Region("r", start + operand.offset, *operand[2:])

    def placed(op: Op) -> Op:
        return Op(op.name, op.lanes, physical(op.destination), tuple(map(physical, op.sources)), *op[4:])

    blocks = thread.program.blocks
    groups = {block: [list(map(placed, each.ops)) for each in block if isinstance(each, Group)] for block in blocks}
    # The last instruction reads r0. A thread ends with a copy of that, which has to be at the top of the file.
    top = Region("r", (thread.file - 1) * grf, "ud")
    groups[blocks[-1]][-1] = [
        groups[blocks[-1]][-1][0]._replace(destination=top),
        Op("send", 1, NULL, (top, NULL), message=messages.END, options=("EOT",)),
    ]
    groups = {block: [ops for ops in each if not _idle(ops)] for block, each in groups.items()}
    return scoreboard.annotate(groups, thread.program.successors(), thread.chip, thread.file)


def _drained(op: Op) -> Iterator[Op]:
    yield op
    if op.name not in ("jmpi", "sync") and not {"Atomic", "EOT"} & set(op.options):
        taken = op.waits.token is not None and not op.waits.mode
        yield Op("sync", 1, function="nop", waits=Waits(token=op.waits.token, mode="dst") if taken else Waits("A", 1))


def _idle(ops: Sequence[Op]) -> bool:
    """Whether it copies a scalar to where it is."""
    return len(ops) == 1 and ops[0][:4] == ("mov", 1, ops[0].destination, (ops[0].destination,))


def _environment(function: Function, ops: Sequence[Op]) -> dict[str, Any]:
    thread: Thread = function.code
    fields = {
        "grf_count": thread.file,
        "simd_size": thread.chip.lanes,
        "required_work_group_size": [function.launch.threads, 1, 1],
        "slm_size": thread.shared_bytes,
        "barrier_count": int(thread.barriers),
        "has_dpas": any(op.name in MATRIX for op in ops),
        "has_global_atomics": any(op.message and messages.is_atomic(op.message) for op in ops),
        "has_4gb_buffers": True,
    }
    return {name: value for name, value in fields.items() if value}


def _lines(thread: Thread, blocks: dict[Block, list[Op]]) -> list[str]:
    targets, lines = {thread.program.blocks[0], *(block.target for block in blocks)}, []
    for block, ops in blocks.items():
        lines += [f"{block.label}:"] * (block in targets) + [f"// {block.comment}"] * bool(block.comment)
        lines += [text(op, thread.chip.grf) for op in ops]
    return [*(f"// {comment}" for comment in thread.comments), *lines, ""]
