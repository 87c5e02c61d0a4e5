"""AMD GPUs, through hip-python and the HIP runtime."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.device import DeviceFamily
from gemmforge.driver import DriverDevice, graph_seconds
from gemmforge.errors import DeviceError, RequestError, Unavailable

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3  # HIP_LAUNCH_PARAM_*, in hip_runtime_api.h
_LOADING = threading.Lock()


def _shared_runtime() -> str | None:
    """The runtime that this process has loaded, or the one that torch will: two would not share streams or memory."""
    maps = Path("/proc/self/maps")
    if maps.exists() and (loaded := re.search(rb" (/(?:.*/)?libamdhip64[^/\n]*)$", maps.read_bytes(), re.MULTILINE)):
        return os.fsdecode(loaded[1])
    torch = importlib.util.find_spec("torch")
    bundled = torch and torch.origin and Path(torch.origin).with_name("lib") / "libamdhip64.so"
    return str(bundled) if bundled and bundled.exists() else None


@functools.cache
def _binding() -> Any:
    try:
        hip = importlib.import_module("rocm.bindings.hip")
        paths: Any = importlib.import_module("rocm.bindings.util.paths")
    except ImportError:
        raise Unavailable("AMD GPUs need hip-python: pip install 'gemmforge[hip]'") from None
    # The binding asks this function once, at its first call, and has no setting that names a file.
    with _LOADING:
        search, shared = paths.get_library_path, _shared_runtime()
        if shared:
            paths.get_library_path = lambda name: os.fsencode(shared) if name == "amdhip64" else search(name)
        try:
            hip.hipRuntimeGetVersion()
        except RuntimeError as error:
            raise Unavailable(f"no HIP runtime; install ROCm or a ROCm build of torch ({error})") from None
        finally:
            paths.get_library_path = search
    return hip


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_binding(), function)(*arguments)
    if status:
        _binding().hipGetLastError()  # or torch would take the error for its own
        if "StreamCapture" in status.name:  # or the first-use check would blame the kernel
            raise RequestError(
                f"{function} cannot run while a graph is captured: make the call once before the capture"
            )
        raise DeviceError(f"{function} failed: {status.name}")
    return results[0] if results else None


def _names() -> list[str]:
    try:
        return [f"hip:{index}" for index in range(_call("hipGetDeviceCount"))]
    except DeviceError as error:
        raise Unavailable(f"HIP finds no GPU: {error}") from None


@attrs.frozen
class _Loaded:
    module: Any
    image: bytes  # the runtime may read it until the module is unloaded
    functions: dict[str, Any]


class HipDevice(DriverDevice):
    def __init__(self, name: str) -> None:
        if name not in (names := _names()):
            raise Unavailable(f"there is no {name}; HIP finds {', '.join(names) or 'no GPU'}")
        self.name, self._index = name, names.index(name)
        properties = _call("hipGetDeviceProperties", self._index)
        features = properties.gcnArchName  # such as gfx942:sramecc+:xnack-
        self.arch, self.units = features.partition(":")[0], properties.multiProcessorCount
        self._identity = f"{properties.name}, {features}, HIP {_call('hipRuntimeGetVersion')}"

    @property
    def identity(self) -> str:
        return self._identity

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """The thread's current device is torch's too, so it is put back."""
        before = _call("hipGetDevice")
        if before != self._index:
            _call("hipSetDevice", self._index)
        try:
            yield
        finally:
            if before != self._index:
                _call("hipSetDevice", before)

    def load(self, module: Module) -> _Loaded:
        with self._current():
            loaded = _call("hipModuleLoadData", module.binary)
            functions = {name: _call("hipModuleGetFunction", loaded, name.encode()) for name in module.resources}
        return _Loaded(loaded, module.binary, functions)

    def launch(self, handle: _Loaded, launch: BoundLaunch, stream: int = 0) -> None:
        plan = launch.launch
        if launch.grid * plan.threads >= 2**32:
            raise DeviceError(f"HIP launches fewer than 2³² threads at once, not {launch.grid} × {plan.threads}")
        if not launch.grid:
            return
        packed = launch.packed()
        buffer, size = ctypes.create_string_buffer(packed), ctypes.c_size_t(len(packed))
        words = (_BUFFER_POINTER, ctypes.addressof(buffer), _BUFFER_SIZE, ctypes.addressof(size), _END)
        extra = (ctypes.c_void_p * len(words))(*words)
        geometry = (launch.grid, 1, 1, plan.threads, 1, 1, plan.dynamic_shared_bytes)
        with self._current():
            function = handle.functions[plan.function]
            _call("hipModuleLaunchKernel", function, *geometry, stream, None, ctypes.addressof(extra))

    def time(self, queue: Callable[[int], None]) -> float:
        with self._current():
            relaxed = _binding().hipStreamCaptureMode.hipStreamCaptureModeRelaxed
            return graph_seconds(lambda name, *rest: _call(f"hip{name}", *rest), "WithFlags", relaxed, queue)

    def allocate(self, size: int) -> int:
        with self._current():
            return int(_call("hipMalloc", max(size, 1)))

    def release(self, address: int) -> None:
        with self._current():
            _call("hipFree", address)  # waits for the device

    def copy_in(self, address: int, host: int, size: int) -> None:
        with self._current():
            _call("hipMemcpyHtoD", address, host, size)

    def copy_out(self, host: int, address: int, size: int) -> None:
        with self._current():
            _call("hipDeviceSynchronize")  # a copy does not wait for non-blocking streams
            _call("hipMemcpyDtoH", host, address, size)


HIP = DeviceFamily("hip", _names, HipDevice)
