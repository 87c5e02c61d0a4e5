"""The scaled matrix instructions, as clang and Triton use them, with a different scale in every block."""

import itertools
import struct

import ml_dtypes
import numpy as np
import pytest

from gemmforge.emulation import GlobalMemory
from gemmforge.errors import CheckFailed
from gemmforge_amd_common.checks import check
from gemmforge_amd_common.emulator import launch

FORMATS = {"e4m3": "8_e4m3fn", "e5m2": "8_e5m2", "e2m3": "6_e2m3fn", "e3m2": "6_e3m2fn", "e2m1": "4_e2m1fn"}
PAIRS = [("e2m1", "e2m1"), ("e4m3", "e2m1"), ("e2m3", "e5m2"), ("e2m1", "e3m2")]

# Each lane gathers its words as the guides and Composable Kernel say: runs of 16 8-bit codes, or of 32 narrower ones.
ONE_PRODUCT = """
typedef VECTOR(int, {words}) Factor; typedef VECTOR(float, {sums}) Sums;
static Factor {name}_factor(global const int *codes, int bits, int lane) {{
  int run = bits == 8 ? 4 : bits, groups = {lanes} / 16;
  Factor x = 0;
#pragma unroll
  for (int w = 0; w < 4 * bits / groups; w++)
    x[w] = codes[lane % 16 * 4 * bits + (w / run * groups + lane / 16) * run + w % run];
  return x;
}}
kernel void {name}(global const int *a, global const uint *sa, global const int *b, global const uint *sb,
                   global float *d) {{
  int lane = __builtin_amdgcn_workitem_id_x(), i = lane % 16, group = lane / 16;
  Factor x = {name}_factor(a, {a_bits}, lane), y = {name}_factor(b, {b_bits}, lane);
  Sums c = 0;
  c = {call};
  for (int r = 0; r < {sums}; r++) d[(group * {sums} + r) * 16 + i] = 2 * c[r];
}}
"""
CALLS = {  # the unused bytes and lanes hold NaN
    "gfx950": "__builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(x, y, c, {0}, {1}, "
    "1, sa[i] >> 8 * group << 8 | 0xFFFF00FF, 2, sb[i] >> 8 * group << 16 | 0xFF00FFFF)",
    "gfx1250": "__builtin_amdgcn_wmma_scale_f32_16x16x128_f8f6f4({0}, x, {1}, y, 0, c, "
    "1, 0, group ? sa[i] : -1, 0, 0, group ? -1 : sb[i], 0, 0)",
}


def operand(rows, k, kind, random):
    """Values, their packed codes, and their scales."""
    dtype, bits = getattr(ml_dtypes, f"float{FORMATS[kind]}"), int(FORMATS[kind][0])
    codes = random.choice([-3, -1.5, -0.5, 0, 1, 2, 6], (rows, k)).astype(dtype)
    scales = random.integers(125, 130, (rows, k // 32), np.uint8)
    stream = np.unpackbits(codes.view(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    packed = np.packbits(stream.reshape(rows, -1), axis=-1, bitorder="little")
    return codes.astype(float) * 2.0 ** (scales.repeat(32, axis=1) - 127.0), packed, scales


def multiply(assembly, arch, name, kinds, shape, threads, **options):
    random, memory, d = np.random.default_rng(0), GlobalMemory(), np.zeros(shape[:2], np.float32)
    (a, *a_parts), (b, *b_parts) = (operand(shape[i], shape[2], kinds[i], random) for i in (0, 1))
    pointers = [memory.map(part, "an operand") for part in a_parts + b_parts] + [memory.map(d, "D", writable=True)]
    arguments = struct.pack("5Qi2Q", *pointers, shape[2], 0, 0) + b"\xff" * 256
    launch(assembly, arch, name, (1, 1, 1), (threads, 1, 1), arguments, memory, **options)
    return d, a @ b.T


@pytest.mark.parametrize("arch", CALLS)
def test_clang_products_are_exact_with_no_finding(clang, arch):
    lanes = 64 if arch == "gfx950" else 32
    sizes = {"lanes": lanes, "words": 512 // lanes, "sums": 256 // lanes}
    kernels = [
        ONE_PRODUCT.format(
            name=f"{a}_{b}",
            a_bits=FORMATS[a][0],
            b_bits=FORMATS[b][0],
            call=CALLS[arch].format(*map(list(FORMATS).index, (a, b))),
            **sizes,
        )
        for a, b in PAIRS
    ]
    assembly = clang("".join(kernels), arch)
    assert check(assembly, arch) == []
    for a, b in PAIRS:
        d, product = multiply(assembly, arch, f"{a}_{b}", (a, b), (16, 16, 128), lanes)
        np.testing.assert_array_equal(d, 2 * product)


@pytest.mark.parametrize(("kind", "name", "words"), [("e2m1", "fp4", 1), ("e4m3", "fp8", 2), ("e5m2", "bf8", 2)])
def test_clang_conversions_of_eight_need_one_scale_in_every_place(clang, kind, name, words):
    head = f"typedef VECTOR(__bf16, 8) Eight; typedef {'VECTOR(uint, 2)' if words > 1 else 'uint'} Codes;"
    head += "kernel void k(global Codes *a, global uint *sa, global Eight *d)"
    store = f"d[lane] = __builtin_amdgcn_cvt_scale_pk8_bf16_{name}(x, s, 0);"
    # LLVM 22 lets the result overlap a source that is dead, which the guide forbids.
    store = f'Codes x = a[lane]; uint s = sa[lane]; {store} __asm volatile("" :: "v"(x), "v"(s) : "memory");'
    assembly = clang(f"{head} {{ int lane = __builtin_amdgcn_workitem_id_x(); {store} }}", "gfx1250")
    values, codes, scales = (np.tile(each, (2, 1)) for each in operand(16, 32, kind, np.random.default_rng(0)))

    def converted(scale_words):
        memory, d = GlobalMemory(), np.zeros((32, 8), ml_dtypes.bfloat16)
        inputs = codes[:, : 4 * words].copy(), scale_words
        pointers = *(memory.map(each, "an operand") for each in inputs), memory.map(d, "D", writable=True)
        launch(assembly, "gfx1250", "k", (1, 1, 1), (32, 1, 1), struct.pack("3Q", *pointers), memory)
        return d.astype(float)

    np.testing.assert_array_equal(converted(scales.repeat(4, axis=1)), values[:, :8])
    with pytest.raises(CheckFailed, match="not established"):
        converted(scales.astype(np.uint32))


@pytest.mark.parametrize(("kind", "name", "pairs"), [("e2m1", "fp4", 4), ("e4m3", "fp8", 2), ("e5m2", "bf8", 2)])
def test_clang_scaled_conversions_pick_each_pair(clang, kind, name, pairs):
    convert = f"__builtin_amdgcn_cvt_scalef32_pk_bf16_{name}(a[lane], __builtin_bit_cast(float, sa[lane] << 23), {{0}})"
    stores = "".join(f"d[lane * {pairs} + {pair}] = {convert.format(pair)};" for pair in range(pairs))
    head = "typedef VECTOR(__bf16, 2) Pair; kernel void k(global uint *a, global uint *sa, global Pair *d)"
    assembly = clang(f"{head} {{ int lane = __builtin_amdgcn_workitem_id_x(); {stores} }}", "gfx950")
    values, codes, scales = operand(64, 32, kind, np.random.default_rng(0))
    memory, d = GlobalMemory(), np.zeros((64, 2 * pairs), ml_dtypes.bfloat16)
    inputs = codes[:, :4].copy(), scales.astype(np.uint32)
    pointers = *(memory.map(each, "an operand") for each in inputs), memory.map(d, "D", writable=True)
    launch(assembly, "gfx950", "k", (1, 1, 1), (64, 1, 1), struct.pack("3Q", *pointers), memory)
    np.testing.assert_array_equal(d.astype(float), values[:, : 2 * pairs])
    assert check(assembly, "gfx950") == []


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize(("arch", "kinds"), list(itertools.product(CALLS, [*PAIRS[:2], ("e5m2", "e4m3")])))
def test_triton_products_are_exact(arch, kinds):
    triton = pytest.importorskip("triton")
    tl = triton.language

    @triton.jit
    def scaled(a, sa, b, sb, d, k, A: tl.constexpr, B: tl.constexpr, PER_BYTE: tl.constexpr):
        rows, total = tl.arange(0, 64)[:, None], tl.zeros((64, 64), tl.float32)
        for first in range(0, k, 256):
            x = tl.load(a + (rows * k + first) // PER_BYTE[0] + tl.arange(0, 256 // PER_BYTE[0])[None, :])
            y = tl.load(b + (rows * k + first) // PER_BYTE[1] + tl.arange(0, 256 // PER_BYTE[1])[None, :])
            blocks = rows * (k // 32) + first // 32 + tl.arange(0, 8)[None, :]
            total = tl.dot_scaled(x, tl.load(sa + blocks), A, y.T, tl.load(sb + blocks), B, total)
        tl.store(d + rows * 64 + tl.arange(0, 64)[None, :], total)

    constants = {"A": kinds[0], "B": kinds[1], "PER_BYTE": tuple(8 // int(FORMATS[kind][0]) for kind in kinds)}
    signature = dict.fromkeys(("a", "sa", "b", "sb"), "*u8") | {"d": "*fp32", "k": "i32"}
    hints = {(n,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (n < 5) for n in range(6)}
    source = triton.compiler.ASTSource(scaled, signature | dict.fromkeys(constants, "constexpr"), constants, hints)
    target = triton.backends.compiler.GPUTarget("hip", arch, 64 if arch == "gfx950" else 32)
    kernel = triton.compile(source, target, {"num_warps": 4, "num_stages": 1, "matrix_instr_nonkdim": 16})
    assembly, threads = kernel.asm["amdgcn"], 4 * target.warp_size
    assert "_scale_f32_16x16x128_f8f6f4" in assembly
    d, product = multiply(
        assembly, arch, kernel.name, kinds, (64, 64, 512), threads, dynamic_lds=kernel.metadata.shared
    )
    np.testing.assert_array_equal(d, product)
    # On gfx1250 Triton's newer LLVM pads these WMMAs less than LLVM 22, whose larger counts the checker keeps.
    known = ("scheduling mode", "a matrix") if arch == "gfx1250" else ()
    assert [each for each in check(assembly, arch) if not any(text in each for text in known)] == []
