"""The tensor memory accelerator: bulk copies of boxes between global and shared memory."""

import functools
import math
from typing import Any

import numpy as np

from gemmforge.core.launch import TensorMap

from .decode import instruction
from .ordering import Agent, stamp
from .parse import Address, Name
from .state import RANK_SHIFT, SHARED_START, Step, Warps, Workgroup
from .synchronization import address_at, mbarrier
from .values import WARP, Array, Fault, ones, signed

_TENSOR = r"cp\.async\.bulk\.tensor\.([1-5])d"
_ENGINE = -1  # stands for a warp's number in what the TMA stores
_HINT = r"(?:\.L2::cache_hint)?"


def check_tensor_map(tensor: TensorMap[int]) -> None:
    """The requirements of cuTensorMapEncodeTiled."""
    rank = len(tensor.extents)
    if not (1 <= rank <= 5 and len(tensor.box) == rank == len(tensor.strides) + 1):
        raise Fault(f"{tensor} needs 1 to 5 extents, as many box sizes and one stride fewer")
    row = tensor.box[0] * tensor.element_bytes
    rules = {
        "elements of 1, 2, 4 or 8 bytes": tensor.element_bytes in (1, 2, 4, 8),
        "a base aligned to 16 bytes": tensor.base % 16 == 0,
        "extents from 1 to 2^31": all(1 <= extent <= 2**31 for extent in tensor.extents),
        "strides that are multiples of 16 below 2^40": all(0 <= s < 2**40 and s % 16 == 0 for s in tensor.strides),
        "box sizes from 1 to 256": all(1 <= size <= 256 for size in tensor.box),
        "box rows of a multiple of 16 bytes": row % 16 == 0,
        "a swizzle of 0, 32, 64 or 128 bytes": tensor.swizzle in (0, 32, 64, 128),
        # The driver also takes shorter rows, but no document says how they lie in shared memory.
        "box rows as long as its swizzle": tensor.swizzle in (0, row),
    }
    for rule, kept in rules.items():
        if not kept:
            raise Fault(f"{tensor} needs {rule}")


def swizzle(addresses: Array, span: int) -> Array:
    """Shared addresses with their bits from 7 up XORed into those from 4 up, within `span` bytes."""
    return addresses ^ (addresses >> 3 & span - 16) if span else addresses


@functools.lru_cache(maxsize=256)
def _chunk_order(phase: int, chunks: int, span: int) -> Array:
    """Which 16-byte chunk of a box trades places with each, if the box starts `phase` bytes into the pattern."""
    return (swizzle(phase + 16 * np.arange(chunks), span) - phase) >> 4


def _tensor_map(warps: Warps, address: int) -> TensorMap[int]:
    tensor = warps.grid.parameters.get(address)
    if not isinstance(tensor, TensorMap):
        raise Fault("no tensor map is at this address")
    return tensor


class _Box:
    """One copy's box: where its rows are in global memory, and which parts lie inside the tensor."""

    def __init__(self, warps: Warps, lane: int, operand: Address, rank: int, shared: int) -> None:
        self.tensor = tensor = _tensor_map(warps, warps.at(operand.base, lane) + operand.offset)
        self.corner = [signed(warps.at(name, lane) & ones(32), 32) for name in operand.coordinates]
        if not len(self.corner) == rank == len(tensor.extents):
            raise Fault(f"the tensor map has {len(tensor.extents)} dimensions")
        start = self.corner[0] * tensor.element_bytes
        if start % 16:
            raise Fault(f"the inner coordinate, {self.corner[0]}, is not a multiple of 16 bytes")
        self.row_bytes = tensor.box[0] * tensor.element_bytes
        self.bytes = self.row_bytes * math.prod(tensor.box[1:])
        self.first, self.last = max(-start, 0), min(tensor.extents[0] * tensor.element_bytes - start, self.row_bytes)
        rows, addresses, pitch = np.zeros(1, np.intp), np.array([tensor.base + start + self.first]), 1
        outer = zip(self.corner[1:], tensor.extents[1:], tensor.strides, tensor.box[1:], strict=True)
        for corner, extent, stride, size in outer:
            inside = np.arange(max(-corner, 0), min(extent - corner, size))[:, None]
            rows, addresses = (inside * pitch + rows).ravel(), ((inside + corner) * stride + addresses).ravel()
            pitch *= size
        self.rows, self.addresses = rows, addresses
        self.empty = self.first >= self.last or not len(rows)
        self._shared = shared & ones(RANK_SHIFT)
        self.order = _chunk_order(self._shared % SHARED_START, self.bytes // 16, tensor.swizzle)

    def chunks(self, workgroup: Workgroup) -> slice:
        offset = workgroup.offsets(workgroup.rank << RANK_SHIFT | self._shared, self.bytes, 128)
        return slice(offset // 16, (offset + self.bytes) // 16)


@instruction(
    rf"{_TENSOR}\.shared::(?:cluster|cta)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes(\.multicast::cluster)?{_HINT}"
)
def _load(rank: str, multicast: str, target: Address, source: Address, signal: Address, *options: Any) -> Step:
    def load(warps: Warps, lane: int) -> None:
        warp = warps.warp_of(lane)
        shared, place = address_at(warps, target, lane), address_at(warps, signal, lane)
        if shared >> RANK_SHIFT != place >> RANK_SHIFT:
            raise Fault("the mbarrier is not in the workgroup that the data goes to")
        box, _ = _Box(warps, lane, source, int(rank), shared), warps.global_memory()
        data = np.zeros((box.bytes // box.row_bytes, box.row_bytes), np.uint8)
        if not box.empty:
            data[box.rows, box.first : box.last] = warps.load_global(box.addresses, box.last - box.first)
        cells = data.view(np.uint16).reshape(-1, 8).take(box.order, axis=0)
        receivers = warps.at(options[0], lane) if multicast else 1 << (shared >> RANK_SHIFT)
        if not 0 < receivers <= ones(len(warps.cluster.workgroups)):
            raise Fault(f"the mask {receivers:#b} does not name workgroups of the cluster")
        for workgroup in warps.cluster.workgroups:
            if receivers >> workgroup.rank & 1:
                barrier = mbarrier(warps, warp, workgroup, workgroup.rank << RANK_SHIFT | place & ones(RANK_SHIFT))
                chunks, landed = box.chunks(workgroup), (barrier.agent, barrier.phase + 1, warps.line)
                workgroup.outlast(*landed, "TMA load")
                workgroup.shadow.write_async(warps.clocks.known[warp], chunks, stamp(*landed))
                workgroup.cells.reshape(-1, 8)[chunks] = cells
                barrier.update(0, -box.bytes)

    def step(warps: Warps) -> None:
        for lane in warps.lanes.tolist():
            load(warps, lane)

    return step


@instruction(rf"{_TENSOR}\.global\.shared::cta(?:\.tile)?\.bulk_group{_HINT}")
def _store(rank: str, target: Address, source: Address, _policy: Name = 0) -> Step:
    def store(warps: Warps, lane: int) -> None:
        workgroup, warpgroup, warp = warps.workgroup, warps.warpgroup, warps.warp_of(lane)
        shared = address_at(warps, source, lane)
        box = _Box(warps, lane, target, int(rank), shared)
        if min(box.corner) < 0:  # CUDA programming guide, on the TMA's out-of-bounds accesses
            raise Fault(f"a TMA store's coordinates, {box.corner}, may not be negative")
        warpgroup.stores_issued += 1
        warpgroup.unread[lane].append(warpgroup.stores_issued)
        reading = warps.clocks.agent(Agent.BULK_STORES, warp), warpgroup.stores_issued, warps.line
        chunks = box.chunks(workgroup)
        if not workgroup.shadow.read_async(warps.clocks.known[warp], chunks, *reading):
            warps.grid.poisoned_at = warps.line
        workgroup.outlast(*reading, "TMA store")
        if not box.empty:
            rows = workgroup.cells.reshape(-1, 8)[chunks].take(box.order, axis=0).reshape(-1, box.row_bytes // 2)
            # The chip writes whole chunks, even past the tensor's inner extent (Triton's manual, descriptor stores).
            cells = rows[box.rows, : -(-box.last // 16) * 8]
            warps.store_global(box.addresses, cells, box.tensor.element_bytes, _ENGINE)

    def step(warps: Warps) -> None:
        for lane in warps.lanes.tolist():
            store(warps, lane)

    return step


def _storing_lanes(warps: Warps) -> list[int]:
    """Bulk groups belong to threads; those of a thread that never stored do not matter."""
    return [lane for lane in warps.warpgroup.unread if lane in warps.lanes]


@instruction(r"cp\.async\.bulk\.commit_group")
def _commit() -> Step:
    def step(warps: Warps) -> None:
        for lane in _storing_lanes(warps):
            warps.warpgroup.stores[lane].issue(warps.warpgroup.stores_issued)

    return step


@instruction(r"cp\.async\.bulk\.wait_group(?:\.read)?")
def _wait(pending: int) -> Step:
    def step(warps: Warps) -> None:
        warpgroup, unread = warps.warpgroup, warps.warpgroup.unread
        for lane in _storing_lanes(warps):
            done = max(warpgroup.stores[lane].wait(pending), default=0)
            unread[lane] = [number for number in unread[lane] if number > done]
            waiting = [numbers[0] for other, numbers in unread.items() if numbers and other // WARP == lane // WARP]
            warp, oldest = warps.warp_of(lane), min(waiting, default=warpgroup.stores_issued + 1)
            warps.clocks.known[warp, warps.clocks.agent(Agent.BULK_STORES, warp)] = oldest - 1

    return step


@instruction(r"cp\.async\.bulk\.prefetch\.tensor\.([1-5])d\.L2\.global")
def _prefetch_box(rank: str, source: Address) -> Step:
    def step(warps: Warps) -> None:
        for lane in warps.lanes.tolist():
            _Box(warps, lane, source, int(rank), 0)

    return step


@instruction(r"prefetch(?:\.param)?\.tensormap")
def _prefetch(address: Address) -> Step:
    def step(warps: Warps) -> None:
        for base in set(warps.each(address.base).tolist()):
            _tensor_map(warps, base + address.offset)

    return step
