"""gemmforge's plugin for AMD's wave32 chips: RDNA3 (gfx11xx), RDNA4 (gfx120x) and gfx1250."""

from collections.abc import Iterable

from gemmforge.assumption import Assumption
from gemmforge.core.adapters import Realign, ShiftPointer
from gemmforge.core.edges import EdgeStrategy
from gemmforge.core.ir import Program
from gemmforge.core.kernel import Allocator, Assembler, Selector, SharedRead
from gemmforge.core.problem import Facts, Problem
from gemmforge.core.strategy import Strategy, Wishes
from gemmforge.core.target import Target
from gemmforge.device import DeviceFamily
from gemmforge.hookspecs import hookimpl
from gemmforge_amd_common.assumptions import assumptions
from gemmforge_amd_common.backend import allocate_registers
from gemmforge_amd_common.banks import shared_reads
from gemmforge_amd_common.devices import emulators
from gemmforge_amd_common.edges import Bounds, Predicate
from gemmforge_amd_common.hip import HIP
from gemmforge_amd_common.regroup import Regroup
from gemmforge_amd_rdna.backend import RdnaAssembler, select
from gemmforge_amd_rdna.chips import FAMILY, TARGETS
from gemmforge_amd_rdna.open_questions import GFX1250
from gemmforge_amd_rdna.strategies import strategies
from gemmforge_amd_rdna.tensor import Tensor, TensorOfCodes


@hookimpl
def gemmforge_targets() -> Iterable[Target]:
    return TARGETS


@hookimpl
def gemmforge_strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterable[Strategy] | None:
    return strategies(target, problem, facts, wishes) if target.family == FAMILY else None


@hookimpl
def gemmforge_instruction_selector(target: Target) -> Selector | None:
    return select if target.family == FAMILY else None


@hookimpl
def gemmforge_register_allocator(target: Target) -> Allocator | None:
    return allocate_registers if target.family == FAMILY else None


@hookimpl
def gemmforge_edge_strategies(target: Target) -> Iterable[EdgeStrategy] | None:
    if target.family != FAMILY:
        return None
    movers = [Tensor(), TensorOfCodes()] * target.details.moves_tensors
    return [*movers, Bounds(), Predicate(), Realign(), ShiftPointer(), Regroup(realigns=False), Regroup(realigns=True)]


@hookimpl
def gemmforge_assembler(target: Target) -> Assembler | None:
    return RdnaAssembler(target) if target.family == FAMILY else None


@hookimpl
def gemmforge_shared_reads(program: Program) -> list[SharedRead] | None:
    return shared_reads(program) if program.target.family == FAMILY else None


@hookimpl
def gemmforge_devices() -> Iterable[DeviceFamily]:
    return [HIP, emulators(TARGETS)]


@hookimpl
def gemmforge_assumptions(target: Target) -> Iterable[Assumption] | None:
    return [*assumptions(target), *GFX1250 * target.details.moves_tensors] if target.family == FAMILY else None
