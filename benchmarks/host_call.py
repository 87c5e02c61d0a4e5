"""The host's time for a cached call, against the tests' stand-in CUDA driver, which launches nothing.

CPU tensors take the path of tensors on a GPU. `gemmforge bench --host` measures the same on a chip, beside torch.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path

from rows import Row

CALLS, ROUNDS = 200, 40


def measure():
    import torch

    import gemmforge
    from gemmforge import registry
    from gemmforge.runtime import first_use, quantizing
    from gemmforge.torch import eager, tensors

    device = registry.device("cuda:0")
    first_use.check = quantizing.try_out = lambda *_: None  # nothing runs
    tensors.registry.device, tensors.TorchArrays.resident = lambda name: device, True
    eager._current_device = lambda: None
    eager._allocate = torch._C._dynamo.guards._empty_strided_cpu
    pool = torch.empty(1 << 24, dtype=torch.uint8)  # a GPU's allocator aligns to 256, and the CPU's does not
    tensors.TorchArrays.workspace = lambda _, size: pool[-pool.data_ptr() % 256 :]

    a, b, out = (torch.ones(256, 256, dtype=torch.bfloat16) for _ in range(3))
    w, bias, matmul = b.T, b[0], gemmforge.matmul
    calls = {
        "plain": lambda: matmul(a, w),
        "bias, out=": lambda: matmul(a, w, bias=bias, out=out),
        "c": lambda: matmul(a, w, c=out),
        "out_dtype": lambda: matmul(a, w, out_dtype=torch.float32),
    }
    codes, experts = gemmforge.quantize(b, "u4", (1, 128)).T, b.view(4, 64, 256).mT
    offsets = torch.tensor([9, 50, 50, 256], dtype=torch.int32)

    def residual(value, x):
        return gemmforge.math.gelu(value) + x

    calls |= {
        "bias, activation": lambda: matmul(a, w, bias=bias, activation="gelu"),
        "function, input": lambda: matmul(a, w, epilogue=residual, inputs=(out,)),
        "4-bit weights": lambda: matmul(a, codes),
        "groups, out=": lambda: gemmforge.grouped_matmul(a, experts, offsets, out=part),
        "numpy arrays": lambda: matmul(x, x),
        "lists of 16": lambda: matmul(several[0], several[1]),
        "lists of 16, out=": lambda: matmul(several[0], several[1], out=several[2]),
        "quantize": lambda: gemmforge.quantize(a, "e4m3", (1, 128), device="cuda:0"),
    }
    several = [[a.clone() for _ in range(16)] for _ in "abd"]
    part, x = out[:, :64], a[:64, :64].half().numpy()
    for name, call in calls.items():
        print(name, min(timeit.repeat(call, timer=time.thread_time, number=CALLS, repeat=ROUNDS)) / CALLS * 1e6)


def rows() -> Iterator[Row]:
    """Measured in a process of its own, since one loads a driver for good."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).parents[1] / "tests" / "cuda" / "libcuda.c"
        compiler = [sys.executable, "-m", "ziglang", "cc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        subprocess.run([*compiler, source, "-o", Path(folder, "libcuda.so.1")], check=True)
        environment = os.environ | {"LD_LIBRARY_PATH": folder}
        printed = subprocess.check_output([sys.executable, __file__], env=environment, text=True)
    for name, _, microseconds in (line.rpartition(" ") for line in printed.splitlines()):
        yield Row(f"cached call, stand-in driver: {name}", float(microseconds), unit="µs")


if __name__ == "__main__":
    measure()
