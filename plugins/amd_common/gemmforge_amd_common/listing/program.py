"""A whole listing: its instructions, each kernel's descriptor, and the control-flow graph."""

import re
from collections.abc import Callable
from functools import lru_cache
from heapq import heappop, heappush
from itertools import pairwise
from typing import NamedTuple, TypeVar

from attrs import frozen

from gemmforge.emulation import at_line
from gemmforge.errors import CheckFailed
from gemmforge_amd_common.listing.chips import Chip, chip_named
from gemmforge_amd_common.listing.instruction import Instruction, decode
from gemmforge_amd_common.listing.operands import AGPR, VECTOR_BITS

State = TypeVar("State")

_COMMENT = re.compile(r"/\*.*?\*/|;.*|//.*")
_METADATA = re.compile(r"\.amdgpu_metadata.*?\.end_amdgpu_metadata", re.DOTALL)
_LABEL = re.compile(r"([\w.$]+):\s*")
_USER_SGPRS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
    "flat_scratch_init": 2,
    "private_segment_size": 1,
}
_DEFAULTS = {"system_sgpr_workgroup_id_x": 1, "reserve_vcc": 1, "float_denorm_mode_16_64": 3, "wavefront_size32": 1}


@frozen
class Descriptor:
    """A kernel's `.amdhsa_kernel` block."""

    name: str
    line: int
    chip: Chip
    fields: dict[str, int]

    def __getitem__(self, field: str) -> int:
        return self.fields.get(field, _DEFAULTS.get(field, 0))

    @property
    def vgprs(self) -> int:
        return min(self["accum_offset"], self["next_free_vgpr"]) if self.chip.cdna else self["next_free_vgpr"]

    @property
    def agprs(self) -> int:
        return self["next_free_vgpr"] - self.vgprs

    @property
    def vector_registers(self) -> int:
        """The set of VGPRs and AGPRs that it declares, counted from bit 0."""
        return (1 << self.vgprs) - 1 | ((1 << self.agprs) - 1) << AGPR

    @property
    def user_sgprs(self) -> dict[str, range]:
        """The SGPRs of each enabled value, the preloaded arguments last."""
        sizes = {name: size * self[f"user_sgpr_{name}"] for name, size in _USER_SGPRS.items()}
        places, first = {}, 0
        for name, size in {**sizes, "preload": self["user_sgpr_kernarg_preload_length"]}.items():
            places[name] = range(first, first := first + size)
        return places

    @property
    def id_sgprs(self) -> dict[int, int]:
        """The SGPR of each axis whose workgroup id is enabled; gfx12 has them in TTMPs instead."""
        first = max(self["user_sgpr_count"], self.user_sgprs["preload"].stop)
        axes = [axis for axis, letter in enumerate("xyz") if self[f"system_sgpr_workgroup_id_{letter}"]]
        return {axis: first + place for place, axis in enumerate(axes)} if self.chip.generation < 12 else {}


class Block(NamedTuple):
    span: range
    successors: tuple[int, ...]  # where they start


@frozen(eq=False)
class Program:
    chip: Chip
    code: list[Instruction]
    lines: list[int]
    labels: dict[str, int]
    kernels: dict[str, Descriptor]
    blocks: dict[int, Block]

    def finding(self, at: int, message: object) -> CheckFailed:
        return at_line(self.lines[at], self.code[at].text, message)

    def flow(
        self,
        kernel: str,
        initial: State,
        transfer: Callable[[range, State], State],
        join: Callable[[State, State], State],
    ) -> dict[int, State]:
        """The state on entry to each block that the kernel reaches, at the fixed point of a forward analysis."""
        states, queue = {self.labels[kernel]: initial}, [self.labels[kernel]]
        while queue:
            span, successors = self.blocks[heappop(queue)]
            after = transfer(span, states[span.start])
            for start in successors:
                joined = join(states[start], after) if start in states else after
                if start not in states or joined != states[start]:
                    states[start] = joined
                    if start not in queue:
                        heappush(queue, start)
        return states

    def reached(self, kernel: str) -> list[Block]:
        return [self.blocks[start] for start in sorted(self.flow(kernel, 0, lambda _, state: state, max))]


@lru_cache(maxsize=64)
def read(assembly: str, arch: str) -> Program:
    """Parses a listing; raises CheckFailed for a line that it cannot make sense of."""
    program = Program(chip_named(arch), [], [], {}, {}, {})
    fields: dict[str, int] = {}
    text = _COMMENT.sub("", _METADATA.sub(lambda match: "\n" * match[0].count("\n"), assembly))
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if label := _LABEL.match(line):
            program.labels[label[1]], line = len(program.code), line[label.end() :]
        try:
            if line.startswith(".amdhsa_"):
                field, value = line.removeprefix(".amdhsa_").split(maxsplit=1)
                if field == "kernel":
                    program.kernels[value] = Descriptor(value, number, program.chip, fields := {})
                elif field != "inst_pref_size":  # a hint, which compilers give as an expression
                    fields[field] = int(value, 0)
            elif line.startswith((".macro", ".rept", ".if", ".irp")):
                raise CheckFailed("the listing must be plain instructions, with no macros")
            elif line and line[0] != ".":
                program.code.append(decode(line, program.chip))
                program.lines.append(number)
        except (CheckFailed, ValueError, IndexError, OverflowError) as error:
            raise at_line(number, line, error) from None
    _find_blocks(program)
    if "s_set_vgpr_msb" in text:
        for kernel in program.kernels:
            _apply_high_bits(program, kernel)
    return program


def _find_blocks(program: Program) -> None:
    code, labels = program.code, program.labels
    for name, descriptor in program.kernels.items():
        if labels.get(name, len(code)) == len(code):
            raise at_line(descriptor.line, f".amdhsa_kernel {name}", "this kernel has no code")
    ends = {at + 1 for at, each in enumerate(code) if each.target or each.name == "s_endpgm"}
    starts = sorted({0, len(code), *ends, *labels.values()})
    for start, stop in pairwise(starts):
        last = code[stop - 1]
        successors = [] if last.name in ("s_endpgm", "s_branch") or stop == len(code) else [stop]
        if last.target:
            if labels.get(last.target, len(code)) == len(code):
                raise program.finding(stop - 1, "no instruction has this label")
            successors.append(labels[last.target])
        program.blocks[start] = Block(range(start, stop), tuple(successors))


def _apply_high_bits(program: Program, kernel: str) -> None:
    """Decodes each instruction again under the `s_set_vgpr_msb` that reaches it; None stands for paths that differ."""
    code = program.code

    def transfer(span: range, high_bits: int | None, rewrite: bool = False) -> int | None:
        for at in span:
            if code[at].name == "s_set_vgpr_msb":
                high_bits = int(code[at].inputs[0].value) & 0xFF
            elif rewrite and (code[at].reads | code[at].writes) & VECTOR_BITS:
                if high_bits is None:
                    raise program.finding(at, "paths with different `s_set_vgpr_msb` reach this")
                code[at] = decode(code[at].text, program.chip, high_bits)
        return high_bits

    initial: int | None = 0
    for start, high_bits in program.flow(kernel, initial, transfer, lambda a, b: a if a == b else None).items():
        transfer(program.blocks[start].span, high_bits, rewrite=True)
