"""A library from a mixed log: what it serves and names, and its C dispatcher on the stand-in HIP runtime."""

import ctypes
import itertools
import json
import runpy
from ctypes import byref, c_double, c_int64
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge.library.cover import WORST, cover

HERE = Path(__file__).parent
HOSTILE = '*/ #error "%s" ${x} <b>.log'
LOG = """\
hipblaslt-bench -m 24 -n 40 -k 64 -r bf16_r --d_type f32_r --transA T --bias_vector --activation_type */gelu
hipblaslt-bench -m 4096 -n 4096 -k 64 -r bf16_r --d_type f32_r --transA T --bias_vector
hipblaslt-bench -m 64 -n 64 -k 64 --a_type f4_r --b_type f4_r --scaleA 3
hipblaslt-bench -m 64 -n 64 -k 64 -r f8_fnuz_r --d_type bf16_r
hipblaslt-bench -m sixty
"""


class Call(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("m", "n", "k", "kind", "a", "lda", "b", "ldb", "c", "ldc", "d", "ldd", "bias")),
        *((name, c_double) for name in ("alpha", "beta", "alpha_imag", "beta_imag")),
        *((name, c_int64) for name in ("workspace", "workspace_bytes")),
    )


@pytest.fixture(scope="module")
def report(tmp_path_factory, succeed):
    folder = tmp_path_factory.mktemp("library")
    (log := folder / HOSTILE.replace("/", "")).write_text(LOG)
    command = ["generate", "--arch", "mi355x", "--from", log, "-o", folder / "out", "--name", "mine", "--json"]
    return json.loads(succeed("gemmforge", *command))


def test_every_line_is_served_or_named(report):
    assert [each["line"] for each in report["problems"]] == [1, 2]
    named = {key: {x["line"]: x["cause"] for x in report[key]} for key in ("partly_served", "unserved", "unread")}
    assert [list(each) for each in named.values()] == [[1], [3, 4], [5]]
    assert "gelu" in named["partly_served"][1]
    assert "mxfp4" in named["unserved"][3] and "cannot multiply e4m3fnuz" in named["unserved"][4]


def test_no_text_of_the_user_reaches_the_code(report):
    for part in ("header", "launcher", "cmake"):
        text = Path(report["library"][part]).read_text()
        assert "#error" not in text and "gelu" not in text


def test_each_kernel_is_right_for_any_call(report):
    a, b = np.ones((3, 5), ml_dtypes.bfloat16), np.ones((5, 7), ml_dtypes.bfloat16)
    kernel = gemmforge.load(report["kernels"][0]["manifest"])
    assert (kernel(a, b, bias=np.ones(7, np.float32), device="emulator:gfx950") == 6).all()


def test_the_dispatcher(report, tmp_path, succeed):
    sources = [report["library"]["launcher"], HERE.parent / "hip" / "standin.c"]
    succeed("cc", "-std=c11", "-shared", "-fPIC", "-I", HERE / "stand_ins", *sources, "-o", tmp_path / "mine.so")
    runtime = runpy.run_path(HERE.parent / "hip" / "standin.py")["Runtime"](tmp_path / "mine.so", ["gfx950"])
    runtime.sources = {Path(x["binary"]).read_bytes(): Path(x["assembly"]).read_text() for x in report["kernels"]}
    library, handle, draw = runtime.library, (c_int64 * 256)(), np.random.default_rng(0)
    library.mine_kernel_name.restype = ctypes.c_char_p
    assert library.mine_load(handle) == 0

    def dense(m, n, k, **others):
        addresses = dict.fromkeys((*"abcd", "bias"), 256)
        return Call(m, n, k, **{"kind": 1, "lda": k, "ldb": k, "ldc": m, "ldd": m, "alpha": 2} | addresses | others)

    def kernel(call):
        return (library.mine_kernel_name(handle, byref(call)) or b"").decode()

    small, large = (each["kernel"] for each in report["problems"])
    assert [kernel(dense(24, 40, 64)), kernel(dense(4096, 4096, 64))] == [small, large] and small != large
    assert kernel(dense(32, 48, 128)) == small != kernel(dense(9000, 9000, 9000))
    assert not any(kernel(dense(8, 8, 8, **wrong)) for wrong in ({"kind": 0}, {"kind": 2}, {"bias": 0}, {"ldd": 7}))

    def on_device(shape, dtype):
        pointer = ctypes.c_void_p()
        library.hipMalloc(byref(pointer), c_int64(max(4 * int(np.prod(shape)), 4)))
        array = runtime.blocks[pointer.value][1].view(dtype)[: np.prod(shape)].reshape(shape)
        array[...] = draw.integers(-3, 4, shape)
        return array, pointer.value

    for m, n, k in [(24, 40, 64), (19, 5, 33), (6, 5, 0)]:  # as BLAS states it: TN, and a bias for each row
        shapes = {"a": (m, k), "b": (2, n, k), "c": (2, n, m), "d": (2, n, m), "bias": (m,)}
        held = {x: on_device(shape, ml_dtypes.bfloat16 if x in "ab" else np.float32) for x, shape in shapes.items()}
        a, b, c, d, bias = (array for array, _ in held.values())
        call = dense(m, n, k, beta=-1, **{name: address for name, (_, address) in held.items()})
        assert library.mine_batch_launch(handle, byref(call), (c_int64 * 5)(2, 0, n * k, m * n, 0), None) == 1
        assert not runtime.queue, "a refused batch launches nothing"
        assert library.mine_batch_launch(handle, byref(call), (c_int64 * 5)(2, 0, n * k, m * n, m * n), None) == 0
        assert library.hipDeviceSynchronize() == 0, runtime.complaints
        assert (d == 2 * b.astype(float) @ a.astype(float).T - c + bias).all()
    assert library.mine_unload(handle) == 0 and not any(runtime.modules)
    assert library.mine_launch(handle, byref(call), None) == 1


def test_a_log_with_nothing_to_serve_writes_nothing(cli, tmp_path):
    (log := tmp_path / "log").write_text(LOG.splitlines()[2])
    status, _, errors = cli("generate", "--arch", "gfx950", "--from", log, "-o", tmp_path / "out")
    assert status == 2 and "line 1" in errors and not (tmp_path / "out").exists()


def test_call_counts_decide_who_gets_a_kernel():
    seconds = np.array([[1.0, 1.3], [1.3, 1.0]])
    assert [cover(seconds, np.array(counts), 0.03) for counts in ([99, 1], [1, 99], [1, 1])] == [[0], [1], [0, 1]]


@pytest.mark.parametrize(("seed", "tolerance"), list(itertools.product(range(5), (0, 0.03, 10))))
def test_a_cover_keeps_its_bounds(seed, tolerance):
    draw = np.random.default_rng(seed)
    seconds = np.where(draw.random((60, 25)) < 0.3, np.inf, draw.lognormal(0, 0.4, (60, 25))).astype(np.float32)
    weights = draw.integers(0, 1000, 60)
    reached, best = seconds[:, cover(seconds, weights, tolerance)].min(axis=1), seconds.min(axis=1)
    assert weights @ reached <= (1.00001 + tolerance) * (weights @ best) and (reached <= 1.00001 * WORST * best).all()
