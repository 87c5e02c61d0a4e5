"""Xe's edge strategies."""

import math

from gemmforge.core import ir
from gemmforge.core.edges import Access, EdgeStrategy, Overhead
from gemmforge.core.expr import Expr
from gemmforge.core.problem import NARROW_PITCH, VECTOR
from gemmforge.core.strategy import Route
from gemmforge.core.types import BF16, F16, F32, F64, I32
from gemmforge_intel_xe import blocks, epilogue, expansion, gather
from gemmforge_intel_xe.chips import DEPTH
from gemmforge_intel_xe.selector import Selector

_LINE_CYCLES = 0.5  # for which one cache line of a scattered message occupies the L1 cache: an estimate
_THREADS = 3  # that an EU needs to issue in every cycle while some wait for loads and results: another


def _first(access: Access) -> bool:
    """Whether the atom's first operand is this one or, for D, runs across its lines."""
    axis = "mn".index(access.problem.dimensions("d")[0]) if access.name == "d" else "ab".index(access.name)
    return axis == access.strategy.swap


def _cache(op: ir.Prefetch) -> int:
    return 1 if op.nearest else 3


def _common_refusal(access: Access) -> str | None:
    problem = access.problem
    if access.name == "d":
        known = (BF16, F16, F32, I32, *[F64] * access.target.details.wide)
        others = [
            each for each in (problem.d, problem.c, problem.bias) if each and each not in known and each.bits != 8
        ]
        return f"an epilogue takes {known} and types of 8 bits, not {others[0]}" if others else None
    if access.expanding and (reason := expansion.refusal(access)):
        return reason
    if access.grain or access.shifted or (access.step > 1 and not access.k_major):
        return "it moves no tile along an operand's contiguous dimension"
    if access.dtype.bits < 8 and not access.k_major:
        return "4-bit operands are contiguous along k"
    return None if access.route in (Route.REGISTERS, Route.STAGED) else "its routes are registers and staged"


def _expanding(access: Access) -> float:
    """The cycles that the vector units take for it in each step, beside the products."""
    if not access.expanding:
        return 0
    chip, strategy = access.target.details, access.strategy
    vectors = math.prod(access.shape) * strategy.waves[1 - "ab".index(access.name)] / chip.lanes
    issuing = min(chip.eus, math.prod(strategy.waves) * strategy.teams / _THREADS)
    return float(vectors * expansion.instructions(access) / issuing)


class Block2d(EdgeStrategy):
    """2D block messages, which the hardware clips to the matrix."""

    name, halves, expands = "block2d", True, True

    def refusal(self, access: Access) -> str | None:
        bits = access.dtype.bits
        if access.alignment < VECTOR or not access.ordinary or access.step * NARROW_PITCH > blocks.MOST_PITCH:
            return f"its rows start on {VECTOR} bytes, at most {blocks.MOST_PITCH} apart"
        if access.grain:
            return "its surfaces start at a matrix's first column"
        if bits < 32 and access.problem.batching.groups and access.problem.dimensions(access.name)[1] == "m":
            return "its blocks start on dwords, and a group starts anywhere"
        if access.route == Route.STAGED:
            return "it loads fragments, by the route registers"
        if access.name == "d" and (bits > 32 or not _first(access)):
            return "it stores rows of up to 64 bytes, which run along the lanes"
        if access.name != "d" and bits > 32 and not (access.k_major and _first(access)):
            return "it loads f64 only as it lies"
        if access.name != "d" and bits < 32 and _first(access) and not access.k_major:
            return "it transposes only whole dwords"
        return _common_refusal(access)

    def overhead(self, access: Access) -> Overhead:
        return Overhead(latency=_expanding(access))

    def requirement(self, matrix: ir.Matrix) -> Expr:
        pitch, lines = matrix.pitch * matrix.dtype.bits // 8, matrix.extents[1 - matrix.contiguous]
        return (pitch >= blocks.LEAST_PITCH) & (pitch <= blocks.MOST_PITCH) & (lines <= blocks.MOST_LINES)

    def select(self, selector: Selector, op: ir.Copy | ir.Prefetch | ir.Store) -> None:
        if isinstance(op, ir.Store):
            epilogue.Epilogue(selector, op).store_2d()
        elif isinstance(op, ir.Prefetch):
            blocks.prefetch(selector, op, _cache(op))
        else:
            blocks.load_fragment(selector, op)


class Masks(EdgeStrategy):
    """Block and scattered messages, for any call: loads are clamped to the matrix, and stores are masked."""

    name, halves, expands = "masks", True, True

    def refusal(self, access: Access) -> str | None:
        return _common_refusal(access)

    def overhead(self, access: Access) -> Overhead:
        """Estimated from the cache lines that its messages touch, and the instructions that rearrange the words."""
        chip, size, (lines, length) = access.target.details, access.dtype.bits / 8, access.shape
        vectors, unaligned = lines * length * size / chip.grf, access.alignment < 4
        if access.name == "d":
            whole = _first(access) and not unaligned
            touched = vectors if whole else lines * length / (chip.lanes / 2 if _first(access) else 1)
            return Overhead(tile=touched * _LINE_CYCLES + touched * 4 / chip.eus, traffic=1 if whole else 2)
        if access.k_major:  # each lane takes an atom's depth of one line
            touched = lines * length * size / DEPTH * (1 + unaligned)
        else:
            touched = vectors * VECTOR / max(access.alignment, 4) * (1 + unaligned / 4)
        instructions = vectors * (1 + unaligned + (not access.k_major) * 4 / size)
        if access.route == Route.REGISTERS:
            readers = access.strategy.waves[1 - "ab".index(access.name)]
            touched, instructions = touched * readers, (instructions + 3 * vectors) * readers
        traffic = 1 if access.alignment == VECTOR else 1 + gather.LINE / 4 / (length * size)
        return Overhead(
            step=touched * _LINE_CYCLES + instructions / chip.eus, traffic=traffic, latency=_expanding(access)
        )

    def select(self, selector: Selector, op: ir.Copy | ir.Prefetch | ir.Store) -> None:
        if isinstance(op, ir.Store):
            epilogue.Epilogue(selector, op).store()
        elif isinstance(op, ir.Prefetch):
            gather.Reach(selector, op.source, op.source.matrix).prefetch(_cache(op))
        elif op.operand.route == Route.STAGED:
            selector.ring.load(op)
        else:
            gather.load_fragment(selector, op)
