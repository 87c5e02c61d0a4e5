"""Encodes instructions on physical registers, each in the 16-byte form. Fields are given by their lowest bit."""

from gemmforge_intel_xe.chips import Chip
from gemmforge_intel_xe.isa import MATRIX, TERNARY, TYPES, Immediate, Op, Region, Source, shape

SIZE = 16

_OPCODES = {"sync": 0x01, "jmpi": 0x20, "send": 0x31, "add": 0x40, "mul": 0x41, "mach": 0x49, "macl": 0x53}
_OPCODES |= {"dp4a": 0x58, "dpas": 0x59, "dpasw": 0x5A, "mad": 0x5B, "mov": 0x61, "sel": 0x62, "and": 0x65}
_OPCODES |= {"or": 0x66, "xor": 0x67, "shr": 0x68, "shl": 0x69, "bfn": 0x6B, "asr": 0x6C, "ror": 0x6E, "cmp": 0x70}
_OPCODES |= {"math": 0x38, "rnde": 0x46}
_MATH = {"inv": 1, "log": 2, "exp": 3, "sqt": 4, "rsqt": 5}
_TESTS = {"": 0, "eq": 1, "ne": 2, "gt": 3, "ge": 4, "lt": 5, "le": 6}
_SYNCS = {"nop": 0, "allrd": 2, "allwr": 3, "bar": 14}
_UNITS = {"gtwy": 3, "slm": 14, "ugm": 15}
_OPTIONS = {"Atomic": 32, "AccWrEn": 33, "EOT": 34}
_ARCHITECTURE = {"null": 0x00, "acc0": 0x20, "cr0": 0x80}
# Pieces of a send's descriptors: the first bit of the piece, its length, and where it goes.
_DESCRIPTOR = ((0, 11, 81), (11, 9, 113), (20, 5, 51), (25, 5, 67), (30, 2, 122))
_EXTENDED = ((11, 13, 35), (24, 2, 64), (26, 2, 96), (28, 4, 124))


def encode(op: Op, chip: Chip, jump: int = 0) -> bytes:
    """`jump` is the distance in bytes from a jmpi to its label."""
    bits = _OPCODES[op.name] | _control(op, chip) | _scoreboard(op, chip) << 8
    if op.message:
        bits |= _send(op, chip)
    elif op.name == "jmpi":
        bits |= 1 << 46 | jump % (1 << 32) << 96
    elif op.name == "sync":
        bits |= _SYNCS[str(op.function)] << 92 | 1 << 48
        bits |= sum(_binary_source(each, 0, chip) for each in op.sources)
    elif op.name in (*TERNARY, *MATRIX):
        bits |= _ternary(op, chip)
    else:
        target = op.destination
        bits |= TYPES[target.type][1] << 36 | (_place(target, chip) | (target.stride or 1).bit_length()) << 48
        bits |= (target.offset & chip.wide) << 33
        bits |= (_MATH[str(op.function)] if op.name == "math" else _TESTS[op.test]) << 92
        bits |= sum(_binary_source(each, place, chip) for place, each in enumerate(op.sources))
    return bits.to_bytes(SIZE, "little")


def _control(op: Op, chip: Chip) -> int:
    size, flag, predicate = (18, 21, 26) if chip.wide else (16, 22, 24)
    bits = (op.lanes.bit_length() - 1) << size | (op.flag or 0) << flag | op.predicated << predicate | 1 << 31
    return bits | sum(1 << _OPTIONS[option] for option in op.options)


def _scoreboard(op: Op, chip: Chip) -> int:
    pipe, distance, token, mode = op.waits
    if token is None:
        return distance and {"A": 1, "F": 2, "I": 3, "L": 4 if chip.wide else 10, "M": 5}[pipe] << 3 | distance
    if not distance:
        kind = ("dst", "src", "").index(mode)
        return token | (4 + kind << 5 if chip.wide else 2 + kind << 4)
    if not chip.wide:
        return 0x80 | distance << 4 | token
    return (3 if mode else " AFI".index(pipe)) << 8 | distance << 5 | token


def _place(region: Region, chip: Chip) -> int:
    """The file, the place within a register and its number, above two bits for the stride."""
    if region.home != "r":
        return _ARCHITECTURE[str(region.home)] << 8
    number, byte = divmod(region.offset, chip.grf)
    return number << 8 | byte >> chip.wide << 3 | 4


def _binary_source(source: Source, place: int, chip: Chip) -> int:
    bits = TYPES[source.type][1] << (40, 88)[place]
    if isinstance(source, Immediate):
        value = source.value % (1 << 16) * 0x10001 if source.type in ("w", "uw") else source.value % (1 << 32)
        return bits | 1 << 46 + place | value << 96
    vertical, width, horizontal = shape(source)
    region = horizontal.bit_length() | (width.bit_length() - 1) << 17 | vertical.bit_length() << 20
    region |= _place(source, chip) | (source.offset & chip.wide) << 23
    return bits | region << (64, 96)[place] | source.negated << (45, 121)[place]


def _ternary(op: Op, chip: Chip) -> int:
    bits = TYPES[op.destination.type][1] << 36 | _place(op.destination, chip) << 48
    for place, source in enumerate(op.sources):
        assert isinstance(source, Region)
        bits |= (TYPES[source.type][1] & 7) << (40, 88, 80)[place] | _place(source, chip) << (64, 96, 112)[place]
        if op.name in MATRIX:
            bits |= (source.type in ("u4", "s4")) << (0, 86, 84)[place]
        else:
            bits |= source.stride << (35, 83, 112)[place] | source.negated << (45, 87, 85)[place]
    if op.name in MATRIX:
        return bits | 7 << 43 | 3 << 48  # eight rows, and a depth of eight
    table = int(op.function)
    return bits | table % 16 << 84 | table // 16 << 92


def _send(op: Op, chip: Chip) -> int:
    message = op.message
    assert message
    bits = _UNITS[message.unit] << 92 | message.data << 99
    for operand, at in zip((op.destination, *op.sources), (48, 64, 96), strict=True):
        assert isinstance(operand, Region)
        bits |= _place(operand, chip) << at
    for value, pieces in ((message.descriptor, _DESCRIPTOR), (message.extended, _EXTENDED)):
        bits |= sum((value >> first) % (1 << length) << at for first, length, at in pieces)
    return bits
