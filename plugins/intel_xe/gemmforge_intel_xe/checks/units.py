"""The rules of the shared units: what a DPAS takes, and which messages exist."""

from collections.abc import Iterator
from functools import lru_cache

from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import FLOATS, PRECISIONS, Instruction
from gemmforge_intel_xe.reader.messages import Message


def _dpas(instruction: Instruction, chip: Chip) -> Iterator[str]:
    destination, addend, right, left = instruction.operands
    if instruction.lanes != chip.grf // 4:
        yield f"a DPAS on {chip.name} has {chip.grf // 4} lanes"
    if {left.type, right.type} & FLOATS:
        sums = {"f", left.type} - {"tf32"} if chip.wide else {"f"}
        legal = left.type == right.type and (chip.wide or left.type != "tf32")
    else:
        sums, legal = {"d", "ud"}, True
    if not legal or not {destination.type, addend.type} <= sums:
        yield f"{chip.name} has no DPAS of these types"
    if {destination.file, right.file, left.file} != {"r"} or addend.file not in ("r", "null"):
        yield "a DPAS works on general registers"
    row = instruction.depth * PRECISIONS[left.type] // 8
    if any(each.start % chip.grf for each in (destination, addend, right)) or left.start % row:
        yield "a DPAS's operands start at a register, and src2 at a row"


def _lengths(message: Message, lanes: int, chip: Chip) -> tuple[int, int]:
    """The registers of addresses and of data that a one-dimensional access has."""
    if message.transposed:
        return 1, -(-message.vector * message.slot // chip.grf)
    return -(-lanes * message.address_bytes // chip.grf), message.vector * -(-lanes * message.slot // chip.grf)


def _access(message: Message, lanes: int, chip: Chip) -> Iterator[str]:
    if message.target != "arguments" and message.address_bytes != (4 if message.target == "slm" else 8):
        yield "shared memory takes 32-bit addresses, and global memory 64-bit ones"
    if message.transposed and (lanes != 1 or message.element < 4):
        yield "a block access has one lane, and elements of 32 or 64 bits"
    if not message.transposed and (lanes > chip.grf // 2 or message.slot < 4 or message.vector > 8):
        yield f"a scattered access has {chip.grf // 2} lanes at most, and up to 8 elements of 32 or 64 bits in each"
    if message.element < message.slot and message.vector > 1:
        yield "bytes and words are accessed one to a lane"
    if message.offset[0] % 4:
        yield "an immediate offset is a multiple of 4"
    addresses, data = _lengths(message, lanes, chip)
    if not message.transposed and lanes < chip.grf // 4:  # Intel's compiler also gives those of a whole sub-group
        addresses = min(max(addresses, message.lengths[1]), message.address_bytes // 4)
    if data > 8:
        yield "a message carries 8 registers of data at most"
    if message.is_atomic and message.transposed:
        yield "an atomic has an address for each lane"
    loads = message.operation == "load"
    wanted = (0 if message.is_prefetch else data, addresses, 0) if loads else (0, addresses, data)
    if message.lengths != wanted:
        yield f"the lengths of its destination, addresses and data are {message.lengths}, not {wanted}"


def _send(instruction: Instruction, message: Message, chip: Chip) -> Iterator[str]:
    if any(length and not each.stored for each, length in zip(instruction.operands, message.lengths, strict=True)):
        yield "a null operand has length 0"
    if instruction.end != (message.operation == "end"):
        yield "EOT goes with the gateway's end-of-thread message"
    if any(message.offset) and not chip.immediate_offsets:
        yield f"{chip.name} has no immediate offsets"
    if message.operation in ("load", "store") or message.is_atomic:
        yield from _access(message, instruction.lanes, chip)
    elif message.operation == "oword" and chip.wide:
        yield f"{chip.name} has no legacy data port"
    elif message.operation.endswith("2d"):
        if not chip.wide:
            yield f"{chip.name} has no 2D block messages"
        if instruction.lanes != 1 or message.lengths[1] != 1 or message.element != message.slot:
            yield "a 2D block message has one lane, one register of header, and whole elements"
        if message.vnni and (message.element > 2 or message.transposed):
            yield "VNNI takes elements of 8 or 16 bits"
        if message.transposed and message.element < 4:
            yield "a transposing load takes elements of 32 or 64 bits"
        if message.operation == "store2d" and (message.vnni or message.transposed):
            yield "a 2D store neither transposes nor packs"


@lru_cache(maxsize=1 << 14)
def check(instruction: Instruction, chip: Chip) -> tuple[str, ...]:
    message = instruction.message
    return tuple(_send(instruction, message, chip) if message else _dpas(instruction, chip))
