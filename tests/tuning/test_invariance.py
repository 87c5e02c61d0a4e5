"""`batch_invariant`, on random floats whose sums are kept in f32, so that any other order shows."""

import attrs
import numpy as np
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.core.problem import ALIGNED, NARROW_PITCH, NOTHING, UNALIGNED, Shape
from gemmforge.core.types import BF16
from gemmforge.runtime import dispatch, invariance, options, winners

M, N = 70, 24


def placed(values, start=0, pitch=None):
    """A copy that starts this many elements past 16 bytes."""
    pitch = pitch or values.shape[1]
    room = np.zeros(len(values) * pitch + 16, values.dtype)
    room = room[-room.ctypes.data % 16 // room.itemsize + start :][: len(values) * pitch]
    view = room.reshape(-1, pitch)[:, : values.shape[1]]
    view[...] = values
    return view


@pytest.mark.parametrize(("arch", "k"), [("gfx950", 200), ("xe2", 139), ("sm90", 587)])
def test_a_rows_bits_are_its_own(arch, k):
    random = np.random.default_rng(0)
    # An emulator has the host's BLAS add one instruction's products, which rounds by a row's place in the tile. So each
    # 32 columns share a scale and have few bits: an instruction's own sum is exact, and every sum of two is rounded.
    scales = np.exp2(random.integers(-7, 8, k // 32 + 1)).repeat(32)[:k]
    a, b = (placed((np.round(16 * random.standard_normal((x, k))) * scales).astype(BF16.numpy)) for x in (M, N))

    def bits(rows, **keywords):
        keywords = {"batch_invariant": True, "out_dtype": "f32", "alpha": 0.3} | keywords
        return gemmforge.matmul(rows, b.T, device=f"emulator:{arch}", **keywords).view(np.uint32)

    whole = bits(a)
    assert np.allclose(whole.view(np.float32), 0.3 * a.astype(float) @ b.T.astype(float), rtol=1e-3, atol=1e3)
    calls = {
        "one row": (a[5], 5),
        "a slice": (a[3:20], slice(3, 20)),
        "shifted": (placed(a[:9], 1, k + 1), slice(9)),
        "column-major": (np.asfortranarray(a[:9]), slice(9)),
        "far apart": (placed(a[:2], 0, NARROW_PITCH), slice(2)),
    }
    for name, (rows, where) in calls.items():
        assert np.array_equal(bits(rows), whole[where]), name
    other = "split=2" if arch == "sm90" else "remainders=general"
    assert not np.array_equal(bits(a[:9], strategy=other), whole[:9]), "these values show a change of order"


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "xe-hpg", "sm90"])
def test_every_size_and_chip_gets_the_same_order(arch):
    backend = registry.backend(arch)
    problem = attrs.evolve(options.problem("bf16"), batch_invariant=True)
    orders, tiles = set(), set()
    for m, facts, units in [(1, ALIGNED, 2), (16, UNALIGNED, 300), (1 << 14, ALIGNED, 100), (9, NOTHING, 100)]:
        found = invariance.rank(
            backend, attrs.evolve(problem, shape=Shape(m, 512, 16385)), facts, {}, units, dispatch.entry_kernel
        )
        tiles.add(next(iter(found)).strategy.tile)
        orders |= {(x.atom, x.swap, x.tile[2], x.remainders[2], x.split, x.stream, x.teams) for x, _ in found}
        assert not any(edge.startswith("interleave") for x, _ in found for edge in x.edges[:2])
    assert len(orders) == 1 < len(tiles)


def test_neither_a_winner_nor_a_wish_breaks_it(file):
    a = placed(np.ones((16, 1024), BF16.numpy))

    def strategy(**keywords):
        return gemmforge.kernel_for(a, a.T, device="emulator:sm90", **keywords).strategy

    split = str(strategy(strategy="split=2"))
    winners.append(file, winners.line(options.problem("bf16", shape="16x16x1024"), "sm90", 132, split, {}))
    assert (strategy().split, strategy(batch_invariant=True).split) == (2, 1)
    with pytest.raises(gemmforge.RequestError, match="sums depend on m"):
        strategy(batch_invariant=True, strategy="split=0")
