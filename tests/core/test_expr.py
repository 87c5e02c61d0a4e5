"""Simplification never changes a value, and what an expression claims about itself is true."""

import json
import operator
import random

import numpy as np
import pytest

from gemmforge.core import expr
from gemmforge.core.expr import Level, evaluate, variable
from gemmforge.core.layout import COLUMN, ROW, Layout, Swizzle, conflict_degree

LEAVES = [
    variable("lane", hi=63, level=Level.LANE),
    variable("wave", hi=3, level=Level.WAVE),
    variable("signed", lo=-40, hi=40, level=Level.WAVE),
    variable("pitch", hi=4096, divisor=8),
]
CONSTANTS = [1, 2, 3, 4, 5, 8, 16, 24, 64, 128]


def tree(rng, values, depth):
    """An expression, and its value by plain Python."""
    if depth == 0:
        leaf = rng.choice([*LEAVES, expr.wrap(rng.choice(CONSTANTS))])
        return leaf, evaluate(leaf, values)
    (x, i), (y, j), c = tree(rng, values, depth - 1), tree(rng, values, rng.randrange(depth)), rng.choice(CONSTANTS)
    choices = [
        (op, op, y, j) for op in (operator.add, operator.add, operator.sub, operator.mul, operator.lt, operator.le)
    ]
    choices += [(op, op, c, c) for op in (operator.mul, operator.floordiv, operator.mod) * 2]
    choices += [(expr.minimum, min, y, j), (expr.maximum, max, y, j), (expr.equal, operator.eq, y, j)]
    if x.lo >= 0 and y.lo >= 0:
        choices += [(op, op, y, j) for op in (operator.xor, operator.xor, operator.and_, operator.or_)]
    build, compute, y, j = rng.choice(choices)
    return build(x, y), int(compute(i, j))


def test_random_expressions():
    rng = random.Random(0)
    for _ in range(2500):
        values = {leaf.detail: rng.randrange(leaf.lo, leaf.hi + 1, leaf.divisor) for leaf in LEAVES}
        built, expected = tree(rng, values, 4)
        assert evaluate(built, values) == expected == expr.substitute(built, values).constant
        assert built.lo <= expected <= built.hi
        assert expected % (built.divisor or 1) == 0
        assert expr.from_data(json.loads(json.dumps(expr.to_data(built)))) is built


@pytest.mark.parametrize("by", [1, 2, 3, 7, 641, 65537, (1 << 31) - 1])
def test_division_by_a_run_time_value(by):
    x, divisor = variable("x", hi=(1 << 31) - 1, level=Level.WAVE), variable("by", lo=1, hi=(1 << 31) - 1)
    for value in (0, by - 1, by, x.hi // by * by - 1, x.hi // by * by, x.hi):
        assert tuple(evaluate(e, {"x": value, "by": by}) for e in (x // divisor, x % divisor)) == divmod(value, by)


def test_a_swizzled_address_splits_into_a_lane_part_and_an_offset():
    memory = Layout.of(offset=[(64, COLUMN, 1), (320, ROW, 1)], swizzle=Swizzle(64, 8, 8))
    lane = LEAVES[0]
    first, second = (memory.offset(lane % 16 + row, lane // 16 * 8) for row in (0, 288))
    assert (second - first).constant == 288 * 64
    addresses = evaluate(first, {"lane": np.arange(64)}) * 2
    assert conflict_degree(addresses, 16, 32, [range(8)]) == 1
    assert conflict_degree(np.arange(64) * 128, 16, 32, [range(8)]) == 8


def test_dealing_renumbers_one_axis():
    layout = Layout.of(lane=[(32, ROW, 1)], register=[(2, ROW, 32)]).dealt(ROW, hands=2, span=32, low=4)
    rows = [layout.coordinates(lane=lane, register=1)[ROW] for lane in (0, 3, 4, 15, 16, 20)]
    assert rows == [32, 35, 40, 59, 36, 44]
