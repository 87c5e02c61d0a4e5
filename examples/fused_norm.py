"""A linear layer and its RMS normalization in one kernel: the rows never leave the registers unnormalized.

python examples/fused_norm.py emulator:gfx950
"""

import argparse
import math
from collections import defaultdict

import ml_dtypes
import numpy as np

import gemmforge.math
from gemmforge import registry
from gemmforge.core import lanes, tiling
from gemmforge.core.formula import choose, integer
from gemmforge.core.layout import COLUMN, ROW
from gemmforge.core.problem import N
from gemmforge.core.types import F32
from gemmforge.fusion import fuse

EPSILON = 1e-6


def normalize(state, tile, results):
    """Divides each row by the root of its mean square. One tile has to hold the whole row."""
    rows, columns = results.shape
    state.require(columns >= N)
    spread = tiling.accumulator_layout(state.atom, state.strategy)
    sharers = math.prod(d.size for name in ("lane", "wave") for d in spread.digits(name) if d.axis == COLUMN)
    scratch = state.scratch(rows * sharers * F32.size)

    def write(layout, values):
        body, thread = state.fork(), lanes.thread(layout.size("thread"))

        # A row is shared by the threads that differ in these bits: near ones shuffle, far ones meet in scratch memory.
        bits, below = [], 1
        for digit in layout.digits("thread"):
            bits += [below << bit for bit in range(digit.size.bit_length() - 1)] * (digit.axis == COLUMN)
            below *= digit.size
        near, far = [bit for bit in bits if bit <= lanes.MAX_MASK], [bit for bit in bits if bit > lanes.MAX_MASK]
        own = sum(thread // bit % 2 * (1 << place) for place, bit in enumerate(far))
        leading = sum(thread // bit % 2 for bit in near) < 1

        held = defaultdict(list)
        for register, value in enumerate(values):
            position = layout.coordinates(thread=thread, register=register)
            held[position[ROW]].append((position[COLUMN], value))
        for row, elements in held.items():
            total = sum(choose("lt", integer(column), integer(N), value * value, 0.0) for column, value in elements)
            for bit in near:
                total = lanes.let(body, total)
                total += lanes.exchange(body, total, bit)
            lanes.put(body, F32, scratch + (row * (1 << len(far)) + own) * F32.size, [total], leading, "scratch")
        body.emit(lanes.Meet())
        for row, elements in held.items():
            parts = lanes.fetch(body, F32, scratch + row * (F32.size << len(far)), 1, 1 << len(far), "scratch")
            factor = lanes.let(body, gemmforge.math.rsqrt(sum(parts) / integer(N) + EPSILON))
            body.emit(*(lanes.Let(value, value * factor) for _, value in elements))
        body.emit(lanes.Meet())  # before the next tile writes there
        return body.block

    state.emit(lanes.Elements(results, write))


def main(device):
    kernel = fuse(registry.device(device).arch, normalize, out_dtype="f32", strategy="tile=64x128x32")
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in ((150, 72), (100, 72)))
    result = kernel(x, weight.T, device=device)
    product = x.astype(float) @ weight.T.astype(float)
    expected = product / np.sqrt((product**2).mean(axis=1, keepdims=True) + EPSILON)
    np.testing.assert_allclose(result, expected, atol=1e-5)
    print(f"{device}: the largest error is {abs(result - expected).max():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", nargs="?", default="emulator:gfx950")
    main(parser.parse_args().device)
