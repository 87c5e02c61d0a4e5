"""What the doctor has a device do with a kernel. Both are data that JSON can hold, so that a report can replay them."""

import copy
from typing import Any

import attrs
import numpy as np

import gemmforge
from gemmforge import isolation, registry, verify
from gemmforge.core.kernel import Kernel
from gemmforge.core.types import F32
from gemmforge.device import Device
from gemmforge.errors import CheckFailed
from gemmforge.runtime import dispatch, manifest
from gemmforge.verify import Case, Placement, Values
from gemmforge.verify.guarded import Guarded, framed
from gemmforge_conformance.reports import describe

Task = dict[str, Any]
_PLACES = ("a", "b", "d", "c", "others")


def product(case: Case) -> Task:
    """With the types and layout of the kernel that it is run with."""
    return {"kind": "product", **attrs.asdict(case, recurse=False, filter=lambda field, _: field.name != "problem")}


def _multiply(device: Device, kernel: Kernel, task: Task) -> None:
    places: dict[str, Any] = {name: task[name] and Placement(task[name]) for name in _PLACES}
    fields = {name: value for name, value in task.items() if name in attrs.fields_dict(Case)}
    fields |= places | {"values": Values(task["values"])}
    case = Case(kernel.problem, **fields)
    verify.check(case, device, gemmforge.Kernel(kernel))


def _copy(device: Device, kernel: Kernel, task: Task) -> None:
    """Each box is the first row in A and in D, the first column, and how many rows and columns go from A to D."""
    call = task["call"]
    source, target = (Guarded(F32, (call["m"], call["k"]), False, Placement.DENSE) for _ in range(2))
    source.view[...] = np.arange(source.view.size).reshape(source.view.shape)
    wanted = target.view.copy()
    for first, to, column, rows, columns in task["boxes"]:
        wanted[to : to + rows, column : column + columns] = source.view[first : first + rows, column : column + columns]
    with framed(device, [source, target]) as twin:
        addresses = {"a": twin.upload(source.view), "d": twin.upload(target.view, writable=True)}
        for launch in kernel.entries[0].launches:
            twin.launch(dispatch.handle(device, kernel), launch.bind(call | addresses))
        twin.download(addresses["d"], target.view)
        for address in addresses.values():
            twin.free(address)

    def name(value: float) -> str:
        held = value.is_integer() and 0 <= value < source.view.size
        return f"A{list(divmod(int(value), call['k']))}" if held else "nothing" if np.isnan(value) else f"{value:.9g}"

    if len(wrong := np.argwhere(target.view.view(np.uint32) != wanted.view(np.uint32))):
        at = tuple(wrong[0])
        got, due = (name(float(each[at])) for each in (target.view, wanted))
        raise CheckFailed(f"{len(wrong)} elements are wrong: D{wrong[0].tolist()} has received {got}, not {due}")
    if (byte := target.trampled()) is not None:
        raise CheckFailed(f"a write outside the result, at byte {byte} of D")


def _round_trip(device: Device, kernel: Kernel, task: Task) -> None:
    sent = np.arange(task["words"], dtype=np.uint32)
    address, back = device.upload(sent), np.zeros_like(sent)
    device.download(address, back)
    device.free(address)
    if not np.array_equal(sent, back):
        raise CheckFailed(f"{np.count_nonzero(sent != back)} of {sent.size} words change on their way there and back")


def open_device(name: str, seconds: float) -> dict[str, Any]:
    isolation.step(None, seconds)
    device = registry.device(name)
    return describe(device) | {"units": device.units}


def perform(name: str, units: int, packed: Any, task: Task, seconds: float) -> None:
    """This is what runs in a child process."""
    kernel = manifest.unpack(packed)
    isolation.step(None, seconds)
    device = copy.copy(registry.device(name))
    device.units = units
    dispatch.handle(device, kernel, check=False)
    {"product": _multiply, "copy": _copy, "load": _round_trip}[task["kind"]](device, kernel, task)
