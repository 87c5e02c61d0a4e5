"""A decoded instruction. All of a thread's registers lie in one range of bytes, so an operand is a list of offsets."""

from functools import cached_property

import attrs

from gemmforge_intel_xe.reader.messages import Message

# The general registers come last, since most of them are far from the start anyway.
FILES = {"null": 0, "f": 256, "a": 320, "cr": 384, "sr": 448, "ce": 512, "acc": 1024, "r": 2048}
SIZES = {"ub": 1, "b": 1, "uw": 2, "w": 2, "ud": 4, "d": 4, "uq": 8, "q": 8, "hf": 2, "bf": 2, "f": 4, "df": 8}
SIZES |= {"uv": 2, "v": 2, "vf": 4, "tf32": 4}
FLOATS = frozenset({"hf", "bf", "f", "df", "vf", "tf32"})
PRECISIONS = {"hf": 16, "bf": 16, "tf32": 32, "ub": 8, "b": 8, "u4": 4, "s4": 4, "u2": 2, "s2": 2}  # of DPAS, in bits
BRANCHES = frozenset({"jmpi", "goto", "join"})


@attrs.frozen(slots=False, cache_hash=True)
class Operand:
    file: str  # a key of FILES, or "imm"
    type: str
    start: int  # the offset of its first element, or an immediate's bits
    lanes: int = 1
    region: tuple[int, int, int] = (0, 1, 0)  # vertical stride, width, horizontal stride
    negate: bool = False
    absolute: bool = False

    @property
    def size(self) -> int:
        return SIZES[self.type]

    @property
    def stored(self) -> bool:
        return self.file not in ("imm", "null")

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each lane's element starts."""
        (vertical, width, horizontal), size = self.region, self.size
        return tuple(self.start + size * (n // width * vertical + n % width * horizontal) for n in range(self.lanes))

    @cached_property
    def stride(self) -> int | None:
        """Elements from one lane to the next, if that is the same throughout; 0 for a scalar."""
        vertical, width, horizontal = self.region
        if self.lanes == 1:
            return 0
        if width == 1:
            return vertical
        return horizontal if width >= self.lanes or vertical == width * horizontal else None

    def register(self, grf: int) -> int:
        return (self.start - FILES["r"]) // grf


@attrs.frozen
class Annotation:
    """The software scoreboard's part of an instruction."""

    distance: int = 0
    pipe: str = ""  # A, F, I, L or M; empty if the sources' types imply it
    token: int = 0
    use: str = ""  # set, src or dst; empty without a token


@attrs.frozen(eq=False)
class Instruction:
    opcode: str
    lanes: int = 1
    channel: int = 0  # the first one, in the execution mask and the flags
    no_mask: bool = False
    predicate: str = ""  # each, any or all
    group: int = 1  # channels that `any` and `all` take together
    invert: bool = False
    flag: int = 0  # the offset of the flag register that `predicate` and `condition` use
    condition: str = ""
    function: str | int = ""  # of math and sync; bfn's truth table; the rows of dpas
    saturate: bool = False
    atomic: bool = False
    writes_accumulator: bool = False
    annotation: Annotation = Annotation()
    destination: Operand | None = None
    sources: tuple[Operand, ...] = ()
    message: Message | None = None
    end: bool = False
    jumps: tuple[int, ...] = ()  # JIP and UIP, in instructions from this one
    backward: bool = False

    @property
    def is_dpas(self) -> bool:
        return self.opcode in ("dpas", "dpasw")

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.destination, *self.sources) if self.destination else self.sources

    @property
    def depth(self) -> int:
        """The k of a DPAS."""
        return 8 * min(8, 32 // max(PRECISIONS[source.type] for source in self.sources[1:]))

    def spans(self, grf: int) -> tuple[int, int, int, int]:
        """The bytes of a DPAS's destination and three sources."""
        assert self.destination
        sums, (_, right, left) = int(self.function) * self.lanes, self.sources
        rows = int(self.function) * self.depth * PRECISIONS[left.type] // 8
        if self.opcode == "dpasw":
            rows = -(-rows // (2 * grf)) * grf
        columns = self.lanes * self.depth * PRECISIONS[right.type] // 8
        return sums * self.destination.size, sums * self.sources[0].size, columns, rows

    def accumulator(self, grf: int) -> Operand:
        """The part of acc0 that is used without being named: it lies as the destination does."""
        assert self.destination
        return attrs.evolve(self.destination, file="acc", start=FILES["acc"] + self.destination.start % grf)
