"""The public functions, and the kernel that `generate` and `load` return."""

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from gemmforge import registry, storage
from gemmforge.arguments import blame, explained
from gemmforge.core import kernel as core
from gemmforge.core.launch import Entry
from gemmforge.core.packed import Packed
from gemmforge.core.problem import Problem
from gemmforge.core.strategy import Strategy
from gemmforge.errors import RequestError, Unavailable
from gemmforge.quantized import Quantized
from gemmforge.runtime import ahead, dispatch, host, launcher, lists, manifest, options, work
from gemmforge.runtime.lists import LISTS
from gemmforge.runtime.stating import addend_type


def front_of(array: Any) -> Any:
    """The module that serves such arrays: see `host`. torch.compile traces this."""
    if isinstance(array, (np.ndarray, Packed, Quantized)):
        return front_of(array.data) if isinstance(array, Quantized) else host
    if not hasattr(array, "__dlpack__"):
        raise RequestError(f"operands are numpy arrays, torch tensors or DLPack arrays, not {type(array).__name__}")
    try:
        import gemmforge.torch
    except ModuleNotFoundError as error:
        raise Unavailable(f"a {type(array).__name__} as an operand needs the package {error.name}") from None
    return gemmforge.torch


def matmul(a: Any, b: Any, **keywords: Any) -> Any:
    """`epilogue(alpha · a @ b + beta · c + bias)`, with shapes as in `numpy.matmul` and layouts read from the strides.

    `a` and `b` are arrays or `Quantized` matrices; or lists of them, which give a list.

    Keywords:
        c: broadcasts to the result. With `beta=0` it is never read.
        alpha, beta: both 1 by default; whole numbers for an integer result.
        bias: one element for each column of `b`, added to every row.
        out: receives the result. It may be `c`, and may overlap any operand.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.
        gate: `"interleaved"` or `"halves"`: the product's columns are pairs, which give `activation(gate) * up`.
        epilogue: a function over `gemmforge.math`, of the value (or of a pair, without an activation) and `inputs`.
        inputs: arrays and numbers for that function, each of which broadcasts to the result.
        clamp: `(lowest, highest)`, applied last; None for no limit.
        triangle: `"lower"` or `"upper"`. The other elements of `out` stay; those of a new result are 0.
        dtype: the types to multiply in, such as `"tf32"` for f32 arrays; by default the arrays' own.
        out_dtype: by default the type of `out`, or else of the inputs.
        accumulate: the type of the sums; by default f32, or i32, f64 or a complex type for such inputs.
        conjugate: `"a"`, `"b"` or `"ab"`, to multiply the complex conjugates of those.
        deterministic: False allows sums in an order that varies from run to run.
        batch_invariant: True makes a row's bits independent of the other rows and of their number.
        device: such as `"cuda:0"` or `"emulator:gfx950"`. By default the tensors' own, or else the first GPU.
        strategy: fields to fix, such as `"tile=128x128x64,stages=3"`, or a whole `Strategy`.
    """
    try:  # as `explained` does, without the time of another call
        if type(a) in LISTS or type(b) in LISTS:
            products = lists.items({"a": a, "b": b, **keywords})
            return front_of(products[0]["a"]).listed(products) if products else []
        return front_of(a).matmul(a, b, **keywords)
    except Exception as error:
        blame(error, {"a": a, "b": b, **keywords})
        raise


def grouped_matmul(
    a: Any,
    experts: Any,
    offsets: Any,
    *,
    gather: Any = None,
    scatter: Any = None,
    row_scale: Any = None,
    **keywords: Any,
) -> Any:
    """Multiplies each group of `a`'s rows by its own matrix, in one launch that reads the groups' sizes on the device.

    It takes `matmul`'s keywords, with a `bias` of E × n. Rows that get no product stay as they are in `out`, and are 0
    in a new result.

    Args:
        a: rows × k.
        experts: E × k × n.
        offsets: E integers: group g is rows `offsets[g - 1]` to `offsets[g]`, and the first starts at 0.
        gather: row i of the product is made from `a[gather[i]]`, or from zeros if that number is out of range.
        scatter: row i goes to `out[scatter[i]]`, or nowhere if that number is out of range. No number may repeat.
        row_scale: row i is multiplied by `row_scale[i]`, after the epilogue.
    """
    if offsets is None:
        raise RequestError("offsets is an array with each group's end row, not None")
    if type(a) in LISTS or type(experts) in LISTS:
        raise RequestError("a is one matrix, and experts one array of E × k × n: stack the list")
    return matmul(a, experts, offsets=offsets, gather=gather, scatter=scatter, row_scale=row_scale, **keywords)


@explained
def kernel_for(a: Any, b: Any, **keywords: Any) -> "Kernel | None":
    """The kernel of one entry that `matmul` runs for these arguments, without running it; None for an empty result.

    With `offsets`, it is `grouped_matmul`'s.
    """
    front = front_of(a)
    if keywords.get("out") is None:
        a, b = front.operand(a), front.operand(b)
    job = work.plan(ahead.Phantoms(front.arrays(a, keywords.get("device"))), a, b, **keywords).job
    return Kernel(job.kernel) if job else None


@explained
def prepare(b: Any, max_m: int = 8192, *, a: Any = None, **keywords: Any) -> None:
    """Builds and loads all that `matmul(a, b, **keywords)` needs for a contiguous `a` of up to `max_m` rows.

    That covers every other matrix with b's shape, strides and alignment; and, if no bias is given, calls with a bias
    of the result's type, of the sums' or of a 16-bit a's. `a` has b's type, as autocast leaves it, or the first of a
    pair given as `dtype`. Beside `Quantized` weights it is `dtype`'s, or else bf16, or f16 if their scales are.
    Or it is like the example `a`, which may be `Quantized`. That, like any array with a row for each of its own, may
    have any number of rows from 2.
    """
    if not hasattr(max_m, "__index__") or max_m < 1:
        raise RequestError(f"max_m is a whole number from 1, not {max_m!r}")
    if keywords.keys() & {"c", "out", "strategy"}:
        raise RequestError("prepare takes no c, out or strategy: make one such call to build its kernel")
    front, keywords = front_of(b), {name: each for name, each in keywords.items() if name not in ("alpha", "beta")}
    arrays = front.arrays(b, keywords.get("device"))
    ahead.prepare(arrays, front.operand(a), front.operand(b), operator.index(max_m), keywords)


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
        return matmul(a, b, kernel=self.built, **keywords)

    @explained
    def write(self, folder: str | os.PathLike[str], name: str | None = None) -> dict[str, Path]:
        """Writes the files, and returns the paths of `assembly`, `binary`, `launcher`, `header`, `manifest`."""
        return manifest.save(self.built, storage.path(folder), launcher.stem(name or self.name))

    def save(self, folder: str | os.PathLike[str], name: str | None = None) -> Path:
        """Writes the kernel's files, and returns the path of its manifest."""
        return self.write(folder, name)["manifest"]


@explained
def generate(
    arch: str,
    *,
    dtype: Any = "bf16",
    out_dtype: Any = None,
    accumulate: Any = None,
    layout: str = "rcr",
    shape: str | Sequence[int] = options.LARGE,
    epilogue: Any = None,
    conjugate: str | None = None,
    strategy: options.StrategyOption = None,
    **more: Any,
) -> Kernel:
    """A checked kernel that is right for every size, stride and address. `shape` only steers its strategy.

    It takes `alpha`, `beta` and, unless it is gated, a C. That and any bias have the result's type or, beside a
    result of 8 bits or fewer, the type that it would have by default.

    Keywords:
        epilogue: words, such as `"bias,gelu"`; a function; or a list of both. The words are `bias`, an activation,
            `gated`, and those of `matmul`'s and `grouped_matmul`'s keywords that bring an array: `out_scale` (one
            number, or `out_scale:row`, `out_scale:column`), `out_zero_point`, `amax`, `seed`, `a_sums`, `b_sums`,
            `gather`, `scatter`, `row_scale`.
        inputs: the function's, each a type and what it varies along: `("f32", "bf16:n", "bf16:mn")`.
        scales: of A and B, such as `"1x128,128x128"`, `"row"` or `"none,1x128:f16:u8"`. An MX type implies them.
        batch: the extent of a batch in one launch, or up to three. With `pointers=True` it is one of lists.
        groups: the number of experts, for a kernel that takes `offsets`. Like `batch`, it only steers the strategy.
        clamp, triangle, out_block, deterministic: as for `matmul`.
    """
    backend = registry.backend(arch)
    problem = options.problem(dtype, out_dtype, accumulate, layout, shape, epilogue, conjugate, **more)
    if problem.batch_invariant:
        raise RequestError("batch_invariant is for matmul, which chooses among many entries: use prepare to build them")
    c = None if problem.epilogue.gated else addend_type(problem)
    return Kernel(dispatch.total_kernel(backend, attrs.evolve(problem, c=c), options.wishes(strategy)))


@explained
def load(path: str | os.PathLike[str]) -> Kernel:
    """The kernel that a manifest describes. Loading runs no code and needs no assembler."""
    if not isinstance(path, str | os.PathLike):
        raise RequestError(f"load takes the path that Kernel.save returned, not a {type(path).__name__}")
    return Kernel(manifest.load(path))
