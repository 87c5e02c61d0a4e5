"""What logs ask for beside a product, through a library's C interface, against each vendor's own definition."""

import json

import ml_dtypes
import numpy as np
import pytest

from gemmforge.workloads import operations
from gemmforge.workloads.operations import Operation

E4M3, BF16, POWERS = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, (0.5, 1, 2)
M, N, K = 19, 10, 160


@pytest.fixture
def library(tmp_path, cli, linked):
    def build(text, *options, name="log"):
        (tmp_path / name).write_text(text)
        arguments = ["--from", tmp_path / name, "-o", tmp_path, "--tolerance", 1000, "--workers", 1, "--json", *options]
        status, output, errors = cli("generate", "--arch", "gfx950", *arguments)
        report = json.loads(output or "null")
        assert status == 0 and not report["unserved"] and not report["unread"], errors
        built = linked(report)
        built.report = report
        return built

    return build


def call(**fields):
    return {"kind": 1, "m": M, "n": N, "k": K, "alpha": 1} | fields


def wide(*arrays):
    return [each.astype(np.float64) for each in arrays]


def test_hipblaslt_with_scales_a_bias_an_activation_and_a_batch(library):
    built = library(
        "hipblaslt-bench -m 2048 -n 2048 -k 2048 --transA T -r f8_r --d_type f32_r --c_type bf16_r --beta 1 --scaleA 2 "
        "--scaleB 1 --scaleD --bias_vector --activation_type relu --batch_count 2"
    )
    assert list(built.report["kinds"]) == ["E4M3_F32_RCC_BIAS_M_C_BF16_A_ROW_B_TENSOR_RELU_MUL_F32_SCALAR_BATCH"]
    a, b, c = built.array((M, K), E4M3), built.array((2, N, K), E4M3), built.array((2, N, M), BF16)
    d, bias = built.array((2, N, M), np.float32), built.array((M,), np.float32)
    a_scale, b_scale, x0 = (
        built.array(*each) for each in [((2, M), "f4", POWERS), ((1,), "f4", [4]), ((1,), "f4", [3])]
    )
    given = call(a=a, lda=K, b=b, ldb=K, c=c, ldc=M, d=d, ldd=M, bias=bias, a_scale=a_scale, b_scale=b_scale, x0=x0)
    given |= {"beta": 2, "batch0": 2, "a_scale_stride0": 4 * M, "b_stride0": N * K, "c_stride0": 2 * M * N}
    assert built.launch(given) == 1 and not built.runtime.launches, "the results would overlap"
    assert built.launch(given | {"d_stride0": 4 * M * N}) == 0
    a, b, c = wide(a, b, c)
    assert (d == 3 * np.maximum(4 * b @ a.T * a_scale[:, None] + 2 * c + bias, 0)).all()


@pytest.mark.full
def test_aiter_with_scales_by_block(library):
    built = library("M,N,K,outdtype\n4096,4096,4096,torch.float32", name="a8w8_blockscale_untuned_gemm.csv")
    a, b, d = built.array((M, K), E4M3), built.array((130, K), E4M3), built.array((M, 130), np.float32)
    a_scale, b_scale = built.array((M, 2), np.float32, POWERS), built.array((2, 2), np.float32, POWERS)
    given = call(
        n=130, a=a, lda=K, b=b, ldb=K, d=d, ldd=130, a_scale=a_scale, lda_scale=2, b_scale=b_scale, ldb_scale=2
    )
    assert built.launch(given | {"b_scale": 0}) == 1 and built.launch(given) == 0
    a, b = wide(a, b)
    assert (d == a * a_scale.repeat(128, 1)[:, :K] @ (b * np.kron(b_scale, np.ones((128, 128)))[:130, :K]).T).all()


@pytest.mark.full
def test_onednn_with_4_bit_weights_and_post_ops(library):
    built = library(
        "--dt=f16:u4:f32 --wtag=any --attr-scales=wei:per_ocic:f16:32x1 --attr-zero-points=wei:per_ocic:u8:32x1 "
        "--attr-post-ops=relu:0.5+mul:f32:per_dim_0+add:bf16:per_tensor 4096x4096:4096x4096"
    )
    assert "packed along k, as in rcr" in built.report["partly_served"][0]["cause"]
    a, b, d = built.array((M, K), np.float16), built.array((N, K // 2), np.uint8, range(256)), built.array((M, N), "f4")
    scale, zero = built.array((K // 32, N), np.float16, POWERS), built.array((K // 32, N), np.uint8, range(16))
    x0, x1 = built.array((M,), np.float32), built.array((M, N), BF16)
    given = call(a=a, lda=K, b=b, ldb=K, d=d, ldd=N, b_scale=scale, ldb_scale=N, b_zero=zero, ldb_zero=N)
    assert built.launch(given | {"x0": x0, "x1": x1, "ldx1": N}) == 0
    a, codes, scale, zero, x1 = wide(a, np.stack([b & 15, b >> 4], -1).reshape(N, K).T, scale, zero, x1)
    product = a @ ((codes - zero.repeat(32, 0)) * scale.repeat(32, 0))
    assert (d == np.where(product < 0, product / 2, product) * x0[:, None] + x1).all()


@pytest.mark.full
def test_onednn_with_integers_and_a_broadcast_batch(library):
    built = library(
        "--dt=u8:s8:u8 --bia-dt=f32 --attr-scales=src:common:1+wei:per_oc+dst:common:1 "
        "--attr-zero-points=src:common:1+dst:common:1 2x3x1024x1024:2x1x1024x1024"
    )
    a, b = built.array((2, 3, M, K), np.uint8, range(6)), built.array((2, 1, K, N), np.int8)
    d, bias, b_scale = (
        built.array((2, 3, M, N), np.uint8, [0]),
        built.array((N,), "f4"),
        built.array((N,), "f4", POWERS),
    )
    scalars = {"a_scale": ("f4", [0.5]), "d_scale": ("f4", [2]), "a_zero": ("i4", [2]), "d_zero": ("i4", [100])}
    given = call(a=a, lda=K, b=b, ldb=N, d=d, ldd=N, bias=bias, b_scale=b_scale, batch0=2, batch1=3, b_stride0=K * N)
    given |= {f"{x}_stride{i}": y.strides[i] for x, y in (("a", a), ("d", d)) for i in (0, 1)}
    assert built.launch(given | {name: built.array((1,), *each) for name, each in scalars.items()}) == 0
    a, b = wide(a, b)
    assert (d == np.clip(np.rint(((a - 2) / 2 @ b * b_scale + bias) / 2 + 100), 0, 255)).all()


@pytest.mark.full
def test_rocblas_with_arrays_of_pointers_beside_a_plain_kind(library):
    line = "rocblas-bench -r s -m 2048 -n 2048 -k 2048 --transposeA T -f "
    built = library(f"{line}gemm_batched --batch_count 2\n{line}gemm")
    held = {
        x: [built.array(shape, np.float32) for _ in range(2)]
        for x, shape in zip("abd", [(M, K), (N, K), (N, M)], strict=True)
    }
    tables = {name: built.array((2,), np.int64) for name in held}
    for name, table in tables.items():
        table[:] = [built.address(each) for each in held[name]]
    given = call(lda=K, ldb=K, ldd=M, batch0=2, **tables)
    assert built.launch(given | {"kind": 2}) == 1, "a plain kind would multiply the tables"
    assert built.launch(given) == 0
    assert all((d == b @ a.T).all() for a, b, d in zip(*held.values(), strict=True))


X = np.array([-30, -2.5, -0.25, 0.5, 3, 40])


@pytest.mark.parametrize(
    ("name", "numbers", "wanted"),
    [
        ("elu", (0.5,), np.where(X < 0, 0.5 * np.expm1(X), X)),
        ("swish", (2,), X / (1 + np.exp(-2 * X))),
        ("soft_relu", (-2,), np.log1p(np.exp(-2 * X)) / -2),
        ("mish", (), X * np.tanh(np.log1p(np.exp(X)))),
        ("hardswish", (0.25, 0.5), X * np.clip(X / 4 + 0.5, 0, 1)),
        ("round", (), [-30, -2, 0, 0, 3, 40]),
    ],
)
def test_operations(name, numbers, wanted):
    np.testing.assert_allclose(operations.chain([Operation(name, numbers)])(X), wanted, atol=1e-9)


def test_a_float_bias_is_not_truncated_into_an_integer_result(cli, tmp_path):
    (log := tmp_path / "log").write_text("--dt=u8:s8:s32 --bia-dt=f32 8x8:8x8")
    status, _, errors = cli("generate", "--arch", "gfx950", "--from", log, "-o", tmp_path)
    assert status == 2 and "line 1" in errors and "is not served: a result of i32 is computed in integers" in errors
