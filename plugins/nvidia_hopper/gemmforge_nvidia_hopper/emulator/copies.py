"""`cp.async`: copies by single lanes, which land only with the mbarrier that they are handed to."""

from weakref import WeakKeyDictionary

import numpy as np

from .decode import instruction
from .ordering import stamp
from .parse import Address, Name
from .state import Step, Warpgroup, Warps
from .synchronization import mbarrier
from .values import Array, Fault

_NEVER = 1 << 26  # a time that no clock reaches
_IN_FLIGHT: WeakKeyDictionary[Warpgroup, list[tuple[Array, Array, int]]] = WeakKeyDictionary()  # lanes, cells, line


@instruction(r"cp\.async\.c[ag]\.shared(?:::cta)?\.global")
def _copy(target: Address, source: Address, width: int, taken: Name) -> Step:
    """Only the first `taken` bytes are read; the rest become zeros."""

    def step(warps: Warps) -> None:
        workgroup, owners = warps.workgroup, warps.warp_of(warps.lanes)[:, None]
        addresses, counts = warps.each(source.base).astype(np.int64) + source.offset, warps.each(taken)
        if width not in (4, 8, 16) or (counts > width).any() or (addresses % width).any():
            raise Fault("it copies 4, 8 or 16 bytes, aligned as well, and reads no more")
        wanted, data = np.arange(width) < counts[:, None], np.zeros((len(counts), width), np.uint8)
        data[wanted] = warps.load_global((addresses[:, None] + np.arange(width))[wanted], 1).ravel()
        offsets = workgroup.offsets(warps.each(target.base) + target.offset, width, width).astype(np.intp)
        cells = offsets[:, None] // 2 + np.arange(width // 2)
        workgroup.shadow.write(owners, cells, warps.line)
        workgroup.shadow.written[workgroup.shadow.records(cells)] = stamp(owners, _NEVER, warps.line)
        workgroup.cells[cells] = data.view(np.uint16)
        _IN_FLIGHT.setdefault(warps.warpgroup, []).append((warps.lanes, cells, warps.line))

    return step


@instruction(r"cp\.async\.mbarrier\.arrive\.noinc\.shared(?:::cta)?\.b64")
def _arrive(address: Address) -> Step:
    """One arrival for each lane, when its copies have landed. It releases nothing else."""

    def step(warps: Warps) -> None:
        workgroup, place, others = warps.workgroup, warps.same(address.base) + address.offset, []
        barrier = [mbarrier(warps, warp, workgroup, place) for warp in warps.enabled()].pop()
        for lanes, cells, line in _IN_FLIGHT.pop(warps.warpgroup, []):
            own = np.isin(lanes, warps.lanes)
            workgroup.shadow.written[workgroup.shadow.records(cells[own])] = stamp(
                barrier.agent, barrier.phase + 1, line
            )
            workgroup.outlast(barrier.agent, barrier.phase + 1, line, "copy")
            others += [(lanes[~own], cells[~own], line)] * (not own.all())
        _IN_FLIGHT[warps.warpgroup] = others
        barrier.update(len(warps.lanes), 0)

    return step
