"""Repeated numpy calls on a device with memory of its own."""

import ctypes
import weakref
from collections import Counter

import numpy as np
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.core import collector
from gemmforge.driver import DriverDevice
from gemmforge.runtime import staging, work


class Card(DriverDevice):
    """An emulator that sees only what is copied to it."""

    name, arch, units, emulated = "card:0", "gfx942", 4, True

    def __init__(self):
        self.chip, self.counts = registry.device("emulator:gfx942"), Counter()

    def load(self, module):
        return self.chip.load(module)

    def launch(self, handle, launch, stream=0):
        self.chip.launch(handle, launch)

    def allocate(self, size):
        self.counts["allocations"] += 1
        return self.chip.allocate(size)

    def release(self, address):
        self.chip.free(address)

    def copy_in(self, target, source, size):
        ctypes.memmove(target, source, size)

    copy_out = copy_in


@pytest.fixture
def card(monkeypatch):
    card, plan = Card(), work.plan
    monkeypatch.setattr(registry, "device", lambda name: card)
    monkeypatch.setattr(work, "plan", lambda *given, **more: card.counts.update(["plans"]) or plan(*given, **more))
    yield card
    if block := staging._blocks.pop(card, None):
        card.release(block.address)


def draw(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.integers(-3, 4, shape).astype(np.float16) for shape in shapes]


def test_a_repeated_call_plans_and_allocates_nothing(card):
    for seed in range(3):
        for m in (9, 16):  # the second outgrows the first's memory, so that its launches have to move
            a, b, c, out = draw(seed, (m, 40), (40, 24), (m, 24), (m, 24))
            assert gemmforge.matmul(a, b, c=c, alpha=2, out=out) is out
            np.testing.assert_array_equal(out, 2 * a @ b + c)
    assert card.counts == {"plans": 2, "allocations": 2}


def test_calls_that_only_look_alike(card):
    a, b, c = draw(0, (9, 40), (40, 24), (9, 24))
    first = gemmforge.matmul(a, b, c=c, alpha=2)
    np.testing.assert_array_equal(gemmforge.matmul(a, b, c=c, alpha=3), 3 * a @ b + c)
    np.testing.assert_array_equal(gemmforge.matmul(-a, b, c=c, alpha=2), c - 2 * a @ b)
    np.testing.assert_array_equal(gemmforge.matmul(a, b, c=c, alpha=2, out=c.copy()), first)
    frozen = c.copy()
    frozen.flags.writeable = False
    with pytest.raises(gemmforge.RequestError, match="read-only"):
        gemmforge.matmul(a, b, c=c, alpha=2, out=frozen)
    np.testing.assert_array_equal(gemmforge.matmul(a, b, c=c, alpha=2, out=c), first)


@pytest.mark.parametrize("listed", [False, True])
def test_a_result_is_freed_with_no_collection(card, listed):
    a, b = draw(0, (9, 80), (40, 24))
    operands = ([a[:, :40]] * 2, [b] * 2) if listed else (a[:, :40], b)
    gemmforge.matmul(*operands)
    with collector.paused():
        results = gemmforge.matmul(*operands) if listed else [gemmforge.matmul(*operands)]
        kept = [weakref.ref(each if each.base is None else each.base) for each in results]
        del results
        assert kept and all(each() is None for each in kept)
