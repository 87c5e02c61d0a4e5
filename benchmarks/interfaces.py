"""Times on a Hopper GPU of each interface but torch's cached call: first calls, the command line, numpy, DLPack and C.

Lists are timed here too, since a graph would launch their products one by one. Times are the wall clock's.
Each product is compared with its peer's, or with a reference.
"""

import contextlib
import ctypes
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy
import numpy as np
import torch
from cuda import pathfinder
from failures import attempted
from first_call import CACHES
from rows import Row

import gemmforge
from gemmforge.bench import shapes, timing
from gemmforge.core.problem import Shape

HERE = Path(__file__).parent
SIZES = {"small": "256x256x256", "small, odd": "255x255x255", "large": "3072x3072x3072", "large, odd": "3071x3071x3071"}
LENGTH = 16  # of lists
Shapes = Mapping[str, Shape]


def process(arguments: tuple, folder: Path, times: int = 1) -> list[tuple[float, str]]:
    """The seconds and the output of each run of Python, of which the first finds empty caches."""
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(Path(timing.__file__).parent))))
    caches, found = Path(tempfile.mkdtemp(dir=folder)), []
    own = {name: str(caches / name) for name in ("GEMMFORGE_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
    environment = os.environ | own | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    for _ in range(times):
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, *map(str, arguments)], env=environment, text=True)
        found.append((time.perf_counter() - start, printed))
    return found


def first_calls(drawn: Shapes, folder: Path) -> list[Row]:
    sizes = {"first call": drawn["large, odd"], "then a new shape": drawn["small"]}
    times = json.loads(process((HERE / "first_call.py", "calls", *sizes.values()), folder)[0][1])
    return [
        Row(f"{cache} cache: {what}, {shape}", *(times[f"{cache} {x}"][turn] for x in ("gemmforge", peer)), peer, "s")
        for cache in CACHES
        for turn, (what, shape) in enumerate(sizes.items())
        for peer in ("torch.mm", "Triton")
    ]


def command(words: tuple, theirs: tuple, peer: str, folder: Path) -> list[Row]:
    with ThreadPoolExecutor() as pool:
        sides = list(pool.map(lambda each: process(each, folder, 2), (("-m", "gemmforge", *words), theirs)))
    what = " ".join(map(str, ("gemmforge", *words))).removesuffix(f" -o {folder}")
    return [
        Row(f"{x} cache: `{what}`", own[0], other[0], peer, "s") for x, own, other in zip(CACHES, *sides, strict=True)
    ]


def write_library(drawn: Shapes, folder: Path) -> None:
    (listed := folder / "shapes.csv").write_text("m,n,k\n" + "".join(f"{m},{n},{k}\n" for m, n, k in drawn.values()))
    process(("-m", "gemmforge", "generate", "--arch", "sm90", "--from", listed, "--workers", 4, "-o", folder), folder)
    include, sources = pathfinder.find_nvidia_header_directory("cudart"), (HERE / "c_calls.c", folder / "gemmlib.c")
    flags = ("-O2", "-shared", "-fPIC", "-I", include, "-I", folder)
    subprocess.run(["cc", *flags, *sources, "-o", folder / "c_calls.so"], check=True)


def fastest(what: str, calls: Mapping[str, Callable[[], object]], times: int, rounds: int, wait: bool = False) -> Row:
    """Of calls that take turns, the first is ours. With `wait`, the time ends when the GPU is done."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(times):
                call()
            if wait:
                torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) / times * 1e6)
    (ours, _), *peers = ((statistics.median(each[1:]), name) for name, each in samples.items())
    return Row(what, ours, *min(peers), "µs")


def arrays(shape: Shape) -> Iterator[Row]:
    """In f16, which numpy and CuPy have."""
    a, b = (each.cpu().numpy() for each in timing.draw(shape, "rcr", torch.float16, "cuda")[:2])
    x, y, small = cupy.asarray(a), cupy.asarray(b.T).T, shape.m < 1000
    copying = {
        "gemmforge": lambda: gemmforge.matmul(a, b),
        "torch": lambda: (torch.from_numpy(a).cuda() @ torch.from_numpy(b).cuda()).cpu().numpy(),
        "CuPy": lambda: (cupy.asarray(a) @ cupy.asarray(b.T).T).get(),
    }
    resident = {"gemmforge": lambda: gemmforge.matmul(x, y), "CuPy": lambda: x @ y}
    right = copying["torch"]()[::7, ::5]
    for result in (copying["gemmforge"](), resident["gemmforge"]().get()):
        np.testing.assert_allclose(result[::7, ::5], right, rtol=0.01, atol=0.5)
    yield fastest(f"numpy arrays, with their copies: {shape}", copying, 10 if small else 1, 5)
    yield fastest(f"CuPy arrays, a call in a stream of them: {shape}", resident, 50 if small else 10, 5, wait=True)


def fused_arrays(shape: Shape) -> Iterator[Row]:
    """With a bias and ReLU, which torch fuses too."""
    a, b = (each.cpu().numpy() for each in timing.draw(shape, "rcr", torch.float16, "cuda")[:2])
    bias, small = (8 * np.random.default_rng(0).standard_normal(shape.n)).astype(np.float16), shape.m < 1000
    x, y, z = cupy.asarray(a), cupy.asarray(b.T).T, cupy.asarray(bias)
    copying = {
        "gemmforge": lambda: gemmforge.matmul(a, b, bias=bias, activation="relu"),
        "torch": lambda: torch._addmm_activation(*(torch.from_numpy(v).cuda() for v in (bias, a, b))).cpu().numpy(),
        "CuPy": lambda: cupy.maximum(cupy.asarray(a) @ cupy.asarray(b.T).T + cupy.asarray(bias), 0).get(),
    }
    resident = {
        "gemmforge": lambda: gemmforge.matmul(x, y, bias=z, activation="relu"),
        "CuPy": lambda: cupy.maximum(x @ y + z, 0),
    }
    right = copying["torch"]()[::7, ::5]
    np.testing.assert_allclose(copying["gemmforge"]()[::7, ::5], right, rtol=0.01, atol=0.5)
    yield fastest(f"numpy arrays, with their copies, a bias and ReLU: {shape}", copying, 10 if small else 1, 5)
    np.testing.assert_allclose(resident["gemmforge"]().get()[::7, ::5], right, rtol=0.01, atol=0.5)
    yield fastest(f"CuPy arrays, with a bias and ReLU: {shape}", resident, 50 if small else 10, 5, wait=True)


def list_calls(shape: Shape) -> dict[str, Callable]:
    a, b, _ = zip(*(timing.draw(shape, "rcr", torch.bfloat16, "cuda") for _ in range(LENGTH)), strict=True)
    weights = [each.T for each in b]
    return {
        "gemmforge": lambda: gemmforge.matmul(a, b),
        "torch.mm for each": lambda: list(map(torch.mm, a, b)),
        "torch.stack, then torch.bmm": lambda: torch.bmm(torch.stack(a), torch.stack(weights).mT),
    }


def lists(shape: Shape) -> Iterator[Row]:
    """Matrices that are allocated apart, which take one launch over arrays of pointers."""
    calls = list_calls(shape)
    torch.testing.assert_close(calls["gemmforge"](), calls["torch.mm for each"](), rtol=0.02, atol=1)
    yield fastest(f"lists of {LENGTH} tensors, a call in a stream of them: {shape}", calls, 5, 5, wait=True)


@functools.cache
def c_calls(folder: Path) -> ctypes.CDLL:
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    library, product = ctypes.CDLL(str(folder / "c_calls.so")), [*[ctypes.c_int] * 4, *[ctypes.c_void_p] * 3]
    library.ours.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, *product]
    library.theirs.argtypes = [ctypes.c_void_p, ctypes.c_void_p, *product]
    assert not library.load()
    return library


def from_c(shape: Shape, folder: Path) -> Iterator[Row]:
    inputs, workspace = timing.Inputs.draw(shape), torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    library, gemm = c_calls(folder), ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path).cublasGemmEx

    def ours(*tensors: torch.Tensor, times: int = 1) -> None:
        room = (torch.cuda.current_stream().cuda_stream, workspace.data_ptr(), workspace.numel())
        assert not library.ours(*room, times, *shape, *(each.data_ptr() for each in tensors))

    def theirs(*tensors: torch.Tensor, times: int = 1) -> None:
        handle = torch.cuda.current_blas_handle()
        assert not library.theirs(gemm, handle, times, *shape, *(each.data_ptr() for each in tensors))

    both, times = {"gemmforge": ours, "cuBLAS": theirs}, 100 if shape.m < 1000 else 40
    timings = timing.measure(both, inputs, 0.04)
    assert not any(each.fault for each in timings.values()), timings
    yield Row(f"C, kernel time: {shape}", *(each.microseconds for each in timings.values()), "cuBLAS", "µs")
    loops = {name: functools.partial(each, *inputs.sets[0], times=times) for name, each in both.items()}
    row = fastest(f"C, host time: {shape}", loops, 1, 5)
    yield row._replace(ours=row.ours / times, theirs=row.theirs / times)


def compile_meanwhile(shape: Shape, features: bool) -> None:
    """Launches nothing of ours, since a fault would spoil the context. A failure recurs in its own row."""
    with contextlib.suppress(Exception):
        a, b, out = timing.draw(shape, "rcr", torch.float16, "cuda")
        gemmforge.kernel_for(a, b)
        if features:
            gemmforge.kernel_for(a, b, bias=out[0], activation="relu")


def measured(drawn: Shapes, folder: Path) -> Iterator[Row]:
    """New processes run side by side, which takes a dozen cores. Repeated calls then have the machine to themselves."""
    ends = drawn["small"], drawn["large"]
    commands = [
        (("run", "--dtype", "f16", "--shape", shape), (HERE / "first_call.py", "check", shape), "a CuPy script")
        for shape in (drawn["small, odd"], Shape(*(size // 2 for size in drawn["large"])))
    ]
    commands += [(("generate", "--arch", "sm90", "-o", folder), (HERE / "triton_gemms.py", "sm90"), "a Triton script")]
    with ThreadPoolExecutor(len(commands) + 2) as pool:
        running = {"first calls": pool.submit(first_calls, drawn, folder)}
        running |= {" ".join(map(str, x[0])): pool.submit(command, *x, folder) for x in commands}
        library = pool.submit(write_library, drawn, folder)
        for shape in drawn.values():
            compile_meanwhile(shape, shape in ends)
        for what, each in running.items():
            yield from attempted(what, each.result)
    for shape in drawn.values():
        yield from attempted(f"numpy and CuPy arrays: {shape}", arrays, shape)
    for shape in drawn.values():
        yield from attempted(f"C: {shape}", lambda size: library.result() or from_c(size, folder), shape)
    for shape in ends:
        yield from attempted(f"numpy and CuPy arrays, with a bias and ReLU: {shape}", fused_arrays, shape)
    for shape in ends:
        yield from attempted(f"lists: {shape}", lists, shape)


def rows(seed: int) -> Iterator[Row]:
    fresh = list(shapes.fresh(map(shapes.case, SIZES.values()), seed))[::2]
    with tempfile.TemporaryDirectory() as folder:
        for row in measured({name: each.shape for name, each in zip(SIZES, fresh, strict=True)}, Path(folder)):
            yield row._replace(what=f"sm90, {row.what}")
