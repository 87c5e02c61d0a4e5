"""What users can rely on across types: result types, exact conversion, scales, and clear refusals."""

import json

import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge import cli, registry
from gemmforge.core import types
from gemmforge.core.support import support
from gemmforge.runtime import options

CDNA3, CDNA4 = "emulator:gfx942", "emulator:gfx950"
RANDOM = np.random.default_rng(0)


def small(shape, dtype):
    dtype = types.dtype(dtype)
    values = RANDOM.integers(0 if dtype.name[0] == "u" else -7, 8, (2, *shape))
    return (values[0] + 1j * values[1] if dtype.complex else values[0].astype(np.float32)).astype(dtype.numpy)


def wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def every_code(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype.numpy)


@pytest.mark.parametrize(
    ("inputs", "result", "sums"),
    [
        ("f64", "f64", "f64"),
        ("tf32", "f32", "f32"),
        ("f16", "f16", "f32"),
        ("e4m3,e5m2", "bf16", "f32"),
        ("i8,u8", "i32", "i32"),
        ("u4", "i32", "i32"),
        ("u4,bf16", "bf16", "f32"),
        ("complex64", "c64", "c64"),
        ("c64,f64", "c128", "c128"),
    ],
)
def test_default_types(inputs, result, sums):
    problem = options.problem(inputs)
    assert (problem.d.name, problem.accumulate.name) == (result, sums)


@pytest.mark.parametrize("narrow", [each for each in types.TYPES if each.bits <= 8], ids=str)
def test_a_type_holds_every_value_of_those_that_it_claims(narrow):
    values = wide(every_code(narrow)[: 1 << narrow.bits])
    for other in (each for each in types.TYPES if each.holds(narrow)):
        np.testing.assert_array_equal(wide(values.astype(np.float32).astype(other.numpy)), values)


@pytest.mark.parametrize("device", [CDNA3, CDNA4])
@pytest.mark.parametrize("dtype", [types.E4M3, types.E4M3FNUZ, types.E5M2, types.E5M2FNUZ], ids=str)
def test_every_code_of_each_fp8_flavour_keeps_its_value(device, dtype):
    codes = every_code(dtype)[:, None]
    d = gemmforge.matmul(codes, np.ones((1, 1), dtype.numpy), out_dtype="f32", device=device)
    np.testing.assert_array_equal(d, codes.astype(np.float32))


@pytest.mark.parametrize(
    ("a", "b", "ran"),
    [("bf16", "f16", "f32"), ("bf16", "u4", "bf16"), ("i4", "i8", "i8"), ("c64", "f32", "c64"), ("i4", "i4", "i4")],
)
def test_a_pair_that_the_chip_lacks_is_converted_exactly(a, b, ran):
    a, b = small((2, 5, 7), a), small((2, 7, 3), b)
    strategy = gemmforge.kernel_for(a, b, device=CDNA4).strategy
    assert registry.target("gfx950").atom(strategy.atom).types[0].name == ran
    np.testing.assert_array_equal(wide(gemmforge.matmul(a, b, device=CDNA4)), wide(a) @ wide(b))


@pytest.mark.parametrize(("left", "right"), [((7,), (7, 3)), ((4, 7), (7,)), ((3, 4, 1), (1, 2)), ((4, 0), (0, 2))])
def test_4_bit_vectors_batches_and_empty_sums(left, right):
    a, b = small(left, "u4"), small(right, "u4")
    np.testing.assert_array_equal(gemmforge.matmul(a, b, device=CDNA4), wide(a) @ wide(b))


def test_tf32_runs_only_when_named():
    a, one = np.full((1, 1), 1 + 2.0**-20, np.float32), np.ones((1, 1), np.float32)
    assert gemmforge.matmul(a, one, device=CDNA3) == a
    assert gemmforge.matmul(a, one, dtype="tf32", device=CDNA3) == one
    assert gemmforge.matmul(a, one, dtype="tf32", device=CDNA4) == a  # which has no tf32


def test_the_sums_type_is_the_named_one():
    a, b = np.array([[2048, 1, 1]], np.float16), np.ones((3, 1), np.float16)
    assert gemmforge.matmul(a, b, device=CDNA4) == 2050
    assert gemmforge.matmul(a, b, accumulate="f16", device=CDNA4) == 2048
    a, b = np.array([[2.0**40, 1, 1, 1, 1, 1, -(2.0**40)]], np.float32), np.ones((7, 1), np.float32)
    assert gemmforge.matmul(a, b, accumulate="f64", device=CDNA4) == 5


def test_integers_never_pass_through_floats():
    a, c = np.full((1, 2049), 127, np.int8), np.array([[2**30 + 1]], np.int32)
    d = gemmforge.matmul(a, -a.T, c=c, alpha=3, beta=-1, device=CDNA4)
    assert (d.dtype, int(d[0, 0])) == (np.int32, -3 * 2049 * 127 * 127 - 2**30 - 1)


def test_conjugation_and_complex_scales_through_a_saved_kernel(tmp_path):
    a, b, c = small((5, 7), "c64"), small((7, 3), "c64"), small((5, 3), "c64")
    manifest = gemmforge.generate("gfx942", dtype="c64", conjugate="b", shape=(5, 3, 7)).save(tmp_path)
    d = gemmforge.load(manifest)(a, b, c=c, alpha=2 - 1j, beta=1j, device=CDNA3)
    np.testing.assert_array_equal(d, (2 - 1j) * (a @ b.conj()) + 1j * c)
    with pytest.raises(gemmforge.RequestError, match="conjugate is fixed"):
        gemmforge.load(manifest)(a, b, conjugate="a", device=CDNA3)


def test_torch_conjugates_in_the_kernel_and_has_complex_gradients():
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(small(shape, "c64")).requires_grad_() for shape in ((5, 7), (5, 3)))
    weights = torch.from_numpy(small((7, 3), "c64"))
    got, wanted = gemmforge.matmul(a.mH, b, alpha=2j, device=CDNA4), 2j * (a.mH @ b)
    assert torch.equal(got, wanted)
    assert all(map(torch.equal, *(torch.autograd.grad(each, (a, b), weights) for each in (got, wanted))))
    assert torch.equal(gemmforge.matmul(a.mT, b, conjugate="b", device=CDNA4), a.mT @ b.conj())


@pytest.mark.parametrize(
    ("dtype", "keywords", "message"),
    [
        ("i8", {"alpha": 0.5}, "alpha=0.5 is not an i32"),
        ("i8", {"accumulate": "f32"}, "not summed in f32"),
        ("i8", {"dtype": "bf16"}, "never multiplied as floats"),
        ("i8", {"c": np.ones((2, 2), np.float32)}, "does not convert exactly to i32"),
        ("f32", {"dtype": "bf16"}, "does not convert exactly to bf16"),
        ("f32", {"accumulate": "f16"}, "summing in f16"),
        ("f32", {"alpha": np.complex64(1j)}, "real numbers"),
        ("f32", {"out_dtype": "i32"}, "cannot be stored as i32"),
        ("c64", {"out_dtype": "f32"}, "cannot be stored as f32"),
        ("c64", {"conjugate": "c"}, "conjugate is a, b or ab"),
        ("i32", {}, "cannot multiply i32"),
    ],
)
def test_what_would_lose_bits_is_refused(dtype, keywords, message):
    a = small((2, 2), dtype)
    with pytest.raises(gemmforge.RequestError, match=message):
        gemmforge.matmul(a, a, device=CDNA4, **keywords)


def test_support_tells_native_types_from_converted_ones():
    cdna3, cdna4 = (support(registry.backend(name)) for name in ("gfx942", "gfx950"))
    assert [cdna3[name] for name in ("e4m3fnuz", "e4m3", "e5m2", "u8")] == ["matrix", "e4m3fnuz", "bf16", "vector"]
    assert [cdna3[name] for name in ("mxfp4", "mxfp8", "u4")] == ["bf16", "bf16", "i8"]
    assert [cdna4[name] for name in ("mxfp4", "e4m3fnuz")] == ["matrix", "bf16"]


def test_generate_converts_no_wide_type_and_says_what_would_work():
    with pytest.raises(gemmforge.Refusal, match="convert exactly to f32,f32"):
        gemmforge.generate("gfx942", dtype="bf16,f16")
    with pytest.raises(gemmforge.RequestError, match="packed along k"):
        gemmforge.generate("gfx942", dtype="i4", layout="rrr")


def test_prepare_covers_converted_operands(monkeypatch):
    b = small((24, 16), "e5m2")
    gemmforge.prepare(b, 2, device=CDNA3)
    monkeypatch.setattr(gemmforge.runtime.dispatch, "_build_best", None)
    a = np.ones((2, 24), ml_dtypes.float8_e5m2)
    np.testing.assert_array_equal(wide(gemmforge.matmul(a, b, device=CDNA3)), wide(a) @ wide(b))


def test_the_table_of_atoms(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["archs", "--atoms", "--json"])
    rows = {(row["arch"], row["name"]): row for row in json.loads(capsys.readouterr().out)["atoms"]}
    row = rows["gfx942", "v_mfma_f32_16x16x32_fp8_bf8"]
    assert (row["a"], row["b"], row["flops_per_clock"]) == ("e4m3fnuz", "e5m2fnuz", 4096)
    assert all(row["evidence"] for row in rows.values())
