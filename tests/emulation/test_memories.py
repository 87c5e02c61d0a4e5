import doctest
import mmap

import numpy as np
import pytest

from gemmforge.emulation import Access, GlobalMemory, SharedMemory, inflight, memory
from gemmforge.errors import CheckFailed


@pytest.mark.parametrize("module", [inflight, memory])
def test_examples(module):
    assert doctest.testmod(module).failed == 0


def aligned(size):
    return np.frombuffer(mmap.mmap(-1, size), np.uint8)


def test_reads_stay_in_the_blocks_that_hold_an_operand():
    rows = aligned(1024).reshape(4, 256)[:, 2:70]
    rows[:] = 7
    guarded = GlobalMemory()
    start = guarded.map(rows, "A")
    assert guarded.gather(np.array([start - 2, start + 256]), 4).tolist() == [[255, 255, 7, 7], [7] * 4]
    assert (guarded.gather(np.array([start + 122]), 4) == 255).all()
    for stray in (start - 3, start + 123, start + 200, 0, -8, 2**63 - 2, -(2**63)):
        with pytest.raises(CheckFailed, match=r"read of 4 bytes .* of A"):
            guarded.gather(np.array([start, stray]), 4)


def test_writes_stay_in_the_result():
    matrix, operand = np.zeros((3, 8), np.uint16), np.zeros(4, np.uint16)
    guarded = GlobalMemory()
    guarded.map(matrix[::-1, :3], "D", writable=True)
    start = matrix.ctypes.data
    guarded.scatter(np.array([start, start + 34]), np.array([[1, 2], [3, 4]], np.uint16))
    for stray in (start + 4, guarded.map(operand, "A")):
        with pytest.raises(CheckFailed, match="outside the result"):
            guarded.scatter(np.array([stray]), np.ones(1, np.uint32))
    assert matrix[:, :4].tolist() == [[1, 2, 0, 0], [0, 0, 0, 0], [0, 3, 4, 0]]


def test_allocations_are_poisoned():
    guarded = GlobalMemory()
    assert np.isnan(guarded.gather(np.array([guarded.allocate(8, "workspace")]), 8).view(np.float32)).all()


def by(agent, seen=(0, 0), group=0):
    return Access(np.array([group]), np.array([agent]), 1, np.array([seen]))


def test_shared_memory_needs_ordering_between_agents():
    shared, at, word = SharedMemory(2, 64, 2), np.array([[16]]), np.array([[5]], np.uint32)
    shared.write(by(0), at, word)
    assert shared.read(by(0), at, 4).view(np.uint32) == 5
    assert (shared.read(by(1), at + 4, 2) == 255).all()
    assert (shared.read(by(1, group=1), at, 4) == 255).all()
    with pytest.raises(CheckFailed, match=r"wave 1 reads byte 18 .* write by wave 0"):
        shared.read(by(1), at + 2, 4)
    assert shared.read(by(1, (1, 0)), at, 4).view(np.uint32) == 5
    with pytest.raises(CheckFailed, match=r"wave 0 overwrites .* read by wave 1"):
        shared.write(by(0), at, word)
    shared.write(by(0, (1, 1)), at, word)
    with pytest.raises(CheckFailed, match="beyond 64 bytes"):
        shared.read(by(0), at + 46, 4)


def test_waves_in_one_call_race_too():
    both = Access(np.array([0, 0]), np.array([0, 1]), 1, np.zeros((2, 2), int))
    offsets, words = np.zeros((2, 1), int), np.ones((2, 1), np.uint32)
    SharedMemory(1, 64, 2).write(both, offsets, words, np.array([[True], [False]]))
    with pytest.raises(CheckFailed, match="race"):
        SharedMemory(1, 64, 2).write(both, offsets, words)
