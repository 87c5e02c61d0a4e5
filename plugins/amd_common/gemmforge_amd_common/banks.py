"""The first fragment read of each operand, for `gemmforge explain` to draw over the LDS banks."""

import numpy as np

from gemmforge.core import ir
from gemmforge.core.kernel import SharedRead
from gemmforge_amd_common.context import Context


def shared_reads(program: ir.Program) -> list[SharedRead]:
    context, reads = Context(program), []
    banks, lanes = context.features.banks, np.arange(context.lanes)
    for operand in program.operands:
        storage = context.storage[operand.name]
        dtype, width = storage.dtype, storage.width
        name = storage.transposing.name if storage.transposing else f"ds_read_b{8 * width}"
        name = context.features.dialect.spellings.get(name, name)
        addresses = storage.start + dtype.bytes(storage.layout.offset(*storage.reads.coordinates(lane=lanes)))
        reads.append(
            SharedRead(operand.name, name, addresses.tolist(), width, banks.count, banks.phases(len(lanes), width))
        )
    return reads
