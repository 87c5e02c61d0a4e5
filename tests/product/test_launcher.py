"""The C launcher, compiled against stand-in drivers, makes the launches that Python makes from the same plan."""

import ctypes
import random
import re
import subprocess
import sys
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int, c_int32, c_int64, c_uint, c_void_p
from operator import attrgetter
from pathlib import Path

import attrs
import numpy as np
import pytest

import gemmforge
from gemmforge.core.expr import evaluate, maximum, minimum, select, wrap
from gemmforge.core.launch import Argument, TensorMap
from gemmforge.core.problem import MAX_SIZE, K, M, N
from gemmforge.runtime import parts

UNITS, STREAM, INVALID = 12, 77, 1
SCALARS = {"i32": c_int32, "i64": c_int64, "pointer": c_int64, "f32": c_float, "f64": c_double}
CONFIGURATION = attrgetter("threads", "dynamic_shared_bytes", "cluster", "overlapped")
HOOK = ctypes.CFUNCTYPE(None, c_char_p, c_uint, c_uint, c_uint, c_uint, c_int, c_void_p, POINTER(c_void_p))


def structure(header):
    """The call as the header declares it."""
    body = re.sub(r"/\*.*?\*/", "", header.read_text().partition("} gemm_call")[0].rpartition("{")[2])
    fields = [
        (name, c_double if "double" in line else c_int64)
        for line in body.split(";")
        for name in re.findall(r"(\w+)(?:,|$)", line.strip())
    ]
    return type("Call", (ctypes.Structure,), {"_fields_": fields})


def read_argument(argument, address):
    if argument.kind != "tensor_maps":
        return SCALARS[argument.kind].from_address(address).value
    maps = []
    for size, base, rank, swizzle, *rest in (c_int64 * 19 * len(argument.value)).from_address(address):
        maps.append(TensorMap(size, base, (*rest[:rank],), (*rest[5 : 4 + rank],), (*rest[10 : 10 + rank],), swizzle))
    return tuple(maps)


class Launcher:
    def __init__(self, kernel, folder):
        source, library = kernel.write(folder, "gemm")["launcher"], folder / "gemm.so"
        flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-O1", "-shared", "-nostdlib", "-fno-sanitize=all"]
        include = Path(__file__).with_name("stand_ins")
        subprocess.run(
            [sys.executable, "-m", "ziglang", "cc", *flags, "-I", include, source, "-o", library], check=True
        )
        self.call = structure(folder / "gemm.h")
        launches = {launch.function: launch for entry in kernel.entries for launch in entry.launches}

        def record(function, grid, threads, shared_bytes, cluster, overlapped, stream, pointers):
            launch = launches[function.decode()]
            values = tuple(read_argument(each, pointers[index]) for index, each in enumerate(launch.arguments))
            self.made.append((launch.function, grid, threads, shared_bytes, cluster, overlapped, stream, values))

        self.library, self.state, self.hook = ctypes.CDLL(str(library)), (c_void_p * 64)(), HOOK(record)
        self.library.gemm_workspace.restype = ctypes.c_size_t
        c_void_p.in_dll(self.library, "on_launch").value = ctypes.cast(self.hook, c_void_p).value
        assert self.library.gemm_load(self.state) == 0
        assert ctypes.string_at(self.state[0], len(kernel.binary)) == kernel.binary

    def __call__(self, call):
        self.made, packed = [], self.call(**{name: call[name] for name, _ in self.call._fields_})
        workspace = self.library.gemm_workspace(self.state, byref(packed))
        return self.library.gemm_launch(self.state, byref(packed), c_void_p(STREAM)), workspace, self.made


def some_call(draw, problem):
    aligned = draw.random() < 0.5
    call = {
        size: draw.choice([1, 7, 64, 300, 4097, 50257][: None if problem.plain else 4]) * (8 if aligned else 1)
        for size in "mnk"
    }
    call["k"] *= draw.random() < 0.9
    for index, name in enumerate("abcd", 1):
        call[name] = (index << 40) + (0 if aligned else 2 * draw.randrange(16))
        call[f"ld{name}"] = call[problem.dimensions(name)[1]] + draw.choice([0, 8] * 8 + [1 << 24])
    for index, name in enumerate(parts.parts(problem), 7):
        call = {name: index << 40, f"ld{name}": draw.choice([0, 40])} | call
        call |= {each: draw.choice([1, 1 << 20]) * (16 if aligned else 4) for each in parts.distances(problem, name)}
    call |= {"a_rows": call["m"], "d_rows": call["m"]} | {name: draw.randint(1, 3) for name in parts.counts(problem)}
    call["ldb"] += -call["ldb"] % (problem.b.aligned(16) if aligned else problem.b.packing)
    call |= {"bias": 5 << 40, "workspace": 6 << 40, "workspace_bytes": 1 << 50, "alpha": 0.5, "units": UNITS}
    absent = dict.fromkeys(("beta", "reads_c", "c", "ldc", *parts.distances(problem, "c")), 0)
    return call | draw.choice([absent, *[{"beta": -2.0, "reads_c": 1}] * bool(problem.c)])


def assert_agrees(kernel, launcher):
    draw, taken = random.Random(0), set()
    for _ in range(150):
        call = some_call(draw, kernel.problem)
        index, entry = next(item for item in enumerate(kernel.entries) if evaluate(item[1].condition, call))
        taken.add(index)
        wanted = [
            (each.function, bound.grid, *CONFIGURATION(each), STREAM, bound.values)
            for each in entry.launches
            if (bound := each.bind(call)).grid
        ]
        assert launcher(call) == (0, evaluate(entry.workspace, call), wanted)
    assert len(taken) == len(kernel.entries)


@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
def test_generated_kernels(arch, tmp_path):
    kernel = gemmforge.generate(arch, shape="200x200x256", epilogue="bias")
    assert_agrees(kernel, Launcher(kernel, tmp_path))


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("gfx950", {"dtype": "bf16,mxfp4", "groups": 4, "epilogue": "bias,gated,silu,gather,scatter,row_scale,amax"}),
        ("sm90", {"batch": (2, 2, 2), "epilogue": "relu"}),
    ],
)
def test_kernels_with_further_arrays(arch, options, tmp_path, request):
    if arch == "sm90" and not request.config.getoption("gemmforge_full"):
        pytest.skip("needs the full run")
    kernel = gemmforge.generate(arch, shape="32x64x128", **options)
    launcher = Launcher(kernel, tmp_path)
    assert_agrees(kernel, launcher)
    call = some_call(random.Random(1), kernel.problem) | {"m": 8, "n": 8, "k": 8}
    count, last = parts.counts(kernel.problem)[0], list(parts.parts(kernel.problem))[-1]
    assert launcher(call)[2] and launcher(call | {count: 0}) == (0, 0, [])
    for change in ({count: -1}, {last: 0}, {"b_stride0": -16}, {"b_stride0": 1 << 41}):
        assert launcher(call | change)[::2] == (INVALID, []), change
    wrapping = dict.fromkeys(("n", "k", "lda", "ldb", "ldd", "batch0", "batch1", "batch2"), 1 << 30) | {"groups": 64}
    assert launcher(call | wrapping) == (INVALID, 0, [])


def compile_only(source, include):
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-c", "-I", include, source, "-o", source.with_suffix(".o")]
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags], check=True)


def test_nvidias_own_header_takes_the_launcher(tmp_path):
    header = Path(*pytest.importorskip("nvidia.cu13").__path__, "include", "cuda.h")
    if not header.exists():
        pytest.skip("needs nvidia-cuda-runtime")
    a = np.empty((64, 64), np.float16)
    built = gemmforge.kernel_for(a, a.T, device="emulator:sm90").built
    entry = attrs.evolve(built.entries[0], launches=(attrs.evolve(built.entries[0].launches[0], cluster=16),))
    source = gemmforge.Kernel(attrs.evolve(built, entries=(entry,))).write(tmp_path, "gemm")["launcher"]
    assert "NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1" in source.read_text()
    compile_only(source, header.parent)


def test_opencl_may_follow_an_array_of_pointers(tmp_path):
    a = np.empty((8, 32), np.float16)
    built = gemmforge.kernel_for(a, a.T, device="emulator:xe2").built
    listed = attrs.evolve(built.problem, batching=attrs.evolve(built.problem.batching, dimensions=1, pointers=True))
    for problem, count in ((built.problem, 0), (listed, 3)):
        source = gemmforge.Kernel(attrs.evolve(built, problem=problem)).write(tmp_path / str(count), "gemm")["launcher"]
        assert source.read_text().count("TRY(clSetKernelExecInfo(functions[0], ") == count
    compile_only(source, Path(__file__).parents[1] / "library" / "stand_ins")


def test_pointers_are_only_as_aligned_as_the_call_says(toy, tmp_path):
    built = gemmforge.generate("toy", batch=2, pointers=True).built
    sized = (attrs.evolve(each, workspace=wrap(256 << number)) for number, each in enumerate(built.entries))
    launcher = Launcher(gemmforge.Kernel(attrs.evolve(built, entries=tuple(sized))), tmp_path)
    call = some_call(random.Random(0), built.problem) | dict.fromkeys(("m", "n", "k", "lda", "ldb", "ldc", "ldd"), 64)
    call |= dict.fromkeys("abcd", 256)
    assert [launcher(call | {"alignment": each})[:2] for each in (16, 8, 0)] == [(0, 256), (0, 512), (0, 512)]


def test_every_operation_and_refusal(toy, tmp_path):
    built = gemmforge.generate("toy", epilogue="bias").built
    values = [(M - N) // 24, (M - N) % 24, (K - 99) // 64, M * N // (K + 1), M % N, M ^ N, M | K, M & N]
    values += [minimum(M, N - K), maximum(M - N, K), select(M < N, K, M * (1 << 33) - 5)]
    launch = attrs.evolve(
        built.entries[0].launches[0], grid=K // 64, arguments=tuple(Argument("x", "i64", x) for x in values)
    )
    entries = [attrs.evolve(entry, launches=(launch, launch)) for entry in built.entries]
    kernel = gemmforge.Kernel(attrs.evolve(built, entries=tuple(entries)))
    launcher = Launcher(kernel, tmp_path)
    assert_agrees(kernel, launcher)

    call = some_call(random.Random(0), kernel.problem) | {"m": 9, "n": 9, "k": 640, "beta": 1, "c": 256}
    call |= dict.fromkeys(("lda", "ldb", "ldc", "ldd"), 640)
    assert len(launcher(call)[2]) == 2 and launcher(call | {"m": 0}) == (0, 0, [])
    for name, value in [
        *[("m", -1), ("k", MAX_SIZE + 1), ("a", 0), ("b", 257), ("c", 0), ("bias", 0), ("lda", -640), ("ldd", 8)],
        *[("ldb", 1 << 40), ("workspace", 0), ("workspace", 128), ("workspace_bytes", 255)],
    ]:
        assert launcher(call | {name: value})[::2] == (INVALID, []), name
