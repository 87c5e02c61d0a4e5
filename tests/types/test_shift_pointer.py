"""Shift-pointer edges on AMD's matrix and vector atoms, and the probe that names a row with a wrong layout."""

import functools

import attrs
import numpy as np
import pytest

import gemmforge
from gemmforge.errors import CheckFailed
from gemmforge.runtime import options
from gemmforge.verify import Case, Placement, check
from gemmforge_amd_common.emulator import AmdEmulator, dispatch, matrix
from gemmforge_conformance import suite
from gemmforge_conformance.plugin import Selection

SHIFTED = "edges=shift-pointer/shift-pointer/bounds"


@pytest.mark.parametrize(
    ("arch", "dtype", "sums", "layout", "wishes"),
    [
        ("gfx950", "bf16", None, "crr", "tile=64x64x64"),
        ("gfx942", "i8", None, "crc", "tile=64x64x64,atom=v_mfma_i32_32x32x16_i8"),
        ("gfx90a", "c64", None, "crr", "tile=32x32x16"),
        ("gfx942", "f16", "f16", "crc", "tile=64x64x32"),
        ("gfx1100", "f32", None, "crr", "tile=64x64x16,waves=2x2"),
        ("gfx1201", "f16", None, "crc", "tile=64x64x32"),
    ],
)
def test_any_remainder_narrow_matrices_and_beta_in_place(arch, dtype, sums, layout, wishes):
    problem = options.problem(dtype, accumulate=sums, layout=layout)
    problem = attrs.evolve(problem, c=problem.d)
    multiply = functools.partial(gemmforge.matmul, strategy=f"{SHIFTED},{wishes}")
    for m, n in ((1, 3), (3, 65), (67, 1), (17, 47), (93, 59)):
        case = Case(problem, (m, n, 19), c=None, beta=-3.0).placed(Placement.ODD)
        check(case, AmdEmulator(arch, units=1), multiply)


def test_loads_stay_wide_and_the_loop_repairs_none():
    a = np.ones((65, 131), np.float16)

    def loop(edges):
        kernel = gemmforge.kernel_for(a.T, a, strategy=f"{edges},tile=128x128x64", device="emulator:gfx942")
        return kernel.assembly.split("; main loop")[1].split("s_cbranch")[0]

    shifted, repaired = loop(SHIFTED), loop("edges=bounds")
    assert shifted.count("buffer_load") == shifted.count("buffer_load_dwordx4") == repaired.count("buffer_load") > 0
    assert "v_alignbit" in repaired and "v_alignbit" not in shifted


def test_conform_names_the_row_whose_layout_the_device_does_not_share(monkeypatch):
    for name in ("_build", "_steps"):  # these keep built instructions, which must not cross to or from other tests
        monkeypatch.setattr(dispatch, name, functools.cache(getattr(dispatch, name).__wrapped__))
    usual = matrix.sum_places
    monkeypatch.setattr(matrix, "sum_places", lambda form, chip: np.roll(usual(form, chip), form.d == "f64", axis=1))
    failed = []
    for each in suite.select(Selection(("emulator:gfx90a",), full=True, case="atom=v_mfma_f*_16x16x4f*/lanes")):
        try:
            each.run()
        except CheckFailed as failure:
            assert "it should be A[" in str(failure)
            failed.append(each.name.split("/")[1])
    assert failed == ["atom=v_mfma_f64_16x16x4f64", "atom=v_mfma_f64_16x16x4f64.c128"]


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 5), (3, 1)])
def test_it_can_be_forced_on_a_dense_vector_which_has_either_layout(m, n):
    a, b = np.arange(9.0 * m).reshape(9, m).T, np.arange(9.0 * n).reshape(9, n)
    d = gemmforge.matmul(a, b, strategy=f"{SHIFTED},tile=32x32x16", device="emulator:gfx942")
    np.testing.assert_array_equal(d, a @ b)
