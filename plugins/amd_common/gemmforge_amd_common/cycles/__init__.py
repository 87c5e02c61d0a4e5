"""A model of the cycles that the main loop of any AMD listing takes, once it has settled. See docs/amd.md."""

from collections import defaultdict
from typing import Any

import attrs
import numpy as np

from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.core.target import Target
from gemmforge.errors import CheckFailed, RequestError
from gemmforge_amd_common.cycles.timing import SIMDS, TIMINGS, Timing
from gemmforge_amd_common.cycles.trace import Path, Tracer, main_loop
from gemmforge_amd_common.cycles.unit import ComputeUnit
from gemmforge_amd_common.listing.instruction import Unit
from gemmforge_amd_common.listing.program import Descriptor, read

__all__ = ["TIMINGS", "LoopCycles", "Timing", "explained", "model"]


@attrs.frozen
class LoopCycles:
    """One trip of the loop by every wave on a compute unit. Shares are of `cycles`."""

    lines: tuple[int, int]  # its first and last
    cycles: float
    multiply_adds: float
    workgroups: int
    waves: int
    multiplier: str  # "matrix", or "vector" for a loop with no matrix instruction
    multiplying: float  # the share for which that unit multiplies
    idle: dict[str, float]  # the rest, by what held up the next multiply
    busy: dict[str, float]  # the share for which each unit works
    conflict_cycles: float
    guessed: int  # accesses whose addresses depend on loaded data, and are taken to be ideal

    @property
    def rate(self) -> float:
        """Multiply-adds a cycle, by which loops of different tiles compare."""
        return self.multiply_adds / self.cycles


def model(
    assembly: str,
    arch: str,
    threads: int,
    *,
    kernel: str | None = None,
    arguments: bytes = b"",
    dynamic_lds: int = 0,
    workgroups: int | None = None,
    timing: Timing | None = None,
) -> LoopCycles | None:
    """None if no loop of the kernel multiplies. By default that is the listing's first kernel, its arguments are large
    and aligned, and as many workgroups share a unit as fit; `workgroups` lowers that.
    """
    program = read(assembly, arch)
    chip, timing = program.chip, timing or TIMINGS[program.chip.family]
    if (descriptor := program.kernels.get(kernel or next(iter(program.kernels), ""))) is None:
        raise RequestError(f"the listing has no .amdhsa_kernel block{f' for {kernel}' * bool(kernel)}")
    if not (loop := main_loop(program, descriptor.name, timing)):
        return None
    if not 0 < threads <= 1024 or not (fitting := _fitting(descriptor, timing, threads, dynamic_lds)):
        raise RequestError(f"a workgroup of {threads} threads of {descriptor.name} does not fit {arch}")
    workgroups = max(min(fitting, workgroups or fitting), 1)
    with np.errstate(all="ignore"):
        tracer = Tracer(program, loop, timing, timing.cache * timing.halves // workgroups)
        paths = tracer.paths(descriptor, threads, arguments)
    totals = {name: total * workgroups for name, total in _totals(paths).items()}
    multiplier = Unit.MATRIX if totals["matrix"] else Unit.VALU
    whole = timing.halves == 1 or descriptor.fields.get("workgroup_processor_mode", 1) == 1
    unit = ComputeUnit(chip, timing, paths, workgroups, multiplier, whole)
    cycles, name = unit.cycles_a_trip(), "matrix" if totals["matrix"] else "vector"
    multiplying = min(totals[f"{name} multiplying"] / SIMDS / cycles, 1)
    counts = {
        "matrix": SIMDS,
        "vector": SIMDS,
        "LDS": min(timing.halves, workgroups),
        "cache": timing.halves,
        "mover": 1,
    }
    spans = [program.blocks[block].span for block in sorted(loop.blocks)]
    return LoopCycles(
        (program.lines[spans[0][0]], program.lines[spans[-1][-1]]),
        cycles,
        totals[f"{name} products"],
        workgroups,
        len(unit.waves),
        name,
        multiplying,
        {cause: (1 - multiplying) * idle / unit.idle.total() for cause, idle in unit.idle.most_common()},
        {each: totals[each] / count / cycles for each, count in counts.items() if totals.get(each)},
        totals["conflicts"],
        len({event.instruction for path in paths for event in path.trips[-1] if event.guessed}),
    )


def explained(module: Module, target: Target, bound: BoundLaunch) -> dict[str, Any] | None:
    """For one launch of a kernel of ours. None also if a plugin has added a chip or instruction that is not known."""
    launch, workgroups = bound.launch, -(-bound.grid // target.units)
    try:
        found = model(
            module.assembly,
            target.name,
            launch.threads,
            kernel=launch.function,
            arguments=bound.packed(),
            dynamic_lds=launch.dynamic_shared_bytes,
            workgroups=workgroups,
        )
    except (CheckFailed, RequestError):
        return None
    return attrs.asdict(found) if found else None


def _fitting(descriptor: Descriptor, timing: Timing, threads: int, dynamic_lds: int) -> int:
    """The workgroups that a unit's registers and LDS hold."""
    chip, lds = descriptor.chip, descriptor["group_segment_fixed_size"] + dynamic_lds
    registers = max(-(-descriptor["next_free_vgpr"] // chip.granule), 1) * chip.granule
    waves = SIMDS * min(chip.file // registers, timing.most_waves)
    return min(waves // -(-threads // chip.lanes), chip.lds // max(lds, 1) * timing.halves)


def _totals(paths: list[Path]) -> dict[str, float]:
    """Of one trip by a workgroup."""
    totals: dict[str, float] = defaultdict(float)
    for path in paths:
        for event in (event for trip in path.trips[1:] for event in trip):
            name = "matrix" if event.instruction.unit is Unit.MATRIX else "vector"
            totals[name] += event.cost.busy
            totals[f"{name} multiplying"] += event.cost.busy * bool(event.cost.multiply_adds)
            totals[f"{name} products"] += event.cost.multiply_adds
            totals["mover" if event.instruction.counter == "tensor" else "cache"] += event.addressing
            totals["LDS"] += event.banks
            totals["conflicts"] += event.conflicts
    return {name: total / len(paths[0].trips[1:]) for name, total in {"matrix": 0, **totals}.items()}
