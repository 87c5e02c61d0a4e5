"""How a workgroup's shared memory and registers are divided."""

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from gemmforge.core.edges import EdgeStrategy
from gemmforge.core.expr import Level, variable
from gemmforge.core.problem import Problem
from gemmforge.core.splitting import pairs, stored_type
from gemmforge.core.strategy import AUTO, Strategy
from gemmforge.core.target import Atom
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper import scales, stores, tma
from gemmforge_nvidia_hopper.loads import BoxLoads
from gemmforge_nvidia_hopper.target import SM90, WARP, WARPGROUP

SHARED = variable("shared", hi=1 << 28, divisor=tma.SWIZZLE_PERIOD, level=Level.WAVE)
BARRIER = 8  # bytes
SPARE_REGISTERS = 24  # that a consumer needs beside its fragments
PRODUCER_REGISTERS = 32
REGISTER_FILE = 1 << 16
SYSTEM_BYTES = 1024  # of shared memory, for each resident workgroup
MAX_WAVES = 3
SCALING_PRODUCER = 56  # registers of a producer that copies scales


def burst(strategy: Strategy) -> int:
    """The wgmma for which narrow codes are expanded at a time. Deep tiles are narrow, and have the registers."""
    return 8 if strategy.tile[2] >= 256 and strategy.resident <= 1 else 4


def partial_sums(atom: Atom) -> int:
    """The sets of registers that promotion takes: narrow atoms have the next block run while one is added."""
    return 2 if atom.shape[1] <= 64 else 1


class Threads(NamedTuple):
    """A workgroup's threads, and the registers of each at the launch, and after the producer has given up its own."""

    total: int
    launch: int
    consumer: int
    producer: int

    @classmethod
    def of(cls, strategy: Strategy) -> "Threads":
        sets = strategy.teams * strategy.turns
        waves, resident = strategy.waves[strategy.swap] * sets, max(strategy.resident, 1)
        launch = REGISTER_FILE // resident // ((waves + 1) * WARPGROUP) // 8 * 8
        words = SM90.atom(strategy.atom).types[2].size // 4
        accumulator = strategy.tile[0] * strategy.tile[1] * words * sets // (waves * WARPGROUP)
        scaled = 3 * SPARE_REGISTERS * (set(strategy.scales[:2]) != {AUTO})  # for codes on their way, and their scales
        wanted = 2 * accumulator + 2 * SPARE_REGISTERS + scaled
        if scaled and burst(strategy) > 4:
            wanted = (launch * (waves + 1) - SCALING_PRODUCER) // waves // 8 * 8
        if launch >= min(wanted, SM90.registers) or {"lanes", "copies"} & {*strategy.edges}:
            launch = min(launch, SM90.registers)
            return cls((waves + 1) * WARPGROUP, launch, launch, launch)
        lean = strategy.turns > 1 and strategy.edges[:2] == ("tma", "tma")
        consumer = min((launch * (waves + 1) - PRODUCER_REGISTERS + 8 * lean) // waves // 8 * 8, 240)
        if scaled:  # the producer holds the addresses of the scales
            consumer = min(consumer, wanted + -wanted % 8)
        return cls((waves + 1) * WARPGROUP, launch, consumer, min(launch * (waves + 1) - consumer * waves, launch))


def shared_limit(strategy: Strategy) -> int:
    return (SM90.shared_bytes + SYSTEM_BYTES) // max(strategy.resident, 1) - SYSTEM_BYTES


def shared_request(strategy: Strategy, size: int) -> int:
    """Too much for one more resident workgroup.

    A launch that overlaps the one before would otherwise crowd onto the SMs that are free first, and leave others idle.
    """
    crowded = shared_limit(attrs.evolve(strategy, resident=strategy.resident + 1))
    return max(size, crowded + SYSTEM_BYTES) if strategy.resident else size


@attrs.frozen
class SharedMemory:
    """The ring's slots, each with a tile of A and of B and their scales; then spans, staging and barriers."""

    arrangements: tuple[tma.Arrangement, ...]
    tiles: tuple[int, int, int]  # offsets within a slot: of A, B and their scales
    slot: int
    staging: int
    barriers: int
    bytes: int
    tables: Mapping[tuple[int, str], scales.Table]
    edges: tuple[str, ...]

    @property
    def by_lanes(self) -> bool:
        """Whether the producer's lanes move an operand."""
        return "lanes" in self.edges or "copies" in self.edges

    @property
    def span(self) -> int:
        return _span(self.tables)

    @property
    def issuers(self) -> int:
        """The producer's warps that copy."""
        return WARPGROUP // WARP if self.tables or self.by_lanes else max(each.issuers for each in self.arrangements)

    @property
    def arrivals(self) -> int:
        """That fill a slot: for the copy engine's bytes, from each lane that copies, from each warp that loads."""
        copies = bool(self.tables) + self.edges.count("copies")
        return 1 + WARPGROUP * copies + WARPGROUP // WARP * ("lanes" in self.edges)

    @classmethod
    def of(cls, problem: Problem, strategy: Strategy, edges: Mapping[str, tuple[EdgeStrategy, int]]) -> "SharedMemory":
        """`edges` has each operand's edge strategy and alignment."""
        arrangements, halved = [], pairs(SM90, problem, strategy, edges["b"][0].halves)
        for axis, (name, (edge, alignment)) in enumerate(edges.items()):
            if not isinstance(edge, BoxLoads):
                raise Refusal(f"{edge.name} does not say how its tiles lie in shared memory")
            dtype, share = problem.dtype(name), strategy.cluster[1 - axis]
            k_major = (problem.dimensions(name)[1] == "k") ^ (dtype.bits == 8 and strategy.edges[axis] == "transpose")
            shape = (strategy.tile[axis], strategy.tile[2] // dtype.packing)  # 4-bit codes are copied as bytes
            own = edge.arrange(shape if k_major else shape[::-1], dtype.size, alignment, k_major, share)
            arrangements.append(tma.halved(own, k_major) if name == "b" and halved else own)
        a, b = (_whole_periods(each.bytes) for each in arrangements)
        tables = scales.tables(problem, strategy, halved)
        scaling, span = sum(each.bytes * each.pieces for each in tables.values()), _span(tables)
        slot = a + b + _whole_periods(0 if span else scaling)
        staging = slot * strategy.stages + _whole_periods(2 * scaling if span else 0)
        storing = strategy.waves[strategy.swap] * strategy.turns
        barriers = staging + stores.staging_bytes(strategy, stored_type(problem, strategy).size) * storing
        size = barriers + 2 * BARRIER * (strategy.stages + bool(span))
        return cls(tuple(arrangements), (0, a, a + b), slot, staging, barriers, size, tables, strategy.edges)


def _span(tables: Mapping[tuple[int, str], scales.Table]) -> int:
    return max((each.span for each in tables.values()), default=0)


def _whole_periods(size: int) -> int:
    return size + -size % tma.SWIZZLE_PERIOD
