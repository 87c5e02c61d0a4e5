"""Run by test_cuda_device.py, with the stand-in driver on the library path."""

import ctypes
import mmap
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest

from gemmforge.core.expr import ceil_div, maximum, variable
from gemmforge.core.kernel import Module
from gemmforge.core.launch import Argument, Launch, TensorMap
from gemmforge.device import MOVING
from gemmforge.errors import DeviceError, RequestError, Unavailable
from gemmforge_nvidia_hopper.cuda import FAMILY
from gemmforge_nvidia_hopper.cuda_driver import binding, call
from gemmforge_nvidia_hopper.cuda_launch import patches

LIBRARY = ctypes.CDLL("libcuda.so.1")
A, D = (variable(name, hi=1 << 57, divisor=2) for name in "ad")
M = variable("m", hi=1 << 30)
ROWS = tuple(
    TensorMap(
        2,
        (A + row * 74) // 16 * 16,
        ((A + row * 74) % 16 // 2 + 37, M + 1),
        (M * 0 + 592,),
        (M * 0 + 64, M * 0 + 8),
        128,
    )
    for row in range(2)
)
ARGUMENTS = (
    Argument("m", "i32", M),
    Argument("rows", "tensor_maps", ROWS),
    Argument("alpha", "f32", "alpha"),
    Argument("d", "pointer", D + 6),
)
LAUNCH = Launch("gemm", ceil_div(M, 64) * 2, 384, ARGUMENTS, dynamic_shared_bytes=200_000, cluster=2, overlapped=True)
MODULE = Module("", b"\x7fELF", {}, (".ptx", ".cubin"))
CALL = dict.fromkeys(MOVING, 0) | {"a": (1 << 40) + 2, "d": 1 << 41, "alpha": 1.5, "m": 100}
seen = threading.local()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_ssize_t, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_void_p))
def record(context, settings, parameters):
    maps = [list(words) for words in (ctypes.c_uint64 * 16 * 2).from_address(parameters[1])]
    kinds = {0: ctypes.c_int32, 2: ctypes.c_float, 3: ctypes.c_uint64}
    seen.last = context, settings[:6], maps, [kind.from_address(parameters[at]).value for at, kind in kinds.items()]
    return 0


ctypes.c_void_p.in_dll(LIBRARY, "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value


def expected(values, stream, context=100):
    starts = [values["a"], values["a"] + 74]
    maps = [[at - at % 16, 1, 2, 3, at % 16 // 2 + 37, 101, 0, 0, 0, 64, 592 << 16 | 8, *[0] * 5] for at in starts]
    return context, [4, 384, 200_000, stream, 2, 1], maps, [100, values["alpha"], values["d"] + 6]


def test_only_hopper_is_offered():
    assert FAMILY.names() == ["cuda:0", "cuda:1"]
    device = FAMILY.open("cuda:1")
    assert (device.arch, device.units, device.identity) == ("sm90", 132, "H100, CUDA 13.0")
    with pytest.raises(Unavailable, match=r"A100, of compute capability 8\.0"):
        FAMILY.open("cuda:2")
    for name in ("cuda:3", "cuda:x", "cuda:-1"):
        with pytest.raises(Unavailable, match="has 3 CUDA"):
            FAMILY.open(name)


def test_a_driver_for_cuda_12_is_refused():
    ctypes.c_int.in_dll(LIBRARY, "driver_version").value = 12080
    try:
        with pytest.raises(Unavailable, match=r"for CUDA 12\.8, and .* 580 or later"):
            binding.__wrapped__()
    finally:
        ctypes.c_int.in_dll(LIBRARY, "driver_version").value = 13000


def test_a_time_is_that_of_the_second_graph_and_leaves_nothing_behind():
    device, counts = FAMILY.open("cuda:1"), iter((2, 3))
    run, moving = device.prepare(device.load(MODULE), LAUNCH, CALL), tuple(CALL[name] for name in MOVING)
    assert device.time(lambda stream: [run(moving, stream) for _ in range(next(counts))]) == 3e-3
    with pytest.raises(ZeroDivisionError):
        device.time(lambda stream: 1 / 0)
    assert [ctypes.c_int.in_dll(LIBRARY, name).value for name in ("live", "capturing")] == [0, 0]


def test_a_cluster_of_sixteen_is_asked_for():
    device = FAMILY.open("cuda:0")
    device.launch(device.load(MODULE), attrs.evolve(LAUNCH, grid=M * 16, cluster=16).bind(CALL))
    assert seen.last[1][4] == 16


def test_a_view_goes_there_and_back():
    device = FAMILY.open("cuda:0")
    view = np.arange(60, dtype=np.int16).reshape(6, 10)[1:, 3:8]
    address, copy = device.upload(view), np.zeros((6, 10), np.int16)[1:, 3:8]
    device.download(address, copy)
    device.free(address)
    device.free(device.allocate(0))
    assert np.array_equal(copy, view)


@pytest.mark.parametrize(("rows", "pitch", "calls"), [(300, (1 << 21) - 2, 2), (2, 1 << 31, 4)])
@pytest.mark.parametrize("turned", [False, True])
def test_rows_far_apart_take_one_call_each_way_up_to_the_drivers_pitch(rows, pitch, calls, turned):
    device, copies = FAMILY.open("cuda:0"), ctypes.c_int.in_dll(LIBRARY, "copies")
    view, copy = (np.ndarray((rows, 7), np.int16, mmap.mmap(-1, (rows - 1) * pitch + 16), 2, (pitch, 2)) for _ in "ab")
    view[...], copies.value = np.arange(rows * 7).reshape(rows, 7), 0
    address = device.upload(view.T if turned else view)
    last = ctypes.string_at(address + (rows - 1) * pitch, 14)
    device.download(address, copy.T if turned else copy)
    device.free(address)
    assert (last, copy.tolist(), copies.value) == (view[-1].tobytes(), view.tolist(), calls)


def test_a_launch_during_capture_leaves_the_callers_context_and_mode():
    device = FAMILY.open("cuda:1")
    call("cuCtxPushCurrent", 100)
    ctypes.c_int.in_dll(LIBRARY, "capturing").value = 1
    try:
        device.launch(device.load(MODULE), LAUNCH.bind(CALL), 1 << 45)
        with pytest.raises(DeviceError, match="CAPTURE_UNSUPPORTED"):
            call("cuMemAlloc", 1)
    finally:
        ctypes.c_int.in_dll(LIBRARY, "capturing").value = 0
    assert int(call("cuCtxPopCurrent")) == 100
    assert seen.last == expected(CALL, 1 << 45, context=101)


def test_a_prepared_launch_follows_addresses_from_many_threads_without_encoding():
    device = FAMILY.open("cuda:0")
    run = device.prepare(device.load(MODULE), LAUNCH, CALL)
    encodes = ctypes.c_int.in_dll(LIBRARY, "encodes").value

    def wander(stream):
        rng = random.Random(stream)
        for _ in range(300):
            values = CALL | {name: CALL[name] + 256 * rng.randrange(-4, 4) for name in "ad"}
            values["alpha"] = rng.choice([1.5, -2.0])
            run(tuple(values[name] for name in MOVING), stream)
            assert seen.last == expected(values, stream)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(wander, range(4)))
    assert ctypes.c_int.in_dll(LIBRARY, "encodes").value == encodes


def test_many_maps_of_stacks_move_together_and_a_whole_scale_stays_an_integer():
    def stacked(base):
        return TensorMap(2, base, (M, M, M, M, M), (M * 16, M * 32, M * 48, M * 64), (M * 0 + 8, *[M * 0 + 1] * 4))

    ours, others = (
        [stacked(base // 16 * 16 + 32 * each) for each in range(count)] for base, count in ((A, 2), (D, 30))
    )
    arguments = (ARGUMENTS[0], Argument("rows", "tensor_maps", tuple(ours)), Argument("alpha", "i32", "alpha"))
    launch = attrs.evolve(LAUNCH, arguments=(*arguments, Argument("more", "tensor_maps", tuple(others))))
    device = FAMILY.open("cuda:0")
    run = device.prepare(device.load(MODULE), launch, CALL | {"alpha": 1.0})
    encodes = ctypes.c_int.in_dll(LIBRARY, "encodes").value
    for moved in (CALL | {"alpha": 3.0, "a": CALL["a"] + 512}, CALL | {"alpha": 5, "d": CALL["d"] - 256}):
        run(tuple(moved[name] for name in MOVING), 0)
        _, _, maps, (_, alpha, base) = seen.last
        assert [each[0] for each in maps] + [base] == [moved["a"] - 2, moved["a"] + 30, moved["d"]]
        assert maps[1][2:14] == [5, 0, *[100] * 5, 8, *(1600 * each << 16 | 1 for each in range(1, 5))]
        assert np.float32(alpha).view(np.int32) == moved["alpha"]
    assert ctypes.c_int.in_dll(LIBRARY, "encodes").value == encodes
    with pytest.raises(RequestError, match="not an i32"):
        run(tuple(CALL[name] for name in MOVING), 0)


@pytest.mark.parametrize("value", [maximum(A, D), D // 1024 * 1024, D - A, D * 2])
def test_an_argument_that_is_no_address_plus_a_constant_is_evaluated_each_time(value):
    device = FAMILY.open("cuda:0")
    launch = attrs.evolve(LAUNCH, arguments=(*ARGUMENTS[:3], Argument("d", "pointer", value)))
    assert patches(launch) is None
    moved = CALL | {"a": CALL["a"] + 512, "d": CALL["d"] + 1280}
    device.prepare(device.load(MODULE), launch, CALL)(tuple(moved[name] for name in MOVING), 0)
    assert seen.last[3][2] == launch.bind(moved).values[3]


def test_a_driver_that_stores_addresses_in_another_way_encodes_every_map():
    device, moved = FAMILY.open("cuda:0"), CALL | {"a": CALL["a"] + 512}
    ctypes.c_int.in_dll(LIBRARY, "shifting").value = 4
    try:
        device.prepare(device.load(MODULE), LAUNCH, CALL)(tuple(moved[name] for name in MOVING), 0)
    finally:
        ctypes.c_int.in_dll(LIBRARY, "shifting").value = 0
    assert seen.last[2][0][0] == moved["a"] >> 4


def test_failures_name_the_call():
    device = FAMILY.open("cuda:0")
    with pytest.raises(DeviceError, match="cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE"):
        device.load(attrs.evolve(MODULE, binary=b"text"))
    with pytest.raises(DeviceError, match="launching gemm failed with CUDA_ERROR_INVALID_VALUE"):
        device.launch(device.load(MODULE), attrs.evolve(LAUNCH, dynamic_shared_bytes=1 << 18).bind(CALL))
    assert int(call("cuCtxGetCurrent")) == 0
