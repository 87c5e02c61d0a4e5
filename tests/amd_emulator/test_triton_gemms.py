"""Triton's kernels use what clang's do not: buffers, loads into LDS, transposing reads and the tensor data mover."""

import struct

import ml_dtypes
import numpy as np
import pytest

from gemmforge.emulation import GlobalMemory
from gemmforge_amd_common.checks import check
from gemmforge_amd_common.emulator import launch

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")

TYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "i8": np.int8, "fp32": np.float32, "i32": np.int32}


@triton.jit
def pointers(a, b, d, m, n, k, TILE: tl.constexpr, WHOLE_K: tl.constexpr):
    rows = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])[:, None]
    columns = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])[None, :]
    total = tl.zeros((TILE[0], TILE[1]), tl.int32 if d.dtype.element_ty == tl.int32 else tl.float32)
    for first in range(0, k, TILE[2]):
        depths = first + tl.arange(0, TILE[2])
        x = tl.load(a + rows * k + depths[None, :], (rows < m) & (depths[None, :] < k), None if WHOLE_K else 0)
        y = tl.load(b + depths[:, None] * n + columns, (columns < n) & (depths[:, None] < k), None if WHOLE_K else 0)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(d + rows * n + columns, total.to(d.dtype.element_ty), (rows < m) & (columns < n))


@triton.jit
def tensors(a, b, d, m, n, k, TILE: tl.constexpr, WHOLE_K: tl.constexpr):
    row, column = tl.program_id(0) * TILE[0], tl.program_id(1) * TILE[1]
    a_tiles = tl.make_tensor_descriptor(a, (m, k), (k, 1), (TILE[0], TILE[2]))
    b_tiles = tl.make_tensor_descriptor(b, (k, n), (n, 1), (TILE[2], TILE[1]))
    total = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for first in range(0, k, TILE[2]):
        total = tl.dot(a_tiles.load([row, first]), b_tiles.load([first, column]), total)
    rows, columns = row + tl.arange(0, TILE[0])[:, None], column + tl.arange(0, TILE[1])[None, :]
    tl.store(d + rows * n + columns, total.to(d.dtype.element_ty), (rows < m) & (columns < n))


def compiled(function, arch, kind, result, tile, whole_k=False):
    signature = {"a": f"*{kind}", "b": f"*{kind}", "d": f"*{result}", "m": "i32", "n": "i32", "k": "i32"}
    hints = {(n,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (n < 3) for n in range(6)}
    constants = {"TILE": tile, "WHOLE_K": whole_k}
    source = triton.compiler.ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants, hints)
    target = triton.backends.compiler.GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    return triton.compile(source, target, {"num_warps": 4, "num_stages": 2, "matrix_instr_nonkdim": 16})


def multiply(kernel, arch, kind, result, tile, shape, **options):
    random, (m, n, k) = np.random.default_rng(0), shape
    a, b = (random.integers(-2, 3, size).astype(TYPES[kind]) for size in ((m, k), (k, n)))
    d, memory = np.zeros((m, n), TYPES[result]), GlobalMemory()
    arguments = struct.pack(
        "3Q3i2Q", memory.map(a, "A"), memory.map(b, "B"), memory.map(d, "D", writable=True), *shape, 0, 0
    )
    arguments += b"\xff" * 256  # the runtime's hidden ones
    grid, block = (-(-m // tile[0]), -(-n // tile[1]), 1), (4 * kernel.metadata.warp_size, 1, 1)
    assembly, lds = kernel.asm["amdgcn"], kernel.metadata.shared
    statistics = launch(assembly, arch, kernel.name, grid, block, arguments, memory, dynamic_lds=lds, **options)
    np.testing.assert_array_equal(d, (a.astype(np.float32) @ b.astype(np.float32)).astype(d.dtype))
    return statistics


@pytest.mark.parametrize(
    ("function", "arch", "kind", "result", "tile", "uses"),
    [
        (pointers, "gfx950", "bf16", "bf16", (128, 128, 64), [" lds", "ds_read_b64_tr_b16", "v_cvt_pk_bf16_f32"]),
        (pointers, "gfx950", "i8", "i32", (64, 64, 64), ["ds_read_b64_tr_b8"]),
        (pointers, "gfx942", "bf16", "bf16", (64, 64, 32), ["buffer_load"]),
        (pointers, "gfx90a", "fp16", "fp16", (64, 64, 32), ["v_mfma"]),
        (pointers, "gfx1100", "fp16", "fp16", (64, 64, 32), ["buffer_load"]),
        (pointers, "gfx1201", "bf16", "bf16", (64, 64, 32), ["buffer_load"]),
        (pointers, "gfx1250", "bf16", "bf16", (64, 64, 32), ["ds_load_tr16_b128", "async_to_lds"]),
        (pointers, "gfx1201", "fp32", "fp32", (64, 64, 16), ["v_dual_fmac_f32"]),
        (pointers, "gfx1250", "i8", "i32", (64, 64, 64), ["ds_load_tr8_b64", "async_to_lds"]),
        (tensors, "gfx1250", "bf16", "fp32", (256, 256, 32), ["tensor_load_to_lds", "s_set_vgpr_msb"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_product_is_exact_with_no_finding(function, arch, kind, result, tile, uses):
    whole_k = "async_to_lds" in uses  # to write zeros there, Triton stores beyond LDS, which is a finding here
    kernel = compiled(function, arch, kind, result, tile, whole_k)
    assert [each for each in uses if each not in kernel.asm["amdgcn"]] == []
    multiply(kernel, arch, kind, result, tile, (tile[0] + 16, tile[1] - 16, 4 * tile[2] - 16 * (not whole_k)))
    assert [each for each in check(kernel.asm["amdgcn"], arch) if "scheduling mode" not in each] == []
