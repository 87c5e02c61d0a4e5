"""NVIDIA Hopper: PTX with TMA, `wgmma` and producer and consumer warps."""

from collections.abc import Iterable

from gemmforge.core.edges import EdgeStrategy
from gemmforge.core.ir import Program
from gemmforge.core.kernel import Allocator, Assembler, Selector, SharedRead
from gemmforge.core.problem import Facts, Problem
from gemmforge.core.strategy import Strategy, Wishes
from gemmforge.core.target import Target
from gemmforge.device import Device, DeviceFamily
from gemmforge.hookspecs import hookimpl
from gemmforge_nvidia_hopper import assembler, cuda, strategies, variants, wide, wide_strategies
from gemmforge_nvidia_hopper.banks import shared_reads
from gemmforge_nvidia_hopper.target import SM90


@hookimpl
def gemmforge_targets() -> list[Target]:
    return [SM90]


@hookimpl
def gemmforge_strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterable[Strategy] | None:
    if target.family != SM90.family:
        return None
    return [*variants.candidates(problem, facts, wishes), *wide_strategies.candidates(problem, facts, wishes)]


@hookimpl
def gemmforge_instruction_selector(target: Target) -> Selector | None:
    return wide.select if target.family == SM90.family else None


@hookimpl
def gemmforge_register_allocator(target: Target) -> Allocator | None:
    return assembler.allocate if target.family == SM90.family else None


@hookimpl
def gemmforge_edge_strategies(target: Target) -> list[EdgeStrategy] | None:
    return list(strategies.EDGES.values()) if target.family == SM90.family else None


@hookimpl
def gemmforge_assembler(target: Target) -> Assembler | None:
    return assembler.Assembler() if target.family == SM90.family else None


@hookimpl
def gemmforge_shared_reads(program: Program) -> list[SharedRead] | None:
    return list(shared_reads(program)) if program.target.family == SM90.family else None


@hookimpl
def gemmforge_gaps(target: Target) -> dict[str, str] | None:
    if target.family != SM90.family:
        return None
    widest = (atom for atom in target.atoms if atom.promote and atom.shape[1] > target.registers)
    return {f"/atom={atom.name}/": "its sums and their promoted totals need 256 registers" for atom in widest}


@hookimpl
def gemmforge_devices() -> list[DeviceFamily]:
    def emulator(name: str) -> Device:
        from gemmforge_nvidia_hopper.emulator import EmulatedHopper

        return EmulatedHopper()

    return [cuda.FAMILY, DeviceFamily("emulator", lambda: ["emulator:sm90"], emulator)]
