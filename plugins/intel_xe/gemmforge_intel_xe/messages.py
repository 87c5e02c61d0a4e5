"""Descriptors of the messages to the load-store cache and to the gateway."""

from gemmforge_intel_xe.isa import Message

LOAD, LOAD_2D, STORE, STORE_2D = 0, 3, 4, 7
ATOMICS = {"max": 0x0F, "add": 0x13}  # of signed integers, and of floats
CACHES = {1: 0x80000, 3: 0x40000}  # keep the lines in L1 and L3, or in L3 alone
VNNI, TRANSPOSED = 1 << 7, 1 << 15
VECTORS = (1, 2, 3, 4, 8, 16, 32, 64)
BLOCK_GRFS = 8  # the most that one block message moves
MOST_OFFSET = (1 << 19) - 4  # bytes: an immediate offset has 20 bits, with its sign

SIGNAL = Message("gtwy", 0x02000004)
END = Message("gtwy", 0x02000010)
SHARED_FENCE = Message("slm", 0x0210001F)
TILE_FENCE = Message("ugm", 0x0210641F)
ARGUMENTS = 255  # the binding table's index for the space that holds a kernel's arguments


def _message(unit: str, operation: int, fields: int, addresses: int, grfs: int) -> Message:
    descriptor = operation | fields | addresses << 25
    if operation in (STORE, STORE_2D, *ATOMICS.values()):
        return Message(unit, descriptor, grfs)
    return Message(unit, descriptor | min(grfs, 31) << 20)


def _address_size(unit: str) -> int:
    return (3 if unit == "ugm" else 2) << 7


def scattered(unit: str, operation: int, size: int, count: int = 1, cache: int = 0) -> Message:
    """`count` elements of `size` bytes at each lane's address; one below a dword takes a dword of the register.

    A load with a `cache` is a prefetch.
    """
    fields = _address_size(unit) | {1: 4, 2: 5, 4: 2, 8: 3}[size] << 9 | VECTORS.index(count) << 12
    grfs = 0 if cache else count * max(size // 4, 1)
    return _message(unit, operation, fields | CACHES.get(cache, 0), 2 if unit == "ugm" else 1, grfs)


def block(unit: str, operation: int, length: int, grf: int) -> Message:
    """`length` bytes at one address: a power of two, and aligned to 8 if it is more than 256."""
    size = 8 if length > 256 else 4
    fields = _address_size(unit) | (size.bit_length() - 1) << 9 | VECTORS.index(length // size) << 12 | TRANSPOSED
    return _message(unit, operation, fields, 1, -(-length // grf))


def arguments(length: int, grf: int) -> Message:
    descriptor = block("slm", LOAD, length, grf).descriptor
    return Message("ugm", descriptor | CACHES[1] | 3 << 29, extended=ARGUMENTS << 24)


def block_2d(operation: int, size: int, order: int, grfs: int, cache: int = 0) -> Message:
    return _message("ugm", operation, (size.bit_length() - 1) << 9 | order | CACHES.get(cache, 0), 1, grfs)


def is_atomic(message: Message) -> bool:
    return message.unit == "ugm" and message.descriptor & 63 in ATOMICS.values()


def displaced(message: Message, x: int, y: int | None = None) -> Message:
    """With immediate offsets: bytes, or a 2D block's columns and rows."""
    return message._replace(extended=x % (1 << 20) << 12 if y is None else x % 1024 << 12 | y % 1024 << 22)
