"""The H100 as data."""

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.target import Atom, CopyAtom, Costs, Target
from gemmforge.core.types import BF16, F16, F32, F64, TF32, DType

WARP, WARPGROUP = 32, 128
ATOM_ROWS = 64
WARPS_ACROSS = 2  # and down, in the atoms that are not wgmma: so many read each element of an operand


def _fragment(columns: int) -> Layout:
    return Layout.of(
        lane=[(4, COLUMN, 2), (8, ROW, 1), (4, ROW, 16)],
        register=[(2, COLUMN, 1), (2, ROW, 8), (columns // 8, COLUMN, 8)],
    )


_TF32_FRAGMENT = Layout.of(lane=[(4, COLUMN, 1), (8, ROW, 1), (4, ROW, 16)], register=[(2, ROW, 8), (2, COLUMN, 4)])


def atom_name(operands: DType, width: int) -> str:
    return f"wgmma.m64n{width}k{operands.elements(32)}.{operands}"


def _wgmma(operands: DType, width: int) -> Atom:
    return Atom(
        atom_name(operands, width),
        (ATOM_ROWS, width, operands.elements(32)),
        (operands, operands, F32),
        first=_TF32_FRAGMENT if operands == TF32 else _fragment(16),
        second=None,
        accumulator=_fragment(width),
        cycles=max(width, 32) / 2,
        evidence="PTX ISA, register fragments for wgmma.mma_async.m64nNk16 and m64nNk8",
        reads_shared=True,
        asynchronous=True,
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


# Fitted to timings on an H100 by benchmarks/hopper_calibration.py. The edge strategies' `overhead` says what each is.
COSTS = Costs(
    clock=1.55e9,
    matrix_units=1,
    memory=1750,
    cache=89,
    shared=102,
    cache_bytes=50 << 20,
    launch=4020,
    step=54,
    store=75,
    latency=228,
    tile=18.7,
    cluster=303,
    prepare=1240,
    reduce=1490,
    reduce_part=158,
    reduce_bandwidth=1340,
    throttle=0.227,
    copy_energy=0.000478,
)
FITTED = {
    "narrow": 1.08,
    "off_line": 0.782,
    "off_sector": 0.975,
    "shift_k": 2.88,
    "shift_mn": 2.3,
    "shift_16": 0.8,
    "shift_step": 173,
    "shift_latency": 10.6,
    "shift_reads": 0.246,
    "narrow_store": 0.424,
    "moved_store": 0.488,
    "shifted_store": 2.5,
    "transposed_store": 1.12,
}
# Cycles, from timings of f32 kernels on an H100: that a read takes from the `fma` unit, for each element,
FMA_READS = {"vector": 0.6, "single": 1.0, "shifted": 2.1}
FMA_CONFLICTS = 0.12  # and that each `fma` loses to register banks if a factor came in a vector along k

SM90 = Target(
    name="sm90",
    family="hopper",
    aliases=("h100", "h200", "hopper", "sm90a", "sm_90", "sm_90a"),
    units=132,
    shared_bytes=227 * 1024,
    registers=255,
    atoms=(
        *(_wgmma(operands, width) for operands in (BF16, F16, TF32) for width in range(8, 257, 8)),
        *map(_mma, (8, 4, 16)),
        _fma(),
    ),
    copies=(CopyAtom("cp.async.bulk.tensor", "global", "shared", 16, 16, "PTX ISA, tensor copies", "zero"),),
    costs=COSTS,
    evidence="run",
)
