"""The edge strategies of the atoms that lanes feed: plain rows for `fma`, and stores straight from the registers."""

import math
from typing import Any

import attrs

from gemmforge.core import ir
from gemmforge.core.edges import Access, EdgeStrategy, Overhead
from gemmforge.core.expr import Expr, Integer, wrap
from gemmforge.core.problem import VECTOR
from gemmforge.core.strategy import Overlap
from gemmforge_nvidia_hopper import tma
from gemmforge_nvidia_hopper.epilogue import Epilogue, Place
from gemmforge_nvidia_hopper.loads import Tma, fma_factors
from gemmforge_nvidia_hopper.ptx import Register, access_type
from gemmforge_nvidia_hopper.selector import Selector
from gemmforge_nvidia_hopper.target import FMA_CONFLICTS, FMA_READS, WARP, WARPGROUP
from gemmforge_nvidia_hopper.wide import neighbours, reads_singly

BATCH = 64  # bytes of results that a lane computes before it stores any, so that their loads of C overlap


@attrs.frozen
class Plain(tma.Panels):
    """Unswizzled panels, as wide as a box can be."""

    @property
    def swizzle(self) -> int:
        return 0

    def offset(self, row: Integer, column: Integer, window: ir.Window | None = None) -> Expr:
        return ((wrap(column) // self.width * self.shape[0] + row) * self.width + wrap(column) % self.width) * self.size


class Rows(Tma):
    """`tma` in as few boxes as can be, since each instruction of the producer takes the turn of an `fma`."""

    name = "rows"

    def unsuited(self, access: Access) -> str | None:
        if access.name == "d" or not access.target.atom(access.strategy.atom).vector:
            return "it serves the operands of fma only"
        if access.shape[1] > tma.MAX_BOX and not access.k_major:
            return "a tile's rows are wider than the copy engine's box"
        return None

    def overhead(self, access: Access) -> Overhead:
        strategy, own = access.strategy, super().overhead(access)
        turned = zip("ab", access.problem.layout, strategy.edges, strict=False)  # `access` shows its own turn only
        layout = "".join(
            "rc"[x == "r"] if edge == "transpose" and name != access.name else x for name, x, edge in turned
        )
        singly = access.k_major and reads_singly(layout, strategy)
        step = FMA_READS["single" if singly else "vector"] * fma_factors(access)
        if access.k_major and not singly:  # two such operands do no more harm than one
            step += FMA_CONFLICTS * math.prod(strategy.tile) / WARPGROUP / (2 if layout == "rc" else 1)
        return own._replace(step=step)

    def arrange(self, shape: tuple[int, int], size: int, alignment: int, k_major: bool, share: int) -> tma.Arrangement:
        if k_major:
            return super().arrange(shape, size, alignment, k_major, share)
        return Plain(shape, size, shape[1], share)


class Predicate(EdgeStrategy):
    """Each lane stores its results, in vectors as wide as their alignment allows, if they lie inside the matrix."""

    name = "predicate"

    def refusal(self, access: Access) -> str | None:
        if access.name != "d":
            return "it serves results only"
        if access.target.atom(access.strategy.atom).asynchronous and access.strategy.edges[2] != self.name:
            return "it stores the results of wgmma only if it is named"
        return "it stores straight from the accumulator" if access.strategy.overlap == Overlap.DEFERRED else None

    def overhead(self, access: Access) -> Overhead:
        pairs = access.atom.asynchronous and (access.problem.layout[2] == "c") == access.strategy.swap
        return Overhead(traffic=1 if pairs and access.alignment > access.dtype.size else 3)

    def select(self, selector: Selector, op: Any) -> None:
        writer, window, layout = selector.writer, op.window, selector.accumulator_layout
        matrix, size = window.matrix, window.matrix.dtype.size
        runs = neighbours(layout, matrix.contiguous, min(matrix.alignment // size, VECTOR // 4 if size > 1 else 2))
        vectors = {each[0]: each for each in ([layout.coordinates(register=x) for x in run] for run in runs)}
        wanted = [place for place in vectors if place[0] < window.shape[0] and place[1] < window.shape[1]]
        wanted.sort(key=lambda place: tma.in_memory_order(matrix, place))
        count = max(BATCH // (len(runs[0]) * op.source.dtype.size), 1)

        def packed(places: list[Place]) -> list[Register]:
            return [epilogue.pair(*places)] if size == 1 and len(places) > 1 else list(map(epilogue.element, places))

        # A small matrix leaves whole warps idle. However rows are dealt, a warp's first lane has its first.
        rows = window.valid[selector.first] if selector.atom.asynchronous else None
        top = layout.coordinates(wave=selector.wave, lane=selector.warp * WARP)[selector.first]
        with selector.when(wrap(1) if rows is None else rows > top), writer.sealed():
            epilogue = Epilogue(selector, op.formula, op.source, window, matrix.dtype)
            epilogue.start([each for place in wanted for each in vectors[place]])
            for start in range(0, len(wanted), count):
                batch = {place: packed(vectors[place]) for place in wanted[start : start + count]}
                for place, vector in batch.items():
                    row, column = (own + more for own, more in zip(epilogue.own, place, strict=True))
                    address = writer.address(matrix.address + matrix.locate(*window.position(row, column)), 64)
                    kind = f"b{8 * len(runs[0])}" if size == 1 else access_type(vector)
                    writer.emit(f"st.global.{kind}", address, vector, guard=writer.guard(window.inside(row, column)))
