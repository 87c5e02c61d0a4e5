"""What a plugin implements to run kernels: on a chip or in an emulator."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import attrs
import numpy as np

from gemmforge.core.epilogue import MAX_INPUTS
from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch, Launch

# What may change between runs of a prepared launch. Most calls have only the first eight.
MOVING = (
    *("a", "b", "c", "d", "bias", "workspace", "alpha", "beta"),
    *(f"{operand}_{part}" for part in ("scale", "zero") for operand in "bad"),
    *("offsets", "gather", "scatter", "row_scale", "amax", "seed"),
    *(f"x{number}" for number in range(MAX_INPUTS)),
    *(f"{operand}_{part}" for part in ("order", "sums", "total") for operand in "ba"),
    "b_words",
)
PERIOD = 256  # addresses move by multiples of this
Prepared = Callable[[tuple[Any, ...], int], None]  # takes MOVING's values, up to the call's last, and a stream


class Device(ABC):
    name: str  # such as cuda:0 or emulator:gfx950
    arch: str
    units: int  # compute units
    emulated: bool = False

    @property
    def identity(self) -> str:
        """Chip and driver, for reports and for remembering a first-use check."""
        return self.name

    @abstractmethod
    def load(self, module: Module) -> Any:
        """Returns a handle for `launch`."""

    @abstractmethod
    def launch(self, handle: Any, launch: BoundLaunch, stream: int = 0) -> None:
        """Queues one function of a loaded module, without waiting for it."""

    def prepare(self, handle: Any, launch: Launch, call: Mapping[str, Any]) -> Prepared:
        """The launch for calls that differ from this one only in MOVING. Override it to do the packing once."""

        @functools.lru_cache(maxsize=1)
        def bind(moving: tuple[Any, ...]) -> BoundLaunch:
            return launch.bind({**call, **dict(zip(MOVING, moving, strict=False))})

        def run(moving: tuple[Any, ...], stream: int) -> None:
            bound = bind(moving)
            if bound.grid:
                self.launch(handle, bound, stream)

        return run

    def time(self, queue: Callable[[int], None]) -> float:
        """Has `queue` launch twice on the stream that it is given, and returns the seconds of the second lot.

        This is the host's clock. A device whose launches can end before the next is queued overrides it with its own.
        """
        flag, ends = np.zeros(1, np.uint8), []
        address = self.upload(flag, writable=True)
        try:
            for _ in range(2):
                queue(0)
                self.download(address, flag)
                ends.append(perf_counter())
        finally:
            self.free(address)
        return ends[1] - ends[0]

    @abstractmethod
    def allocate(self, size: int) -> int:
        """The address of `size` bytes with arbitrary contents, aligned to 256."""

    @abstractmethod
    def upload(self, array: np.ndarray, writable: bool = False) -> int:
        """Mirrors a view (strides not negative) and returns the address of its first element.

        The mirror has the same strides, and the same address modulo 256. The caller may drop the view, so a device
        that works on it in place keeps it until `free`. Only stream 0 and `time` have to wait for the copy.
        """

    @abstractmethod
    def download(self, address: int, array: np.ndarray) -> None:
        """Waits for what was launched, and copies a mirror's elements back into its view."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Releases what `allocate` or `upload` returned."""


@attrs.frozen
class DeviceFamily:
    """Devices that share a driver, which is not loaded before one of these functions is called."""

    prefix: str  # of its devices' names; several families may share `emulator`
    names: Callable[[], Sequence[str]]  # raises Unavailable, with the reason, if the driver is missing
    open: Callable[[str], Device]
