"""Code that is not ours: what Intel's compiler makes of OpenCL C gives the right result and no finding."""

import attrs
import ml_dtypes
import numpy as np
import pytest
from xe_peers import Peer, call, matrix

from gemmforge.core.kernel import Module
from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.checks import check
from gemmforge_intel_xe.emulator import XeEmulator
from gemmforge_intel_xe.reader.zebin import read

ARCHS, WIDE = ("xe-hpg", "xe-hpc", "xe2"), ("xe-hpc", "xe2")
RANDOM = np.random.default_rng(5)


def opcodes(kernel):
    return {each.message.operation if each.message else each.opcode for each in kernel.instructions.values()}


@pytest.mark.parametrize("b_columns", [False, True])
@pytest.mark.parametrize("arch", WIDE)
def test_block_loads(intel, arch, b_columns):
    peer = Peer("blocks", arch, (32, 32, 32), (2, 2), b_columns)
    assert {"dpas", "load2d", "store2d", "barrier"} <= opcodes(peer.kernel)
    peer.multiply(70, 74, 102)


@pytest.mark.parametrize("b_columns", [False, True])
@pytest.mark.parametrize("arch", ARCHS)
def test_shared_memory(intel, arch, b_columns):
    peer = Peer("staged", arch, (16, 16, 16), (2, 2), b_columns, registers=128)
    assert {"dpasw" if arch == "xe-hpg" else "dpas", "fence", "barrier"} <= opcodes(peer.kernel)
    peer.multiply(37, 45, 75, odd=True)


def packed(values, bits):
    return values.astype("B") if bits == 8 else (values[:, ::2] & 15 | values[:, 1::2] << 4).astype("B")


@pytest.mark.parametrize("name", ["i8_i8", "u8_i8", "i4_u4"])
@pytest.mark.parametrize("arch", ARCHS)
def test_integer_dpas(foreign, arch, name):
    kernel, bits = foreign(name, arch), int(name[1])
    a, b = (RANDOM.integers(0, 2**bits, (32, 768 // bits)) - (sign == "i") * 2 ** (bits - 1) for sign in name[::3])
    d = matrix(32, 32, np.int32)
    call(kernel, (128 // kernel.chip.grf, 4, 1), packed(a, bits), np.array(packed(b, bits)), d, 3)
    np.testing.assert_array_equal(d, a @ b.T)


@pytest.mark.parametrize(("name", "arch"), [("f16", arch) for arch in ARCHS] + [("tf32", arch) for arch in WIDE])
def test_float_dpas(foreign, arch, name):
    kernel, dtype = foreign(name, arch), np.dtype("e" if name == "f16" else "f")
    a, b, d = matrix(24, 64, dtype), matrix(32, 64, dtype), matrix(24, 32, "f")
    call(kernel, (128 // kernel.chip.grf, 3, 1), a, b, d, 2 * dtype.itemsize)
    np.testing.assert_array_equal(d, a.astype("f") @ b.T)


@pytest.mark.parametrize("arch", WIDE)
def test_block_loads_of_bytes(foreign, arch):
    a, b, d = matrix(13, 76, "b"), matrix(76, 68, "b"), matrix(13, 68, "i")
    call(foreign("bytes", arch), (5, 2, 1), a, b, d, 13, 68, 76, 96, 96, 96)
    np.testing.assert_array_equal(d, a.astype("i") @ b)


PLAIN = {"f32": "ff", "to_f16": "ee", "to_bf16": ("f", ml_dtypes.bfloat16), "dots": "bi", "f64": "dd"}


@pytest.mark.parametrize(("name", "arch"), [(n, a) for n in PLAIN for a in (WIDE if n == "f64" else ARCHS)])
def test_without_dpas(foreign, arch, name):
    a, b = (RANDOM.integers(-40, 40, (rows, 12)).astype(PLAIN[name][0]) for rows in (7, 19))
    d = np.zeros((7, 19), PLAIN[name][1])
    call(foreign(name, arch), (3, 2, 1), a, b, d, 7, 19, 3 if name == "dots" else 12, 0.75)
    np.testing.assert_array_equal(d, (0.75 * a.astype("d") @ b.T).astype(d.dtype))


@pytest.mark.parametrize("arch", ARCHS)
def test_integer_arithmetic(foreign, arch):
    xs, ys = (RANDOM.integers(-(2**31), 2**31, 128) >> RANDOM.integers(0, 32, 128) | bit for bit in (0, 1))
    out = np.zeros((24, 128), np.int64)
    call(foreign("integers", arch), (4, 1, 1), xs.astype("i"), ys.astype("i"), out)

    def wrap(value, bits=32):
        return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    def clip(value, bits=32):
        return max(-(2 ** (bits - 1)), min(value, 2 ** (bits - 1) - 1))

    for i, (x, y) in enumerate(zip(xs.tolist(), ys.tolist(), strict=True)):
        u, v, cut = x % 2**32, y % 2**32, max(abs(x).bit_length() - 24, 0)
        truncated = np.float32(np.sign(x) * (abs(x) >> cut << cut))
        assert out[:, i].tolist() == [
            *(
                wrap(x * y),
                x * y >> 32,
                u * v >> 32,
                x * y + (y << 20),
                int(x / y),
                ~x % 2**32 % v,
                x >> y % 32,
                u >> y % 32,
            ),
            *(wrap(u << y % 32 | u >> 32 - y % 32), 32 - u.bit_length(), u.bit_count(), min(x, y), max(u, v), abs(x)),
            *(x & y | ~x & i, wrap(x - y) if x < y else x ^ y, clip(x + y), clip(x, 8), wrap(x, 16) * (y % 256)),
            *(-(-u.bit_length() // 3), clip(int(np.float32(x) * np.float32(1.5))), truncated.view("i")),
            *(x << 31 >> y % 64, x - v),
        ]


@pytest.mark.parametrize("arch", ARCHS)
def test_atomics_and_math(foreign, arch):
    xs, out, kernel = RANDOM.normal(0, 9, 64).astype("f"), np.zeros((6, 64), "i"), foreign("updates", arch)
    assert {"atomic max", "atomic add", "math"} <= opcodes(kernel)
    call(kernel, (2, 1, 1), xs, out)
    assert [*out[0, :4], out[0].view("f")[4]] == [*xs.view("i").reshape(-1, 4).max(0), xs.round().sum()]
    np.testing.assert_allclose(out[1:].view("f"), [1 / xs, 2**xs, np.log2(abs(xs)), abs(xs) ** 0.5, xs.round()], 1e-6)


@pytest.mark.parametrize("arch", ARCHS)
def test_each_mutant_is_caught(intel, arch):
    peer = Peer("staged", arch, (16, 16, 16), (2, 2), registers=128)
    mutants = dict(XeEmulator.mutants(Module("", peer.binary, {}, ("", "")), ["staged"]))
    reasons = {"distances": "@", "waits for tokens": r"needs \$", "barriers": "race", "fences": "race"}
    assert mutants.keys() == reasons.keys()
    assert not check(peer.binary)
    for kind, reason in reasons.items():
        with pytest.raises(CheckFailed, match=reason):
            peer.multiply(37, 45, 75, kernel=read(mutants[kind].binary)["staged"])


def test_a_zebin_for_another_chip_or_none_is_refused(intel):
    module = Module("", Peer("blocks", "xe2", (32, 32, 32), (2, 2)).binary, {}, ("", ""))
    with pytest.raises(CheckFailed, match="is for xe2, not xe-hpc"):
        XeEmulator("xe-hpc").load(module)
    with pytest.raises(CheckFailed, match="not a zebin"):
        XeEmulator("xe2").load(attrs.evolve(module, binary=b"text"))
