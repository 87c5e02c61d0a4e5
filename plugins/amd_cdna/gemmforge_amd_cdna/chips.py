"""gfx90a, gfx942 and gfx950 as tables: matrix and copy instructions, LDS banks, counters and costs."""

from collections.abc import Mapping

import attrs

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.target import CopyAtom, Costs, Target
from gemmforge.core.types import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ
from gemmforge.machine.program import Counter, Instruction, Pipe
from gemmforge_amd_cdna import atoms
from gemmforge_amd_cdna.atoms import SIMDS
from gemmforge_amd_cdna.hazards import Hazards
from gemmforge_amd_common.context import Features
from gemmforge_amd_common.isa import AGPR, VGPR, Dialect, Kind
from gemmforge_amd_common.numbers import operations
from gemmforge_amd_common.tiling import Banks

FAMILY = "cdna"
REGISTERS = 512  # of a SIMD's lane, shared by its waves and by both files

VMCNT = Counter("vmcnt", 63)
LGKMCNT = Counter("lgkmcnt", 15, settles=128)
_CONTROL = Pipe("control")


def _wait(counts: Mapping[Counter, int]) -> Instruction:
    fields = " ".join(f"{counter.name}({counts[counter]})" for counter in (VMCNT, LGKMCNT) if counter in counts)
    return Instruction("s_waitcnt", _CONTROL, modifiers=fields)


# Intervals are each SIMD's share of a unit that all four use. Loads do not reuse their address registers, since a
# page fault replays them. Only scalar instructions issue in an MFMA's second slot.
DIALECT = Dialect(
    wave_size=64,
    scalar_sources=1,
    long_literals=False,
    pipes={
        Kind.SCALAR: Pipe("scalar", latency=8),
        Kind.VECTOR: Pipe("vector", lead=8),
        Kind.TRANSCENDENTAL: Pipe("transcendental", latency=16),
        Kind.SCALAR_LOAD: Pipe("scalar load", counter=LGKMCNT, in_order=False, early_write=True),
        Kind.LOAD: Pipe(
            "load", latency=1024, interval=32, queued=True, counter=VMCNT, early_write=True, spread=True, lead=8
        ),
        Kind.STORE: Pipe("store", interval=48, queued=True, counter=VMCNT),
        Kind.LDS_READ: Pipe("LDS read", latency=192, interval=16, queued=True, counter=LGKMCNT, lead=8),
        Kind.LDS_NARROW_READ: Pipe("LDS read", latency=192, interval=4, queued=True, counter=LGKMCNT, lead=8),
        Kind.LDS_WRITE: Pipe("LDS write", 16, latency=96, interval=48, queued=True, counter=LGKMCNT, lead=8),
        Kind.CONTROL: _CONTROL,
        Kind.BARRIER: Pipe("barrier", queued=True),
    },
    wait=_wait,
    buffer_format=0x00020000,
    accumulator_files=(AGPR, VGPR),
)


@attrs.frozen
class Chip(Features):
    """A target's `details`."""

    hazards: Hazards


def _direct(name: str, width: int) -> CopyAtom:
    # Nothing documents a source that is not on a dword.
    return CopyAtom(name, "global", "shared", width, 4, "CDNA 4 ISA, 9.1.9", out_of_range="zero")


_DIRECT_DWORD = _direct("buffer_load_dword", 4)


def _transposing(bits: int) -> CopyAtom:
    count = 64 // bits
    return CopyAtom(
        f"ds_read_b64_tr_b{bits}",
        "shared",
        "registers",
        8,
        8,
        "CDNA 4 ISA, 11.4, and the addresses that Triton emits",
        fetched=Layout.of(lane=[(16 // count, ROW, count), (count, COLUMN, 1)], register=[(count, ROW, 1)]),
    )


# The phases are measured ones (AMD's "empirical LDS" notes); gfx90a's layouts also serve consecutive lanes.
_BANKS_32 = Banks(32, {16: ((0, 20), (4, 16), (8, 28), (12, 24)), 8: ((0, 4, 8, 12), (16, 20, 24, 28))})
_BANKS_GFX90A = Banks(32, {**_BANKS_32.quads, 16: (*_BANKS_32.quads[16], (0, 4), (8, 12), (16, 20), (24, 28))})
_BANKS_64 = Banks(64, {16: ((0, 12, 20, 24), (4, 8, 16, 28))})

TARGETS = (
    Target(
        "gfx950",
        FAMILY,
        units=256,
        shared_bytes=160 << 10,
        registers=REGISTERS,
        atoms=tuple(atoms.cdna4()),
        costs=Costs(2.4e9, SIMDS, memory=2700, cache=48, shared=256, step=64),
        copies=(_direct("buffer_load_dwordx4", 16), _DIRECT_DWORD, _transposing(16), _transposing(8)),
        aliases=("mi355x", "mi350x", "mi355", "mi350"),
        dies=8,
        operations=operations((E4M3, E5M2), keeps_nan=True),
        details=Chip(DIALECT, _BANKS_64, rounds_to_bf16=True, converts=2, hazards=Hazards(4, 2, forwarding=True)),
    ),
    Target(
        "gfx942",
        FAMILY,
        units=304,
        shared_bytes=64 << 10,
        registers=REGISTERS,
        atoms=tuple(atoms.cdna3()),
        costs=Costs(2.1e9, SIMDS, memory=2000, cache=32, shared=128, step=64),
        copies=(_DIRECT_DWORD,),
        aliases=("mi300x", "mi325x", "mi300a", "mi300"),
        dies=8,
        operations=operations((E4M3FNUZ, E5M2FNUZ)),
        details=Chip(DIALECT, _BANKS_32, rounds_to_bf16=False, hazards=Hazards(3, 1, forwarding=True)),
    ),
    Target(
        "gfx90a",
        FAMILY,
        units=110,
        shared_bytes=64 << 10,
        registers=REGISTERS,
        atoms=tuple(atoms.cdna2()),
        costs=Costs(1.7e9, SIMDS, memory=800, cache=32, shared=128, step=64),
        copies=(_DIRECT_DWORD,),
        aliases=("mi250x", "mi250", "mi210"),
        operations=operations(),
        details=Chip(DIALECT, _BANKS_GFX90A, rounds_to_bf16=False, hazards=Hazards(3, 0, forwarding=False)),
    ),
)
