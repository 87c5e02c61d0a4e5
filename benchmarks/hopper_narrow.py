"""fp8, int8 and 4-bit weights on an H100, each beside its peer and the speed-up that is aimed at.

    python benchmarks/hopper_narrow.py [fp8] [blocks] [int8] [u4] [mxfp4] [--fresh SEED] [--strategy WISHES]
    python benchmarks/hopper_narrow.py --loops NVDISASM

Timing is that of `gemmforge bench`. With --fresh, each size is scaled by a random factor first. --loops needs no GPU:
it prints the planner's modelled times, and counts the machine instructions in the loop along K of its choice.
"""

import functools
import math
import random
import re
import statistics
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable

import attrs
import torch
import typer

import gemmforge
from gemmforge import registry
from gemmforge.bench import timing
from gemmforge.core import planner
from gemmforge.core.problem import ALIGNED, Problem, Shape
from gemmforge.core.scaling import MX_SCALING, Scaling
from gemmforge.core.types import BF16, E2M1, E4M3, F32, I8, I32, U4, U8

LARGE = [(4096, 4096, 4096), (8192, 8192, 8192), (4096, 7168, 2048), (128, 24576, 1536)]
LAYERS = [(1, 28672, 4096), (16, 28672, 4096), (16, 4096, 14336), (16, 57344, 8192), (8, 8192, 28672)]
BLOCKS = (Scaling((1, 128), F32, layout="c"), Scaling((128, 128), F32))
KINDS = {  # problem, shapes, aim
    "fp8": (Problem(E4M3, E4M3), LARGE, 1),
    "blocks": (Problem(E4M3, E4M3, scaling=BLOCKS), LARGE, 1),
    "int8": (Problem(I8, I8, I32, accumulate=I32), LARGE, 1.4),
    "u4": (Problem(BF16, U4, scaling=(None, Scaling((1, 128), BF16, U8))), LAYERS, 3),
    "mxfp4": (Problem(BF16, E2M1, scaling=(None, MX_SCALING)), LAYERS, 3),
}


@attrs.frozen(slots=False, eq=False)
class Work(timing.Inputs):
    """Integer results are handed round as f32, so that they can be poisoned like any other."""

    @classmethod
    def of(cls, draw: Callable, size: float):
        """`size` is the bytes that one call reads."""
        count = max(2, math.ceil(2 * timing.cache_bytes("cuda") / size))
        return cls([draw() for _ in range(count)], 4 * count)

    def error(self, result):
        """The root mean square, as a share of the product's."""
        a, b = (x.dequantize() if isinstance(x, gemmforge.Quantized) else x for x in self.sets[-1][:2])
        product = a.double() @ b.double()
        result = result.view(torch.int32) if a.dtype == torch.int8 else result
        return float((result.double() - product).norm() / product.norm())

    def fault(self, results, slack=1):
        self.errors.append(self.error(results[-1]))
        return "" if self.errors[-1] <= (self.sets[0][0].dtype != torch.int8) / 256 else "WRONG"

    @functools.cached_property
    def errors(self):
        return []


def operands(kind, m, n, k):
    def normal(*shape):
        return torch.randn(shape, device="cuda")

    def codes(*shape):
        return torch.randint(256, shape, dtype=torch.uint8, device="cuda")

    out = torch.empty((m, n), dtype=torch.float32 if kind == "int8" else torch.bfloat16, device="cuda")
    if kind == "int8":
        return codes(m, k).view(torch.int8), codes(n, k).view(torch.int8).T, out
    if kind in ("fp8", "blocks"):
        a, b = (normal(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        if kind == "blocks":
            a = gemmforge.Quantized("e4m3", a, normal(k // 128, m).T, block=(1, 128))
            b = gemmforge.Quantized("e4m3", b, normal(n // 128, k // 128), block=(128, 128))
        return a, b.T, out
    if kind == "u4":
        b = gemmforge.Quantized("u4", codes(n, k // 2), normal(n, k // 128).bfloat16(), codes(n, k // 128) % 16)
    elif kind == "mxfp4":
        b = gemmforge.Quantized("mxfp4", codes(n, k // 2), codes(n, k // 32) % 8 + 120)
    else:
        b = normal(n, k).bfloat16()
    return normal(m, k).bfloat16(), b.T, out


def peer(kind):
    """Its kind of operands, and its call. fp8 is promoted by both, as `use_fast_accum` is off."""
    one = torch.ones((), device="cuda")
    if kind == "int8":
        return kind, lambda a, b, out: torch._int_mm(a, b, out=out.view(torch.int32)).view(torch.float32)
    if kind in ("fp8", "blocks"):
        return "fp8", lambda a, b, out: torch._scaled_mm(a, b, one, one, out_dtype=out.dtype, out=out)
    return "bf16", lambda a, b, out: torch.mm(a, b, out=out)


def timed(kind, shape, wishes):
    def ours(a, b, out):
        gemmforge.matmul(a, b, out=out.view(torch.int32) if kind == "int8" else out, **wishes)

    contenders, (m, n, k) = {}, shape
    for name, (own, multiply) in {"peer": peer(kind), "ours": (kind, ours)}.items():
        contenders[name] = timing.Contender(multiply, Work.of(functools.partial(operands, own, m, n, k), n * k / 2))
    timings = timing.measure(contenders, contenders["ours"].inputs)
    for name, each in timings.items():
        errors = "".join(f", error {error:.2g}" for error in contenders[name].inputs.errors)
        print(f"{kind} {m}x{n}x{k} {name}: {each.microseconds:.1f} µs{errors} {each.fault}")
    return timings["peer"].microseconds / timings["ours"].microseconds


def main_loop(binary, nvdisasm):
    """The opcodes of the shortest loop that multiplies."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        listing = subprocess.run([nvdisasm, "-c", file.name], capture_output=True, text=True, check=True).stdout
    opcodes, labels, loops = [], {}, []
    for label, opcode, operands in re.findall(r"^(\.L\w+):|\*/\s+(?:@\S+ )?([A-Z]\w+)(.*);", listing, re.MULTILINE):
        labels[label] = len(opcodes)
        opcodes += [opcode] * bool(opcode)
        if opcode == "BRA" and (target := re.search(r"\.L\w+", operands)) and target[0] in labels:
            loops.append(opcodes[labels[target[0]] :])
    return Counter(min((each for each in loops if any("GMMA" in opcode for opcode in each)), key=len))


def modelled(kind, shape, nvdisasm):
    backend, problem = registry.backend("sm90"), attrs.evolve(KINDS[kind][0], shape=Shape(*shape))
    strategy, seconds = next(iter(planner.rank(backend, problem, ALIGNED)))
    loop = main_loop(planner.build_entry(backend, problem, ALIGNED, strategy).module.binary, nvdisasm)
    elements = strategy.tile[strategy.swap] * strategy.tile[2] / (128 * strategy.waves[strategy.swap])
    each = f", {loop.total() / elements:.2f} for each weight" * (problem.a != problem.b)
    parts = "stream" if strategy.stream else f"split={strategy.split}"
    print(f"{kind} {problem.shape}: {seconds * 1e6:.1f} µs modelled, tile {strategy.tile}, {parts}")
    print(f"    {loop.total()} instructions{each}: {dict(loop.most_common(6))}")


def main(kinds: list[str] = typer.Argument(None), fresh: int | None = None, strategy: str = "", loops: str = ""):  # noqa: B008
    chance, wishes = random.Random(fresh), {"strategy": strategy} if strategy else {}

    def resized(shape):
        return [x if fresh is None or x <= 128 else int(x * chance.uniform(0.6, 1.6)) // 128 * 128 for x in shape]

    for kind in kinds or KINDS:
        _, shapes, aim = KINDS[kind]
        ratios = []
        for shape in map(resized, shapes):
            if loops:
                modelled(kind, shape, loops)
            else:
                ratios.append(timed(kind, shape, wishes))
                timing.settle()
        if ratios:
            print(f"{kind}: geometric mean {statistics.geometric_mean(ratios):.2f}× (aim {aim})")


if __name__ == "__main__":
    typer.run(main)
