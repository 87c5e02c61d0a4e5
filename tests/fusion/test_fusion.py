"""A caller's own tile IR, through the example."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge.fusion import fuse

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/fused_norm.py"))


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201", "sm90"])
def test_the_example_normalizes_rows(arch, capsys):
    EXAMPLE["main"](f"emulator:{arch}")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5


def test_a_row_longer_than_any_tile_is_refused():
    kernel = fuse("gfx950", EXAMPLE["normalize"], strategy="tile=64x128x32")
    x, weight = (np.ones(shape, ml_dtypes.bfloat16) for shape in ((8, 8), (2000, 8)))
    with pytest.raises(gemmforge.RequestError, match="no entry for 8x2000x8"):
        kernel(x, weight.T, device="emulator:gfx950")
