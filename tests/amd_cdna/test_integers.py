"""Random integer expressions, selected, assembled and emulated, against their mathematical values."""

import random

import numpy as np
import pytest

from gemmforge import registry
from gemmforge.core import ir
from gemmforge.core.expr import Level, equal, evaluate, maximum, minimum, select, variable, wrap
from gemmforge.core.problem import ALIGNED, MAX_ADDRESS, Problem
from gemmforge.core.strategy import Strategy
from gemmforge.emulation import GlobalMemory
from gemmforge_amd_cdna import backend as cdna
from gemmforge_amd_common.emulator import launch
from gemmforge_amd_common.selector import Selector

THREAD = variable("thread", hi=255, level=Level.LANE)
RESULT = variable("result", hi=MAX_ADDRESS, divisor=8)
LEAVES = [
    THREAD,
    ir.WORKGROUP,
    variable("small", lo=1, hi=1000),
    variable("signed", lo=-(1 << 30), hi=1 << 30),
    variable("large", hi=1 << 40),
]
CONSTANTS = (-17, -16, 3, 64, 65, 4096, 0x12345, 0x7FFFFFFF, 0x100000001)


def expression(choose, depth):
    if not depth:
        return choose.choice([*LEAVES, THREAD, wrap(choose.choice(CONSTANTS))])
    x, y, z = (expression(choose, depth - 1) for _ in range(3))
    natural = min(x.lo, y.lo) >= 0
    power = 1 << choose.choice((1, 5, 31, 32, 35))
    made = choose.choice(
        [
            lambda: x + y,
            lambda: x - y,
            lambda: x * y,
            lambda: x // power,
            lambda: x % power,
            lambda: x // choose.choice((3, 320)) if not x.wide else x,
            lambda: x % LEAVES[2] if x.lo >= 0 and not x.wide else x,
            lambda: choose.choice((minimum, maximum))(x, y),
            lambda: select((x < y) & (y < z), z, x),
            lambda: select(equal(x, y) | (z > 100), y, z),
            lambda: (x ^ y) + (x & y) if natural else y,
        ]
    )()
    return made if max(-made.lo, made.hi) < 1 << 61 else x


@pytest.mark.parametrize("seed", range(8))
def test_expressions_keep_their_values(seed, monkeypatch):
    choose = random.Random(seed)
    values = [expression(choose, 3) for _ in range(10)]

    class Probe(Selector):
        def _operation(self, op, acquires):
            value, place = values[op], RESULT + ((ir.WORKGROUP * len(values) + op) * 256 + THREAD) * 8
            address, data = (self.integers.vector(each, 2) for each in (place, value))
            self.code.emit("global_store_dwordx2", address, data, "off")

    monkeypatch.setattr(cdna, "Selector", Probe)
    backend, strategy = registry.backend("gfx942"), Strategy((0, 0, 0), (1, 1), "")
    program = ir.Program("probe", backend.target, Problem(), ALIGNED, strategy, wrap(3), tuple(range(len(values))))
    function = backend.allocate(backend.select(program))
    module = backend.assembler.assemble([function])
    assert backend.assembler.check(module) == []

    found, memory = np.zeros((3, len(values), 256), np.int64), GlobalMemory()
    call = {leaf.detail: choose.randint(leaf.lo, leaf.hi) for leaf in LEAVES[2:]}
    call["result"] = memory.map(found, "results", writable=True)
    launch(module.assembly, "gfx942", "probe", (3, 1, 1), (256, 1, 1), function.launch.bind(call).packed(), memory)
    everyone = call | {"thread": np.arange(256, dtype=object), "workgroup": np.arange(3, dtype=object)[:, None]}
    for index, value in enumerate(values):
        assert (found[:, index] == evaluate(value, everyone)).all(), value
