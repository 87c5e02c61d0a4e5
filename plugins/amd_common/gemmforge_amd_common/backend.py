"""From selected instructions to a code object: the machine passes, as both families compose them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import attrs

from gemmforge.core.kernel import Function, Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.core.target import Target
from gemmforge.errors import Refusal
from gemmforge.machine.allocate import Budget, allocate
from gemmforge.machine.coalesce import coalesce
from gemmforge.machine.liveness import remove_dead_code
from gemmforge.machine.program import File, Instruction, Program
from gemmforge.machine.schedule import schedule
from gemmforge_amd_common import assembler
from gemmforge_amd_common.codeobject import Listing, code_object
from gemmforge_amd_common.isa import VGPR, Kind, on_matrix_unit
from gemmforge_amd_common.selector import Selector

# VGPRs that the scheduler leaves to fragmentation, in successive attempts.
_HEADROOMS = (4, 12, 24, 40, 56, 80, VGPR.count)


@attrs.frozen
class Code:
    """What a `Function` holds on AMD's chips."""

    program: Program
    comments: Sequence[str]
    lds_bytes: int
    budget: Budget  # the vector registers, of every file, that a wave may have
    room: int  # the most VGPRs that the scheduler may keep live
    used: Mapping[File, int] = attrs.Factory(dict)


def selected(selector: Selector, budget: Budget) -> Function:
    """The selector's instructions, for waves that have this budget of registers."""
    program = selector.program
    accumulators = list(selector.accumulators.values()) if program.operands else []
    if (taken := sum(each.size for each in accumulators)) >= budget.total:
        raise Refusal(f"its accumulators take {taken} registers of the {budget.total} that a wave has")
    elsewhere = sum(each.size for each in accumulators if each.files[0] is not VGPR)
    launch, instructions = selector.select()
    comments = [f"assumes {program.facts}", str(program.strategy)]
    room = min(VGPR.count, budget.total - elsewhere)
    return Function(launch, Code(instructions, comments, selector.lds_bytes, budget, room))


def allocate_registers(function: Function) -> Function:
    """Schedules with as much lookahead as still fits the registers."""
    code: Code = function.code
    program = code.program
    remove_dead_code(program)
    coalesce(program, lambda instruction: instruction.name in ("s_mov_b32", "v_mov_b32"))
    unscheduled = [block.instructions for block in program.blocks]
    for headroom in _HEADROOMS:
        for block, instructions in zip(program.blocks, unscheduled, strict=True):
            block.instructions = instructions
        schedule(program, VGPR, code.room - headroom)
        try:
            used = allocate(program, [code.budget])
        except Refusal as refusal:
            reason = refusal
        else:
            return Function(function.launch, attrs.evolve(code, used=used))
    raise reason


@attrs.frozen
class AmdAssembler:
    """A family adds its waits and hazards, and says what a function uses."""

    target: Target
    padded: bool = attrs.field(default=False, kw_only=True)

    def cautious(self) -> Self:
        """The same with a wait after every counted access and nops after every instruction, for `gemmforge doctor`."""
        return attrs.evolve(self, padded=True)

    def nops(self, matrix: bool) -> list[str]:
        """More than any hazard after a matrix instruction, or after another, could ask for."""
        return ["s_nop 7"] * (4 if matrix else 1)

    def _pad(self, function: Function) -> Function:
        dialect, program = self.target.details.dialect, function.code.program.copy()

        def padding(instruction: Instruction) -> Iterator[Instruction]:
            if counter := instruction.pipe.counter:
                yield dialect.wait({counter: 0})
            for text in self.nops(on_matrix_unit(instruction)) if instruction.pipe.issue else ():
                name, *operands = text.split()
                yield Instruction(name, dialect.pipes[Kind.CONTROL], operands)

        for block in program.blocks:
            block.instructions = [each for own in block.instructions for each in (own, *padding(own))]
        return attrs.evolve(function, code=attrs.evolve(function.code, program=program))

    def finish(self, function: Function) -> Listing:
        raise NotImplementedError

    def resources(self, code: Code) -> dict[str, int]:
        raise NotImplementedError

    @property
    def version(self) -> str:
        return assembler.version()

    def assemble(self, functions: Sequence[Function]) -> Module:
        functions = list(map(self._pad, functions)) if self.padded else functions
        text = code_object(self.target.name, self.target.details.dialect, [self.finish(each) for each in functions])
        resources = {function.launch.function: self.resources(function.code) for function in functions}
        return Module(text, self.encode(text), resources, (".s", ".hsaco"))

    def encode(self, assembly: str) -> bytes:
        return assembler.assemble(assembly, self.target.name)

    def loop_cycles(self, module: Module, bound: BoundLaunch) -> dict[str, Any] | None:
        from gemmforge_amd_common.cycles import explained

        return explained(module, self.target, bound)

    def check(self, module: Module) -> list[str]:
        from gemmforge_amd_common.checks import check

        return check(module.assembly, self.target.name)
