"""Devices `cuda:N`: Hopper GPUs through the driver API, in the primary context that torch, CuPy and JAX use too."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np

from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch, Launch
from gemmforge.device import DeviceFamily, Prepared
from gemmforge.driver import DriverDevice, graph_seconds
from gemmforge.errors import Unavailable
from gemmforge_nvidia_hopper.cuda_driver import binding, call
from gemmforge_nvidia_hopper.cuda_launch import PackedLaunch, patches

_PORTABLE_CLUSTER = 8


@attrs.frozen
class _Loaded:
    module: Any
    functions: dict[str, int] = attrs.field(factory=dict)


def _attribute(ordinal: int, name: str) -> int:
    attribute = getattr(binding().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", attribute, call("cuDeviceGet", ordinal)))


def _relaxed() -> Any:
    return binding().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def _product(ordinal: int) -> str:
    name: bytes = call("cuDeviceGetName", 256, call("cuDeviceGet", ordinal))
    return name.partition(b"\0")[0].decode()


def _objection(ordinal: int) -> str:
    """Why our kernels cannot run there, if they cannot: sm_90a code runs on compute capability 9.0 alone."""
    major, minor = (_attribute(ordinal, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    if (major, minor) == (9, 0):
        return ""
    return (
        f"cuda:{ordinal} is {_product(ordinal)}, of compute capability {major}.{minor}, "
        "and gemmforge's NVIDIA kernels need 9.0 (H100, H200); emulator:sm90 runs them anywhere"
    )


class CudaDevice(DriverDevice):
    """Any thread may use it, whatever context is current there; each method leaves that context current."""

    arch = "sm90"

    def __init__(self, name: str) -> None:
        count, number = call("cuDeviceGetCount"), name.removeprefix("cuda:")
        if number not in map(str, range(count)):
            raise Unavailable(f"there is no device {name}: this machine has {count} CUDA device(s), from cuda:0")
        self.name, self.ordinal = name, int(number)
        if objection := _objection(self.ordinal):
            raise Unavailable(objection)
        self.units = _attribute(self.ordinal, "MULTIPROCESSOR_COUNT")
        self._context = int(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", self.ordinal)))

    @property
    def identity(self) -> str:
        version = call("cuDriverGetVersion")
        return f"{_product(self.ordinal)}, CUDA {version // 1000}.{version % 1000 // 10}"

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Also relaxes this thread's capture mode, so that loading a module does not break a graph's capture."""
        call("cuCtxPushCurrent", self._context)
        try:
            mode = call("cuThreadExchangeStreamCaptureMode", _relaxed())
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", mode)
        finally:
            call("cuCtxPopCurrent")

    def load(self, module: Module) -> _Loaded:
        with self._current():
            return _Loaded(call("cuModuleLoadData", module.binary))

    def _function(self, handle: _Loaded, launch: Launch) -> int:
        if launch.function not in handle.functions:
            attributes = binding().CUfunction_attribute
            function = call("cuModuleGetFunction", handle.module, launch.function.encode())
            static = call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            most = _attribute(self.ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
            call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
            if launch.cluster > _PORTABLE_CLUSTER:
                call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            handle.functions[launch.function] = int(function)
        return handle.functions[launch.function]

    def launch(self, handle: _Loaded, launch: BoundLaunch, stream: int = 0) -> None:
        if launch.grid:
            with self._current():
                packed = PackedLaunch(self._context, self._function(handle, launch.launch), launch)
            packed.run((), stream)

    def prepare(self, handle: _Loaded, launch: Launch, call: Mapping[str, Any]) -> Prepared:
        bound, moves = launch.bind(call), patches(launch)
        if moves is not None:
            if not bound.grid:
                return lambda moving, stream: None
            with self._current():
                packed = PackedLaunch(self._context, self._function(handle, launch), bound)
                if packed.follow(moves, call):
                    return packed.run
        return super().prepare(handle, launch, call)

    def time(self, queue: Callable[[int], None]) -> float:
        with self._current():
            call("cuCtxSynchronize")  # its stream would not wait for copies on a thread's own default stream
            return graph_seconds(lambda name, *rest: call(f"cu{name}", *rest), "", _relaxed(), queue)

    def allocate(self, size: int) -> int:
        with self._current():
            return int(call("cuMemAlloc", max(size, 1)))

    def release(self, address: int) -> None:
        with self._current():
            call("cuCtxSynchronize")
            call("cuMemFree", address)

    def copy_in(self, address: int, host: int, size: int) -> None:
        with self._current():  # it may return before the bytes have arrived, but launches on stream 0 wait for them
            call("cuMemcpyHtoD", address, host, size)

    def copy_out(self, host: int, address: int, size: int) -> None:
        with self._current():
            call("cuCtxSynchronize")
            call("cuMemcpyDtoH", host, address, size)

    def copy_rows_in(self, address: int, pitch: int, rows: np.ndarray) -> None:
        if pitch > _attribute(self.ordinal, "MAX_PITCH"):
            super().copy_rows_in(address, pitch, rows)
            return
        with self._current():
            call("cuMemcpy2D", _rows_copy(rows, "src", address, pitch, "dst"))

    def copy_rows_out(self, rows: np.ndarray, address: int, pitch: int) -> None:
        if pitch > _attribute(self.ordinal, "MAX_PITCH"):
            super().copy_rows_out(rows, address, pitch)
            return
        with self._current():
            call("cuCtxSynchronize")
            call("cuMemcpy2D", _rows_copy(rows, "dst", address, pitch, "src"))


def _rows_copy(rows: np.ndarray, host: str, address: int, pitch: int, chip: str) -> Any:
    """`host` and `chip` say which end of the copy each is."""
    copy, kinds, width = binding().CUDA_MEMCPY2D(), binding().CUmemorytype, rows[:1].nbytes
    fields = {f"{host}MemoryType": kinds.CU_MEMORYTYPE_HOST, f"{host}Host": rows.ctypes.data, f"{host}Pitch": width}
    fields |= {f"{chip}MemoryType": kinds.CU_MEMORYTYPE_DEVICE, f"{chip}Device": address, f"{chip}Pitch": pitch}
    for name, value in (fields | {"WidthInBytes": width, "Height": len(rows)}).items():
        setattr(copy, name, value)
    return copy


def _names() -> list[str]:
    objections = [_objection(ordinal) for ordinal in range(call("cuDeviceGetCount"))]
    if all(objections):
        raise Unavailable("; ".join(objections) or "this machine has no CUDA device")
    return [f"cuda:{ordinal}" for ordinal, objection in enumerate(objections) if not objection]


FAMILY = DeviceFamily("cuda", names=_names, open=CudaDevice)
