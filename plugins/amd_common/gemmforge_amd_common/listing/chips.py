"""What the emulator and the checkers know of each chip, from AMD's ISA guides and LLVM's output."""

from attrs import evolve, frozen

from gemmforge.errors import RequestError

Phases = tuple[tuple[int, ...], ...]


@frozen(eq=False)
class Chip:
    name: str
    family: str  # the ISA guide that describes it
    generation: int  # of the instruction encoding
    lanes: int
    vgprs: int  # that a wave can name, AGPRs apart
    sgprs: int
    file: int  # registers per SIMD lane
    granule: int
    lds: int
    banks: int
    wide_phases: Phases | None  # the lanes, of each 32, that a 16-byte LDS read serves together, if established
    buffer_offsets: int
    lds_load_widths: tuple[int, ...] = ()  # bytes per lane of a direct-to-LDS load
    aligned_tuples: bool = False  # VGPR tuples start on an even register
    transcendental_hazard: bool = False
    least_enabled_sgprs: int = 0  # fewer user and system SGPRs than this are initialised wrongly
    more_depths: tuple[tuple[str, int], ...] = ()  # a derived chip's own matrix forms: operand kind, and k at 16×16

    @property
    def cdna(self) -> bool:
        """Whether it has wave64, MFMA and AGPRs."""
        return self.generation == 9

    @property
    def ordered_writers(self) -> tuple[str, ...]:
        """The counters whose loads write registers in order; gfx12's vector loads only count in order (RDNA4 5.7.1)."""
        return ("lds",) if self.generation == 12 else ("lds", "load")


def _phases(*quads: tuple[int, ...]) -> Phases:
    return tuple(tuple(first + lane for first in phase for lane in range(4)) for phase in quads)


_CROSSED = _phases((0, 20), (4, 16), (8, 28), (12, 24))
_CROSSED_WIDE = _phases((0, 12, 20, 24), (4, 8, 16, 28))
_CONSECUTIVE = _phases((0, 4), (8, 12), (16, 20), (24, 28))

_GFX90A = Chip("gfx90a", "cdna2", 9, 64, 256, 102, 512, 8, 64 << 10, 32, None, 1 << 12, (1, 2, 4), True)
_GFX942 = evolve(_GFX90A, name="gfx942", family="cdna3", wide_phases=_CROSSED)
_GFX1151 = Chip("gfx1151", "rdna3", 11, 32, 256, 106, 1536, 24, 64 << 10, 32, None, 1 << 12)
_GFX1101 = evolve(_GFX1151, name="gfx1101", wide_phases=_CROSSED, transcendental_hazard=True)
_GFX1201 = Chip("gfx1201", "rdna4", 12, 32, 256, 106, 1536, 24, 64 << 10, 32, _CONSECUTIVE, 1 << 23)

CHIPS = {
    chip.name: chip
    for chip in (
        _GFX90A,
        _GFX942,
        evolve(
            _GFX942,
            name="gfx950",
            family="cdna4",
            lds=160 << 10,
            banks=64,
            wide_phases=_CROSSED_WIDE,
            lds_load_widths=(1, 2, 4, 12, 16),
        ),
        evolve(_GFX1101, name="gfx1100", least_enabled_sgprs=16),
        _GFX1101,
        evolve(_GFX1101, name="gfx1102", file=1024, granule=16, least_enabled_sgprs=16),
        evolve(_GFX1101, name="gfx1103", file=1024, granule=16),
        evolve(_GFX1151, name="gfx1150", file=1024, granule=16),
        _GFX1151,
        evolve(_GFX1201, name="gfx1200"),
        _GFX1201,
        Chip("gfx1250", "cdna5", 12, 32, 1024, 106, 1024, 16, 320 << 10, 64, None, 1 << 23, aligned_tuples=True),
    )
}


def chip_named(arch: str) -> Chip:
    if arch not in CHIPS:
        raise RequestError(f"no AMD emulator or checker knows {arch}; they know {', '.join(CHIPS)}")
    return CHIPS[arch]
