"""What the reader knows of each chip."""

import attrs

from gemmforge.errors import RequestError


@attrs.frozen(eq=False)
class Chip:
    name: str
    versions: tuple[tuple[int, int], ...]  # architecture and release of each die's IP version
    grf: int  # bytes in a register
    tokens: tuple[int, int]  # with 128 registers and with 256
    slm: int  # bytes for a workgroup
    threads: int  # in a workgroup with 128 registers; half as many with 256
    bank_bit: int  # of a register's number; the bundle is in the bits above
    bundles: int
    immediate_offsets: bool = False
    early_release: bool = False  # an erratum: a send's `.src` may come before its sources are read

    @property
    def wide(self) -> bool:
        """Xe-HPC and later: a new encoding, 64-bit arithmetic, 2D blocks, tf32, and math in order."""
        return self.grf == 64


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("xe-hpg", ((12, 55), (12, 56), (12, 57)), 32, (16, 16), 64 << 10, 128, 1, 16),
        Chip("xe-hpc", ((12, 60),), 64, (32, 32), 128 << 10, 64, 0, 16, early_release=True),
        Chip("xe2", ((20, 1), (20, 2), (20, 4)), 64, (16, 32), 128 << 10, 64, 0, 8, immediate_offsets=True),
    )
}


def chip_named(arch: str) -> Chip:
    if arch not in CHIPS:
        raise RequestError(f"{arch} is none of {', '.join(CHIPS)}")
    return CHIPS[arch]


def chip_of(version: int) -> Chip | None:
    """The chip with this IP version, `architecture << 22 | release << 14 | revision`."""
    return next((chip for chip in CHIPS.values() if (version >> 22, version >> 14 & 0xFF) in chip.versions), None)
