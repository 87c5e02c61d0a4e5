"""torch tensors as the runtime's arrays."""

from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np
import torch
from torch import Tensor

from gemmforge import registry
from gemmforge.core import types
from gemmforge.device import Device
from gemmforge.errors import RequestError
from gemmforge.runtime.host import HostArrays
from gemmforge.runtime.views import View
from gemmforge.runtime.work import Job

_NEGATED = -1  # as an address, which no kernel can use: the tensor gets copied


def torch_type(dtype: types.DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.numpy_name)
    return found


def _numpy(tensor: Tensor) -> np.ndarray:
    """The same memory, if it is not empty. torch itself converts no type that numpy lacks."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
    return (
        tensor.detach()
        .resolve_conj()
        .resolve_neg()
        .view(integers[tensor.itemsize])
        .numpy()
        .view(types.dtype(tensor.dtype).numpy)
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
        address = _NEGATED if array.is_neg() or array.is_conj() else array.data_ptr()
        return View(address, tuple(array.shape), strides, types.dtype(array.dtype))

    def empty(self, shape: tuple[int, ...], dtype: types.DType) -> Tensor:
        return torch.empty(shape, dtype=torch_type(dtype), device=self.place)

    def assign(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source.detach())

    def pack(self, array: Tensor, axis: int) -> Any:
        raise RequestError("torch has no tensors of 4-bit values: pass numpy arrays of ml_dtypes.int4 or uint4")

    def run(self, job: Job, operands: Mapping[str, Tensor], alpha: float, beta: float) -> None:
        """For tensors on the CPU; `eager` launches on the others."""
        HostArrays(self.device).run(job, {name: _numpy(each) for name, each in operands.items()}, alpha, beta)
