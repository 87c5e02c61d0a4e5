"""Which block of tiles has which number: the orders of a walk, and a triangle folded into a rectangle."""

from typing import Any

import numpy as np

from gemmforge.core import ir
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, equal, is_power_of_two, minimum, select, wrap
from gemmforge.core.strategy import Order, Strategy
from gemmforge.errors import Refusal


def height(strategy: Strategy) -> int:
    """The rows of blocks that a walk finishes before it starts on others."""
    rows = 1 if strategy.walk == Order.LINEAR else max(strategy.group // strategy.cluster[0], 1)
    if strategy.walk == Order.HILBERT and not is_power_of_two(rows):
        raise Refusal(f"a Hilbert curve fills squares whose side is a power of two, not {rows}")
    return rows


def position(strategy: Strategy, number: Expr, down: Expr, across: Expr, count: Expr) -> tuple[Expr, Expr]:
    """The row and column of a block, among `down` × `across`, which is no more than `count`."""
    rows = height(strategy)
    group = number // argument(minimum(across * rows, count))
    within = bounded(number - group * argument(minimum(across * rows, count)), 0, count.hi)
    last, last_rows = equal(group, argument((down - 1) // rows)), (down - 1) % rows + 1
    column = select(last, within // last_rows, within // rows)
    row = group * rows + within - column * select(last, argument(last_rows), rows)
    if strategy.walk == Order.HILBERT:  # what is left of a square at the right or the bottom is walked by columns
        square = (group < argument(down // rows)) & (column < argument(across // rows * rows))
        y, x = _hilbert(within % rows**2, rows)
        row, column = select(square, group * rows + y, row), select(square, within // rows**2 * rows + x, column)
    if strategy.walk in (Order.SERPENTINE, Order.HILBERT):
        column = select(equal(group % 2, 0), column, across - 1 - column)
    return row, column


def _hilbert(distance: Expr, side: int) -> tuple[Expr, Expr]:
    """Row and column along a curve from a square's top left corner to its top right one."""
    y = x = wrap(0)
    for size in (1 << power for power in range(side.bit_length() - 1)):
        quarter = distance // size**2 % 4
        right, below = quarter // 2, quarter // 2 ^ quarter % 2
        mirror = right * (size - 1)  # the first quarter is transposed, and the last about the other diagonal
        y, x = select(below, y + size, x ^ mirror), select(below, x, y ^ mirror) + right * size
    return y, x


def folded(lines: Any, longest: Any, thickness: Any, length: Any, minimum: Any) -> tuple[Any, Any]:
    """A Triangle's pairs of lines, and the most blocks that a pair has: on expressions, or on arrays."""
    slack = length - np.gcd(thickness, length)  # by which a line's last block can pass the diagonal
    return (lines + 1) // 2, minimum(((lines + 1) * thickness + 2 * slack) // length, 2 * longest)


class Triangle:
    """Pairs each short line of blocks with a long one, so that the blocks that meet a triangle fill a rectangle.

    The lines of a lower triangle are rows, and those of an upper one columns.
    """

    def __init__(self, side: str, counts: tuple[Expr, Expr], spans: tuple[int, int]) -> None:
        self.order = 1 if side == "lower" else -1
        (self.lines, self.longest), (self.thickness, self.length) = counts[:: self.order], spans[:: self.order]
        pairs, width = folded(self.lines, self.longest, self.thickness, self.length, minimum)
        self.counts = (argument(pairs), argument(width))

    def unfold(self, pair: Expr, place: Expr) -> tuple[tuple[Expr, Expr], Expr]:
        """The row and column of a block of that rectangle, and whether there is one."""

        def blocks(line: Expr) -> Expr:
            reach = bounded((line + 1) * self.thickness, 0, ir.MAX_TILES * 2)
            return minimum(ceil_div(reach, self.length), self.longest)

        partner, first = self.lines - 1 - pair, place < blocks(pair)
        line, place = select(first, pair, partner), select(first, place, place - blocks(pair))
        exists = first | ((pair < partner) & (place < blocks(partner)))
        row, column = (line, minimum(place, self.longest - 1))[:: self.order]
        return (row, column), exists
