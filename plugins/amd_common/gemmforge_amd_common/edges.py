"""AMD's edge strategies."""

import math
from typing import ClassVar

from gemmforge.core import ir
from gemmforge.core.adapters import ShiftPointer
from gemmforge.core.edges import Access, EdgeStrategy, Overhead
from gemmforge.core.layout import Layout
from gemmforge.core.problem import LINE, VECTOR, Facts, Problem
from gemmforge.core.scaling import promotion
from gemmforge.core.strategy import Route, Wishes
from gemmforge.core.types import BF16, F16, DType
from gemmforge_amd_common import copies, epilogue, expansion, scales, tiling
from gemmforge_amd_common.context import Context, direct_load, transposing_read
from gemmforge_amd_common.isa import Kind
from gemmforge_amd_common.reach import Offsets, Pointers
from gemmforge_amd_common.regroup import scale_stalls, scale_traffic

_MOST_ELEMENTS = 64  # of one operand, for a step and for K's tail
_DEALT = 32  # rows among which an atom's may be renumbered
_OFF_LINE = 1.2  # what a row's further cache line costs a load into LDS, whose wave it stalls: modelled
_WRITING = 5  # what a write to LDS costs there, in reads: modelled
_EXPOSED = (0.6, 0.3)  # of an expansion's cycles that add to a step's, with one wave to a SIMD and with more: modelled


def _threads(access: Access) -> int:
    return access.atom.lanes * math.prod(access.strategy.waves) * access.strategy.teams


def expansion_refusal(access: Access) -> str | None:
    """Why an operand's values cannot be made from its codes, by the atom or in registers."""
    atom, scaling, depth = access.atom, access.scaling, access.strategy.tile[2]
    if not access.expanding:
        return None
    if atom.scale_block and (access.fed != access.dtype or (scaling and not scaling.scale)):
        return "the atom takes other codes"
    if not atom.scale_block and (atom.vector or access.fed not in (F16, BF16) or access.dtype not in expansion.CODES):
        return f"it expands {', '.join(map(str, expansion.CODES))}, to the f16 or bf16 of a matrix instruction"
    if not scaling:
        return None
    (rows, block), axis = scaling.block, "ab".index(access.name)
    if not _nested(block, depth) or block % (atom.scale_block or atom.shape[2] * atom.burst):
        return "its blocks along k are whole fragments, and divide the tile's depth or are multiples of it"
    if rows == 1:
        first = atom.float_scales and axis == access.strategy.swap
        return "a lane's sums lie along the first factor's rows, which must share their scales" if first else None
    side = access.strategy.tile[axis] // (1 + (axis and access.problem.epilogue.gated))
    if (
        not atom.float_scales
        or rows % _DEALT
        or not _nested(rows, side)
        or (access.problem.batching.groups and not axis)
    ):
        return f"only promoting atoms take blocks of many rows: multiples of {_DEALT}, that start with the tiles"
    return None


def _nested(block: int, side: int) -> bool:
    return block > 0 and max(block, side) % min(block, side) == 0


def with_expansion(access: Access, overhead: Overhead) -> Overhead:
    """What an operand's scales and its expansion add. Every wave expands what it reads."""
    if not access.expanding:
        return overhead
    traffic = overhead.traffic + scale_traffic(access)
    if access.atom.scale_block:
        return overhead._replace(traffic=traffic, step=overhead.step + scale_stalls(access))
    features, simds, lanes = access.target.details, access.target.costs.matrix_units, access.atom.lanes
    values = math.prod(access.shape) * access.strategy.waves[access.name == "a"] / lanes / simds
    cycles = values * expansion.cost(features, access.atom, access.dtype, access.fed, access.scaling)
    cycles *= features.dialect.pipes[Kind.VECTOR].issue
    strategy, axis = access.strategy, "ab".index(access.name)
    crowd = max(strategy.resident, 1)
    exposed = _EXPOSED[_threads(access) * crowd > simds * lanes]
    traffic += max(LINE / access.dtype.bytes(access.shape[1]), 1) - 1  # a short row still takes a whole line
    # Waves in step all read the other operand at once, and with one stage they all wait for its writes too.
    other = access.fed.bytes(strategy.tile[1 - axis] * strategy.tile[2]) / access.target.costs.shared
    lockstep = other * (strategy.waves[axis] / 2 + _WRITING * (strategy.stages == 1)) * (crowd == 1)
    latency = max(cycles * crowd + lockstep, overhead.latency)  # a crowd hides latency, but not this work
    return overhead._replace(traffic=traffic, latency=latency, step=overhead.step + exposed * cycles)


def load_latency(access: Access) -> float:
    """The least that a step takes, where no other workgroup hides it: a load's, over the steps that are in flight."""
    strategy = access.strategy
    if access.name != "b" or not strategy.resident:
        return 0
    ahead = max(min(strategy.prefetch, strategy.stages - 1), 1) if access.route == Route.DIRECT else 1
    latency: float = access.target.details.dialect.pipes[Kind.LOAD].latency / ahead
    if access.route == Route.STAGED and strategy.stages == 1:  # the next loads start only as the last are written
        size = sum(
            access.problem.dtype(name).bytes(rows * strategy.tile[2])
            for name, rows in zip("ab", strategy.tile, strict=False)
        )
        latency += 2 * size / access.target.costs.shared
    return latency / strategy.resident


class AmdEdge(EdgeStrategy):
    """Loads and stores through one kind of `Reach`."""

    reach: type[Offsets] | type[Pointers]
    halves: ClassVar[bool] = True
    stacks_halves: ClassVar[bool] = True  # in LDS each half is a tile of its own
    expands: ClassVar[bool] = True
    patch = scales.Words  # how it brings scales and zero points

    def width(self, matrix: ir.Matrix) -> int:
        """Bytes of the widest access."""
        raise NotImplementedError

    def arrange(self, reads: Layout, inner: int, dtype: DType, banks: tiling.Banks) -> Layout:
        """How a tile that it brings lies in LDS."""
        return tiling.lds_layout(reads, inner, dtype, banks)

    def refusal(self, access: Access) -> str | None:
        if access.name == "d":
            return epilogue.refusal(access)
        if access.shifted or access.step > 1:
            return "it does not serve interleaved rows"
        if access.route not in (Route.DIRECT, Route.STAGED):
            return "its routes are direct and staged"
        return expansion_refusal(access)

    def select(self, selector: Context, op: ir.Copy | ir.Store) -> None:
        if isinstance(op, ir.Store):
            epilogue.store(selector, op, self.reach, self.width(op.window.matrix))
        elif isinstance(op.destination, ir.View):
            copies.load_direct(selector, op, op.destination)
        else:
            copies.load_staged(selector, op, op.destination, self.reach)


class Bounds(AmdEdge):
    """Buffer accesses, whose range check drops the lanes past an edge. Unaligned rows are staged in registers."""

    name = "bounds"
    reach = Offsets
    pulls: ClassVar[bool] = True

    def width(self, matrix: ir.Matrix) -> int:
        return VECTOR

    def refusal(self, access: Access) -> str | None:
        if not access.ordinary and (access.name != "d" or access.strategy.split == 1):  # lanes store parts of K
            return super().refusal(access) or "its offsets have 32 bits"
        threads, (rows, width) = _threads(access), access.shape
        if access.expanding and rows * access.dtype.bytes(width) % (threads * VECTOR):
            return f"{threads} threads cannot share {rows}×{width} codes in whole vectors"
        if access.route == Route.DIRECT:
            if access.pulled:
                return "it moves a vector back only on the staged route"
            if not direct_load(access.target, VECTOR):
                return f"{access.target.name} has no buffer loads into LDS"
            if not (load := direct_load(access.target, access.alignment)):
                return "loads into LDS need rows that start on a dword"
            if load.width < access.dtype.size:
                return f"these loads into LDS move {load.width} bytes, which is less than one {access.dtype}"
            if not access.k_major and not transposing_read(access.target, access.atom, access.dtype):
                return f"{access.target.name} transposes this operand only on the staged route"
        return super().refusal(access)

    def overhead(self, access: Access) -> Overhead:
        """A row of a tile that is off the cache's lines touches one more; a staged or narrow copy takes more time."""
        rows, width = access.shape
        more = LINE / access.dtype.bytes(width)
        traffic = 1 if access.alignment == VECTOR else 1 + more
        if access.name == "d":
            return Overhead(traffic=traffic)
        load, staging = direct_load(access.target, access.alignment), 3 if access.atom.lanes == 64 else 1
        factor = VECTOR // load.width - 1 if load and access.route == Route.DIRECT else staging
        reads = access.atom.lanes**0.5 if access.atom.vector else 1  # a row or column of lanes reads the same elements
        step = factor * rows * access.dtype.bytes(width) / 1024
        given = access.route == Route.DIRECT and access.alignment == VECTOR and not access.scratch
        overhead = Overhead(step=step, traffic=traffic, reads=reads, latency=load_latency(access))
        return with_expansion(access, overhead._replace(off_line=given * min(more, 1) * _OFF_LINE))


class Predicate(AmdEdge):
    """One element at a time through 64-bit pointers, with the lanes past an edge switched off: right for any call."""

    name = "predicate"
    reach = Pointers

    def width(self, matrix: ir.Matrix) -> int:
        return matrix.dtype.size

    def refusal(self, access: Access) -> str | None:
        loads = access.dtype.bytes(math.prod(access.shape)) // access.dtype.size // _threads(access)
        loads = loads * (2 if access.strategy.prefetch else 1)
        if access.name != "d" and loads > _MOST_ELEMENTS:
            return f"a thread would hold {loads} elements, each in a register; a smaller tile needs fewer"
        return "it loads into registers only" if access.route == Route.DIRECT else super().refusal(access)

    def overhead(self, access: Access) -> Overhead:
        return Overhead(traffic=VECTOR / access.dtype.size)


def by_elements(facts: Facts, wishes: Wishes) -> bool:
    """Whether an operand is loaded one element at a time, which only the compact tile has the registers for."""
    return not facts.ordinary or Predicate.name in wishes.get("edges", ())[:2]


def staged_edge(problem: Problem, facts: Facts, name: str, expanding: bool = False) -> str:
    """The best way to reach D, or an operand through registers. A shifted pointer spares the loop all repairs."""
    if not facts.ordinary:
        return Predicate.name
    repaired = name != "d" and problem.dimensions(name)[1] != "k" and facts.alignment(problem, name) < VECTOR
    repaired = repaired and not (expanding or problem.batching.pointers or promotion(problem))
    return ShiftPointer.name if repaired and not (name == "b" and problem.epilogue.gated) else Bounds.name
