"""What the wave32 chips add to the common passes: banks of registers, prefetches, waits and hazards."""

import attrs

from gemmforge.core import ir
from gemmforge.core.kernel import Function
from gemmforge.machine.allocate import Budget
from gemmforge.machine.program import Program
from gemmforge.machine.waits import insert_waits
from gemmforge_amd_common.backend import AmdAssembler, Code, selected
from gemmforge_amd_common.codeobject import Listing
from gemmforge_amd_common.context import READS
from gemmforge_amd_common.isa import SGPR, VGPR
from gemmforge_amd_common.selector import Selector
from gemmforge_amd_rdna.banks import BANKS, FIRST_BANK_SUMS, gather_reads, switch_banks
from gemmforge_amd_rdna.chips import Chip, wave_registers
from gemmforge_amd_rdna.dual import FMA, DualFragments
from gemmforge_amd_rdna.hazards import is_valu
from gemmforge_amd_rdna.tensor import prefetch

_RESERVED_SGPRS = 2  # VCC
_CODE_LINE, _MOST_PREFETCHED = 128, 63  # bytes; and the lines that a launch can have fetched ahead, on gfx11


class RdnaSelector(Selector):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        if program.operands and self.product.mnemonic == FMA:
            self.fragments = DualFragments(self)
        for operand in program.operands:  # tensor descriptors are too large to keep
            self.recomputed |= self.wave.variables | operand.matrix.pitch.variables | operand.matrix.address.variables

    def _operation(self, op: ir.Op, acquires: bool) -> None:
        if isinstance(op, ir.Prefetch) and self.program.target.details.moves_tensors:
            prefetch(self, op)
        else:
            super()._operation(op, acquires)


def select(program: ir.Program) -> Function:
    """Accumulators that would crowd the first bank fill the others in order, and fragments get any that is left."""
    selector = RdnaSelector(program)
    registers = wave_registers(program.target, selector.threads // selector.lanes, program.strategy.resident)
    accumulators = list(selector.accumulators.values()) if program.operands else []
    banks, taken = BANKS[: registers // VGPR.count], sum(each.size for each in accumulators)
    if len(banks) < 2 or taken <= FIRST_BANK_SUMS or program.atom.vector:
        function = selected(selector, Budget((VGPR,), min(registers, VGPR.count)))
        if program.target.details.moves_tensors:
            _hasten_reads(function.code.program)
        return function
    homes = (*banks[1:], VGPR)
    if halves := program.strategy.subtile[1] and program.strategy.tile[1] // program.strategy.subtile[1]:
        across = 1 + max(j for _, j in selector.accumulators)  # in the order of use, which takes the fewest switches
        accumulators = [x for _, x in sorted(selector.accumulators.items(), key=lambda x: x[0][1] * halves // across)]
    for number, each in enumerate(accumulators):
        each.files = homes[min(number * each.size // VGPR.count, len(homes) - 1) :]
    selector.fragments.files = homes[-(-taken // VGPR.count) :] or (VGPR,)
    return selected(selector, Budget(banks, len(banks) * VGPR.count))


def _hasten_reads(program: Program) -> None:
    """Where LDS's reads outlast all the arithmetic, spacing them out hides nothing."""
    for block in program.blocks:
        reads = [each for each in block.instructions if each.joins == READS]
        work = sum(each.pipe.interval if each.pipe.matrix else is_valu(each) for each in block.instructions)
        if 2 * sum(each.pipe.interval for each in reads) > work:
            hasty = {pipe: attrs.evolve(pipe, interval=0) for pipe in {each.pipe for each in reads}}
            for each in reads:
                each.pipe = hasty[each.pipe]


class RdnaAssembler(AmdAssembler):
    def nops(self, matrix: bool) -> list[str]:
        """Only VALU instructions are wait states here. The wait, gfx12's `s_wait_alu`, drains every ALU counter."""
        return ["v_nop"] * (16 if matrix else 1) + ["s_waitcnt_depctr 0"]

    def finish(self, function: Function) -> Listing:
        code: Code = function.code
        chip: Chip = self.target.details
        program, used = code.program.copy(), self.resources(code)
        if banked := used["vgprs"] > VGPR.count:
            gather_reads(program)
        insert_waits(program, chip.dialect.wait)
        chip.hazards.cover(program)
        if banked:
            switch_banks(program)
        descriptor = {"next_free_vgpr": used["vgprs"], "next_free_sgpr": used["sgprs"], "wavefront_size32": 1}
        least = 4 * sum(len(block.instructions) for block in program.blocks)  # bytes of code
        descriptor["inst_pref_size"] = min(least // _CODE_LINE, _MOST_PREFETCHED)
        if isinstance(chip.dialect.workgroup_id, int):
            descriptor["user_sgpr_count"] = chip.dialect.workgroup_id
        metadata = {"vgpr_count": used["vgprs"], "sgpr_count": used["sgprs"] + _RESERVED_SGPRS}
        return Listing(function.launch, program, code.comments, code.lds_bytes, descriptor, metadata)

    def resources(self, code: Code) -> dict[str, int]:
        vgprs = max(bank * VGPR.count + code.used[file] for bank, file in enumerate(BANKS) if code.used.get(file))
        sgprs = max(code.used[SGPR], self.target.details.hazards.opening_sgprs)
        return {"vgprs": vgprs, "sgprs": sgprs, "shared_bytes": code.lds_bytes}
