"""Intel GPUs, through pyopencl and Intel's OpenCL driver. Memory is coarse-grained SVM, which has plain addresses."""

import contextlib
import ctypes
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.device import DeviceFamily
from gemmforge.driver import ALIGNMENT, DriverDevice
from gemmforge.errors import DeviceError, RequestError, Unavailable
from gemmforge_intel_xe.reader.chips import CHIPS, chip_of

# From cl_ext.h: what cl_intel_device_attribute_query adds, and CL_MEM_ALLOW_UNRESTRICTED_SIZE_INTEL.
_IP_VERSION, _EUS_PER_CORE, _ANY_SIZE = 0x4250, 0x4254, 1 << 23
_SVM_POINTERS = 0x11B6  # CL_KERNEL_EXEC_INFO_SVM_PTRS


@functools.cache
def _binding() -> Any:
    try:
        return importlib.import_module("pyopencl")
    except ImportError:
        raise Unavailable("Intel GPUs need pyopencl: pip install 'gemmforge[opencl]'") from None


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(_binding()._cl.__file__)


@contextlib.contextmanager
def _driver() -> Iterator[Any]:
    cl = _binding()
    try:
        yield cl
    except cl.Error as error:
        raise DeviceError(str(error)) from None


def _call(function: str, handle: Any, name: int, value: Any, *rest: Any) -> None:
    """Gets or sets what pyopencl has no name for, through the library that it is linked with."""
    size = ctypes.c_size_t(ctypes.sizeof(value))
    if status := _library()[function](ctypes.c_void_p(handle.int_ptr), name, size, ctypes.byref(value), *rest):
        raise DeviceError(f"{function} failed: {status}")


def _attribute(device: Any, name: int) -> int:
    _call("clGetDeviceInfo", device, name, value := ctypes.c_uint32(), None)
    return value.value


def _devices() -> dict[str, Any]:
    try:
        with _driver() as cl:
            gpus = [gpu for platform in cl.get_platforms() for gpu in platform.get_devices(cl.device_type.GPU)]
            intel = [gpu for gpu in gpus if "cl_intel_device_attribute_query" in gpu.extensions.split()]
            known = [gpu for gpu in intel if chip_of(_attribute(gpu, _IP_VERSION))]
            others = ", ".join(gpu.name for gpu in gpus) or "no GPU"
    except DeviceError as error:
        raise Unavailable(f"no OpenCL driver answers; install Intel's compute runtime ({error})") from None
    if not known:
        raise Unavailable(f"OpenCL finds {others}, and no chip of {', '.join(CHIPS)}")
    return {f"opencl:{index}": gpu for index, gpu in enumerate(known)}


def _memory(address: int, size: int) -> Any:
    """An address as pyopencl takes one. Nothing is read from it here."""
    return _binding().SVM((ctypes.c_char * size).from_address(address))


class OpenClDevice(DriverDevice):
    """Everything goes through one in-order queue, which is stream 0."""

    def __init__(self, name: str) -> None:
        if name not in (devices := _devices()):
            raise Unavailable(f"there is no {name}; OpenCL finds {', '.join(devices)}")
        self.name, self._device = name, devices[name]
        self._blocks: dict[int, Any] = {}
        self._launching = threading.RLock()  # a kernel object holds the arguments of its next launch
        self._timed: list[Any] | None = None  # the events of launches, while they are being timed
        with _driver() as cl:
            self._version = _attribute(self._device, _IP_VERSION)
            chip = chip_of(self._version)
            assert chip
            self.arch, self.units = chip.name, self._device.max_compute_units // _attribute(self._device, _EUS_PER_CORE)
            self._identity = f"{self._device.name}, IP {self._version:#x}, driver {self._device.driver_version}"
            self._context = cl.Context([self._device])
            self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    @property
    def identity(self) -> str:
        return self._identity

    def load(self, module: Module) -> dict[str, Any]:
        """The driver takes a zebin only with its own die's IP version, so the file is stamped with that."""
        from gemmforge_intel_xe.reader.zebin import version_position  # the ELF library is slow to import

        at = version_position(module.binary)
        chip = chip_of(int.from_bytes(module.binary[at : at + 4], "little"))
        if not chip or chip.name != self.arch:
            raise RequestError(f"{self.name} is {self.arch}, and this zebin is for another chip")
        binary = module.binary[:at] + self._version.to_bytes(4, "little") + module.binary[at + 4 :]
        with _driver() as cl:
            program = cl.Program(self._context, [self._device], [binary]).build()
            return {name: cl.Kernel(program, name) for name in module.resources}

    def launch(self, handle: dict[str, Any], launch: BoundLaunch, stream: int = 0) -> None:
        if stream:
            raise RequestError(f"{self.name} has only stream 0")
        if not launch.grid:
            return
        plan = launch.launch
        kernel, fields = handle[plan.function], zip(plan.arguments, launch.values, launch.fields(), strict=True)
        with self._launching, _driver() as cl:
            for index, (argument, value, packed) in enumerate(fields):
                kernel.set_arg(index, packed if argument.kind != "pointer" else _memory(value, 1) if value else None)
            # The driver makes resident only the allocations that it is told of, and arrays of pointers lead to others.
            if held := tuple(self._blocks):
                _call("clSetKernelExecInfo", kernel, _SVM_POINTERS, (ctypes.c_void_p * len(held))(*held))
            event = cl.enqueue_nd_range_kernel(self._queue, kernel, (launch.grid * plan.threads,), (plan.threads,))
            self._queue.flush()
            if self._timed is not None:
                self._timed.append(event)

    def time(self, queue: Callable[[int], None]) -> float:
        """Nothing starts before all is queued. The driver still submits one by one, so the gaps do not count."""
        with self._launching, _driver() as cl:
            gate, events = cl.UserEvent(self._context), list[Any]()
            try:
                cl.enqueue_barrier(self._queue, [gate])
                queue(0)
                self._timed = events
                queue(0)
            finally:
                self._timed = None
                gate.set_status(cl.command_execution_status.COMPLETE)
            self._queue.finish()
            return float(sum(event.profile.end - event.profile.start for event in events)) / 1e9

    def allocate(self, size: int) -> int:
        with _driver() as cl:  # OpenCL promises an alignment of 128 at most
            block = cl.SVMAllocation(self._context, size + ALIGNMENT, 0, cl.svm_mem_flags.READ_WRITE | _ANY_SIZE)
        address = int(block.svm_ptr + -block.svm_ptr % ALIGNMENT)
        self._blocks[address] = block
        return address

    def release(self, address: int) -> None:
        with self._launching, _driver():
            self._queue.finish()
            self._blocks.pop(address).release()

    def copy_in(self, address: int, host: int, size: int) -> None:
        self._copy(address, host, size)

    def copy_out(self, host: int, address: int, size: int) -> None:
        self._copy(host, address, size)

    def _copy(self, target: int, source: int, size: int) -> None:
        with _driver() as cl:
            cl.enqueue_copy(self._queue, _memory(target, size), _memory(source, size), is_blocking=True)


OPENCL = DeviceFamily("opencl", lambda: list(_devices()), OpenClDevice)
