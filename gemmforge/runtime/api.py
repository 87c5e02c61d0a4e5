"""The public functions, and the kernel that `generate` and `load` return."""

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from gemmforge import registry
from gemmforge.core import kernel as core
from gemmforge.core.launch import Entry
from gemmforge.core.packed import Packed
from gemmforge.core.problem import Problem
from gemmforge.core.strategy import Strategy
from gemmforge.device import Device
from gemmforge.errors import RequestError, Unavailable
from gemmforge.runtime import dispatch, host, launcher, manifest, options, work

DeviceOption = str | Device | None


def _front(array: Any) -> Any:
    """The module that serves such arrays, with `arrays`, `operand` and `matmul`. torch.compile traces this."""
    if isinstance(array, (np.ndarray, Packed)):
        return host
    if not hasattr(array, "__dlpack__"):
        raise RequestError(f"operands are numpy arrays, torch tensors or DLPack arrays, not {type(array).__name__}")
    try:
        import gemmforge.torch
    except ModuleNotFoundError as error:
        raise Unavailable(f"a {type(array).__name__} as an operand needs the package {error.name}") from None
    return gemmforge.torch


def matmul(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: complex = 1.0,
    beta: complex | None = None,
    bias: Any = None,
    out: Any = None,
    dtype: Any = None,
    out_dtype: Any = None,
    accumulate: Any = None,
    conjugate: str | None = None,
    device: DeviceOption = None,
    strategy: options.StrategyOption = None,
) -> Any:
    """`alpha · a @ b + beta · c + bias`, with shapes as in `numpy.matmul` and layouts read from the strides.

    Keywords:
        c: broadcasts to the result. With `beta=0` it is never read.
        alpha, beta: both 1 by default; whole numbers for an integer result.
        bias: n elements, added to every row.
        out: receives the result. It may be `c`, and may overlap any operand.
        dtype: the types to multiply in, such as `"tf32"` for f32 arrays; by default the arrays' own.
        out_dtype: by default the type of `out`, or else of the inputs.
        accumulate: the type of the sums; by default f32, or i32, f64 or a complex type for such inputs.
        conjugate: `"a"`, `"b"` or `"ab"`, to multiply the complex conjugates of those.
        device: such as `"cuda:0"` or `"emulator:gfx950"`. By default the tensors' own, or else the first GPU.
        strategy: fields to fix, such as `"tile=128x128x64,stages=3"`, or a whole `Strategy`.
    """
    return _front(a).matmul(
        a,
        b,
        c=c,
        alpha=alpha,
        beta=beta,
        bias=bias,
        out=out,
        dtype=dtype,
        out_dtype=out_dtype,
        accumulate=accumulate,
        conjugate=conjugate,
        device=device,
        strategy=strategy,
    )


def kernel_for(a: Any, b: Any, *, device: DeviceOption = None, **keywords: Any) -> "Kernel | None":
    """The kernel of one entry that `matmul` runs for these arguments, without running it; None for an empty result."""
    front = _front(a)
    if keywords.get("out") is None:
        a, b = front.operand(a), front.operand(b)
    job = work.plan(front.arrays(a, device), a, b, **keywords).job
    return Kernel(job.kernel) if job else None


def prepare(b: Any, max_m: int = 8192, *, device: DeviceOption = None, out_dtype: Any = None) -> None:
    """Builds and loads all that `matmul(a, b)` needs for a contiguous `a` of b's type and up to `max_m` rows.

    That covers every other matrix with b's shape, strides and alignment, and calls with a bias of the result's type,
    of the sums' or of a 16-bit b's. Under autocast, it is for b as cast.
    """
    if not hasattr(max_m, "__index__") or max_m < 1:
        raise RequestError(f"max_m is a whole number from 1, not {max_m!r}")
    front = _front(b)
    arrays = front.arrays(b, device)
    work.prepare(arrays.device, arrays.view(front.operand(b)), operator.index(max_m), out_dtype)


@attrs.frozen(repr=False)
class Kernel:
    """Code for one chip, types and layout, and the plan for launching it."""

    built: core.Kernel

    @property
    def name(self) -> str:
        return manifest.name(self.built)

    @property
    def arch(self) -> str:
        return self.built.arch

    @property
    def problem(self) -> Problem:
        return self.built.problem

    @property
    def entries(self) -> tuple[Entry, ...]:
        """A call takes the first whose condition holds."""
        return self.built.entries

    @property
    def strategy(self) -> Strategy:
        """Of the first entry, which is the one for aligned calls."""
        return self.entries[0].strategy

    @property
    def assembly(self) -> str:
        return self.built.module.assembly

    @property
    def binary(self) -> bytes:
        return self.built.module.binary

    @property
    def resources(self) -> Mapping[str, Mapping[str, int]]:
        """Registers, shared memory and the like, by device function."""
        return self.built.module.resources

    def __repr__(self) -> str:
        return f"<Kernel {self.name} {self.strategy}>"

    def __call__(self, a: Any, b: Any, **keywords: Any) -> Any:
        """Takes `matmul`'s keywords but `strategy`. An operand in another layout is copied."""
        if "strategy" in keywords:
            raise RequestError("a kernel's strategy is fixed when it is generated")
        return _front(a).matmul(a, b, kernel=self.built, **keywords)

    def write(self, folder: str | os.PathLike[str], name: str | None = None) -> dict[str, Path]:
        """Writes the files, and returns the paths of `assembly`, `binary`, `launcher`, `header`, `manifest`."""
        try:
            return manifest.save(self.built, Path(folder).expanduser(), launcher.identifier(name or self.name))
        except OSError as error:
            raise RequestError(f"cannot write into {folder}: {error.strerror}") from None

    def save(self, folder: str | os.PathLike[str], name: str | None = None) -> Path:
        """Writes the kernel's files, and returns the path of its manifest."""
        return self.write(folder, name)["manifest"]


def generate(
    arch: str,
    *,
    dtype: Any = "bf16",
    out_dtype: Any = None,
    accumulate: Any = None,
    layout: str = "rcr",
    shape: str | Sequence[int] = options.LARGE,
    epilogue: str | None = None,
    conjugate: str | None = None,
    strategy: options.StrategyOption = None,
) -> Kernel:
    """A checked kernel that is right for every size, stride and address. `shape` only steers its strategy.

    It takes `alpha`, `beta` and a C of the result's type; with `epilogue="bias"`, a bias of that type too.
    """
    backend = registry.backend(arch)
    problem = options.problem(dtype, out_dtype, accumulate, layout, shape, epilogue, conjugate)
    return Kernel(dispatch.total_kernel(backend, attrs.evolve(problem, c=problem.d), options.wishes(strategy)))


def load(path: str | os.PathLike[str]) -> Kernel:
    """The kernel that a manifest describes. Loading runs no code and needs no assembler."""
    return Kernel(manifest.load(path))
