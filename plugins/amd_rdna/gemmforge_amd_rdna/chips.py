"""The wave32 chips as a table. A compute unit is a workgroup processor of four SIMDs, which is what HIP counts."""

from collections.abc import Iterable

import attrs

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.target import Atom, CopyAtom, Costs, Target
from gemmforge.core.types import E4M3, E5M2
from gemmforge_amd_common.context import Features
from gemmforge_amd_common.isa import VGPR
from gemmforge_amd_common.numbers import operations
from gemmforge_amd_common.tiling import Banks
from gemmforge_amd_rdna import atoms
from gemmforge_amd_rdna.dialects import GFX11, GFX12, GFX1250
from gemmforge_amd_rdna.hazards import RDNA3, RDNA4, RDNA35, REPLAYING, Hazards

FAMILY = "rdna"
SIMDS = 4


@attrs.frozen
class Chip(Features):
    """A target's `details`."""

    hazards: Hazards
    file: int = 1536  # registers of a SIMD's lane, shared by its waves
    granule: int = 24  # in which they are dealt out
    moves_tensors: bool = False
    packs_sums: bool = True  # whether 16-bit sums share a register

    def modifiers(self, atom: Atom) -> str:
        return atoms.signs(atom)

    def sum_bits(self, atom: Atom) -> int:
        return atom.types[2].bits if self.packs_sums else 32


def wave_registers(target: Target, waves: int, resident: int) -> int:
    """The VGPRs that each wave may have, if `resident` workgroups are to share a compute unit."""
    chip: Chip = target.details
    share = chip.file // -(-waves * max(resident, 1) // SIMDS)
    return min(target.registers, share - share % chip.granule)


def _consecutive(lanes: int) -> tuple[range, ...]:
    return tuple(range(first, first + lanes, 4) for first in range(0, 32, lanes))


# Measured on gfx1100 and gfx1201 (AMD's "empirical LDS" notes). RDNA3's layouts serve both patterns, as gfx115x's is
# not known; gfx1250 is taken to serve as many consecutive lanes as fill its banks.
_BANKS_RDNA3 = Banks(32, {16: ((0, 20), (4, 16), (8, 28), (12, 24), *_consecutive(8)), 8: _consecutive(16)})
_BANKS_RDNA4 = Banks(32, {16: _consecutive(8), 8: _consecutive(16)})
_BANKS_GFX1250 = Banks(64, {16: _consecutive(16)})

_RDNA35 = Chip(GFX11, _BANKS_RDNA3, rounds_to_bf16=False, hazards=RDNA35, packs_sums=False, lds_halves=2)
_RDNA3 = attrs.evolve(_RDNA35, hazards=RDNA3)
# An erratum of these two needs 16 SGPRs enabled, so user SGPRs are padded out and the workgroup's id comes last.
_RDNA3_PADDED = attrs.evolve(_RDNA3, dialect=attrs.evolve(GFX11, workgroup_id=15))
_RDNA4 = Chip(GFX12, _BANKS_RDNA4, rounds_to_bf16=False, hazards=RDNA4, lds_halves=2)
_GFX1250 = Chip(
    GFX1250, _BANKS_GFX1250, True, REPLAYING, file=1024, granule=16, moves_tensors=True, converts=8, packs_bf16=True
)
_GFX12_OPERATIONS = operations((E4M3, E5M2), keeps_nan=True)


def _transposing_read(name: str, width: int, lanes: list[tuple[int, int, int]]) -> CopyAtom:
    """These lanes each fetch eight rows of one column, and each receives eight columns of one row."""
    fetched = Layout.of(lane=lanes, register=[(8, ROW, 1)])
    evidence = "the addresses that Triton emits"
    return CopyAtom(name, "shared", "registers", width, width, evidence, fetched=fetched)


def _small(chip: Chip) -> Chip:
    return attrs.evolve(chip, file=1024, granule=16)


def _radeon(
    name: str, chip: Chip, forms: Iterable[Atom], units: int, gigahertz: float, gigabytes: int, *names: str
) -> Target:
    """With its flagship product's boost clock, and memory bandwidth a second."""
    costs = Costs(gigahertz * 1e9, SIMDS, gigabytes / gigahertz, cache=24, shared=256, step=64)
    sibling = name not in ("gfx1100", "gfx1151", "gfx1201")
    return Target(
        name,
        FAMILY,
        units,
        64 << 10,
        VGPR.count,
        tuple(forms),
        costs,
        aliases=names,
        details=chip,
        sibling=sibling,
        operations=_GFX12_OPERATIONS if chip.dialect is GFX12 else operations(),
    )


_WMMA3, _WMMA4 = tuple(atoms.rdna3()), tuple(atoms.rdna4())

TARGETS = (
    _radeon("gfx1100", _RDNA3_PADDED, _WMMA3, 48, 2.5, 960, "rx7900xtx", "rx7900xt", "w7900"),
    _radeon("gfx1101", _RDNA3, _WMMA3, 30, 2.4, 624, "rx7800xt", "rx7700xt"),
    _radeon("gfx1102", _small(_RDNA3_PADDED), _WMMA3, 16, 2.7, 288, "rx7600"),
    _radeon("gfx1103", _small(_RDNA3), _WMMA3, 6, 2.7, 90, "780m"),
    _radeon("gfx1150", _small(_RDNA35), _WMMA3, 8, 2.9, 120, "890m"),
    _radeon("gfx1151", _RDNA35, _WMMA3, 20, 2.9, 256, "8060s"),
    _radeon("gfx1200", _RDNA4, _WMMA4, 16, 3.1, 320, "rx9060xt"),
    _radeon("gfx1201", _RDNA4, _WMMA4, 32, 3.0, 640, "rx9070xt", "rx9070", "r9700"),
    Target(
        "gfx1250",
        FAMILY,
        units=256,
        shared_bytes=320 << 10,
        registers=1024,
        atoms=tuple(atoms.gfx1250()),
        costs=Costs(2.4e9, SIMDS, memory=8000, cache=96, shared=256, step=32, store=64),
        copies=(
            _transposing_read("ds_load_tr16_b128", 16, [(8, COLUMN, 1)]),
            _transposing_read("ds_load_tr8_b64", 8, [(4, COLUMN, 1), (2, ROW, 8), (2, COLUMN, 4)]),
        ),
        aliases=("mi455x", "mi455", "mi450"),
        dies=8,
        operations=_GFX12_OPERATIONS,
        details=_GFX1250,
    ),
)
