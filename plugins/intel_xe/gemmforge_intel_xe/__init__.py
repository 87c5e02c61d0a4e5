"""gemmforge's plugin for Intel Xe: Xe-HPG, Xe-HPC and Xe2."""

from collections.abc import Iterable

from gemmforge.assumption import Assumption
from gemmforge.core import ir
from gemmforge.core.adapters import Interleave, Realign
from gemmforge.core.edges import EdgeStrategy
from gemmforge.core.kernel import Allocator, Assembler, Function, Selector
from gemmforge.core.problem import Facts, Problem
from gemmforge.core.strategy import Strategy, Wishes
from gemmforge.core.target import Target
from gemmforge.device import Device, DeviceFamily
from gemmforge.hookspecs import hookimpl
from gemmforge_intel_xe import selector
from gemmforge_intel_xe.allocator import Thread, allocate_registers
from gemmforge_intel_xe.assembler import XeAssembler
from gemmforge_intel_xe.assumptions import assumptions
from gemmforge_intel_xe.chips import FAMILY, TARGETS
from gemmforge_intel_xe.edges import Block2d, Masks
from gemmforge_intel_xe.gather import LINE
from gemmforge_intel_xe.opencl import OPENCL
from gemmforge_intel_xe.strategies import strategies


@hookimpl
def gemmforge_targets() -> Iterable[Target]:
    return TARGETS


@hookimpl
def gemmforge_strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterable[Strategy] | None:
    return strategies(target, problem, facts, wishes) if target.family == FAMILY else None


@hookimpl
def gemmforge_instruction_selector(target: Target) -> Selector | None:
    return _select if target.family == FAMILY else None


@hookimpl
def gemmforge_register_allocator(target: Target) -> Allocator | None:
    return allocate_registers if target.family == FAMILY else None


@hookimpl
def gemmforge_edge_strategies(target: Target) -> Iterable[EdgeStrategy] | None:
    if target.family != FAMILY:
        return None
    return [*[Block2d()] * target.details.wide, Masks(), Realign(), Interleave(LINE)]


@hookimpl
def gemmforge_assembler(target: Target) -> Assembler | None:
    return XeAssembler(target) if target.family == FAMILY else None


@hookimpl
def gemmforge_assumptions(target: Target) -> Iterable[Assumption] | None:
    return assumptions(target) if target.family == FAMILY else None


@hookimpl
def gemmforge_devices() -> Iterable[DeviceFamily]:
    return [OPENCL, DeviceFamily("emulator", lambda: [f"emulator:{target.name}" for target in TARGETS], _open_emulator)]


def _select(program: ir.Program) -> Function:
    work, (m, n, _) = selector.Selector(program), program.strategy.tile
    launch, code = work.select()
    comments = [f"assumes {program.facts}", str(program.strategy)]
    fragments = {op.fragment for op in ir.walk(program.body) if isinstance(op, ir.Zero) and not op.fragment.operand}
    sums = sum(m * n * each.dtype.size for each in fragments) // work.team // work.chip.grf
    return Function(launch, Thread(work.chip, code, comments, work.ring.total, work.ring.signals, sums))


def _open_emulator(name: str) -> Device:
    from gemmforge_intel_xe.emulator import XeEmulator

    return XeEmulator(name.partition(":")[2])
