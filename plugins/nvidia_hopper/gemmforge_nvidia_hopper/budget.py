"""How a workgroup's shared memory and registers are divided."""

from collections.abc import Mapping

import attrs

from gemmforge.core.edges import EdgeStrategy
from gemmforge.core.problem import Problem
from gemmforge.core.strategy import Strategy
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper import stores, tma
from gemmforge_nvidia_hopper.loads import BoxLoads

BARRIER = 8  # bytes
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160)}  # by multiplying warpgroups: for a producer, for a consumer
SPARE_REGISTERS = 24  # that a consumer needs beside its fragments


@attrs.frozen
class SharedMemory:
    """The ring's slots, each with a tile of A and of B; then each warpgroup's staging space; then the barriers."""

    arrangements: tuple[tma.Arrangement, ...]
    tiles: tuple[int, int]  # offsets within a slot
    slot: int
    staging: int
    barriers: int
    bytes: int

    @classmethod
    def of(cls, problem: Problem, strategy: Strategy, edges: Mapping[str, tuple[EdgeStrategy, int]]) -> "SharedMemory":
        """`edges` has each operand's edge strategy and alignment."""
        arrangements = []
        for axis, (name, (edge, alignment)) in enumerate(edges.items()):
            if not isinstance(edge, BoxLoads):
                raise Refusal(f"{edge.name} does not say how its tiles lie in shared memory")
            k_major, shape = problem.dimensions(name)[1] == "k", (strategy.tile[axis], strategy.tile[2])
            size, share = problem.dtype(name).size, strategy.cluster[1 - axis]
            arrangements.append(edge.arrange(shape if k_major else shape[::-1], size, alignment, k_major, share))
        a, b = (-(-each.bytes // tma.SWIZZLE_PERIOD) * tma.SWIZZLE_PERIOD for each in arrangements)
        staging = (a + b) * strategy.stages
        barriers = staging + stores.staging_bytes(strategy, problem.d.size) * strategy.waves[strategy.swap]
        return cls(tuple(arrangements), (0, a), a + b, staging, barriers, barriers + 2 * BARRIER * strategy.stages)
