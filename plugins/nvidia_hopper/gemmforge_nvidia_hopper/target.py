"""The H100 as data."""

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.target import Atom, CopyAtom, Costs, Target
from gemmforge.core.types import BF16, F16, F32, DType

WARP, WARPGROUP = 32, 128
ATOM_ROWS = 64


def _fragment(columns: int) -> Layout:
    return Layout.of(
        lane=[(4, COLUMN, 2), (8, ROW, 1), (4, ROW, 16)],
        register=[(2, COLUMN, 1), (2, ROW, 8), (columns // 8, COLUMN, 8)],
    )


def atom_name(operands: DType, width: int) -> str:
    return f"wgmma.m64n{width}k16.{operands}"


def _wgmma(operands: DType, width: int) -> Atom:
    return Atom(
        atom_name(operands, width),
        (ATOM_ROWS, width, 16),
        (operands, operands, F32),
        first=_fragment(16),
        second=None,
        accumulator=_fragment(width),
        cycles=max(width, 32) / 2,
        evidence="PTX ISA, register fragments for wgmma.mma_async.m64nNk16",
        reads_shared=True,
        asynchronous=True,
    )


# Fitted to timings on an H100 by benchmarks/hopper_calibration.py. The edge strategies' `overhead` says what each is.
COSTS = Costs(
    clock=1.55e9,
    matrix_units=1,
    memory=1770,
    cache=80,
    shared=104,
    cache_bytes=50 << 20,
    launch=4400,
    step=36.2,
    store=85,
    latency=253,
    tile=39.1,
    cluster=569,
    prepare=910,
    reduce=3000,
    reduce_part=100,
    reduce_bandwidth=1500,
    throttle=0.181,
    copy_energy=0.0012,
)
FITTED = {
    "narrow": 0.813,
    "off_line": 0.632,
    "off_sector": 0.78,
    "shift_k": 2.01,
    "shift_mn": 1.97,
    "shift_16": 0.8,
    "shift_step": 116,
    "shift_latency": 144,
    "shift_reads": 0.528,
    "narrow_store": 0.302,
    "moved_store": 1.26,
    "shifted_store": 3.57,
    "transposed_store": 1.03,
}

SM90 = Target(
    name="sm90",
    family="hopper",
    aliases=("h100", "h200", "hopper", "sm90a", "sm_90", "sm_90a"),
    units=132,
    shared_bytes=227 * 1024,
    registers=255,
    atoms=tuple(_wgmma(operands, width) for operands in (BF16, F16) for width in range(8, 257, 8)),
    copies=(CopyAtom("cp.async.bulk.tensor", "global", "shared", 16, 16, "PTX ISA, tensor copies", "zero"),),
    costs=COSTS,
    evidence="run",
)
