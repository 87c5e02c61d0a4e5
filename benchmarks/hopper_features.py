"""Batches, groups and fused epilogues on an H100, in bf16, each beside its peer and the speed-up that is aimed at.

    python benchmarks/hopper_features.py [batches] [groups] [epilogues] [--fresh SEED] [--strategy WISHES]

Timing and checking are those of `gemmforge bench`. With --fresh, each size is scaled by a random factor first.
"""

import functools
import math
import random
from collections.abc import Callable

import attrs
import torch
import typer
from torch.nn import functional

import gemmforge
from gemmforge.bench import timing

ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
# count, (m, n, k), B's layout, aim
BATCHES = [(384, (197, 197, 64), "c", 2), (384, (197, 64, 197), "r", 2), (20000, (24, 24, 24), "r", 2)]
BATCHES += [(128, (512, 512, 128), "c", 1)]
GROUPS = [(8, (8192, 14336, 4096)), (64, (512, 2816, 2048)), (128, (32768, 1536, 2048))]
EPILOGUES = [(8192, 3072, 1024), (16384, 4096, 1024), (4096, 4096, 4096)]


@attrs.frozen(slots=False, eq=False)
class Work(timing.Inputs):
    expected: Callable = torch.matmul

    @classmethod
    def of(cls, shapes, order, expected=torch.matmul):
        """The shapes of A, B and the result. Every product has a variance of 1."""
        a, b, out = shapes
        b = b if order == "r" else (*b[:-2], b[-1], b[-2])
        count = min(max(2, math.ceil(timing.cache_bytes("cuda") / (math.prod(a) + math.prod(b)))), 64)
        sets = [(normal(a) / math.sqrt(a[-1]), normal(b), normal(out)) for _ in range(count)]
        return cls([(x, y if order == "r" else y.mT, z) for x, y, z in sets], 4 * count, expected=expected)

    @functools.cached_property
    def _reference(self):
        wanted = self.expected(*(each.float() for each in self.sets[-1][:2]))
        return wanted, (wanted.abs() + 2) * torch.finfo(torch.bfloat16).eps


def normal(shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def batches(resized, matmul, _):
    for count, shape, order, aim in BATCHES:
        m, n, k = resized(shape)
        work = Work.of([(count, m, k), (count, k, n), (count, m, n)], order)
        yield f"{count} of {m}x{n}x{k}", aim, work, lambda a, b, out: torch.bmm(a, b, out=out), matmul


def groups(resized, _, wishes):
    def case(count, m, n, k):
        ends = [*sorted(random.Random(count).choices(range(m), k=count - 1)), m]
        offsets = torch.tensor(ends, dtype=torch.int32, device="cuda")

        def expected(a, b):
            return torch.cat([rows @ each for rows, each in zip(a.tensor_split(ends[:-1]), b, strict=True)])

        def ours(a, b, out):
            gemmforge.grouped_matmul(a, b, offsets, out=out, **wishes)

        work = Work.of([(m, k), (count, k, n), (m, n)], "c", expected)
        return f"{count} groups, {m}x{n}x{k}", 1.15, work, lambda a, b, _: torch._grouped_mm(a, b, offsets), ours

    return (case(count, *resized(shape)) for count, shape in GROUPS)


def epilogues(resized, matmul, _):
    """The peer is our own plain kernel."""

    def gated(a, b):
        gate, up = (a @ b).chunk(2, dim=1)
        return functional.silu(gate) * up

    def activated(name, bias, a, b):
        return ACTIVATIONS[name](a @ b + bias)

    for m, n, k in map(resized, EPILOGUES):
        plain, bias = Work.of([(m, k), (k, n), (m, n)], "c"), normal((n,))
        peer = timing.Contender(lambda a, b, out: gemmforge.matmul(a, b, out=out), plain)
        for name in ACTIVATIONS:
            work = attrs.evolve(plain, expected=functools.partial(activated, name, bias))
            yield f"bias, {name} {m}x{n}x{k}", 0.95, work, peer, functools.partial(matmul, bias=bias, activation=name)
        work = Work.of([(m, k), (k, n), (m, n // 2)], "c", gated)
        yield f"gated silu {m}x{n}x{k}", 0.95, work, peer, functools.partial(matmul, gate="halves", activation="silu")


def main(kinds: list[str] = typer.Argument(None), fresh: int | None = None, strategy: str = ""):  # noqa: B008
    chance, wishes = random.Random(fresh), {"strategy": strategy} if strategy else {}

    def resized(shape):
        return [x if fresh is None or x < 64 else int(x * chance.uniform(0.6, 1.6)) // 64 * 64 + x % 64 for x in shape]

    def matmul(a, b, out, **keywords):
        gemmforge.matmul(a, b, out=out, **keywords, **wishes)

    for kind in (each for each in (batches, groups, epilogues) if not kinds or each.__name__ in kinds):
        ratios = []
        for name, aim, work, peer, ours in kind(resized, matmul, wishes):
            theirs, own = timing.measure({"peer": peer, "ours": ours}, work).values()
            ratios.append(theirs.microseconds / own.microseconds)
            times = f"{own.microseconds:.1f} µs, peer {theirs.microseconds:.1f}: {ratios[-1]:.2f}× (aim {aim})"
            print(f"{name}: {times} {own.fault or theirs.fault}")
            timing.settle()
        print(f"{kind.__name__}: geometric mean {math.prod(ratios) ** (1 / len(ratios)):.2f}×")


if __name__ == "__main__":
    typer.run(main)
