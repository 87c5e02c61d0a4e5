"""gemmforge's plugin for AMD CDNA: gfx90a, gfx942 and gfx950.

Every process loads every plugin, so each hook imports what only its own chips need.
"""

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
from gemmforge_amd_cdna.chips import FAMILY, TARGETS
from gemmforge_amd_common.devices import emulators
from gemmforge_amd_common.hip import HIP


@hookimpl
def gemmforge_targets() -> Iterable[Target]:
    return TARGETS


@hookimpl
def gemmforge_strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterable[Strategy] | None:
    if target.family != FAMILY:
        return None
    from gemmforge_amd_cdna.strategies import strategies

    return strategies(target, problem, facts, wishes)


@hookimpl
def gemmforge_instruction_selector(target: Target) -> Selector | None:
    if target.family != FAMILY:
        return None
    from gemmforge_amd_cdna.backend import select

    return select


@hookimpl
def gemmforge_register_allocator(target: Target) -> Allocator | None:
    if target.family != FAMILY:
        return None
    from gemmforge_amd_common.backend import allocate_registers

    return allocate_registers


@hookimpl
def gemmforge_edge_strategies(target: Target) -> Iterable[EdgeStrategy] | None:
    if target.family != FAMILY:
        return None
    from gemmforge_amd_cdna.reline import Reline
    from gemmforge_amd_common.edges import Bounds, Predicate
    from gemmforge_amd_common.regroup import Regroup

    adapters = (Realign(), Reline(), ShiftPointer(), Regroup(realigns=False), Regroup(realigns=True))
    return [Bounds(), Predicate(), *adapters]


@hookimpl
def gemmforge_assembler(target: Target) -> Assembler | None:
    if target.family != FAMILY:
        return None
    from gemmforge_amd_cdna.backend import CdnaAssembler

    return CdnaAssembler(target)


@hookimpl
def gemmforge_shared_reads(program: Program) -> list[SharedRead] | None:
    if program.target.family != FAMILY:
        return None
    from gemmforge_amd_common.banks import shared_reads

    return shared_reads(program)


@hookimpl
def gemmforge_devices() -> Iterable[DeviceFamily]:
    return [HIP, emulators(TARGETS)]


@hookimpl
def gemmforge_assumptions(target: Target) -> Iterable[Assumption] | None:
    if target.family != FAMILY:
        return None
    from gemmforge_amd_common.assumptions import assumptions

    return assumptions(target)
