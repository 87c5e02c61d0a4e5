"""Kernels from a compiler that is not ours run rightly and with no finding, so the layouts are not just our belief."""

import re

import ml_dtypes
import numpy as np
import pytest

from gemmforge.core.kernel import Module
from gemmforge.core.launch import Argument, BoundLaunch, Launch, TensorMap
from gemmforge_nvidia_hopper.emulator import EmulatedHopper

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")

TYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "i32": np.int32, "i8": np.int8}
TYPES |= {"fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}


@triton.jit
def gemm(a, b, d, k, across, TILE: tl.constexpr, LAYOUT: tl.constexpr, NEGATED: tl.constexpr):
    row = tl.program_id(0) // across * TILE[0]
    column = tl.program_id(0) % across * TILE[1]
    total = tl.zeros((TILE[0], TILE[1]), tl.int32 if d.dtype == tl.int32 else tl.float32)
    for depth in range(0, k, TILE[2]):
        x = a.load([row, depth]) if LAYOUT[0] else a.load([depth, row]).T
        y = b.load([depth, column]) if LAYOUT[1] else b.load([column, depth]).T
        if NEGATED:  # takes A through ldmatrix and registers
            if x.dtype.primitive_bitwidth < y.dtype.primitive_bitwidth:  # and through conversions and pairs of halves
                x = x.to(y.dtype) * -0.5
                x += x
            elif x.dtype == tl.int8:
                x = -x
            elif x.dtype.is_fp8():
                x = (x.to(tl.int8, bitcast=True) ^ -0x80).to(x.dtype, bitcast=True)
            else:
                x = (x.to(tl.int16, bitcast=True) ^ -0x8000).to(x.dtype, bitcast=True)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    d.store([row, column], total.to(d.dtype))


def aligned(values, dtype):
    store = np.zeros(values.size + 16, dtype)
    array = store[-store.ctypes.data % 16 // store.itemsize :][: values.size].reshape(values.shape)
    array[:] = values
    return array


@pytest.mark.parametrize(
    ("kind", "layout", "tile", "warps", "negated"),
    [
        ("bf16", "rc", (128, 128, 64), 8, False),
        ("fp16", "cr", (64, 128, 64), 4, False),
        ("bf16", "rr", (64, 32, 32), 4, False),
        ("fp16", "rr", (64, 16, 16), 4, False),
        ("bf16", "cc", (128, 64, 16), 4, False),
        ("bf16", "rc", (64, 64, 32), 4, True),
        ("fp16", "cr", (128, 32, 64), 8, True),
        ("fp8e4nv,fp8e5,bf16", "rc", (64, 64, 128), 4, False),
        ("fp8e5,fp8e4nv,bf16", "rc", (64, 32, 64), 4, True),
        ("i8,i8,i32", "rc", (64, 32, 64), 4, False),
        ("i8,i8,i32", "rc", (64, 32, 128), 4, True),
        ("fp8e4nv,fp16,fp16", "rc", (64, 16, 64), 4, True),
    ],
)
def test_triton_gemm(kind, layout, tile, warps, negated):
    kinds = (kind.split(",") * 3)[:3]
    m, n, k = 136, 152, 272
    random = np.random.default_rng(0)
    a, b = random.integers(-2, 3, (m, k)), random.integers(-2, 3, (k, n))
    stored = [a if layout[0] == "r" else a.T, b if layout[1] == "r" else b.T, np.zeros((m, n))]
    arrays = [aligned(each, TYPES[own]) for each, own in zip(stored, kinds, strict=True)]
    blocks = [(tile[0], tile[2]), (tile[2], tile[1]), tile[:2]]
    blocks = [block if order == "r" else block[::-1] for block, order in zip(blocks, layout + "r", strict=True)]
    signature = {name: f"tensordesc<{own}{list(block)}>" for name, own, block in zip("abd", kinds, blocks, strict=True)}
    constants = {"TILE": tile, "LAYOUT": tuple(order == "r" for order in layout), "NEGATED": negated}
    signature |= {"k": "i32", "across": "i32"} | dict.fromkeys(constants, "constexpr")
    compiled = triton.compile(
        triton.compiler.ASTSource(gemm, signature, constants),
        target=triton.backends.compiler.GPUTarget("cuda", 90, 32),
        options={"num_warps": warps, "num_stages": 3},
    )
    assert "wgmma.mma_async" in compiled.asm["ptx"]
    assert bool(re.search(r"wgmma.mma_async[^}]*}, {", compiled.asm["ptx"])) == negated

    device, arguments, across = EmulatedHopper(), [], -(-n // tile[1])
    for array, meta in zip(arrays, compiled.metadata.tensordesc_meta, strict=True):
        address = device.upload(array, writable=array is arrays[2])
        box, swizzle = tuple(meta["block_size"][::-1]), (0, 32, 64, 128)[meta["swizzle"]]
        arguments += [
            ("tensor_maps", (TensorMap(array.itemsize, address, array.shape[::-1], array.strides[:1], box, swizzle),))
        ]
        arguments += [*(("i32", extent) for extent in array.shape), ("i64", array.shape[1]), ("i64", 1)]
    arguments += [("i32", k), ("i32", across), ("pointer", 0), ("pointer", 0)]
    declared = tuple(Argument("", kind, "") for kind, _ in arguments)
    launch = Launch("gemm", None, 32 * warps, declared, compiled.metadata.shared)
    bound = BoundLaunch(launch, -(-m // tile[0]) * across, tuple(value for _, value in arguments))
    device.launch(device.load(Module(compiled.asm["ptx"], b"", {}, (".ptx", ".cubin"))), bound)
    device.download(address, arrays[2])

    np.testing.assert_array_equal(arrays[2], ((-a if negated else a) @ b).astype(np.float32).astype(arrays[2].dtype))
