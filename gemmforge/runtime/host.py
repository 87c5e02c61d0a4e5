"""numpy arrays as operands, mirrored to the device for the length of a call."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import attrs
import numpy as np

from gemmforge import registry
from gemmforge.core.packed import Packed
from gemmforge.core.types import DType, dtype
from gemmforge.device import Device
from gemmforge.errors import RequestError
from gemmforge.runtime.views import View
from gemmforge.runtime.work import Job, plan

_SWAPPED = -1  # as an address, which no kernel can use: the array gets copied


@attrs.frozen
class HostArrays:
    device: Device

    def view(self, array: Any) -> View:
        if isinstance(array, Packed):
            shape = list(array.codes.shape)
            shape[array.axis] = array.k
            return View(array.codes.ctypes.data, tuple(shape), array.codes.strides, array.dtype)
        if not isinstance(array, np.ndarray) or np.ma.isMaskedArray(array):
            raise RequestError(f"operands are all plain numpy arrays or all on a GPU; one is a {type(array).__name__}")
        return View(
            array.ctypes.data if array.dtype.isnative else _SWAPPED, array.shape, array.strides, dtype(array.dtype)
        )

    def empty(self, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        return np.empty(shape, dtype.numpy)

    def assign(self, target: np.ndarray, source: np.ndarray) -> None:
        # ml_dtypes converts its narrow types to numpy's, but not all to each other.
        through = source.dtype != target.dtype and source.itemsize == 1
        np.copyto(target, source.astype(np.float32) if through else source, casting="unsafe")

    def pack(self, array: np.ndarray | Packed, axis: int) -> Packed:
        return array if isinstance(array, Packed) else Packed.of(array, axis)

    def run(self, job: Job, operands: Mapping[str, Any], alpha: float, beta: float) -> None:
        device, result = self.device, operands["d"]
        with ExitStack() as cleanup:

            def hold(address: int) -> int:
                cleanup.callback(device.free, address)
                return address

            addresses = {"d": hold(device.upload(result, writable=True))}
            for name, operand in operands.items():
                array = operand.codes if isinstance(operand, Packed) else operand
                if name == "c" and self.view(array) == self.view(result):
                    addresses[name] = addresses["d"]
                elif name != "d":
                    addresses[name] = hold(device.upload(array)) if array.size else 0
            if job.workspace:
                addresses["workspace"] = hold(device.allocate(job.workspace))
            for launch in job.launches(addresses, alpha, beta):
                device.launch(job.handle, launch)
            device.download(addresses["d"], result)


def arrays(_: np.ndarray, device: str | Device | None) -> HostArrays:
    return HostArrays(registry.device(device))


def operand(array: Any) -> Any:
    """A or B as a call without `out` would multiply it."""
    return array


def matmul(a: np.ndarray, b: Any, *, device: str | Device | None = None, out: Any = None, **keywords: Any) -> Any:
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise RequestError("out is read-only")
    library = arrays(a, device)
    return plan(library, a, b, out=out, **keywords).finish(library)
