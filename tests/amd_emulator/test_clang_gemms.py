"""GEMMs that clang compiles, on every matrix instruction, run rightly and draw no finding."""

import re
import struct
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from gemmforge.emulation import GlobalMemory
from gemmforge.errors import CheckFailed
from gemmforge_amd_common.checks import check
from gemmforge_amd_common.emulator import launch

TEMPLATE = Path(__file__).with_name("gemm.cl").read_text()
C_TYPES = {"f32": "float", "f64": "double", "i32": "int", "f16": "_Float16", "bf16": "short"}
NUMPY = {"f32": "f4", "xf32": "f4", "f64": "f8", "i32": "i4", "f16": "f2", "bf16": ml_dtypes.bfloat16}
NUMPY |= {"i8": "i1", "u8": "u1", "fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2}
FNUZ = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}
FLOAT8 = [(a, b) for a in ("fp8", "bf8") for b in ("fp8", "bf8")]


class Atom(NamedTuple):
    builtin: str
    factor: str  # the C type of A and B
    a: str
    b: str
    call: str
    element: str = ""  # the C type of C and D, where the builtin has its own idea of it

    @property
    def name(self):
        return f"{self.builtin}__{self.a}_{self.b}"

    @property
    def d(self):
        return self.builtin.split("_")[1 + ("scale" in self.builtin)]

    @property
    def size(self):
        return int(re.search(r"_(\d+)x", self.builtin)[1])


def mfma(pattern, depth, factor, a, b=None, call="x, y, c, 0, 0, 0"):
    shapes = [f"16x16x{depth}"] + [f"32x32x{depth // 2}"] * (a != "f64")
    return [Atom("mfma_" + pattern.replace("*", shape), factor, a, b or a, call) for shape in shapes]


def integers(builtin, factor, bits, tail="0"):
    kinds = [(a, b) for a in "iu" for b in "iu"]
    call = "{:d}, x, {:d}, y, c, " + tail
    return [Atom(builtin, factor, f"{a}{bits}", f"{b}{bits}", call.format(a == "i", b == "i")) for a, b in kinds]


def floats16(suffix, count, tail):
    return [
        Atom(f"wmma_{d}_16x16x16_{a}_{suffix}", f"VECTOR({C_TYPES[a]}, {count})", a, a, "x, y, c" + tail * (d == a))
        for a in ("f16", "bf16")
        for d in ("f32", a)
    ]


CDNA = [
    *mfma("f32_*f16", 16, "VECTOR(_Float16, 4)", "f16"),
    *mfma("f32_*bf16_1k", 16, "VECTOR(short, 4)", "bf16"),
    *mfma("f32_*f32", 4, "float", "f32"),
    *mfma("f64_*f64", 4, "double", "f64"),
]
CDNA3 = [
    *CDNA,
    *mfma("i32_*_i8", 32, "long", "i8"),
    *(atom for a, b in FLOAT8 for atom in mfma(f"f32_*_{a}_{b}", 32, "long", a, b)),
]
ATOMS = {
    "gfx90a": [*CDNA, *mfma("i32_*i8", 16, "int", "i8"), *mfma("f32_*bf16", 8, "VECTOR(short, 2)", "bf16")],
    "gfx942": [*CDNA3, *mfma("f32_*_xf32", 8, "VECTOR(float, 2)", "xf32")],
    "gfx950": [
        *CDNA3,
        *mfma("f32_*_f16", 32, "VECTOR(_Float16, 8)", "f16"),
        *mfma("f32_*_bf16", 32, "VECTOR(__bf16, 8)", "bf16"),
        *mfma("i32_*_i8", 64, "VECTOR(int, 4)", "i8"),
        *mfma("scale_f32_*_f8f6f4", 128, "VECTOR(int, 8)", "fp8", "bf8", "x, y, c, 0, 1, 0, 0, 0, 0"),
        *mfma("scale_f32_*_f8f6f4", 128, "VECTOR(int, 8)", "bf8", "fp8", "x, y, c, 1, 0, 1, 0x8000, 2, 0x7e0000"),
    ],
    "gfx1100": [
        *floats16("w32", 16, ", 1"),
        *integers("wmma_i32_16x16x16_iu8_w32", "VECTOR(int, 4)", 8),
        *integers("wmma_i32_16x16x16_iu4_w32", "VECTOR(int, 2)", 4),
    ],
    "gfx1151": floats16("w32", 16, ", 1"),
    "gfx1201": [
        *floats16("w32_gfx12", 8, ""),
        *integers("wmma_i32_16x16x16_iu8_w32_gfx12", "VECTOR(int, 2)", 8),
        *integers("wmma_i32_16x16x16_iu4_w32_gfx12", "int", 4),
        *integers("wmma_i32_16x16x32_iu4_w32_gfx12", "VECTOR(int, 2)", 4),
        *(Atom(f"wmma_f32_16x16x16_{a}_{b}_w32_gfx12", "VECTOR(int, 2)", a, b, "x, y, c") for a, b in FLOAT8),
    ],
    "gfx1250": [
        *(
            Atom(f"wmma_{d}_16x16x32_{a}", f"VECTOR({kind}, 16)", a, a, "0, x, 0, y, 0, c, 0, 0", kind * (d == a))
            for a, kind in (("f16", "_Float16"), ("bf16", "__bf16"))
            for d in ("f32", a)
        ),
        Atom("wmma_f32_16x16x4_f32", "VECTOR(float, 2)", "f32", "f32", "0, x, 0, y, 0, c, 0, 0"),
        *integers("wmma_i32_16x16x64_iu8", "VECTOR(int, 8)", 8, "0, 0"),
        *(
            Atom(f"wmma_f32_16x16x{depth}_{a}_{b}", f"VECTOR(int, {depth // 8})", a, b, "x, y, 0, c, 0, 0")
            for depth in (64, 128)
            for a, b in FLOAT8
        ),
    ],
}
ATOMS |= dict.fromkeys(("gfx1101", "gfx1102", "gfx1103", "gfx1150"), ATOMS["gfx1100"][:1])
ATOMS["gfx1200"] = ATOMS["gfx1201"][:1]


def lanes_of(arch):
    return 64 if arch.startswith("gfx9") else 32


def source(arch):
    parts, lanes, rdna3 = [], lanes_of(arch), arch.startswith("gfx11")
    for atom in ATOMS[arch]:
        count, element = atom.size**2 // lanes, atom.element or C_TYPES[atom.d]
        spread = 2 if rdna3 and atom.d.endswith("16") else 1
        if rdna3 or atom.d == "f64":
            row = f"r * {lanes // 16} + group"
        else:
            row = "r / 4 * 8 + group * 4 + r % 4" if lanes == 64 else "group * 8 + r"
        macros = {
            "NAME": atom.name,
            "LANES": lanes,
            "SIZE": atom.size,
            "GROUPS": 1 if rdna3 else lanes // atom.size,
            "FACTOR": f"{atom.name}_factor",
            "SUM": f"{atom.name}_sum",
            "ELEMENT": element,
            "COUNT": count,
            "STRIDE": f"{spread} + {spread - 1}",
            "ROW": row,
            "MMA": f"__builtin_amdgcn_{atom.builtin}({atom.call})",
        }
        parts += [
            f"typedef {atom.factor} {atom.name}_factor;",
            f"typedef VECTOR({element}, {count * spread}) {atom.name}_sum;",
        ]
        parts += [f"#undef {name}\n#define {name} {value}" for name, value in macros.items()] + [TEMPLATE]
    return "\n".join(parts)


def factor(rows, k, kind, arch, random):
    """Small integers, and their encoding."""
    values = random.integers(0 if kind[0] == "u" else -2, 3, (rows, k))
    if kind[0] in "iu":
        values *= 7 if kind == "u4" else 3 if kind == "i4" else 127 if kind == "u8" else 63
    if kind in ("i4", "u4"):
        return values, (values[:, ::2] & 15 | values[:, 1::2] << 4).astype(np.uint8)
    return values, values.astype((NUMPY | FNUZ if arch == "gfx942" else NUMPY)[kind])


def multiply(assembly, arch, atom):
    random, (m, n, k) = (
        np.random.default_rng(0),
        (2 * atom.size + 3, 2 * atom.size - 5, 40 if atom.a[-1] != "8" else 296),
    )
    (a, a_codes), (b, b_codes) = factor(m, k, atom.a, arch, random), factor(n, k, atom.b, arch, random)
    d, memory = np.zeros((m, n), NUMPY[atom.d]), GlobalMemory()
    pointers = memory.map(a_codes, "A"), memory.map(b_codes, "B"), memory.map(d, "D", writable=True)
    arguments = struct.pack("3Q3i", *pointers, m, n, a_codes.strides[0] // 4)
    launch(assembly, arch, atom.name, (2, 1, 1), (2 * lanes_of(arch), 1, 1), arguments, memory)
    np.testing.assert_array_equal(d.astype(np.float64), a @ b.T)


@pytest.mark.parametrize(
    ("arch", "atom"), [pytest.param(arch, atom, id=f"{arch}-{atom.name}") for arch in ATOMS for atom in ATOMS[arch]]
)
def test_product_is_exact(clang, arch, atom):
    multiply(clang(source(arch), arch), arch, atom)


@pytest.mark.parametrize("arch", ATOMS)
def test_checkers_find_nothing(clang, arch):
    findings = check(clang(source(arch), arch), arch)
    if arch == "gfx1250":  # LLVM 22 pads a VALU write to a WMMA's operand (CDNA5 7.12.1) unless it is dual-issued
        findings = [each for each in findings if not re.search("`v_dual.*source is overwritten", each)]
    assert findings == []


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"])
@pytest.mark.parametrize(
    ("dropped", "finding"),
    [
        (r"s_barrier.*", "race"),
        (r"s_wait\w* .*lgkm.*|s_wait_dscnt.*", "in flight|race"),
        (r".*(vmcnt|loadcnt).*", "in flight"),
    ],
)
def test_a_mutant_is_caught(clang, arch, dropped, finding):
    with pytest.raises(CheckFailed, match=rf"line \d+ .*({finding})"):
        multiply(re.sub(dropped, "", clang(source(arch), arch)), arch, ATOMS[arch][0])
