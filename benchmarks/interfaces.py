"""Times on an H100 of each interface but torch's cached call: first calls, the command line, numpy, DLPack and C.

Times are the wall clock's. Each product is compared with its peer's, or with a reference.
"""

import ctypes
import functools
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
from first_call import CALLS
from rows import Row

import gemmforge
from gemmforge.bench import shapes, timing
from gemmforge.core.problem import Shape

HERE = Path(__file__).parent
SIZES = {"small": "256x256x256", "small, odd": "255x255x255", "large": "3072x3072x3072", "large, odd": "3071x3071x3071"}
Shapes = Mapping[str, Shape]


def caches(folder: Path) -> dict[str, str]:
    """An environment whose caches are all in this folder."""
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(Path(timing.__file__).parent))))
    names = ("GEMMFORGE_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    return os.environ | {name: str(folder / name) for name in names} | {"PYTHONPATH": path}


def started(who: str, drawn: Shapes, folder: Path) -> subprocess.Popen:
    command = [sys.executable, HERE / "first_call.py", who, str(drawn["large, odd"]), str(drawn["small"])]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=caches(folder))


def first_calls(waiting: Mapping[str, Mapping[str, subprocess.Popen]], drawn: Shapes) -> Iterator[Row]:
    for processes in waiting.values():
        for process in processes.values():
            process.stdout.readline()
    for cache, processes in waiting.items():
        times = {}
        for who, process in processes.items():
            print(file=process.stdin, flush=True)
            times[who] = [1e3 * float(process.stdout.readline()) for _ in range(2)]
            assert process.stdout.readline(), f"{who}'s product is wrong"
        for turn, what in enumerate((f"first call, {drawn['large, odd']}", f"then a new shape, {drawn['small']}")):
            for peer in ("torch.mm", "Triton"):
                yield Row(f"H100, {cache} cache: {what}", times["gemmforge"][turn], times[peer][turn], peer, "ms")


def commands(drawn: Shapes, folder: Path) -> Iterator[Row]:
    """They run side by side, from empty caches and then again. One writes the library that `from_c` calls."""
    listed, ours = folder / "shapes.csv", ("-m", "gemmforge")
    listed.write_text("m,n,k\n" + "".join(f"{m},{n},{k}\n" for m, n, k in drawn.values()))
    pairs = {
        f"`gemmforge run`, {shape}": (
            (*ours, "run", "--device", "cuda:0", "--dtype", "f16", "--shape", shape),
            (HERE / "first_call.py", "CuPy", shape),
            "a CuPy script",
        )
        for shape in (drawn["small, odd"], Shape(*(size // 2 for size in drawn["large"])))
    }
    pairs["`gemmforge generate --arch sm90`"] = (
        (*ours, "generate", "--arch", "sm90", "-o", folder),
        (HERE / "triton_gemms.py", "sm90"),
        "a Triton script",
    )

    def seconds(arguments: tuple, times: int = 2) -> list[float]:
        found, own = [], Path(tempfile.mkdtemp(dir=folder))
        for _ in range(times):
            start = time.perf_counter()
            command = [sys.executable, *map(str, arguments)]
            subprocess.run(command, env=caches(own) | {"OMP_NUM_THREADS": "2"}, stdout=subprocess.DEVNULL, check=True)
            found.append(time.perf_counter() - start)
        return found

    with ThreadPoolExecutor(2 * len(pairs) + 1) as pool:
        library = pool.submit(seconds, (*ours, "generate", "--arch", "sm90", "--from", listed, "-o", folder), 1)
        running = {what: [pool.submit(seconds, each) for each in pair[:2]] for what, pair in pairs.items()}
    library.result()
    for what, sides in running.items():
        for cache, *times in zip(("cold", "warm"), *(each.result() for each in sides), strict=True):
            yield Row(f"H100, {cache} cache: {what}", *times, pairs[what][2], "s")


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
    return Row(f"H100, {what}", ours, *min(peers), "µs")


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


@functools.cache
def c_calls(folder: Path) -> ctypes.CDLL:
    include, built = pathfinder.find_nvidia_header_directory("cudart"), folder / "c_calls.so"
    sources = (HERE / "c_calls.c", *folder.glob("gemmlib*.c"))
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-I", include, "-I", folder, *sources, "-o", built], check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    library, product = ctypes.CDLL(str(built)), [*[ctypes.c_int] * 4, *[ctypes.c_void_p] * 3]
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
    yield Row(f"H100, C, kernel time: {shape}", *(each.microseconds for each in timings.values()), "cuBLAS", "µs")
    loops = {name: functools.partial(each, *inputs.sets[0], times=times) for name, each in both.items()}
    row = fastest(f"C, host time: {shape}", loops, 1, 5)
    yield row._replace(ours=row.ours / times, theirs=row.theirs / times)


def rows(seed: int) -> Iterator[Row]:
    fresh = list(shapes.fresh(map(shapes.case, SIZES.values()), seed))[::2]
    drawn = {name: each.shape for name, each in zip(SIZES, fresh, strict=True)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        waiting = {cache: {who: started(who, drawn, folder) for who in CALLS} for cache in ("cold", "warm")}
        for shape in drawn.values():  # compiles, while those start
            gemmforge.kernel_for(*timing.draw(shape, "rcr", torch.float16, "cuda")[:2])
        yield from first_calls(waiting, drawn)
        yield from commands(drawn, folder)
        for shape in drawn.values():
            yield from arrays(shape)
        for shape in drawn.values():
            yield from from_c(shape, folder)
