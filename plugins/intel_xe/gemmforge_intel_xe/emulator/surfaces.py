"""2D block messages. What a chip does when one of their rules is broken is not known, so that is a finding."""

from functools import lru_cache

import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.emulator.threads import Array, Bunch, Step, store, workgroups
from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import Instruction
from gemmforge_intel_xe.reader.messages import Message


def _require(holds: object, rule: str) -> None:
    if not (holds.all() if isinstance(holds, np.ndarray) else holds):
        raise CheckFailed(rule)


@lru_cache(maxsize=1 << 10)
def _placement(message: Message, shape: int, grf: int) -> tuple[int, int, Array]:
    """The rows and the bytes in each that are accessed; and for each element of the registers, its index in those.

    Padding has the index just past them.
    """
    width, height, count, size = (shape & 255) + 1, (shape >> 8 & 255) + 1, (shape >> 16) + 1, message.element
    stores, run = message.operation == "store2d", 4 // size if message.vnni else 1
    _require(count in (1, 2, 4) and count * size <= 8, "a 2D message has 1, 2 or 4 blocks; of dwords, 2 at most")
    _require(height <= 32 and width * count * size <= 64, "2D blocks have 32 rows at most, and 64 bytes across")
    _require(width * size % 4 == 0 and height % run == 0, "a 2D block is made of whole dwords")
    _require(not stores or (height <= 8 and count == 1), "a 2D store has one block, of 8 rows at most")
    _require(
        not message.transposed or (count == 1 and width * size <= 32), "a transposed block is 32 bytes wide at most"
    )
    indices, padding, blocks = (
        np.arange(height * count * width).reshape(height, count, width),
        height * count * width,
        [],
    )
    for block in indices.swapaxes(0, 1):
        block = block.T if message.transposed else block
        block = np.pad(
            block, ((0, 0), (0, (1 << (block.shape[1] - 1).bit_length()) - block.shape[1])), constant_values=padding
        )
        block = block.reshape(-1, run, block.shape[1]).swapaxes(1, 2).ravel()
        blocks.append(np.pad(block, (0, -len(block) % (grf // size)), constant_values=padding))
    order = np.concatenate(blocks)
    length, registers = message.lengths[2 if stores else 0], len(order) * size // grf
    _require(message.is_prefetch or length == registers, f"the blocks fill {registers} registers, not {length}")
    return height, width * count * size, order


def _surface(header: Array, message: Message) -> tuple[Array, ...]:
    """Base, width, height, pitch, and the block's corner, each as a column; across, they count bytes."""
    base, (width, height, pitch) = header[:, :2].view(np.int64), header[:, 2:5].T[..., None].astype(np.int64) + 1
    x, y = header[:, 5:7].view(np.int32).T[..., None].astype(np.int64)
    x, y = (x + message.offset[0]) * message.element, y + message.offset[1]
    if (
        (base & 63) | (pitch & 15) | ((width | x) & 3) | (width - 64 | pitch - width | pitch - 1 | height - 1) >> 24
    ).any():
        _require(base % 64 == 0, "a 2D surface's base is a multiple of 64")
        _require(pitch % 16 == 0, "a 2D surface's pitch is a multiple of 16")
        _require((width | x) % 4 == 0, "a 2D surface's width and a block's x are multiples of 4 bytes")
        _require((width >= 64) & (width <= pitch), "a 2D surface's width lies between 64 bytes and its pitch")
        raise CheckFailed("a 2D surface's pitch and height are 2^24 at most")
    return base, width, height, pitch, x, y


def prepare(instruction: Instruction, message: Message, chip: Chip) -> Step:
    destination, payload, source = instruction.operands
    kind = f"u{message.element}"

    def step(bunch: Bunch) -> None:
        enabled = bunch.enabled(instruction)
        rows = slice(None) if enabled is None else enabled[:, 0]
        header = bunch.bytes(payload.start, 32)[rows].view(np.uint32)
        if not len(header):
            return
        _require(header[:, 7] == header[0, 7], "unknown message: threads differ in the shape of a 2D block")
        tall, across, order = _placement(message, int(header[0, 7]), chip.grf)
        base, width, height, pitch, x, y = _surface(header, message)
        if message.is_prefetch:
            return
        # Whole rows at a time where no thread's block is cut by the sides of its surface; else dwords.
        cut = ((x < 0) & (x + across > 0) | (x < width) & (x + across > width)).any()
        piece = 4 if cut else across
        xs, ys = x + np.arange(0, across, piece), y + np.arange(tall)
        inside = ((ys >= 0) & (ys < height))[:, :, None] & ((xs >= 0) & (xs < width))[:, None, :]
        addresses = (base + ys * pitch)[:, :, None] + xs[:, None, :]
        data = np.zeros((len(header), tall * across + 8), np.uint8)
        pieces = data[:, : tall * across].reshape(*inside.shape, piece)
        if source.stored:
            data.view(kind)[:, order] = bunch.bytes(source.start, len(order) * message.element)[rows].view(kind)
            store(bunch if enabled is None else bunch.part(enabled[:, 0]), addresses, pieces, inside)
        else:
            senders = workgroups(bunch, inside.shape, rows)[inside]
            pieces[inside] = bunch.world.owners.load(addresses[inside], piece, senders, bunch.at)
            bunch.bytes(destination.start, len(order) * message.element).view(kind)[rows] = data.view(kind).take(
                order, 1
            )

    return step
