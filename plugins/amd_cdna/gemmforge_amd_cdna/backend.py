"""From selected instructions to a code object: the machine passes, composed for CDNA."""

from collections.abc import Iterator, Mapping, Sequence

import attrs

from gemmforge.core import ir
from gemmforge.core.kernel import Function, Module
from gemmforge.core.target import Target
from gemmforge.errors import Refusal
from gemmforge.machine.allocate import Budget, allocate
from gemmforge.machine.coalesce import coalesce
from gemmforge.machine.hazards import pad_hazards
from gemmforge.machine.liveness import remove_dead_code
from gemmforge.machine.program import File, Instruction, Program
from gemmforge.machine.schedule import schedule
from gemmforge.machine.waits import insert_waits
from gemmforge_amd_cdna.chips import DIALECT
from gemmforge_amd_cdna.hazards import break_clauses
from gemmforge_amd_cdna.strategies import wave_registers
from gemmforge_amd_common import assembler
from gemmforge_amd_common.codeobject import Listing, code_object
from gemmforge_amd_common.isa import AGPR, SGPR, VGPR, Kind
from gemmforge_amd_common.selector import Selector

_AGPR_GRANULE = 4  # the AGPRs start at a multiple of this in the file that they share with the VGPRs
_RESERVED_SGPRS = 6  # VCC, the flat scratch address and the XNACK mask
_HEADROOMS = (4, 12, 24, VGPR.count)  # VGPRs that the scheduler leaves to fragmentation, in successive attempts


@attrs.frozen
class Code:
    """What a `Function` holds on CDNA."""

    program: Program
    comments: Sequence[str]
    lds_bytes: int
    registers: int  # VGPRs and AGPRs together that a wave may have
    accumulators: int
    used: Mapping[File, int] = attrs.Factory(dict)


def select(program: ir.Program) -> Function:
    selector, strategy = Selector(program), program.strategy
    registers = wave_registers(selector.threads // DIALECT.wave_size, strategy.resident)
    accumulators = strategy.tile[0] * strategy.tile[1] // selector.threads if program.operands else 0
    if accumulators >= registers:
        raise Refusal(f"its accumulators take {accumulators} registers of the {registers} that a wave has")
    launch, instructions = selector.select()
    comments = [f"assumes {program.facts}", str(strategy)]
    return Function(launch, Code(instructions, comments, selector.lds_bytes, registers, accumulators))


def allocate_registers(function: Function) -> Function:
    """Schedules with as much lookahead as still fits the registers."""
    code: Code = function.code
    program = code.program
    remove_dead_code(program)
    coalesce(program, lambda instruction: instruction.name in ("s_mov_b32", "v_mov_b32"))
    selected = [block.instructions for block in program.blocks]
    room = min(VGPR.count, code.registers - code.accumulators)
    for headroom in _HEADROOMS:
        for block, instructions in zip(program.blocks, selected, strict=True):
            block.instructions = instructions
        schedule(program, VGPR, room - headroom)
        try:
            used = allocate(program, [Budget((VGPR, AGPR), code.registers, _AGPR_GRANULE)])
        except Refusal as refusal:
            reason = refusal
        else:
            return Function(function.launch, attrs.evolve(code, used=used))
    raise reason


def _nops(wait_states: int) -> Iterator[Instruction]:
    """`s_nop n` gives n + 1 wait states, and only the low bits of n count."""
    for done in range(0, wait_states, 8):
        yield Instruction("s_nop", DIALECT.pipes[Kind.CONTROL], [min(wait_states - done, 8) - 1])


@attrs.frozen
class CdnaAssembler:
    target: Target

    @property
    def version(self) -> str:
        return assembler.version()

    def assemble(self, functions: Sequence[Function]) -> Module:
        text = code_object(self.target.name, DIALECT, [self._finish(function) for function in functions])
        resources = {function.launch.function: _resources(function.code) for function in functions}
        return Module(text, assembler.assemble(text, self.target.name), resources, (".s", ".hsaco"))

    def check(self, module: Module) -> list[str]:
        from gemmforge_amd_common.checks import check

        return check(module.assembly, self.target.name)

    def _finish(self, function: Function) -> Listing:
        code: Code = function.code
        program = code.program.copy()
        insert_waits(program, DIALECT.wait)
        pad_hazards(program, self.target.details.hazards, _nops)
        break_clauses(program, next(_nops(1)))
        used = _resources(code)
        first_agpr = used["vgprs"] + -used["vgprs"] % _AGPR_GRANULE
        vector = first_agpr + used["agprs"]
        return Listing(
            function.launch,
            program,
            code.comments,
            code.lds_bytes,
            {"next_free_vgpr": vector, "next_free_sgpr": used["sgprs"], "accum_offset": first_agpr},
            {"vgpr_count": vector, "agpr_count": used["agprs"], "sgpr_count": used["sgprs"] + _RESERVED_SGPRS},
        )


def _resources(code: Code) -> dict[str, int]:
    counts = {f"{file.name}gprs": code.used.get(file, 0) for file in (VGPR, AGPR, SGPR)}
    return counts | {"shared_bytes": code.lds_bytes}
