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
    memory=1800,
    cache=90,
    shared=110,
    cache_bytes=50 << 20,
    launch=3000,
    step=10,
    store=32,
    tile=200,
    cluster=300,
    prepare=2500,
    throttle=0.3,
    copy_energy=0.0005,
)
FITTED = {
    "narrow": 0.5,
    "off_line": 0.4,
    "off_sector": 1.0,
    "shift_k": 4.0,
    "shift_mn": 4.0,
    "shift_16": 0.8,
    "shift_step": 30.0,
    "shift_reads": 1.5,
    "narrow_store": 0.2,
    "moved_store": 0.3,
    "shifted_store": 1.8,
    "transposed_store": 0.5,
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
