"""Elementwise formulas over the accumulator: the epilogue, as a graph that selectors and numpy both evaluate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import attrs

Value = TypeVar("Value")


@attrs.frozen(cache_hash=True)
class Formula:
    """Computed in the problem's `scale` type; integers wrap.

    Leaves: accumulator; scalar (`detail` names one of the call's scales); load (`detail` is a Matrix with D's extents,
    read at the element's own position). Operations: add, mul, fma (x × y + z, rounded once or twice).
    """

    op: str
    args: tuple[Formula, ...] = ()
    detail: Any = None

    def __add__(self, other: Formula) -> Formula:
        for product, addend in ((other, self), (self, other)):
            if product.op == "mul":
                return Formula("fma", (*product.args, addend))
        return Formula("add", (self, other))

    def __mul__(self, other: Formula) -> Formula:
        return Formula("mul", (self, other))

    def fold(self, visit: Callable[[Formula, list[Value]], Value]) -> Value:
        """Calls `visit` on each node with the results for its arguments."""
        return visit(self, [arg.fold(visit) for arg in self.args])

    def leaves(self, op: str) -> list[Any]:
        """The details of the leaves of one kind."""
        return self.fold(lambda node, below: [node.detail] if node.op == op else [x for each in below for x in each])


ACCUMULATOR = Formula("accumulator")

ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "fma": lambda x, y, z: x * y + z,
}
