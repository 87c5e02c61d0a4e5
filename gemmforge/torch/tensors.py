"""torch tensors as the runtime's arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import attrs
import numpy as np
import torch
from torch import Tensor

from gemmforge import registry
from gemmforge.core import types
from gemmforge.device import PERIOD, Device, Prepared
from gemmforge.errors import RequestError
from gemmforge.runtime.host import HostArrays
from gemmforge.runtime.job import Job
from gemmforge.runtime.views import View, element_type

_LAZY = -1  # the address of a lazy tensor. No kernel can use it, so the tensor gets copied
_C: Any = torch._C


def current_stream(index: int | None) -> int:
    """The public form takes microseconds. The CPU has no index."""
    return 0 if index is None else _C._cuda_getCurrentRawStream(index)


def guard(tensors: Iterable[Tensor]) -> Callable[..., bool]:
    """Tells whether distinct tensors are like these, as torch.compile does in C++.

    It compares classes, shapes, strides, types, devices, `requires_grad` and the dispatch keys in force. The keys tell
    of transforms and torch.jit, but not of dispatch modes.
    """
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory lacks its values."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def torch_type(dtype: types.DType) -> torch.dtype:
    if dtype.packing > 1:
        raise RequestError(f"torch has no tensors of {dtype}: pass their bytes as Quantized({dtype.name!r}, data)")
    found: torch.dtype = getattr(torch, dtype.numpy_name)
    return found


def constant(place: torch.device, number: float, dtype: str) -> Tensor:
    """Filled by a launch, so the host does not wait, and a graph can capture it."""
    plain = number.item() if isinstance(number, np.generic) else number
    if dtype == "float32" and abs(plain) > torch.finfo(torch.float32).max:  # torch would raise, where numpy rounds
        plain = torch.inf if plain > 0 else -torch.inf
    return torch.full((), plain, dtype=getattr(torch, dtype), device=place)


def _numpy(tensor: Tensor) -> np.ndarray:
    """The same memory, if it is not empty. torch itself converts no type that numpy lacks."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
    return (
        tensor.detach()
        .resolve_conj()
        .resolve_neg()
        .view(integers[tensor.itemsize])
        .numpy()
        .view(element_type(tensor.dtype).numpy)
    )


@attrs.frozen
class TorchArrays:
    """Tensors on a GPU are used where they are. Those on the CPU are mirrored, as numpy arrays are."""

    device: Device
    place: torch.device

    @classmethod
    def of(cls, tensor: Tensor, device: str | Device | None) -> Self:
        place = tensor.device
        if place.type == "cpu":
            return cls(registry.device(device), place)
        if place.type != "cuda":
            raise RequestError(f"gemmforge takes tensors on cuda (ROCm too) or cpu, not on {place}")
        own = f"{'hip' if torch.version.hip else 'cuda'}:{place.index}"
        chosen = registry.device(own if device in (None, "cuda", str(place)) else device)
        if chosen.name != own:
            raise RequestError(f"the tensors are on {own} and device is {chosen.name}: move them, or leave device out")
        return cls(chosen, place)

    @property
    def resident(self) -> bool:
        """Whether the device can use the tensors' own addresses."""
        return self.place.type != "cpu"

    def view(self, array: Any) -> View:
        if not isinstance(array, Tensor) or array.device != self.place:
            where = f"on {array.device}" if isinstance(array, Tensor) else f"a {type(array).__name__}"
            raise RequestError(f"one operand is a tensor on {self.place} and another is {where}")
        if array.layout != torch.strided or array.is_nested:
            raise RequestError("operands are dense tensors, not sparse or nested ones")
        strides = tuple(stride * array.itemsize for stride in array.stride())
        address = _LAZY if is_lazy(array) else array.data_ptr()
        return View(address, tuple(array.shape), strides, element_type(array.dtype))

    def span(self, tensor: Tensor) -> int:
        low, high = self.view(tensor).bounds()
        return high - low

    def new(self, like: View, zeroed: bool = False) -> Tensor:
        made = torch.empty_strided(like.shape, like.steps, dtype=torch_type(like.dtype), device=self.place)
        return made.zero_() if zeroed else made

    def workspace(self, size: int) -> Tensor:
        """It may be freed after the launch: torch's allocator hands it out again only to later work on this stream."""
        return torch.empty(size, dtype=torch.uint8, device=self.place)

    def constant(self, number: float, dtype: str) -> Tensor:
        return constant(self.place, number, dtype)

    def assign(self, target: Tensor, source: Tensor) -> None:
        wide = source.dtype is torch.int64
        target.detach().copy_(source.clamp(-(1 << 31), (1 << 31) - 1) if wide else source.detach())

    def pack(self, array: Tensor, axis: int) -> Any:
        raise RequestError("torch has no tensors of 4-bit values: pass their bytes as Quantized(dtype, data)")

    def run(self, job: Job, operands: Mapping[str, Any], alpha: float, beta: float) -> None:
        if self.resident:
            self.launch(job, operands, alpha, beta)
        else:
            mirrored = {name: [*map(_numpy, x)] if isinstance(x, list) else _numpy(x) for name, x in operands.items()}
            HostArrays(self.device).run(job, mirrored, alpha, beta)

    def launch(self, job: Job, operands: Mapping[str, Any], alpha: float, beta: float) -> list[Prepared]:
        """As `Job.run`, on resident tensors and the current stream."""
        addresses = {name: x.data_ptr() for name, x in operands.items() if not isinstance(x, list)}
        if listed := {name: each for name, each in operands.items() if name not in addresses}:
            pointers = self._pointers([list(map(Tensor.data_ptr, each)) for each in listed.values()])
            addresses |= {name: pointers.data_ptr() + 8 * pointers.stride(0) * row for row, name in enumerate(listed)}
        if job.workspace:
            addresses["workspace"] = (_held := self.workspace(job.workspace)).data_ptr()
        return job.run(self.device, addresses, alpha, beta, current_stream(self.place.index))

    def _pointers(self, rows: list[list[int]]) -> Tensor:
        """From pinned memory, which torch keeps until the copy has run, so the host does not wait."""
        count = len(rows[0])
        shape = len(rows), count + -count % (PERIOD // 8)
        table = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=self.place.type == "cuda")
        table.numpy()[:, :count] = rows
        return table.to(self.place, non_blocking=True)
