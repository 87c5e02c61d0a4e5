"""Expressions that clang compiles, for the vector and for the scalar unit, give what numpy gives."""

import struct

import ml_dtypes
import numpy as np
import pytest

from gemmforge.emulation import GlobalMemory
from gemmforge_amd_common.checks import check
from gemmforge_amd_common.emulator import launch

u32, i32, u64, i64, f16, f32, f64 = np.uint32, np.int32, np.uint64, np.int64, np.float16, np.float32, np.float64
C_NAMES = {u32: "uint", i32: "int", u64: "ulong", i64: "long", np.uint16: "ushort", np.int16: "short"}
C_NAMES |= {f16: "_Float16", f32: "float", f64: "double"}


def quotient(a, b):
    return (a - np.fmod(a, b)) // b


INTEGERS = {
    "a + b - c": None,
    "a * b + c": None,
    "(a & b) | (~a & c)": None,
    "(a ^ b) + 1000": None,
    "a | b | ~c": None,
    "(a << (b & 15)) + c": None,
    "a >> (b & 15)": None,
    "(a >> 3) & 31": None,
    "(a & 0xff) * (b & 0x7f) + c": None,
    "(a & 0xff) | (b & 0x7f) << 8": None,
    "a < b ? c : a": lambda a, b, c: np.where(a < b, c, a),
    "a >= b && b != c ? a - c : 77": lambda a, b, c: np.where((a >= b) & (b != c), a - c, 77),
    "MIN(MAX(a, b), c)": lambda a, b, c: np.minimum(np.maximum(a, b), c),
    "MIN(MAX(a, (T)3), (T)900)": lambda a, b, c: a.clip(3, 900),
    "(signed char)a": lambda a, b, c: a.astype(np.int8),
    "a / 7": lambda a, b, c: quotient(a, 7),
    "a / (b | 2)": lambda a, b, c: quotient(a, b | 2),
    "a % (b | 2)": lambda a, b, c: np.fmod(a, b | 2),
}
WORDS = {
    "(ulong)a * b >> 32": lambda a, b, c: a.astype(u64) * b >> 32,
    "((ulong)a << 32 | b) >> (c & 31)": lambda a, b, c: (a.astype(u64) << 32 | b) >> (c & 31),
    "__builtin_popcount(a) + __builtin_clz(b | 1) * 64": lambda a, b, c: (
        np.bitwise_count(a) + (32 - np.frexp(b | 1)[1]) * 64
    ),
    "__builtin_bswap32(a)": lambda a, b, c: a.byteswap(),
    "__builtin_elementwise_sub_sat(a, b)": lambda a, b, c: np.where(a > b, a - b, 0),
    "__builtin_amdgcn_udot4(a, b, c, 0)": lambda a, b, c: (a.view("4u1").astype(u32) * b.view("4u1")).sum(1) + c,
    "__builtin_amdgcn_udot8(a, b, c, 0)": lambda a, b, c: (
        sum((a >> n & 15) * (b >> n & 15) for n in range(0, 32, 4)) + c
    ),
    "__builtin_astype(__builtin_exp2f(-120 - (int)(a & 15)), uint)": lambda a, b, c: (
        np.exp2(-120.0 - (a & 15)).astype(f32).view(u32)
    ),
    "__builtin_astype((float)a, uint)": lambda a, b, c: a.astype(f32).view(u32),
}
FLOATS = {
    "a * b + c": None,
    "-a * b - 0.5f": lambda a, b, c: -a * b - 0.5,
    "a - __builtin_elementwise_abs(b) * 3": lambda a, b, c: a - abs(b) * 3,
    "__builtin_elementwise_max(a, b)": lambda a, b, c: np.fmax(a, b),
    "__builtin_elementwise_maximum(a, b) - __builtin_elementwise_minimum(b, c)": lambda a, b, c: (
        np.maximum(a, b) - np.minimum(b, c)
    ),
    "!(a > b) ? c : a": lambda a, b, c: np.where(~(a > b), c, a),
    "(int)a": lambda a, b, c: np.trunc(a),
    "(float)(_Float16)a * (float)(_Float16)b + (float)c": lambda a, b, c: a * b + c,
    "(float)(__bf16)(float)(a * 3)": lambda a, b, c: (a * 3).astype(f32).astype(ml_dtypes.bfloat16),
    "__builtin_amdgcn_exp2f((int)a)": lambda a, b, c: 2.0 ** np.trunc(a),
    "({ pair p = (pair){a, b} * (pair){c, a} - (pair){b, b}; p.x + p.y; })": lambda a, b, c: a * c - b + (b * a - b),
}
CASES = [(kind, INTEGERS) for kind in (u32, i32, u64, i64, np.uint16, np.int16)]
CASES += [(u32, WORDS)] + [(kind, FLOATS) for kind in (f16, f32, f64)]
KERNEL = """
#define T {type}
#define pair pair{name}
typedef VECTOR(T, 2) pair;
kernel void {name}(global const T *restrict in, global T *restrict out) {{
  int i = __builtin_amdgcn_{index}_id_x();
  T a = in[i], b = in[i + 64], c = in[i + 128];
  {statements}
}}
"""
UNITS = {"vector": ("workitem", (1, 1, 1), (64, 1, 1)), "scalar": ("workgroup", (64, 1, 1), (1, 1, 1))}


def expressions(kind, table):
    """64-bit division is a subroutine's worth of code."""
    wide = np.dtype(kind).itemsize == 8
    return {text: value for text, value in table.items() if not (wide and "(b | 2)" in text)}


def source():
    parts = ["#define MIN __builtin_elementwise_min\n#define MAX __builtin_elementwise_max"]
    for number, (kind, table) in enumerate(CASES):
        statements = "".join(f"out[{64 * n} + i] = {text};" for n, text in enumerate(expressions(kind, table)))
        for unit, (index, _, _) in UNITS.items():
            parts.append(KERNEL.format(type=C_NAMES[kind], name=f"{unit}{number}", index=index, statements=statements))
    return "\n".join(parts)


def operands(kind):
    random = np.random.default_rng(1)
    if np.issubdtype(kind, np.floating):  # quarters, so that f16 holds every product and sum exactly
        return (random.integers(-20, 21, (3, 64)) / 4).astype(kind)
    limits = np.iinfo(kind)
    values = random.integers(limits.min, limits.max, (3, 64), kind) >> random.integers(0, limits.bits, (3, 64), kind)
    values[:, :16] = random.choice(np.array([0, 1, limits.max, limits.min + 1], kind), (3, 16))
    return values


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1100", "gfx1201", "gfx1250"])
def test_expressions(clang, arch):
    assembly = clang(source(), arch)
    assert check(assembly, arch) == []
    for number, (kind, table) in enumerate(CASES):
        values, table = operands(kind), expressions(kind, table)
        for unit, (_, grid, block) in UNITS.items():
            memory, results = GlobalMemory(), np.zeros((len(table), 64), kind)
            arguments = struct.pack("2Q", memory.map(values, "in"), memory.map(results, "out", writable=True))
            launch(assembly, arch, f"{unit}{number}", grid, block, arguments + bytes(256), memory)
            for result, (text, function) in zip(results, table.items(), strict=True):
                expected = function(*values) if function else eval(text, dict(zip("abc", values, strict=True)))
                np.testing.assert_array_equal(result, expected.astype(kind), f"{text} on {kind.__name__}, {unit}")
