"""The three chips: their limits, their atoms and their costs.

Every atom multiplies 8 rows of its first operand by one row for each lane of its second, over 32 bytes of k, and lays
its operands out as DPAS does. So loads, masks and stores work on *words*, whatever the type: a word is the 4 bytes (8
for f64) of one row that a lane takes at once.
"""

import itertools
from collections.abc import Iterator

import attrs

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.spelling import BASIC, DOUBLE
from gemmforge.core.target import Atom, Costs, Target
from gemmforge.core.types import BF16, F16, F32, F64, I4, I8, I32, TF32, U4, U8, DType

FAMILY = "xe"
ROWS, DEPTH = 8, 32  # of an atom's first operand; the depth is in bytes
SMALL_FILE, LARGE_FILE = 128, 256  # GRFs of one thread; the large file halves the threads of an EU
BURSTS = (2, 4)  # 16-bit atoms whose k is 32 bytes of 8-bit codes, and of 4-bit ones
_OPERATIONS = BASIC | {"sub.f32", "rint.f32", "rsqrt.f32", "narrow.bf16", "sub.i32", "min.i32", "max.i32"}
_OPERATIONS |= {"lanes", "stacks", "teams"}


@attrs.frozen
class Chip:
    name: str
    version: tuple[int, int, int]  # of the graphics IP
    grf: int  # bytes
    eus: int  # in one Xe-core
    tokens: tuple[int, int]  # of the scoreboard, with the small and the large register file
    bank_bit: int  # of a register's number; the bits above it choose the bundle
    bundles: int
    immediate_offsets: bool = False  # in load and store messages
    denormals: int = 0x4C0  # the bits of cr0 that keep them
    late_reads: bool = False  # a send may still read its payload after `$t.src`: only `$t.dst` frees it

    @property
    def wide(self) -> bool:
        """Whether it has the encoding of Xe-HPC, and with it 64-bit adds, 2D block messages, tf32 and f64."""
        return self.grf == 64

    @property
    def lanes(self) -> int:
        return self.grf // 4

    def threads(self, registers: int) -> int:
        """The most in one workgroup, which has up to 1,024 work-items."""
        return min(self.eus * 8 * SMALL_FILE // registers, 1024 // self.lanes)

    def conflict(self, first: int, second: int) -> bool:
        """Whether two registers are in the same bank of the same bundle, so that they are read one after the other."""
        return ((first >> self.bank_bit) - (second >> self.bank_bit)) % (2 * self.bundles) == 0

    def bundle(self, register: int) -> int:
        return (register >> self.bank_bit + 1) % self.bundles


def word_bytes(dtype: DType) -> int:
    return max(4, dtype.bits // 8)


def opcode(atom: Atom) -> str:
    return atom.name.partition("_")[0]


def _atom(name: str, lanes: int, cycles: float, first: DType, second: DType) -> Atom:
    sums = I32 if first.integer else F64 if first == F64 else F32
    depth, packed = 8 * DEPTH // first.bits, 8 * word_bytes(first) // first.bits
    across = min(lanes, depth // packed)
    down = lanes // across
    rows = Layout.of(
        lane=[(across, COLUMN, packed), (down, ROW, 1)], register=[(packed, COLUMN, 1), (ROWS // down, ROW, down)]
    )
    return Atom(
        "_".join(map(str, (name, *dict.fromkeys((first, second))))),
        (ROWS, lanes, depth),
        (first, second, sums),
        rows,
        Layout.of(lane=[(lanes, ROW, 1)], register=[(depth, COLUMN, 1)]),
        Layout.of(lane=[(lanes, COLUMN, 1)], register=[(ROWS, ROW, 1)]),
        cycles,
        "vISA's DPAS.md and DPASW.md" if name.startswith("dpas") else "plain vector instructions, one lane a column",
        vector=not name.startswith("dpas"),
    )


def _atoms(chip: Chip, systolic: int) -> Iterator[Atom]:
    """`systolic` is the cycles of one DPAS. The other atoms are an instruction for each row and word, one a cycle."""
    bytes_ = list(itertools.product((I8, U8), repeat=2))
    pairs = [(BF16, BF16), (F16, F16), *[(TF32, TF32)] * chip.wide, *bytes_, *itertools.product((I4, U4), repeat=2)]
    for name in ("dpas",) if chip.wide else ("dpasw", "dpas"):
        yield from (_atom(name, chip.lanes, systolic, *pair) for pair in pairs)
    yield _atom("mad", chip.lanes, 64, F32, F32)
    if chip.wide:
        yield _atom("mad", chip.lanes, 64 if systolic == 8 else 256, F64, F64)
    yield from (_atom("dp4a", chip.lanes, 64, *pair) for pair in bytes_)
    for atom, burst in itertools.product((_atom("dpas", chip.lanes, systolic, x, x) for x in (BF16, F16)), BURSTS):
        yield attrs.evolve(atom, name=f"{atom.name}_x{burst}", burst=burst)


def _target(chip: Chip, units: int, shared: int, systolic: int, costs: Costs, *aliases: str) -> Target:
    atoms, operations = tuple(_atoms(chip, systolic)), _OPERATIONS | (DOUBLE | {"sub.f64"} if chip.wide else set())
    costs = attrs.evolve(costs, reduce=costs.launch, reduce_bandwidth=units * costs.cache)
    target = Target(chip.name, FAMILY, units, shared << 10, LARGE_FILE, atoms, costs, aliases=aliases, details=chip)
    return attrs.evolve(target, operations=operations)


# The products are the Arc A770, one stack of the Max 1550 and the Arc B580. Clocks and memory bandwidths
# are Intel's; the bandwidths within the chip are estimates.
TARGETS = (
    _target(
        Chip("xe-hpg", (12, 55, 8), 32, 16, (16, 16), 1, 16),
        *(32, 64, 16, Costs(2.1e9, 16, 267, 32, 256, launch=8000, step=60, store=16)),
        *("dg2", "a770", "a750"),
    ),
    _target(
        Chip("xe-hpc", (12, 60, 7), 64, 8, (32, 32), 0, 16, late_reads=True),
        *(64, 128, 8, Costs(1.6e9, 8, 1024, 32, 512, launch=8000, step=30)),
        *("pvc", "max1100", "max1550"),
    ),
    _target(
        Chip("xe2", (20, 1, 0), 64, 8, (16, 32), 0, 8, immediate_offsets=True, denormals=0x400004C0),
        *(20, 128, 16, Costs(2.85e9, 8, 160, 32, 256, launch=8000, step=30)),
        *("bmg", "b580", "b570"),
    ),
)
