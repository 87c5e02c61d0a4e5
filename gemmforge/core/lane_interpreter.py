"""Runs the lane operations of the tile IR on numpy arrays, all the lanes of a workgroup at once."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np

from gemmforge.core import ir, lanes
from gemmforge.core.arrays import compute
from gemmforge.core.expr import Expr, Level, evaluate
from gemmforge.core.formula import Formula
from gemmforge.errors import CheckFailed


class Lanes:
    def __init__(self, values: MutableMapping[str, Any], memory: np.ndarray, threads: int, scratch: int) -> None:
        """`values` has the variables of expressions, and gains `thread`."""
        self.values, self.threads = values, threads
        self.spaces = {"global": memory, "scratch": np.full(scratch, 0xFF, np.uint8)}
        self.held: dict[Formula, np.ndarray] = {}
        self.unsettled = np.zeros(scratch, bool)  # written since the waves last met
        values["thread"] = np.arange(threads)

    def each(self, value: Expr | Formula) -> np.ndarray:
        found = evaluate(value, self.values) if isinstance(value, Expr) else compute(value, self.leaf)
        return np.broadcast_to(found, self.threads).copy()

    def leaf(self, node: Formula) -> Any:
        if node.op == "lane":
            return self.held[node]
        return self.values[node.detail] if node.op == "scalar" else evaluate(node.detail, self.values)

    def reach(self, address: Expr, size: int, guard: Expr) -> tuple[np.ndarray, np.ndarray]:
        """The lanes that take part, and their bytes."""
        active = self.each(guard) != 0
        starts = self.each(address)[active]
        if (starts % size).any() or (starts < 0).any():
            raise CheckFailed(f"{address} is not a multiple of {size}")
        return active, starts[:, None] + np.arange(size)

    def execute(self, op: ir.Op) -> None:
        match op:
            case lanes.Let():
                self.held[op.name] = self.each(op.value)
            case lanes.Index():
                found, uniform = self.each(op.value).astype(np.int64), op.variable.level < Level.LANE
                if uniform and (found != found[0]).any():
                    raise CheckFailed(f"lanes disagree on {op.variable}")
                self.values[op.variable.detail] = int(found[0]) if uniform else found
            case lanes.Fetch():
                active, places = self.reach(op.address, op.size, op.guard)
                if op.space == "scratch" and self.unsettled[places].any():
                    raise CheckFailed("scratch memory is read before the waves have met")
                data = np.zeros((self.threads, 4 * len(op.words)), np.uint8)
                data[active, : op.size] = self.spaces[op.space][places]
                self.held.update(zip(op.words, data.view(np.int32).T, strict=True))
            case lanes.Put():
                active, places = self.reach(op.address, op.size, op.guard)
                data = np.stack([self.each(word) for word in op.words], axis=1).view(np.uint8)
                self.spaces[op.space][places] = data[active, : op.size]
                if op.space == "scratch":
                    self.unsettled[places] = True
            case lanes.Atomic():
                active, places = self.reach(op.address, 4, op.guard)
                words = self.spaces["global"].view(op.value.dtype.numpy)
                (np.add if op.kind == "add" else np.maximum).at(words, places[:, 0] // 4, self.each(op.value)[active])
            case lanes.Exchange():
                self.held[op.name] = self.each(op.value)[np.arange(self.threads) ^ op.mask]
            case lanes.Meet():
                self.unsettled[:] = False
            case _:
                raise CheckFailed(f"unknown operation {op}")
