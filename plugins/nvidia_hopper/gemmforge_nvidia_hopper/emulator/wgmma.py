"""The warpgroup's asynchronous matrix multiply."""

import functools
from typing import Any

import numpy as np

from .decode import Scope, instruction
from .halves import BYTES
from .ordering import Agent
from .parse import Name
from .state import SHARED_START, Step, Warps
from .tma import swizzle
from .values import LANES, Array, Fault, from_float, spread, to_float, widened

_MULTIPLY = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)"
# Sums of fp8 products keep 13 bits of the mantissa (measured: SageAttention2; the DeepSeek-V3 report, 3.5.2). The chip
# cuts each product to the largest one's precision too, and this does not.
_FP8_SUMS = 0xFFFF_FC00
_DEPTH = 16
_SPANS = (16, 128, 64, 32)  # bytes in a row of the swizzle pattern, by the descriptor's top two bits


# Fragments (PTX ISA, "Register Fragments" of wgmma; CUTLASS's CLayout_64xN and ALayout_64x16): element e of a thread
# in warp w and lane l is at row 16w + 8(e // 2 % 2) + l // 4 and column 8(e // 4) + 2(l % 4) + e % 2.
def _to_matrix(elements: Array) -> Array:
    return elements.reshape(-1, 2, 2, 4, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(64, -1)


def _to_fragments(matrix: Array) -> Array:
    return matrix.reshape(4, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, LANES)


def _numbers(cells: Array, kind: str) -> Array:
    """Of contiguous codes."""
    if kind == "tf32":  # the low 13 bits of the mantissa do not count (PTX ISA, wgmma.mma_async)
        return to_float(cells.view(np.uint32) & 0xFFFF_E000)
    return BYTES[kind].take(cells.view(np.uint8)) if kind in BYTES else widened(kind).take(cells.view(np.uint16))


@functools.lru_cache(maxsize=1024)
def _chunks(descriptor: int, extent: int, transposed: bool) -> Array:
    """The 16-byte chunks of shared memory that hold an operand: extent × 2, or, if transposed, 16 × extent / 8.

    The strides are those of the canonical layouts in the PTX ISA and in CUTLASS's make_gmma_desc.
    """
    if descriptor & ~0xC000_3FFF_3FFF_3FFF:
        raise Fault(f"descriptor {descriptor:#x} has a base offset or reserved bits set")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = _SPANS[descriptor >> 62]
    if transposed:
        k, chunk = np.ogrid[:_DEPTH, : extent // 8]
        along_k, along_extent = (leading, stride) if span == 16 else (stride, leading)
        offsets = k % 8 * span + k // 8 * along_k + 16 * chunk % span + 16 * chunk // span * along_extent
    else:
        row, chunk = np.ogrid[:extent, :2]
        offsets = row % 8 * span + row // 8 * stride + chunk * (leading if span == 16 else 16)
    if start % (8 * span) >= 128 and span > 16:
        raise Fault("the matrix does not start in the first row of its swizzle pattern, so it needs a base offset")
    addresses = swizzle(start + offsets, span)
    if addresses.min() < SHARED_START:
        raise Fault("the descriptor points below the workgroup's shared memory")
    return (addresses.ravel() - SHARED_START) >> 4


def _operand(warps: Warps, clock: Array, descriptor: Name, extent: int, transposed: bool, kind: str) -> Array:
    """An extent × 32 bytes from shared memory, which stays in use until its group is waited for."""
    workgroup, warpgroup = warps.workgroup, warps.warpgroup
    chunks = _chunks(warps.same(descriptor), extent, transposed)
    try:
        codes = workgroup.cells.reshape(-1, 8).take(chunks, axis=0)
    except IndexError:
        raise Fault(f"the matrix reaches past the workgroup's {workgroup.shared_bytes} of shared memory") from None
    agent = warps.clocks.agent(Agent.WGMMA, warpgroup.first_warp)
    group = warpgroup.groups.completed + len(warpgroup.groups.pending) + 1
    if not workgroup.shadow.read_async(clock, chunks, agent, group, warps.line):
        warps.grid.poisoned_at = warps.line
    workgroup.outlast(agent, group, warps.line, "wgmma")
    numbers = _numbers(codes, kind)
    return numbers.reshape(_DEPTH, extent).T if transposed else numbers.reshape(extent, -1)


@instruction(_MULTIPLY + r"k16\.f32\.(bf16|f16)\.(\2)", Scope.WARPGROUP)
@instruction(_MULTIPLY + r"k8\.f32\.(tf32)\.(tf32)", Scope.WARPGROUP)
@instruction(_MULTIPLY + r"k32\.f32\.(e4m3|e5m2)\.(e4m3|e5m2)", Scope.WARPGROUP)
@instruction(_MULTIPLY + r"k32\.s32\.([su]8)\.([su]8)", Scope.WARPGROUP)
def _multiply(
    width: str, kind: str, other: str, d: tuple[Name, ...], a: Any, b: Name, keep: Name, *options: int
) -> Step:
    n, from_registers, integer = int(width), isinstance(a, tuple), kind in ("s8", "u8")
    options = (1, 1, *options) if integer else options
    untransposed = from_registers if kind in ("bf16", "f16") else 2  # operands that have no such option
    sign_a, sign_b, transpose_a, transpose_b = (*options[:2], *[0] * untransposed, *options[2:])
    if n % (16 if integer and n > 32 else 8) or not 8 <= n <= 256 or len(set(d)) != n // 2 or abs(sign_a * sign_b) != 1:
        raise ValueError(width)
    accumulators, used = set(d), {*d, *(a if from_registers else ())}

    def step(warps: Warps) -> None:
        warpgroup, registers, clock = warps.warpgroup, warps.registers, warps.clock()
        if warpgroup.touched is None or not warpgroup.touched.isdisjoint(used):
            raise Fault("no wgmma.fence lies between this and the last other use of its registers")
        total = warpgroup.accumulators.get(d)
        if total is None and not warpgroup.busy.isdisjoint(accumulators):
            raise Fault("an accumulator belongs to a wgmma in flight of another shape")
        if from_registers:
            if not warpgroup.busy.isdisjoint(a) and any(set(a) & set(other) for other in warpgroup.accumulators):
                raise Fault("a register of A is an accumulator in flight")
            words = np.array([spread(registers[name]) for name in a], np.uint32)
            # In every type, register r is word 4(r // 2) + l % 4 of row 16w + 8(r % 2) + l // 4.
            left = _numbers(words.reshape(2, 2, 4, 8, 4).transpose(2, 1, 3, 0, 4).reshape(64, 8), kind)
        else:
            left = _operand(warps, clock, a, 64, bool(transpose_a), kind)
        # In f64, where the order of an instruction's few terms hardly shows: a row's sum does not depend on its place.
        left = left.astype(np.float64) * (sign_a * sign_b)
        exact = left @ _operand(warps, clock, b, n, bool(transpose_b), other).T.astype(np.float64)
        if warps.same(keep):
            if total is None:
                total = _to_matrix(np.array([spread(registers[name]) for name in d], np.uint32))
            exact += total.view(np.int32 if integer else np.float32)
        product = exact.astype(np.int64).astype(np.int32) if integer else exact.astype(np.float32)
        if kind in ("e4m3", "e5m2"):
            product.view(np.uint32)[...] &= _FP8_SUMS
        warpgroup.accumulators[d] = product
        warpgroup.uncommitted |= used
        warpgroup.busy |= used

    return step


@instruction(r"wgmma\.fence\.sync\.aligned", Scope.WARPGROUP)
def _fence() -> Step:
    def step(warps: Warps) -> None:
        warps.warpgroup.touched = set()

    return step


@instruction(r"wgmma\.commit_group\.sync\.aligned", Scope.WARPGROUP)
def _commit() -> Step:
    def step(warps: Warps) -> None:
        warpgroup = warps.warpgroup
        warpgroup.groups.issue(warpgroup.uncommitted)
        warpgroup.uncommitted = set()

    return step


@instruction(r"wgmma\.wait_group\.sync\.aligned", Scope.WARPGROUP)
def _wait(pending: int) -> Step:
    def step(warps: Warps) -> None:
        warpgroup, groups = warps.warpgroup, warps.warpgroup.groups
        groups.wait(pending)
        warps.clocks.known[warps.numbers, warps.clocks.agent(Agent.WGMMA, warpgroup.first_warp)] = groups.completed
        warpgroup.busy = warpgroup.uncommitted.union(*groups.pending)
        for d in [d for d in warpgroup.accumulators if d[0] not in warpgroup.busy]:
            sums = _to_fragments(warpgroup.accumulators.pop(d))
            words = sums.view(np.uint32).astype(np.uint64) if sums.dtype == np.int32 else from_float(sums)
            warps.registers.update(zip(d, words, strict=True))

    return step
