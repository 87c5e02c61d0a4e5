"""numpy arrays as operands, mirrored to the device for the length of a call."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import attrs
import numpy as np

from gemmforge import registry
from gemmforge.core.packed import Packed
from gemmforge.core.types import I32
from gemmforge.device import Device
from gemmforge.emulation.memory import kept_from, span
from gemmforge.errors import RequestError
from gemmforge.runtime import lists, outputs, staging, work
from gemmforge.runtime.job import Job
from gemmforge.runtime.parts import parts
from gemmforge.runtime.views import View, element_type

_SWAPPED = -1  # as an address, which no kernel can use: the array gets copied
_MOST_STAGED = 4096
_staged: dict[Any, staging.Staged] = {}


@attrs.frozen
class HostArrays:
    device: Device

    def view(self, array: Any) -> View:
        if isinstance(array, Packed):
            shape = list(array.codes.shape)
            shape[array.axis] = array.k
            return View(array.codes.ctypes.data, tuple(shape), array.codes.strides, array.dtype)
        if not isinstance(array, np.ndarray) or np.ma.isMaskedArray(array):
            raise RequestError(f"operands are all plain numpy arrays or none is; one is a {type(array).__name__}")
        address = array.ctypes.data if array.dtype.isnative else _SWAPPED
        return View(address, array.shape, array.strides, element_type(array.dtype))

    def new(self, like: View, zeroed: bool = False) -> np.ndarray:
        make = np.zeros if zeroed else np.empty
        if 0 in like.shape or like == View.dense(like.shape, like.dtype):
            return make(like.shape, like.dtype.numpy)
        return np.ndarray(like.shape, like.dtype.numpy, make(like.bounds()[1], np.uint8), strides=like.strides)

    def constant(self, number: float, dtype: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.array(number, dtype)

    def assign(self, target: np.ndarray, source: np.ndarray) -> None:
        if source.dtype == np.int64:
            source = source.clip(np.iinfo(I32.numpy).min, np.iinfo(I32.numpy).max)
        # ml_dtypes converts its narrow types to numpy's, but not all to each other.
        through = source.dtype != target.dtype and source.itemsize == 1
        np.copyto(target, source.astype(np.float32) if through else source, casting="unsafe")

    def pack(self, array: np.ndarray | Packed, axis: int) -> Packed:
        return array if isinstance(array, Packed) else Packed.of(array, axis)

    def run(self, job: Job, operands: Mapping[str, Any], alpha: float, beta: float) -> None:
        device = self.device
        mirrors: dict[View, int] = {}
        with ExitStack() as cleanup:

            def hold(address: int) -> int:
                cleanup.callback(device.free, address)
                return address

            def upload(array: np.ndarray, written: bool) -> int:
                return hold(device.upload(array if written else kept_from(taken, array), writable=written))

            def mirror(operand: Any, written: bool) -> int:
                """One for each view, so that C may be D."""
                array = _stored(operand)
                if array.size and (view := self.view(array)) not in mirrors:
                    mirrors[view] = upload(array, written)
                    results.extend([(mirrors[view], array)] * written)
                return mirrors[view] if array.size else 0

            def address_of(operand: Any, written: bool) -> int:
                """Apart from `mirror`: a closure that called itself would keep the results until a collection."""
                if isinstance(operand, list):
                    return upload(np.array([mirror(each, written) for each in operand], np.uint64), False)
                return mirror(operand, written)

            results: list[tuple[int, np.ndarray]] = []
            written = [name for name, part in parts(job.kernel.problem).items() if part.written and name in operands]
            # An emulator works in place, where an operand's stray reads would meet the stores to a result beside it.
            stacks = (operands[name] for name in written if device.emulated)
            taken = [span(map(_stored, each if isinstance(each, list) else [each])) for each in stacks]
            addresses = {
                name: address_of(operands[name], name in written) for name in (*written, *operands.keys() - written)
            }
            if job.workspace:
                addresses["workspace"] = hold(device.allocate(job.workspace))
            for launch in job.launches(addresses, alpha, beta):
                device.launch(job.handle, launch)
            for address, array in results:
                device.download(address, array)


def _stored(operand: np.ndarray | Packed) -> np.ndarray:
    return operand.codes if isinstance(operand, Packed) else operand


def arrays(_: Any, device: str | Device | None) -> HostArrays:
    return HostArrays(registry.device(device))


def operand(array: Any) -> Any:
    """A or B as a call without `out` would multiply it."""
    return array


def matmul(a: Any, b: Any, **keywords: Any) -> Any:
    _check_writable(keywords)
    library = arrays(a, keywords.get("device"))
    arguments = {"a": a, "b": b, **keywords}
    key = library.device, staging.signature(arguments)
    if not (staged := _staged.get(key)):
        planned = work.plan(library, a, b, **keywords)
        if not (staged := staging.Staged.of(library.device, planned) if key[1] else None):
            return planned.finish(library)
        if len(_staged) >= _MOST_STAGED:
            _staged.clear()
        _staged[key] = staged
    return staged.run(arguments)


def listed(products: list[dict[str, Any]]) -> list[Any]:
    for each in products:
        _check_writable(each)
    return lists.matmul(arrays(None, products[0].get("device")), products, matmul, True)


def _check_writable(keywords: Mapping[str, Any]) -> None:
    for name in ("out", "amax", "a_sums", "b_sums"):
        if any(
            isinstance(each, np.ndarray) and not each.flags.writeable for each in outputs.arrays(keywords.get(name))
        ):
            raise RequestError(f"{name} is read-only")
