"""What a send's descriptors ask for."""

import attrs

from gemmforge.errors import CheckFailed

_TARGETS = {3: "gateway", 10: "dc0", 14: "slm", 15: "ugm"}
_OPERATIONS = {0: "load", 3: "load2d", 4: "store", 7: "store2d", 0x0F: "atomic max", 0x13: "atomic add", 0x1F: "fence"}
_DATA = {0: (1, 1), 1: (2, 2), 2: (4, 4), 3: (8, 8), 4: (1, 4), 5: (2, 4)}
_VECTORS = (1, 2, 3, 4, 8, 16, 32, 64)


@attrs.frozen
class Message:
    target: str  # gateway, slm, ugm, or `arguments` for the block that holds the kernel's payload
    operation: str  # load, store, load2d, store2d, fence, barrier, end, an atomic, or oword for a legacy block read
    lengths: tuple[int, int, int]  # registers of the destination, the addresses and the stored data
    descriptor: int
    extended: int
    address_bytes: int = 4
    element: int = 4  # bytes in memory
    slot: int = 4  # bytes in a register
    vector: int = 1
    transposed: bool = False
    vnni: bool = False
    offset: tuple[int, ...] = (0,)  # bytes; or x and y, in elements

    @property
    def is_atomic(self) -> bool:
        """The sum of floats or the maximum of signed integers, on dwords of global memory, returning nothing."""
        return self.operation.startswith("atomic")

    @property
    def is_prefetch(self) -> bool:
        return self.operation in ("load", "load2d") and not self.lengths[0]


def signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def describe(function: int, descriptor: int, extended: int) -> Message:
    """`extended` holds the length of the stored data in bits 10:6."""
    returned, target = descriptor >> 20 & 31, _TARGETS.get(function)
    lengths = (32 if returned == 31 else returned, descriptor >> 25 & 15, extended >> 6 & 31)
    extended &= ~0x7FF
    unknown = CheckFailed(f"unknown message {descriptor:#010x} ({extended:#x}) to shared function {function}")
    if target == "gateway" and descriptor in (0x02000004, 0x02000010):
        return Message(target, "barrier" if descriptor & 4 else "end", lengths, descriptor, extended)
    if target == "dc0" and descriptor & 0xFF8FF in (0x840FD, 0x840FF):
        dwords = (4, 4, 8, 16, 32, 64, 0, 0)[descriptor >> 8 & 7]
        return Message("arguments", "oword", lengths, descriptor, extended, vector=dwords, transposed=True)
    operation, model, data = _OPERATIONS.get(descriptor & 63), descriptor >> 29, _DATA.get(descriptor >> 9 & 7)
    if target not in ("slm", "ugm") or operation is None:
        raise unknown
    if operation == "fence":
        return Message(target, operation, lengths, descriptor, extended)
    plain, transposed = (lengths, descriptor, extended), bool(descriptor >> 15 & 1)
    if data and operation.endswith("2d") and target == "ugm" and not model:
        offsets = (signed(extended >> 12, 10), signed(extended >> 22, 10))
        return Message(target, operation, *plain, 8, *data, 1, transposed, bool(descriptor >> 7 & 1), offsets)
    address, vector = {2: 4, 3: 8}.get(descriptor >> 7 & 3), _VECTORS[descriptor >> 12 & 7]
    if not data or not address or operation.endswith("2d"):
        raise unknown
    if (target, operation, model, extended, address) == ("ugm", "load", 3, 0xFF000000, 4):
        return Message("arguments", operation, *plain, address, *data, vector, transposed)
    if model or (operation.startswith("atomic") and (target, data, vector, returned) != ("ugm", (4, 4), 1, 0)):
        raise unknown
    return Message(target, operation, *plain, address, *data, vector, transposed, offset=(signed(extended >> 12, 20),))
