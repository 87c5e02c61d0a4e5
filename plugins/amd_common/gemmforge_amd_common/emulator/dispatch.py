"""Runs a launch: starts workgroups as the descriptor says, steps their waves, and holds them at barriers."""

import re
from collections import deque
from enum import Enum, auto
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
from attrs import frozen

from gemmforge.emulation import GlobalMemory, Owners, SharedMemory
from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator import alu, lds, matrix, vmem
from gemmforge_amd_common.emulator.values import u32, writer
from gemmforge_amd_common.emulator.waves import QUEUES, Array, Residents, Step, Waves, queues_into_lds
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction, Unit
from gemmforge_amd_common.listing.operands import AGPR, EXEC, EXEC_BITS, SCALARS, TTMP, VCC, name_first, register
from gemmforge_amd_common.listing.program import Descriptor, Program, read

Triple = tuple[int, int, int]

_RESIDENT_BYTES = 8 << 20  # of registers and LDS: enough waves to fill a numpy call, few enough to stay in cache
_MOST_BRANCHES = 1 << 20  # a wave that takes more is taken to loop forever
_BUILDERS = {
    Unit.SALU: alu.build,
    Unit.VALU: alu.build,
    Unit.MATRIX: matrix.build,
    Unit.LDS: lds.build,
    Unit.VMEM: vmem.build,
    Unit.SMEM: vmem.build_scalar,
}
# What changes no result: timing, and setting the replay mode or the rounding that is in force anyway.
_HINT = re.compile(
    r"[sv]_nop|s_(wait|setprio|sleep|clause|delay_alu|set_vgpr_msb|set_inst_prefetch)|s_sendmsg .*MSG_DEALLOC_VGPRS"
    r"|s_setreg_imm32_b32 .*(SCHED_MODE|MODE, 25, 1\)|MODE, [02], 2\), 0$)"
)


@frozen
class Statistics:
    """By line of the listing, summed over all waves."""

    executed: dict[int, int]
    conflict_cycles: dict[int, int]  # for each LDS instruction that ran, if the launch was profiled


class _Flow(Enum):
    BRANCH = auto()
    BARRIER = auto()
    END = auto()


class _Built(NamedTuple):
    step: Step
    instruction: Instruction
    touches: int
    sets_exec: bool
    flow: _Flow | None


@lru_cache(maxsize=1 << 16)
def _build(instruction: Instruction, chip: Chip) -> _Built:
    name, flow = instruction.name, None
    step: Step = lambda waves: None  # noqa: E731
    if instruction.unit is not Unit.CONTROL:
        step = _BUILDERS[instruction.unit](instruction, chip)
    elif instruction.waits:
        step = lambda waves: waves.wait(instruction.waits)  # noqa: E731
    elif instruction.target:
        flow = _Flow.BRANCH
    elif name == "s_endpgm":
        flow = _Flow.END
    elif name == "s_barrier":
        step, flow = Waves.signal, _Flow.BARRIER
    elif name in ("s_barrier_signal", "s_barrier_wait") and instruction.inputs[0].value in (-1, 0xFFFF):
        step, flow = (Waves.signal, None) if name == "s_barrier_signal" else (step, _Flow.BARRIER)
    elif not _HINT.match(instruction.text):
        raise CheckFailed("unknown instruction")
    return _Built(step, instruction, instruction.reads | instruction.writes, bool(instruction.writes & EXEC_BITS), flow)


@lru_cache(maxsize=64)
def _steps(program: Program, kernel: str) -> list[_Built | None]:
    """Filled in as instructions are first reached."""
    return [None] * (len(program.code) + 1)


class _Run:
    def __init__(self, program: Program, descriptor: Descriptor) -> None:
        self.program, self.descriptor, self.steps = program, descriptor, _steps(program, descriptor.name)
        self.executed = [0] * len(self.steps)

    def finish(self, waves: Waves) -> None:
        """Runs each set of waves as far as it can go, so that sets drift as far apart as their barriers allow."""
        running, blocked = deque([waves]), list[Waves]()
        while running:
            while running:
                waves = running.popleft()
                try:
                    self._advance(waves, running, blocked)
                except CheckFailed as finding:
                    raise self.program.finding(min(waves.at, len(self.program.code) - 1), finding) from None
            waiting, blocked = blocked, []
            for waves in waiting:
                for part, released in parts(waves, waves.released()):
                    if released:
                        part.pass_barrier()
                    (running if released else blocked).append(part)
        if blocked:
            raise self.program.finding(blocked[0].at - 1, "this barrier is never released")

    def _advance(self, waves: Waves, running: deque[Waves], blocked: list[Waves]) -> None:
        steps, executed, count = self.steps, self.executed, waves.count
        while True:
            at = waves.at
            step, instruction, touches, sets_exec, flow = steps[at] or self._prepare(at)
            if touches & waves.busy:
                _check_in_flight(waves, instruction)
            step(waves)
            executed[at] += count
            if instruction.counter:
                waves.queues[instruction.counter].issue(instruction)
                waves.busy |= instruction.writes
            elif sets_exec:
                waves.refresh_active()
            if flow is None:
                waves.at += 1
            elif flow is _Flow.BRANCH:
                waves.branches += 1
                if waves.branches > _MOST_BRANCHES:
                    raise CheckFailed(f"a wave has branched {_MOST_BRANCHES} times and not ended")
                for part, branches in parts(waves, taken(waves, instruction.name)):
                    part.at = self.program.labels[instruction.target] if branches else at + 1
                    running.appendleft(part)
                return
            elif flow is _Flow.BARRIER:
                waves.at += 1
                blocked.append(waves)
                return
            else:
                waves.signal(ending=True)
                return

    def _prepare(self, at: int) -> _Built:
        if at == len(self.program.code):
            raise CheckFailed("execution runs past the last instruction")
        built = _build(self.program.code[at], self.program.chip)
        if beyond := built.touches >> SCALARS & ~self.descriptor.vector_registers:
            raise CheckFailed(
                f"{name_first(beyond << SCALARS, self.program.chip.cdna)} is beyond the declared registers"
            )
        self.steps[at] = built
        return built


def parts(waves: Waves, condition: Array) -> list[tuple[Waves, bool]]:
    true = np.count_nonzero(condition)
    if true in (0, condition.size):
        return [(waves, bool(true))]
    return [(waves.select(condition), True), (waves.select(~condition), False)]


def taken(waves: Waves, name: str) -> Array:
    condition = name.removeprefix("s_cbranch_")
    if name == "s_branch":
        return np.array(True)
    if condition in ("scc0", "scc1"):
        return waves.scc[:, 0] if condition == "scc1" else ~waves.scc[:, 0]
    if condition not in ("vccz", "vccnz", "execz", "execnz"):
        raise CheckFailed("unknown instruction")
    nonzero = np.asarray(waves.lanes_of(VCC if "vcc" in name else EXEC).any(axis=1))
    return nonzero if name.endswith("nz") else ~nonzero


def _check_in_flight(waves: Waves, instruction: Instruction) -> None:
    for counter, queue in waves.queues.items():
        ordered = counter == instruction.counter and counter in waves.chip.ordered_writers
        for load in queue.pending:
            if early := load.writes & (instruction.reads if ordered else instruction.reads | instruction.writes):
                raise CheckFailed(f"{name_first(early, waves.chip.cdna)} is still in flight from `{load.text}`")


def _start(
    program: Program, descriptor: Descriptor, residents: Residents, grid: Triple, block: Triple, arguments: int
) -> Waves:
    chip = program.chip
    waves = Waves(
        residents, AGPR + descriptor.agprs if descriptor.agprs else descriptor.vgprs, program.labels[descriptor.name]
    )
    item = waves.index[:, None] * chip.lanes + np.arange(chip.lanes)
    z, y, x = np.unravel_index(item % prod(block), block[::-1])
    axes = descriptor["system_vgpr_workitem_id"]
    waves.v[0] = x | (y << 10) * (axes > 0) | (z << 20) * (axes > 1)
    writer(register("s", EXEC, chip.lanes // 32), "mask", chip)(waves, item < prod(block))
    waves.refresh_active()
    user = descriptor.user_sgprs
    for place, number in enumerate(user["kernarg_segment_ptr"]):
        waves.s[number] = arguments >> 32 * place & 0xFFFFFFFF
    if user["preload"] and not chip.cdna:  # gfx9 firmware need not preload, so there the fallback at the symbol runs
        start = np.array([arguments + 4 * descriptor["user_sgpr_kernarg_preload_offset"]])
        waves.s[user["preload"]] = residents.memory.gather(start, 4 * len(user["preload"])).view(u32).T[..., None]
    ids = np.unravel_index(residents.ids[waves.group, None], grid[::-1])[::-1]
    for axis, number in descriptor.id_sgprs.items():
        waves.s[number] = ids[axis]
    if chip.generation == 12:
        waves.s[TTMP + 9], waves.s[TTMP + 8] = ids[0], waves.index[:, None] << 25
        if descriptor["system_sgpr_workgroup_id_y"] or descriptor["system_sgpr_workgroup_id_z"]:
            waves.s[TTMP + 7] = ids[1] | ids[2] << 16
    return waves


def first_workgroup(
    program: Program, descriptor: Descriptor, block: Triple, arguments: int, memory: GlobalMemory
) -> Waves:
    """The waves of a grid of one, at their start and with no LDS, for those who step them themselves."""
    chip = program.chip
    waves = -(-prod(block) // chip.lanes)
    agents = waves * len(queues_into_lds(chip))
    arrivals, published = np.zeros((1, waves), np.int32), np.zeros((2, 1, agents), np.int32)
    residents = Residents(
        chip, memory, Owners(memory), SharedMemory(1, 0, agents), np.arange(1), arrivals, published, None
    )
    return _start(program, descriptor, residents, (1, 1, 1), block, arguments)


def _refuse_launch(descriptor: Descriptor, grid: Triple, block: Triple, arguments: bytes, lds_bytes: int) -> str | None:
    chip = descriptor.chip
    per_simd = -(-prod(block) // (4 * chip.lanes))
    if not 0 < prod(block) <= 1024 or any(not 0 <= g * b < 2**32 for g, b in zip(grid, block, strict=True)):
        return f"a grid of {grid} workgroups of {block} work-items is beyond the chip's limits"
    if per_simd * -(-descriptor["next_free_vgpr"] // chip.granule) * chip.granule > chip.file:
        return f"{per_simd} waves of {descriptor['next_free_vgpr']} registers do not fit one SIMD"
    if lds_bytes > chip.lds:
        return f"{lds_bytes} bytes of LDS are more than the chip's {chip.lds}"
    if len(arguments) < descriptor["kernarg_size"]:
        return f"it takes {descriptor['kernarg_size']} bytes of arguments and was given {len(arguments)}"
    if not chip.cdna and not descriptor["wavefront_size32"]:
        return "only wave32 is emulated"
    if descriptor["float_denorm_mode_32"] != 3 or descriptor["float_denorm_mode_16_64"] != 3:
        return "it flushes denormals, and only IEEE arithmetic is emulated"
    return None


def launch(
    assembly: str,
    arch: str,
    kernel: str,
    grid: Triple,
    block: Triple,
    arguments: bytes,
    memory: GlobalMemory,
    *,
    dynamic_lds: int = 0,
    profile: bool = False,
) -> Statistics:
    """Runs one kernel of a listing to its end. `grid` counts workgroups; `profile` counts LDS bank conflicts too."""
    program = read(assembly, arch)
    if kernel not in program.kernels:
        raise CheckFailed(f"the listing has no kernel {kernel}")
    chip, descriptor = program.chip, program.kernels[kernel]
    lds_bytes = descriptor["group_segment_fixed_size"] + dynamic_lds
    if reason := _refuse_launch(descriptor, grid, block, arguments, lds_bytes):
        raise CheckFailed(f"{kernel} cannot be launched: {reason}")
    memory, address = memory.with_constants(arguments, "the arguments")
    run, owners, conflicts = _Run(program, descriptor), Owners(memory), dict[int, int]()
    per_group, queues = -(-prod(block) // chip.lanes), queues_into_lds(chip)
    agents = per_group * len(queues)
    together = max(_RESIDENT_BYTES // (per_group * (descriptor["next_free_vgpr"] + 8) * 4 * chip.lanes + lds_bytes), 1)
    with np.errstate(all="ignore"):
        order = owners.order(prod(grid))
        for ids in (order[first : first + together] for first in range(0, len(order), together)):
            shared = SharedMemory(
                len(ids), lds_bytes, agents, lambda n: f"wave {n // len(queues)}{QUEUES[queues[n % len(queues)]]}"
            )
            arrivals, published = np.zeros((len(ids), per_group), np.int32), np.zeros((2, len(ids), agents), np.int32)
            residents = Residents(
                chip, memory, owners, shared, ids, arrivals, published, conflicts if profile else None
            )
            run.finish(_start(program, descriptor, residents, grid, block, address))
    if clash := owners.clash():
        raise program.finding(*clash)
    executed = {program.lines[at]: count for at, count in enumerate(run.executed) if count}
    return Statistics(executed, {program.lines[at]: cycles for at, cycles in conflicts.items()})
