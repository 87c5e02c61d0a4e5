"""What CDNA adds to the common passes: its two register files, waits and hazard padding."""

from collections.abc import Iterator

from gemmforge.core import ir
from gemmforge.core.kernel import Function
from gemmforge.machine.allocate import Budget
from gemmforge.machine.hazards import pad_hazards
from gemmforge.machine.program import Instruction
from gemmforge.machine.waits import insert_waits
from gemmforge_amd_cdna.chips import DIALECT
from gemmforge_amd_cdna.hazards import break_clauses
from gemmforge_amd_cdna.strategies import wave_registers
from gemmforge_amd_common.backend import AmdAssembler, Code, selected
from gemmforge_amd_common.codeobject import Listing
from gemmforge_amd_common.isa import AGPR, SGPR, VGPR, Kind
from gemmforge_amd_common.selector import Selector

_AGPR_GRANULE = 4  # the AGPRs start at a multiple of this in the file that they share with the VGPRs
_RESERVED_SGPRS = 6  # VCC, the flat scratch address and the XNACK mask


def select(program: ir.Program) -> Function:
    selector = Selector(program)
    registers = wave_registers(selector.threads // DIALECT.wave_size, program.strategy.resident)
    return selected(selector, Budget((VGPR, AGPR), registers, _AGPR_GRANULE))


def _nops(wait_states: int) -> Iterator[Instruction]:
    """`s_nop n` gives n + 1 wait states, and only the low bits of n count."""
    for done in range(0, wait_states, 8):
        yield Instruction("s_nop", DIALECT.pipes[Kind.CONTROL], [min(wait_states - done, 8) - 1])


class CdnaAssembler(AmdAssembler):
    def finish(self, function: Function) -> Listing:
        code: Code = function.code
        program = code.program.copy()
        insert_waits(program, DIALECT.wait)
        pad_hazards(program, self.target.details.hazards, _nops)
        break_clauses(program, next(_nops(1)))
        used = self.resources(code)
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

    def resources(self, code: Code) -> dict[str, int]:
        counts = {f"{file.name}gprs": code.used.get(file, 0) for file in (VGPR, AGPR, SGPR)}
        return counts | {"shared_bytes": code.lds_bytes}
