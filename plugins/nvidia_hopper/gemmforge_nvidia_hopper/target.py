"""The H100 as data."""

import functools
import itertools

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.target import Atom, CopyAtom, Costs, Target
from gemmforge.core.types import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, F64, I4, I8, I32, TF32, U4, U8, DType
from gemmforge_nvidia_hopper.operations import OPERATIONS

WARP, WARPGROUP = 32, 128
ATOM_ROWS = 64
WARPS_ACROSS = 2  # and down, in the atoms that are not wgmma: so many read each element of an operand
# wgmma's first and second operands
PAIRS = (
    *((each, each) for each in (BF16, F16, TF32)),
    *itertools.product((E4M3, E5M2), repeat=2),
    *itertools.product((I8, U8), repeat=2),
)


@functools.cache
def _fragment(columns: int) -> Layout:
    return Layout.of(
        lane=[(4, COLUMN, 2), (8, ROW, 1), (4, ROW, 16)],
        register=[(2, COLUMN, 1), (2, ROW, 8), (columns // 8, COLUMN, 8)],
    )


@functools.cache
def _first(dtype: DType) -> Layout:
    """In every type, four lanes hold 16 bytes of a row."""
    run = dtype.elements(4)
    return Layout.of(
        lane=[(4, COLUMN, run), (8, ROW, 1), (4, ROW, 16)],
        register=[(run, COLUMN, 1), (2, ROW, 8), (2, COLUMN, 4 * run)],
    )


def atom_name(first: DType, second: DType, width: int) -> str:
    return f"wgmma.m64n{width}k{first.elements(32)}.{first}" + f".{second}" * (first != second)


def widths(operands: DType) -> list[int]:
    """Wider fp8 atoms exist, but their sums and those that they are promoted to would not fit a lane's registers."""
    most = 224 if operands in (E4M3, E5M2) else 256
    return [each for each in range(8, most + 1, 8) if not (operands.integer and each > 32 and each % 16)]


def _wgmma(first: DType, second: DType, width: int) -> Atom:
    types, depth = (first, second, I32 if first.integer else F32), first.elements(32)
    suffix = ".".join(types[each].name.replace("i", "s") for each in (2, 0, 1))
    return Atom(
        atom_name(first, second, width),
        (ATOM_ROWS, width, depth),
        types,
        first=_first(first),
        second=None,
        accumulator=_fragment(width),
        cycles=max(width, 32) / 2,
        evidence=f"PTX ISA, register fragments for wgmma.mma_async.m64nNk{depth}",
        reads_shared=True,
        asynchronous=True,
        promote=128 if first in (E4M3, E5M2) else 0,  # their sums keep 14 bits (DeepSeek-V3's report, 3.3.2)
        details=f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.{suffix}",
    )


def _mma(depth: int) -> Atom:
    """One instruction in each warp, two down and two across."""
    group, along_k = [(4, COLUMN, 1), (8, ROW, 1)], (depth // 4, COLUMN, 4)
    return Atom(
        f"mma.m16n8k{depth}.f64",
        (32, 16, depth),
        (F64, F64, F64),
        first=Layout.of(lane=[*group, (2, None, 0), (2, ROW, 16)], register=[(2, ROW, 8), along_k]),
        second=Layout.of(lane=[*group, (2, ROW, 8), (2, None, 0)], register=[along_k]),
        accumulator=Layout.of(
            lane=[(4, COLUMN, 2), (8, ROW, 1), (2, COLUMN, 8), (2, ROW, 16)], register=[(2, COLUMN, 1), (2, ROW, 8)]
        ),
        cycles=4 * depth,
        evidence=f"PTX ISA, matrix fragments for mma.m16n8k{depth}; CUTLASS's MMA_Traits",
        burst=max(8 // depth, 1),
        details=f"mma.sync.aligned.m16n8k{depth}.row.col.f64.f64.f64.f64",
    )


def _fma() -> Atom:
    """In each four lanes two share a row and two a column, which halves the time of a vector read of either."""
    lanes = [(2, COLUMN, 1), (2, ROW, 1), (4, COLUMN, 2), (2, ROW, 2), (2, COLUMN, 8), (2, ROW, 4)]
    first, second = (
        Layout.of(lane=[(size, ROW if axis == own else None, stride) for size, axis, stride in lanes], register=[])
        for own in (ROW, COLUMN)
    )
    return Atom(
        "fma.f32",
        (8, 16, 1),
        (F32, F32, F32),
        first,
        second,
        accumulator=Layout.of(lane=lanes, register=[]),
        cycles=1,
        evidence="PTX ISA, fma: each lane works on its own registers",
        burst=4,
        vector=True,
        details="fma.rn.f32",
    )


def expansion_gain(codes: DType, fed: DType, scale: DType | None) -> int:
    """See `expansion.FORMS` and `expansion.MXFP4`."""
    return 1 if fed != BF16 else 4 if codes in (U4, I4) else 32 if (codes, scale) == (E2M1, E8M0) else 1


# Fitted to timings on an H100 by benchmarks/hopper_calibration.py. The edge strategies' `overhead` says what each is.
COSTS = Costs(
    clock=1.55e9,
    matrix_units=1,
    memory=1800,
    cache=64.3,
    shared=109,
    launch=3720,
    step=12.6,
    store=28.6,
    latency=250,
    tile=37.1,
    cluster=952,
    prepare=1480,
    reduce=1260,
    reduce_part=163,
    reduce_bandwidth=1030,
    throttle=0.0582,
    copy_energy=0.000324,
    intake=69.9,
    unfilled=3.63,
    first_step=0.863,
    turn_store=0.55,
    serial=0.17,
    reread=0.15,
    draw=27,
)
FITTED = {
    "narrow": 0.761,
    "off_line": 0.32,
    "off_sector": 0.447,
    "shift_k": 2.2,
    "shift_mn": 1.58,
    "shift_16": 1.02,
    "shift_step": 129,
    "shift_latency": 10.1,
    "shift_reads": 1.39,
    "narrow_store": 0.141,
    "moved_store": 0.0374,
    "shifted_store": 1.8,
    "transposed_store": 0.508,
}
# Cycles, from timings of f32 kernels on an H100: that a read takes from the `fma` unit, for each element,
FMA_READS = {"vector": 0.6, "single": 1.0, "shifted": 2.1}
FMA_CONFLICTS = 0.12  # and that each `fma` loses to register banks if a factor came in a vector along k
# From timings of 8-bit and 4-bit kernels on an H100 and an H200, in cycles.
NARROW = {
    "one_wave": 1.59,  # of an instruction that expands codes, if each scheduler has only one warp to issue it from
    "two_waves": 1.42,
    "three_waves": 1.38,
    "beside": 0.309,  # that expanding loses for each cycle of its wgmma
    "wait": 20,  # from a block's last wgmma to the first addition of its sums
    "add": 1.5,  # of each instruction that promotes them
    "turn": 99,  # that the matrix unit idles for each further block or band of a step
}

SM90 = Target(
    name="sm90",
    family="hopper",
    aliases=("h100", "h200", "hopper", "sm90a", "sm_90", "sm_90a"),
    units=132,
    shared_bytes=227 * 1024,
    registers=255,
    atoms=(
        *(_wgmma(first, second, width) for first, second in PAIRS for width in widths(first)),
        *map(_mma, (8, 4, 16)),
        _fma(),
    ),
    copies=(CopyAtom("cp.async.bulk.tensor", "global", "shared", 16, 16, "PTX ISA, tensor copies", "zero"),),
    costs=COSTS,
    evidence="run",
    operations=OPERATIONS,
    promotes=True,
    gain=expansion_gain,
)
