"""What `hopper.py` times: each kind of product with its operands, its peer, its reference and its shapes."""

import functools
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch.nn import functional

import gemmforge
from gemmforge import Quantized
from gemmforge.bench import shapes

FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16, "tf32": torch.float32, "f32": torch.float32}
FLOATS["f64"] = torch.float64
ACTIVATIONS = {"relu": functional.relu, "gelu": functional.gelu, "silu": functional.silu}
ACTIVATIONS["gelu_tanh"] = functools.partial(functional.gelu, approximate="tanh")
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


class Case(NamedTuple):
    kind: str  # a key of KINDS
    shape: tuple[int, int, int]
    layout: str = "rcr"
    count: int = 1  # of a batch's matrices, or of groups
    label: str = ""  # of the class that it counts in, if that is not its kind
    strategies: tuple[str, ...] = ()  # wishes, each timed beside the default

    def __str__(self):
        return f"{self.kind} {f'{self.count} of ' * (self.count > 1)}{'x'.join(map(str, self.shape))} {self.layout}"


class Work(NamedTuple):
    draw: Callable  # gives a, b and out
    peer: Callable  # of a, b and out; it may return another result
    keywords: Mapping = {}
    expected: Callable = torch.matmul  # of the values of a and b
    rival: "Work | None" = None  # the peer's own operands and result, if it does other work


class Maker(NamedTuple):
    """Tensors that are left unfilled serve to plan and compile, and keep the GPU free."""

    place: str
    filled: bool

    def normal(self, *shape, order="r", dtype=torch.bfloat16, spread=1.0):
        if order == "c":
            return self.normal(*shape[:-2], shape[-1], shape[-2], dtype=dtype, spread=spread).mT
        if dtype.itemsize == 1 and self.filled:
            return self.normal(*shape, spread=spread).to(dtype)
        tensor = torch.empty(shape, dtype=dtype, device=self.place)
        return tensor.normal_(std=spread) if self.filled else tensor

    def whole(self, *shape, low=0, high=256):
        tensor = torch.empty(shape, dtype=torch.uint8, device=self.place)
        return tensor.random_(low, high) if self.filled else tensor

    def operands(self, case, dtype=torch.bfloat16, stacks=((), (), ()), pairs=1, out=None):
        """Every element of the product has a variance of 1."""
        (m, n, k), (a, b, d) = case.shape, case.layout
        return (
            self.normal(*stacks[0], m, k, order=a, dtype=dtype, spread=k**-0.25),
            self.normal(*stacks[1], k, n, order=b, dtype=dtype, spread=k**-0.25),
            self.normal(*stacks[2], m, n // pairs, order=d, dtype=out or dtype),
        )


def values(operand, dtype):
    """Worked out in torch, apart from gemmforge."""
    if not isinstance(operand, Quantized):
        return operand.to(dtype)

    def spread(array):
        array = torch.exp2(array.to(dtype) - 127) if array is operand.scale and array.itemsize == 1 else array
        for axis, side in zip((-2, -1), operand.block, strict=True):
            array = array.repeat_interleave(side, axis) if side > 1 else array
        return array[..., : codes.shape[-2], : codes.shape[-1]].to(dtype)

    codes = operand.data
    if operand.dtype.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    if operand.dtype.name == "e2m1":
        codes = torch.tensor(E2M1 + [-each for each in E2M1], device=codes.device)[codes.int()]
    if operand.dtype.name == "i4":
        codes = (codes ^ 8).view(torch.int8) - 8
    found = codes.to(dtype) - (0 if operand.zero_point is None else spread(operand.zero_point))
    found *= spread(operand.scale)
    found = found if operand.order is None else found[..., operand.order.argsort()]
    return found.mT if operand.transposed else found


def mm(a, b, out):
    return torch.mm(a, b, out=out)


def plain(case, make, name="bf16"):
    torch.backends.cuda.matmul.allow_tf32 = name == "tf32"
    return Work(lambda: make.operands(case, FLOATS[name]), mm, {"dtype": name} if name == "tf32" else {})


def batch(case, make):
    return Work(lambda: make.operands(case, stacks=[(case.count,)] * 3), lambda a, b, out: torch.bmm(a, b, out=out))


def broadcast(case, make):
    """Four heads of queries share each head of keys."""
    stacks = (case.count // 4, 4), (case.count // 4, 1), (case.count // 4, 4)
    return Work(lambda: make.operands(case, stacks=stacks), lambda a, b, out: torch.matmul(a, b, out=out))


def groups(case, make, routed=False):
    chance, m = random.Random(case.count), case.shape[0]
    ends = [*sorted(chance.choices(range(m), k=case.count - 1)), m]
    offsets, order = (torch.tensor(x, dtype=torch.int32).to(make.place) for x in (ends, chance.sample(range(m), m)))

    def expected(a, b):
        parts = (a[order] if routed else a).tensor_split(ends[:-1])
        return torch.cat([rows @ each for rows, each in zip(parts, b, strict=True)])

    def peer(a, b, _):
        return torch._grouped_mm(a[order] if routed else a, b, offsets)

    keywords = {"offsets": offsets} | ({"gather": order} if routed else {})
    return Work(lambda: make.operands(case, stacks=((), (case.count,), ())), peer, keywords, expected)


def triangle(case, make):
    """The peer computes both halves."""
    whole = plain(case, make)
    return Work(whole.draw, mm, {"triangle": "lower"}, lambda a, b: (a @ b).tril(), whole)


def addend(case, make):
    c = make.operands(case)[2]
    return Work(
        plain(case, make).draw, lambda a, b, out: torch.addmm(c, a, b, out=out), {"c": c}, lambda a, b: a @ b + c
    )


def unfused(a, b, out):
    return gemmforge.matmul(a, b, out=out)


def activated(case, make, name):
    """Here and in `gated`, the peer is our own plain kernel."""
    bias, whole = make.normal(case.shape[1]), plain(case, make)
    keywords = {"bias": bias, "activation": name}
    return Work(whole.draw, unfused, keywords, lambda a, b: ACTIVATIONS[name](a @ b + bias), whole)


def gated(case, make):
    def expected(a, b):
        gate, up = (a @ b).chunk(2, dim=1)
        return functional.silu(gate) * up

    keywords = {"gate": "halves", "activation": "silu"}
    return Work(lambda: make.operands(case, pairs=2), unfused, keywords, expected, plain(case, make))


def function(case, make):
    """A user's epilogue: a scale for each column, and a residual."""
    scale, residual = make.normal(case.shape[1]), make.operands(case)[2]
    return Work(
        plain(case, make).draw,
        lambda a, b, out: torch.addcmul(residual, mm(a, b, out), scale, out=out),
        {"epilogue": lambda x, scale, residual: x * scale + residual, "inputs": (scale, residual)},
        lambda a, b: (a @ b) * scale + residual,
    )


def fp8(case, make, blocks=((None, None), (None, None)), first=torch.float8_e4m3fn):
    """Both promote their sums, as `use_fast_accum` is off. DeepSeek's scales lie as torch wants them."""
    m, n, k = case.shape

    def scaled(codes, rows, block):
        extents = [-(-size // (side or size)) for size, side in zip((rows, k), block, strict=True)]
        scale = make.normal(*extents, order="c" if block == (1, 128) else "r", dtype=torch.float32)
        return Quantized(codes.dtype, codes, scale, block=block)

    def draw():
        a, b, out = make.operands(case, torch.float8_e4m3fn, out=torch.bfloat16)
        a = a if a.dtype == first else a.bfloat16().to(first)
        return scaled(a, m, blocks[0]), scaled(b.T, n, blocks[1]).T, out

    def peer(a, b, out):
        scales = (a.scale, b.scale.T) if blocks[0][0] else (a.scale[0, 0], b.scale[0, 0])
        return torch._scaled_mm(a.data, b.data.T, *scales, out_dtype=out.dtype, out=out)

    return Work(draw, peer)


def int8(case, make):
    m, n, k = case.shape

    def draw():
        a, b = (make.whole(rows, k).view(torch.int8) for rows in (m, n))
        return a, b.T, torch.empty((m, n), dtype=torch.int32, device=make.place)

    return Work(draw, lambda a, b, out: torch._int_mm(a, b, out=out))


def zero_points(case, make):
    """Activations with a scale and a zero point for each row, against weights that come with their sums."""
    m, n, k = case.shape
    scales = functools.partial(make.normal, dtype=torch.float32)

    def draw():
        a, b, zero = (make.whole(*shape).view(torch.int8) for shape in ((m, k), (n, k), (m, 1)))
        b = Quantized("i8", b, scales(n, 1), sums=b.sum(1, dtype=torch.int32))
        return Quantized("i8", a, scales(m, 1), zero), b.T, make.normal(m, n)

    def peer(a, b, out):
        exact = torch._int_mm(a.data, b.data.T).addcmul_(a.zero_point.int(), b.sums.T, value=-1)
        return torch.mul(exact * a.scale, b.scale.T, out=out)

    return Work(draw, peer)


def microscaled(case, make):
    """MXFP8 by MXFP8. torch has no such product before Blackwell, so the peer's operands are bf16."""
    m, n, k = case.shape

    def operand(rows):
        codes = make.normal(rows, k, dtype=torch.float8_e4m3fn)
        return Quantized("mxfp8", codes, make.whole(rows, k // 32, low=120, high=128))

    return Work(lambda: (operand(m), operand(n).T, make.normal(m, n)), mm, rival=plain(case, make))


def weights(case, make, name):
    """The peer is cuBLAS on bf16 weights."""
    m, n, k = case.shape

    def draw():
        if name == "u4":
            b = Quantized(name, make.whole(n, k // 2), make.normal(n, k // 128), make.whole(n, k // 128, high=16))
        elif name == "u4-awq":  # as AWQ's and GPTQ's checkpoints have their scales and zero points
            b = Quantized("u4", make.whole(n, k // 2), make.normal(k // 128, n).T, make.whole(k // 128, n, high=16).T)
        elif name == "mxfp4":
            b = Quantized(name, make.whole(n, k // 2), make.whole(n, k // 32, low=120, high=128))
        elif name == "e4m3":
            b = Quantized(name, make.normal(n, k, dtype=torch.float8_e4m3fn), make.normal(n, 1))
        else:
            b = Quantized(name, make.whole(n, k).view(torch.int8), make.normal(n, 1))
        return make.normal(m, k), b.T, make.normal(m, n)

    return Work(draw, mm, rival=plain(case, make))


def experts(case, make, name):
    """Groups with gpt-oss's weights, or with DeepSeek-V3's weights and activations. The peer's are bf16."""
    (m, n, k), count, whole = case.shape, case.count, groups(case, make)
    codes, scales = (functools.partial(make.normal, dtype=each) for each in (torch.float8_e4m3fn, torch.float32))

    def draw():
        if name == "experts-mxfp4":
            b = Quantized("mxfp4", make.whole(count, n, k // 2), make.whole(count, n, k // 32, low=120, high=128))
            return make.normal(m, k), b.T, make.normal(m, n)
        a = Quantized("e4m3", codes(m, k), scales(m, k // 128, order="c"), block=(1, 128))
        b = Quantized("e4m3", codes(count, n, k), scales(count, n // 128, k // 128), block=(128, 128))
        return a, b.T, make.normal(m, n)

    return Work(draw, whole.peer, whole.keywords, whole.expected, whole)


def sized(*sizes, **fields):
    return [Case("", each, **fields) for each in sizes]


CUBES = sized((4096, 4096, 4096), (1024, 1024, 1024), (3001, 2999, 2047))
LARGE = sized((4096, 4096, 4096), (8192, 8192, 8192), (4096, 7168, 2048), (128, 24576, 1536))
LAYERS = sized((1, 28672, 4096), (16, 28672, 4096), (16, 4096, 14336), (16, 57344, 8192), (8, 8192, 28672))
ENDS = sized((256, 1024, 1024), (4096, 4096, 4096))  # a small product and a large one
LAYER_ENDS = sized((1, 4096, 4096), (16, 28672, 4096))
FUSED_K = 1024  # from which on an activation is meant to hide behind the next tile
FUSED = sized((8192, 3072, FUSED_K), (16384, 4096, FUSED_K), (4096, 4096, 4096))
GROUPS = [((8192, 14336, 4096), 8), ((512, 2816, 2048), 64), ((32768, 1536, 2048), 128)]
GROUPS = [Case("", shape, count=count) for shape, count in GROUPS]
GPT_OSS = sized((268, 5760, 2880), (8192, 5760, 2880), count=32)
DEEPSEEK = sized((256, 4096, 7168), (8192, 4096, 7168), count=16)
BATCHES = [
    Case("", (197, 197, 64), "rcr", 384, "odd batch"),
    Case("", (197, 64, 197), "rrr", 384, "odd batch"),
    Case("", (24, 24, 24), "rrr", 20000, "odd batch"),
    Case("", (512, 512, 128), "rcr", 128, "aligned batch"),
    Case("", (1024, 128, 1024), "rrr", 64, "aligned batch"),
]
LISTED = [Case("", tuple(each.shape), each.layout, label=each.kind) for each in shapes.read(shapes.DEFAULT)]
LAYOUTS = [
    Case("", shape, a + b + d, label=label)
    for label, shape in (("aligned layouts", (3072, 3072, 3072)), ("ragged layouts", (3071, 3069, 3075)))
    for a in "rc"
    for b in "rc"
    for d in "rc"
]


class Kind(NamedTuple):
    work: Callable
    cases: list[Case]
    peer: str = ""  # none, if the work names its own
    grain: int = 64  # fresh sizes keep their remainders modulo this; with 0, m and n stay equal
    least_k: int = 0  # of a fresh shape


def variants(work, names, *fields):
    return {name: Kind(functools.partial(work, name=name), *fields) for name in names}


KINDS = {
    "bf16": Kind(plain, LISTED + LAYOUTS, "cuBLAS"),
    **variants(plain, ("f16", "tf32", "f32", "f64"), CUBES, "cuBLAS"),
    "batch": Kind(batch, BATCHES, "torch.bmm"),
    "broadcast": Kind(broadcast, sized((512, 512, 128), count=128), "torch.matmul"),
    "groups": Kind(groups, GROUPS, "torch._grouped_mm"),
    "gather": Kind(functools.partial(groups, routed=True), GROUPS[1:], "indexing, then torch._grouped_mm"),
    "triangle": Kind(triangle, CUBES[:2], "cuBLAS on both halves", 0),
    "c": Kind(addend, FUSED, "torch.addmm"),
    **variants(activated, ACTIVATIONS, FUSED, "our plain kernel", 64, FUSED_K),
    "gated": Kind(gated, FUSED, "our plain kernel", 64, FUSED_K),
    "function": Kind(function, FUSED, "torch.mm, then addcmul"),
    "fp8": Kind(fp8, LARGE, "torch._scaled_mm", 128),
    "fp8-rows": Kind(functools.partial(fp8, blocks=((1, None), (1, None))), LARGE, "torch._scaled_mm", 128),
    "fp8-blocks": Kind(functools.partial(fp8, blocks=((1, 128), (128, 128))), LARGE, "torch._scaled_mm", 512),
    "int8": Kind(int8, LARGE, "torch._int_mm", 128),
    **variants(weights, ("u4", "u4-awq", "mxfp4", "i8"), LAYERS, "cuBLAS on bf16", 128),
    **variants(experts, ["experts-mxfp4"], GPT_OSS, "torch._grouped_mm on bf16"),
    **variants(experts, ["experts-fp8"], DEEPSEEK, "torch._grouped_mm on bf16", 128),
    # cuBLAS takes e5m2 for only one of the two.
    "e5m2": Kind(functools.partial(fp8, first=torch.float8_e5m2), ENDS, "torch._scaled_mm", 128),
    "zero-points": Kind(zero_points, ENDS, "torch._int_mm, then the correction and the scales", 128),
    "mxfp8": Kind(microscaled, ENDS, "cuBLAS on bf16", 128),
    **variants(weights, ["e4m3"], LAYER_ENDS, "cuBLAS on bf16", 128),
}
# By class: the geometric mean of the speed over the peer's that is aimed at
AIMS = {"aligned": 1, "ragged": 3.8, "skinny": 1.1, "real": 1.1, "odd batch": 2, "aligned batch": 1, "groups": 1.15}
AIMS |= {"fp8": 1, "fp8-rows": 1, "fp8-blocks": 1, "int8": 1.4, "u4": 3, "u4-awq": 3, "mxfp4": 3}
AIMS |= dict.fromkeys([*ACTIVATIONS, "gated"], 1 / 1.05)


def listed(*names, kinds=KINDS):
    """The cases of these kinds or classes; all of them by default."""
    cases = [case._replace(kind=kind) for kind, each in kinds.items() for case in each.cases]
    return [case for case in cases if not names or case.kind in names or case.label in names]


def fresh(cases, seed, kinds=KINDS):
    """Each size is scaled by 0.6 to 1.6 and keeps its remainder modulo the kind's multiple. A triangle stays square."""
    chance = random.Random(seed)
    for case in cases:
        grain = kinds[case.kind].grain
        step, factors = grain or 64, [chance.uniform(0.6, 1.6) for _ in "mnk"]
        factors[1] = factors[1] if grain else factors[0]
        sizes = zip(case.shape, factors, strict=True)
        m, n, k = (x if x < step else max(round((x * f - x % step) / step), 1) * step + x % step for x, f in sizes)
        yield case._replace(shape=(m, n, max(k, kinds[case.kind].least_k)))
