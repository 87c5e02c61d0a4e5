"""gemmforge's plugin for Intel Xe: Xe-HPG, Xe-HPC and Xe2.

Every process loads every plugin, so each hook imports what only its own chips need.
"""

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
from gemmforge_intel_xe.chips import FAMILY, TARGETS
from gemmforge_intel_xe.opencl import OPENCL


@hookimpl
def gemmforge_targets() -> Iterable[Target]:
    return TARGETS


@hookimpl
def gemmforge_strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterable[Strategy] | None:
    if target.family != FAMILY:
        return None
    from gemmforge_intel_xe.strategies import strategies

    return strategies(target, problem, facts, wishes)


@hookimpl
def gemmforge_instruction_selector(target: Target) -> Selector | None:
    return _select if target.family == FAMILY else None


@hookimpl
def gemmforge_register_allocator(target: Target) -> Allocator | None:
    if target.family != FAMILY:
        return None
    from gemmforge_intel_xe.allocator import allocate_registers

    return allocate_registers


@hookimpl
def gemmforge_edge_strategies(target: Target) -> Iterable[EdgeStrategy] | None:
    if target.family != FAMILY:
        return None
    from gemmforge_intel_xe.edges import Block2d, Masks
    from gemmforge_intel_xe.gather import LINE

    return [*[Block2d()] * target.details.wide, Masks(), Realign(), Interleave(LINE)]


@hookimpl
def gemmforge_assembler(target: Target) -> Assembler | None:
    if target.family != FAMILY:
        return None
    from gemmforge_intel_xe.assembler import XeAssembler

    return XeAssembler(target)


@hookimpl
def gemmforge_assumptions(target: Target) -> Iterable[Assumption] | None:
    if target.family != FAMILY:
        return None
    from gemmforge_intel_xe.assumptions import assumptions

    return assumptions(target)


@hookimpl
def gemmforge_devices() -> Iterable[DeviceFamily]:
    return [OPENCL, DeviceFamily("emulator", lambda: [f"emulator:{target.name}" for target in TARGETS], _open_emulator)]


def _select(program: ir.Program) -> Function:
    from gemmforge_intel_xe import selector
    from gemmforge_intel_xe.allocator import Thread

    work, (m, n, _) = selector.Selector(program), program.strategy.tile
    launch, code = work.select()
    comments = [f"assumes {program.facts}", str(program.strategy)]
    fragments = {op.fragment for op in ir.walk(program.body) if isinstance(op, ir.Zero) and not op.fragment.operand}
    sums = sum(m * n * each.dtype.size for each in fragments) // work.team // work.chip.grf
    return Function(launch, Thread(work.chip, code, comments, work.ring.total, work.ring.signals, sums))


def _open_emulator(name: str) -> Device:
    from gemmforge_intel_xe.emulator import XeEmulator

    return XeEmulator(name.partition(":")[2])
