"""Instructions on virtual registers, in blocks.

Every pass works on *units*: one integer for each single register. An instruction lists the units that it reads and
writes. Order through memory is kept the same way, by *tokens*: units that no register backs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs


@attrs.frozen(eq=False)
class File:
    """A register file. Its register `i` is the physical unit `first_unit + i`."""

    name: str
    count: int
    first_unit: int


class Register:
    """A tuple of consecutive virtual registers, or a slice of one (`register[2:4]`)."""

    __slots__ = ("alignment", "file", "files", "index", "offset", "pinned", "root", "size", "units")

    def __init__(self, files: tuple[File, ...], units: range, alignment: int = 1, root: Register | None = None) -> None:
        self.files = files  # where it may live, best first; none for a token
        self.units = tuple(units)
        self.size = len(units)
        self.alignment = alignment
        self.root: Register = root or self
        self.offset: int = units.start - self.root.units[0]
        self.pinned = False
        self.file: File | None = None  # with `index`, the root's place once it is allocated
        self.index = 0

    def __getitem__(self, part: int | slice) -> Register:
        units = range(self.units[0], self.units[0] + self.size)
        chosen = units[part] if isinstance(part, slice) else range(units[part], units[part] + 1)
        return Register(self.files, chosen, root=self.root)

    def __iter__(self) -> Iterator[Register]:
        return (self[i] for i in range(self.size))

    def __repr__(self) -> str:
        return f"%{self.units[0]}:{self.size}"

    @property
    def place(self) -> tuple[File, int]:
        """The file and first index that the allocator chose."""
        assert self.root.file is not None, f"{self} has no place yet"
        return self.root.file, self.root.index + self.offset


@attrs.frozen(eq=False)
class Counter:
    """A hardware count of operations in flight, which an instruction can wait on."""

    name: str
    limit: int  # the largest value that a wait can name
    settles: int | None = None  # cycles after which an operation has surely finished, where that is known
    writes_in_order: bool = True  # whether operations that count in order write their registers in that order too


@attrs.frozen(eq=False)
class Pipe:
    """A kind of instruction, as the passes see it. Times are in cycles."""

    name: str
    issue: int = 4  # how long it keeps the wave from issuing; 0 for a marker that is never printed
    latency: int = 4  # until its result can be used
    interval: int = 0  # the spacing that its unit sustains
    matrix: bool = False  # the other instructions are placed in the shadows of these
    queued: bool = False  # keeps its order among the pipes of its name
    lazy: bool = False  # placed as late as its users allow
    spread: bool = False  # spaced over the whole block, since only so many can be in flight
    lead: int = 0  # the start of a matrix instruction's shadow, in which this cannot issue
    counter: Counter | None = None
    in_order: bool = True  # whether it leaves its counter in the order of issue
    early_write: bool = False  # its results may not share registers with its sources


MARKER = Pipe("marker", issue=0, latency=0)

Operand = Register | int | str


@attrs.define(eq=False)
class Instruction:
    """One instruction. `reads` and `writes` hold virtual units before allocation and physical ones after it."""

    name: str
    pipe: Pipe
    operands: Sequence[Operand] = ()
    reads: Sequence[int] = ()
    writes: Sequence[int] = ()
    modifiers: str = ""
    effect: bool = False  # it matters even if nothing reads what it writes
    joins: str | None = None  # the series of memory operations whose open group it belongs to
    commits: str | None = None  # the series whose open group it closes
    awaits: Sequence[tuple[str, int]] = ()  # (series, n): all groups but the newest n, the open one included, are done


@attrs.define(eq=False)
class Block:
    """Straight-line code. It ends in `branch` to `target`, if any, and otherwise runs on into the next block."""

    label: str
    comment: str = ""
    instructions: list[Instruction] = attrs.Factory(list)
    branch: Instruction | None = None
    target: Block | None = None
    falls_through: bool = True

    def __iter__(self) -> Iterator[Instruction]:
        yield from self.instructions
        if self.branch:
            yield self.branch


@attrs.define
class Program:
    """The blocks of one function, in the order in which they are printed, and its registers."""

    blocks: list[Block] = attrs.Factory(list)
    owners: list[Register] = attrs.Factory(list)  # the register of each virtual unit

    def register(self, files: tuple[File, ...], size: int = 1, alignment: int = 1) -> Register:
        register = Register(files, range(len(self.owners), len(self.owners) + size), alignment)
        self.owners += [register] * size
        return register

    def pinned(self, file: File, index: int, size: int = 1) -> Register:
        """A register that the hardware or the calling convention places."""
        register = self.register((file,), size)
        register.file, register.index, register.pinned = file, index, True
        return register

    def token(self) -> int:
        """A unit that only orders the instructions that name it."""
        return self.register(()).units[0]

    def copy(self) -> Program:
        """The same instructions in new blocks, which a pass may add to."""
        twins = {block: attrs.evolve(block, instructions=list(block.instructions)) for block in self.blocks}
        for twin in twins.values():
            twin.target = twin.target and twins[twin.target]
        return Program(list(twins.values()), self.owners)

    def successors(self) -> dict[Block, list[Block]]:
        following: list[Block | None] = [*self.blocks[1:], None]
        return {
            block: [to for to in (block.target, after if block.falls_through else None) if to]
            for block, after in zip(self.blocks, following, strict=True)
        }

    def predecessors(self) -> dict[Block, list[Block]]:
        found: dict[Block, list[Block]] = {block: [] for block in self.blocks}
        for block, successors in self.successors().items():
            for successor in successors:
                found[successor].append(block)
        return found
