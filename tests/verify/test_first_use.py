"""The check before first use, on a device with memory of its own that has an emulator for a chip."""

import ctypes
import runpy
from pathlib import Path

import numpy as np
import pytest

import gemmforge
from gemmforge import CheckFailed, registry
from gemmforge.core.types import BF16
from gemmforge.driver import DriverDevice
from gemmforge.emulation.memory import GlobalMemory, poisoned
from gemmforge.fusion import fuse
from gemmforge.verify import Case, check
from gemmforge_conformance.blends import Blend


class Chip(DriverDevice):
    def __init__(self, arch, name, tamper=None):
        self.name, self.arch, self.units, self.model = f"chip:{name}", arch, 1, registry.device(f"emulator:{arch}")
        self.blocks, self.launched, self.tamper = {}, [], tamper

    def load(self, module):
        return self.model.load(module)

    def allocate(self, size):
        block = poisoned(size)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def release(self, address):
        del self.blocks[address]

    copy_in = copy_out = staticmethod(ctypes.memmove)

    def launch(self, handle, bound, stream=0):
        memory = GlobalMemory()
        for block in self.blocks.values():
            memory.map(block, "an allocation", writable=True)
        self.launched.append(bound.launch.function)
        if not (self.tamper and self.tamper(bound)):
            self.model.execute(handle, bound, memory)


@pytest.mark.parametrize(
    ("arch", "fields", "strategy"),
    [
        ("gfx950", {"work": "batch", "operands": "e4m3.rows", "epilogue": "relu"}, "tile=64x64x128,split=1"),
        ("xe2", {"work": "lower", "epilogue": "inputs"}, "split=1"),
        ("gfx1201", {"work": "pointers", "epilogue": "addends"}, "split=3"),
    ],
)
def test_a_kernel_passes_once(arch, fields, strategy, request):
    chip, case = Chip(arch, request.node.name), Case(Blend("bf16", **fields).problem, (16, 32, 128))

    def multiply(*operands, **keywords):
        return gemmforge.matmul(*operands, strategy=strategy, **keywords)

    check(case, chip, multiply)
    first = len(chip.launched)
    check(case, chip, multiply)
    assert first >= 9 * (len(chip.launched) - first) > 0 and not chip.blocks


def test_a_chip_that_loses_a_pass_is_not_trusted():
    chip = Chip("gfx942", "forgetful", lambda bound: bound.launch.function.endswith("_start"))
    a, amax = np.ones((16, 16), BF16.numpy), np.zeros(1, np.float32)
    with pytest.raises(CheckFailed, match=r"failed its check on the chip.*amax"):
        gemmforge.matmul(a, a.T, out_dtype="e4m3", amax=amax, device=chip)


def test_a_callers_own_tile_ir_is_compared_with_the_emulator_at_sizes_that_it_takes():
    normalize = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fused_norm.py"))["normalize"]
    kernel = fuse("gfx942", normalize, out_dtype="f32", strategy="tile=64x64x32")
    a = np.ones((16, 16), BF16.numpy)
    np.testing.assert_allclose(kernel(a, a.T, device=Chip("gfx942", "sound")), 1, 1e-5)
    with pytest.raises(CheckFailed, match="failed its check on the chip"):
        kernel(a, a.T, device=Chip("gfx942", "idle", lambda bound: True))
