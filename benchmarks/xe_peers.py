"""Builds the OpenCL C kernels of xe_gemm.cl with Intel's compiler, and runs them in the emulator."""

from collections import Counter
from functools import cache
from pathlib import Path

import attrs
import ml_dtypes
import numpy as np
import xe_tools

from gemmforge.emulation import GlobalMemory
from gemmforge.emulation.memory import poisoned
from gemmforge_intel_xe.emulator import Dispatch, run
from gemmforge_intel_xe.reader.chips import chip_named
from gemmforge_intel_xe.reader.zebin import Kernel, read

# The reader knows neither compacted instructions nor surface states. Neither option changes what a loop does.
OPTIONS = "-cl-intel-greater-than-4GB-buffer-required -igc_opts 'VISAOptions=-nocompaction'"


def build(source: str, arch: str, options: str = "") -> bytes:
    return xe_tools.compile_opencl(source, arch, f"{options} {OPTIONS}")


@cache
def listed(binary: bytes, name: str) -> Kernel:
    """One kernel, whose findings quote Intel's disassembly."""
    kernel = read(binary)[name]
    listing = xe_tools.disassemble(kernel.code, kernel.chip.name)
    return read(binary, f"{name}:\n{listing}")[name]


def call(kernel: Kernel, grid: tuple, *arguments) -> Counter:
    """Runs a kernel on arrays, ints and floats; the last array is the result. Returns what was executed."""
    memory, packed, executed = GlobalMemory(), [], Counter()
    result = [each for each in arguments if isinstance(each, np.ndarray)][-1]
    for index, each in enumerate(arguments):
        if isinstance(each, np.ndarray):
            packed.append(np.uint64(memory.map(each, f"argument {index}", writable=each is result)).tobytes())
        else:
            packed.append((np.float32 if isinstance(each, float) else np.int32)(each).tobytes())
    run(Dispatch(kernel, grid, tuple(kernel.stated("required_work_group_size")), packed), memory, executed)
    return executed


def matrix(rows: int, columns: int, dtype, odd: bool = False) -> np.ndarray:
    """Small integers in rows padded with NaN: aligned to 64 bytes, or else with an odd stride."""
    pitch = columns | 1 if odd else -(-columns // 32) * 32
    view = poisoned(rows * pitch * np.dtype(dtype).itemsize).view(dtype).reshape(rows, pitch)[:, :columns]
    view[...] = np.random.default_rng([rows, columns]).integers(-3, 4, view.shape)
    return view


@attrs.frozen
class Peer:
    """One configuration of xe_gemm.cl."""

    name: str
    arch: str
    tile: tuple[int, int, int]  # of a thread
    threads: tuple[int, int]
    b_columns: bool = True
    ahead: int = 2
    barrier: bool = True
    registers: int = 256
    aligned: bool = False  # lets `staged` load whole dwords
    steps: int = 1  # in one trip of the main loop of `staged`

    @property
    def kernel(self) -> Kernel:
        return listed(self.binary, self.name)

    @property
    def binary(self) -> bytes:
        chip = chip_named(self.arch)
        macros = dict(zip(("TM", "TN", "TK", "WM", "WN"), (*self.tile, *self.threads), strict=True))
        macros |= {"B_COLUMNS": self.b_columns, "AHEAD": self.ahead, "BARRIER": self.barrier, "ALIGNED": self.aligned}
        macros |= {"LANES": chip.grf // 4, "OFFSETS": chip.immediate_offsets, "STEPS": self.steps}
        options = [f"-D{name}={int(value)}" for name, value in macros.items()]
        options += [f"-DONLY_{self.name.upper()}", f"-cl-intel-{self.registers}-GRF-per-thread"]
        return build(Path(__file__).with_name("xe_gemm.cl").read_text(), self.arch, " ".join(options))

    def multiply(self, m: int, n: int, k: int, odd: bool = False, kernel: Kernel | None = None) -> Counter:
        """Raises unless the product is exact and nothing is found."""
        a, d = matrix(m, k, ml_dtypes.bfloat16, odd), matrix(m, n, np.float32, odd)
        b = matrix(*((n, k) if self.b_columns else (k, n)), ml_dtypes.bfloat16, odd)
        grid = (-(-n // (self.tile[1] * self.threads[1])), -(-m // (self.tile[0] * self.threads[0])), 1)
        executed = call(kernel or self.kernel, grid, a, b, d, m, n, k, *(x.strides[0] // x.itemsize for x in (a, b, d)))
        np.testing.assert_array_equal(d, a.astype("f") @ (b.T if self.b_columns else b).astype("f"))
        return executed
