"""Xe instructions as objects, and their text in the syntax of Intel's assembler, IGA. All of them run with NoMask."""

from __future__ import annotations

from typing import NamedTuple

from gemmforge.machine.program import File, Register

GRF = File("vector", 256, 0)
SCALAR = File("scalar", 512, 256)  # dwords: uniform values are packed into the last few GRFs

TYPES = {  # bytes, and the code in an instruction
    "ub": (1, 0),
    "uw": (2, 1),
    "ud": (4, 2),
    "uq": (8, 3),
    "b": (1, 4),
    "w": (2, 5),
    "d": (4, 6),
    "q": (8, 7),
    "hf": (2, 9),
    "f": (4, 10),
    "df": (8, 11),
    "bf": (2, 13),
    "tf32": (4, 14),
    "u4": (1, 0),
    "s4": (1, 4),
    "uv": (2, 0),  # an immediate of eight nibbles
}
UNSIGNED = {1: "ub", 2: "uw", 4: "ud", 8: "uq"}
ELEMENTS = {"f64": "df", "f32": "f", "tf32": "tf32", "f16": "hf", "bf16": "bf"}
ELEMENTS |= {"i32": "d", "i8": "b", "u8": "ub", "i4": "s4", "u4": "u4"}
MATRIX, TERNARY = ("dpas", "dpasw"), ("mad", "dp4a", "bfn")
CHOOSE = 0xD8  # bfn's table for: src1 where src0 has a one, src2 elsewhere


class Region(NamedTuple):
    """Elements that start `offset` bytes into a virtual register, or into a named one: `r` is the whole GRF file."""

    home: Register | str
    offset: int = 0
    type: str = "d"
    stride: int = 1  # in elements; 0 gives every lane the first
    negated: bool = False
    period: int = 0  # if not 0, the lanes repeat this many elements
    keeps: bool = False  # a write to it leaves the rest of its GRF in use, even at the GRF's start

    @property
    def size(self) -> int:
        return TYPES[self.type][0]

    def view(self, type: str | None = None, skip: int = 0, stride: int | None = None) -> Region:
        """The same bytes from `skip` on. Unless `stride` is given, lanes stay as many bytes apart as they were."""
        type = type or self.type
        stride = self.stride * self.size // TYPES[type][0] if stride is None else stride
        return Region(self.home, self.offset + skip, type, stride, *self[4:])

    def span(self, lanes: int) -> int:
        """Bytes from the first element's start to the last one's end."""
        return (((self.period or lanes) - 1) * self.stride + 1) * self.size

    def __neg__(self) -> Region:
        return self._replace(negated=not self.negated)


class Immediate(NamedTuple):
    value: int
    type: str = "d"


Source = Region | Immediate
NULL = Region("null", type="ud")
ACCUMULATOR = Region("acc0", type="ud")
CONTROL = Region("cr0", type="ud")


class Message(NamedTuple):
    """What a send asks of a shared function. The descriptor holds the lengths of its result and addresses."""

    unit: str
    descriptor: int
    data: int = 0  # GRFs
    extended: int = 0

    @property
    def lengths(self) -> tuple[int, int, int]:
        """GRFs of the result, the addresses and the data."""
        result = self.descriptor >> 20 & 31
        return result + (result == 31), self.descriptor >> 25 & 15, self.data


class Waits(NamedTuple):
    """An instruction's entry in the software scoreboard."""

    pipe: str = ""  # A, F, I, L or M
    distance: int = 0
    token: int | None = None
    mode: str = ""  # src or dst waits for the token; neither takes it


class Op(NamedTuple):
    name: str
    lanes: int
    destination: Region = NULL
    sources: tuple[Source, ...] = ()
    test: str = ""  # a condition modifier, which writes `flag` unless this is a sel
    flag: int | None = None  # in units of 16 bits
    predicated: bool = False
    function: int | str = 0  # bfn's table, the kind of math or sync, or jmpi's label
    message: Message | None = None
    options: tuple[str, ...] = ()
    waits: Waits = Waits()

    def extents(self, grf: int) -> list[int]:
        """The bytes that the destination and each source span."""
        if self.message:
            return [length * grf for length in self.message.lengths]
        if self.name in MATRIX:
            return [8 * grf, 8 * grf, 8 * grf, 256 if self.name == "dpas" else 128]
        return [each.span(self.lanes) if isinstance(each, Region) else 0 for each in (self.destination, *self.sources)]


DRAIN = Op("sync", 1, function="drain")  # has the scoreboard wait for every token here


def text(op: Op, grf: int) -> str:
    """One line, for an instruction on physical registers."""
    flag = "" if op.flag is None else f"f{op.flag // 2}.{op.flag % 2}"
    name, size, operands = op.name, f"({op.lanes}|M0)", []
    if op.message:
        result, addresses, data = (_register(each, grf) for each in (op.destination, *op.sources))
        name += f".{op.message.unit}"
        operands = [result, addresses, f"{data}:{op.message.data}", f"0x{op.message.extended:X}"]
        operands.append(f"0x{op.message.descriptor:08X}")
    elif name in MATRIX:
        name += ".8x8"
        operands = [f"{_register(each, grf)}:{each.type}" for each in (op.destination, *op.sources)]
        operands[3] = operands[3].replace(":", ".0:")
    elif name == "jmpi":
        size, operands = "", [str(op.function)]
    elif name == "sync":
        name, size = f"sync.{op.function}", ""
        tokens = [f"${i}" for each in op.sources if isinstance(each, Immediate) for i in _ones(each.value)]
        operands = [f"({','.join(tokens)})" if tokens else "null"]
    else:
        name += f".0x{op.function:X}" if name == "bfn" else f".{op.function}" * (name == "math")
        operands = [f"({op.test}){flag or 'f0.0'}"] * bool(op.test)
        operands += [_operand(op, place, each, grf) for place, each in enumerate((op.destination, *op.sources), -1)]
    pipe, distance, token, mode = op.waits
    notes = [*op.options, *[f"{pipe}@{distance}"] * bool(distance)]
    notes += [f"${token}{'.' * bool(mode)}{mode}"] * (token is not None)
    head = f"{f'(W&{flag})' if op.predicated else '(W)':9}{f'{name} {size}':22}"
    return f"{head} {'  '.join(operands)}" + f"  {{{','.join(notes)}}}" * bool(notes)


def _ones(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


def _register(region: Source, grf: int) -> str:
    assert isinstance(region, Region)
    return f"r{region.offset // grf}" if region.home == "r" else str(region.home)


def shape(region: Region) -> tuple[int, int, int]:
    """A source's vertical stride, width and horizontal stride."""
    return (0, region.period, region.stride) if region.period else (region.stride, 1, 0)


def _operand(op: Op, place: int, operand: Source, grf: int) -> str:
    if isinstance(operand, Immediate):
        signed = operand.type in ("w", "d")
        return f"{operand.value}:{operand.type}" if signed else f"0x{operand.value:X}:{operand.type}"
    name = _register(operand, grf) + f".{operand.offset % grf // operand.size}" * (operand.home != "null")
    if place < 0:
        region = str(operand.stride or 1)
    elif op.name in TERNARY:
        region = f"{operand.stride};0" if place < 2 else str(operand.stride)
    else:
        region = "{};{},{}".format(*shape(operand))
    return f"{'-' * operand.negated}{name}<{region}>:{operand.type}"
