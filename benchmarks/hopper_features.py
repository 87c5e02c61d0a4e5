"""Work for an H100 that is more than a matrix of floats beside one peer: ours, torch's ways to do it, and its check."""

import functools
import math
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from hopper_work import ENDS, LAYER_ENDS, Kind, fp8, int8, plain, sized, values, variants
from torch.nn import functional

import gemmforge
from gemmforge import Quantized

E4M3, LARGEST = torch.float8_e4m3fn, 448
GROUP = 128


class Feature(NamedTuple):
    draw: Callable  # gives a, b, and whatever else the calls need
    ours: Callable  # of those three
    peers: Mapping[str, Callable]  # likewise; the fastest counts
    check: Callable  # of any one's result, a and b; it raises


def near(found, wanted, share=0.0, step=0.0):
    """Within a share of each value and a step, for the codes' rounding, and within what bf16 sums may lose."""
    noise = float(wanted.square().mean().sqrt()) / 32
    torch.testing.assert_close(values(found, torch.float32), wanted, rtol=share + 2**-7, atol=step + noise)


def product(a, b):
    return values(a, torch.float32) @ values(b, torch.float32)


def largest(x, *axes):
    return torch.linalg.vector_norm(x, math.inf, axes or None, keepdim=bool(axes))


def saturated(x):
    """torch's conversion need not saturate."""
    return x.clamp_(-LARGEST, LARGEST).to(E4M3)


def as_mxfp8(x):
    """From bf16, whose exponent is an E8M0 scale. e4m3's largest exponent is 8."""
    blocks = x.unflatten(1, (-1, 32))
    exponents = ((largest(blocks, 2).view(torch.int16) >> 7) - 8).clamp_(min=1)
    codes = saturated(blocks / (exponents << 7).view(torch.bfloat16))
    return Quantized("mxfp8", codes.flatten(1), exponents.flatten(1).byte())


def as_blocks(x):
    blocks = x.unflatten(1, (-1, GROUP))
    scales = largest(blocks, 2) / LARGEST
    return Quantized("e4m3", (blocks / scales).to(E4M3).flatten(1), scales.flatten(1).float(), block=(1, GROUP))


def to_fp8(case, make, name):
    """The peer's A has the result's scale in its own, since torch 2.10 and 2.11 ignore `scale_result`."""
    scale, one = (torch.full((1,), each, device=make.place) for each in (1 / 64, 1.0))
    amax, inverse = {"amax": make.normal(1, dtype=torch.float32)} if name == "to-fp8-amax" else {}, 1 / scale

    def draw():
        a, b, _ = fp8(case, make).draw()
        return Quantized("e4m3", a.data, one), Quantized("e4m3", b.data, one).T, None

    def ours(a, b, _):
        return gemmforge.matmul(a, b, out_dtype="e4m3", out_scale=scale, **amax), amax.get("amax")

    def peer(a, b, _):
        result = torch._scaled_mm(a.data, b.data.T, inverse, one, out_dtype=torch.bfloat16 if amax else E4M3)
        reached = largest(result) * scale if amax else None
        return saturated(result) if amax else result, reached

    def check(result, a, b):
        near(result[0].float() * scale, wanted := product(a, b), 1 / 16)
        if amax:
            torch.testing.assert_close(result[1][0], largest(wanted), rtol=2**-7, atol=0)

    return Feature(draw, ours, {"torch._scaled_mm" + ", then its amax and the conversion" * bool(amax): peer}, check)


def to_mxfp8(case, make):
    """Under the OCP's scale, a block's largest value may be cut from 512 to 448."""
    return Feature(
        plain(case, make).draw,
        lambda a, b, _: gemmforge.matmul(a, b, out_dtype="mxfp8"),
        {"torch.mm, then torch's operations": lambda a, b, _: as_mxfp8(a @ b)},
        lambda result, a, b: near(result, product(a, b), 1 / 8),
    )


def to_i8(case, make):
    """Random bytes have a variance of 74², so results saturate from 2.5 deviations on."""
    step = 74**2 * case.shape[2] ** 0.5 / 50
    scale = torch.full((1,), step, device=make.place)

    def stepwise(a, b, _):
        return (torch._int_mm(a, b) / step).round_().clamp_(-128, 127).char()

    def fused(a, b, _):
        return torch.quantize_per_tensor(torch._int_mm(a, b).float(), step, 0, torch.qint8)

    def check(result, a, b):
        codes = result.int_repr() if result.is_quantized else result
        torch.testing.assert_close(codes.float(), (product(a, b) / step).clamp(-128, 127), rtol=0, atol=0.51)

    peers = {"torch._int_mm, then torch's operations": stepwise, "torch._int_mm, then quantize_per_tensor": fused}
    return Feature(
        int8(case, make).draw, lambda a, b, _: gemmforge.matmul(a, b, out_dtype="i8", out_scale=scale), peers, check
    )


def stochastic(case, make):
    """torch has no such rounding. The peer adds noise to the four bits that bf16 has beyond e4m3, and cuts them off."""
    seed = torch.full((1,), 7, dtype=torch.int32, device=make.place)

    def peer(a, b, _):
        bits = (a @ b).view(torch.int16)
        return saturated(bits.add_(torch.randint_like(bits, 16)).bitwise_and_(-16).view(torch.bfloat16))

    def check(result, a, b):
        near(result, wanted := product(a, b), 1 / 8)
        further = float((result.float() != wanted.to(E4M3).float()).float().mean())
        assert 0.2 < further < 0.3, f"{further:.0%} of the codes are not the nearest, where a quarter should be"

    return Feature(
        plain(case, make).draw,
        lambda a, b, _: gemmforge.matmul(a, b, out_dtype="e4m3", seed=seed),
        {"torch.mm, then torch's operations": peer},
        check,
    )


def sums(case, make):
    rows, columns = (torch.empty(size, dtype=torch.int32, device=make.place) for size in case.shape[:2])

    def check(result, a, b):
        for found, wanted in zip(result, (a.double() @ b.double(), a.sum(1), b.sum(0)), strict=True):
            torch.testing.assert_close(found.double(), wanted.double(), rtol=0, atol=0)

    def peer(a, b, _):
        return torch._int_mm(a, b), a.sum(1, dtype=torch.int32), b.sum(0, dtype=torch.int32)

    return Feature(
        int8(case, make).draw,
        lambda a, b, _: (gemmforge.matmul(a, b, a_sums=rows, b_sums=columns), rows, columns),
        {"torch._int_mm, and two sums": peer},
        check,
    )


def quantizing(case, make, name):
    """Of an m × k matrix."""
    m, _, k = case.shape
    arguments, peer, share = {
        "quantize-fp8": (("e4m3", (1, GROUP)), as_blocks, 1 / 16),
        "quantize-mxfp8": (("mxfp8",), as_mxfp8, 1 / 8),
    }[name]
    return Feature(
        lambda: (make.normal(m, k), None, None),
        lambda x, *_: gemmforge.quantize(x, *arguments),
        {"torch's operations": lambda x, *_: peer(x)},
        lambda result, x, _: near(result, x.float(), share),
    )


def four_bits(case, make, name):
    """Symmetric weights, or GPTQ's with activation order. torch's kernel computes (code − 8) × scale + offset."""
    m, n, k = case.shape
    order = torch.randperm(k, dtype=torch.int32).to(make.place) if name == "gptq" else None

    def draw():
        codes, scale, zero = make.whole(n, k // 2), make.normal(k // GROUP, n), make.whole(k // GROUP, n, high=16)
        if order is None:
            b, unsigned, offset = Quantized("i4", codes, scale.T), codes ^ 0x88, torch.zeros_like(scale)
        else:
            b, unsigned = Quantized("u4", codes, scale.T, zero.T, order=order), codes
            offset = (8 - zero.bfloat16()) * scale
        packed = torch._convert_weight_to_int4pack(unsigned << 4 | unsigned >> 4, 8)  # the first code is the high half
        theirs = values(b, torch.bfloat16).T, packed, GROUP, torch.stack([scale, offset], -1)
        return make.normal(m, k), b.T, theirs

    def packed(a, _, theirs):
        return torch._weight_int4pack_mm(a if order is None else a.index_select(1, order), *theirs[1:])

    return Feature(
        draw,
        lambda a, b, _: gemmforge.matmul(a, b),
        {"cuBLAS on bf16": lambda a, _, theirs: a @ theirs[0], "torch._weight_int4pack_mm": packed},
        lambda result, a, b: near(result, product(a, b)),
    )


@functools.cache
def norm_kernel():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fused_norm.py"))
    return gemmforge.fuse("sm90", example["normalize"], strategy="tile=64x128x64"), example["EPSILON"]


def fused_norm(case, make):
    """A row has to fit one tile."""
    kernel, epsilon = norm_kernel()
    return Feature(
        lambda: (*make.operands(case)[:2], None),
        lambda a, b, _: kernel(a, b),
        {"torch.mm, then rms_norm": lambda a, b, _: functional.rms_norm(a @ b, case.shape[1:2], eps=epsilon)},
        lambda result, a, b: near(result, (x := product(a, b)) / (x.square().mean(1, keepdim=True) + epsilon).sqrt()),
    )


FEATURES = {
    **variants(to_fp8, ("to-fp8", "to-fp8-amax"), ENDS, "", 128),
    "to-mxfp8": Kind(to_mxfp8, ENDS),
    "to-i8": Kind(to_i8, ENDS, grain=128),
    "stochastic": Kind(stochastic, ENDS),
    "sums": Kind(sums, ENDS, grain=128),
    **variants(quantizing, ("quantize-fp8", "quantize-mxfp8"), sized((256, 1, 1024), (8192, 1, 7168)), "", GROUP),
    **variants(four_bits, ("i4", "gptq"), LAYER_ENDS, "", 1024),  # a k that all versions of torch's kernel take
    "fuse": Kind(fused_norm, sized((2048, 128, 1024), (65536, 128, 1024)), grain=256),
}
