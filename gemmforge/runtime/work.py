"""Turns one product of arrays, of any library, into a job: an entry and the numbers to launch it with."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np

from gemmforge import registry
from gemmforge.core.expr import evaluate
from gemmforge.core.kernel import Kernel
from gemmforge.core.launch import BoundLaunch, Entry
from gemmforge.core.packed import packed_pitch
from gemmforge.core.problem import MAX_PITCH, MAX_SIZE, Problem, Shape
from gemmforge.core.types import BF16, F16, F32, DType
from gemmforge.device import Device
from gemmforge.errors import Refusal, RequestError
from gemmforge.runtime import dispatch, options
from gemmforge.runtime.views import View

_ANY_LAYOUT = {"a": ["r", "c"], "b": ["c", "r"], "d": ["r", "c"]}  # the usual one first


class Arrays(Protocol):
    """What the runtime needs of an array library, on one device."""

    @property
    def device(self) -> Device: ...

    def view(self, array: Any) -> View: ...

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """A new row-major array. Its `swapaxes` is used."""

    def assign(self, target: Any, source: Any) -> None:
        """Copies, broadcasting and converting."""

    def pack(self, array: Any, axis: int) -> Any:
        """A 4-bit array with two elements to a byte along `axis`, and with a `view` of its own shape."""

    def run(self, job: "Job", operands: Mapping[str, Any], alpha: float, beta: float) -> None:
        """Launches `job.launches(...)` on these arrays (of `a`, `b`, `d`, `c`, `bias`), with a workspace if needed."""


@attrs.frozen
class Job:
    """Serves all operands that have the same shapes, strides, types and addresses modulo 16."""

    kernel: Kernel
    entry: Entry
    handle: Any  # of the kernel's module on the device
    call: Mapping[str, int]  # all but the addresses, alpha and beta
    workspace: int  # bytes
    batch: tuple[int, ...]  # what did not fold into m
    batch_strides: Mapping[str, tuple[int, ...]]  # bytes

    def calls(self, addresses: Mapping[str, int], alpha: float, beta: float) -> Iterator[dict[str, Any]]:
        """One for each matrix of the batch. `addresses` has each operand's, and the workspace's if there is one."""
        call = {"c": 0, "bias": 0, "workspace": 0, **addresses, **self.call, "alpha": alpha, "beta": beta}
        for index in itertools.product(*map(range, self.batch)):
            offsets = {name: sum(map(operator.mul, index, strides)) for name, strides in self.batch_strides.items()}
            yield call | {name: addresses[name] + offset for name, offset in offsets.items()}

    def launches(self, addresses: Mapping[str, int], alpha: float, beta: float) -> Iterator[BoundLaunch]:
        for call in self.calls(addresses, alpha, beta):
            yield from (bound for launch in self.entry.launches if (bound := launch.bind(call)).grid)


class Work(NamedTuple):
    job: Job | None  # None for an empty result
    operands: dict[str, Any]  # the caller's own arrays, where they can be used in place
    result: Any  # `operands["d"]`, unless that has to be copied here
    alpha: float
    beta: float

    def finish(self, arrays: Arrays) -> Any:
        if self.job:
            arrays.run(self.job, self.operands, self.alpha, self.beta)
            if self.operands["d"] is not self.result:
                arrays.assign(self.result, self.operands["d"])
        return self.result


class _Geometry(NamedTuple):
    """The shapes of a product, by the rules of `numpy.matmul`."""

    batch: tuple[int, ...]
    shape: Shape
    vector_a: bool
    vector_b: bool

    @classmethod
    def of(cls, a: tuple[int, ...], b: tuple[int, ...]) -> "_Geometry":
        if not a or not b:
            raise RequestError("a and b need at least one dimension; scale by a number with alpha")
        (m, k), (rows, n) = (1, *a)[-2:], b[-2:] if len(b) > 1 else (*b, 1)
        if k != rows:
            raise RequestError(f"shapes {a} and {b} do not multiply: a has {k} columns and b has {rows} rows")
        try:
            batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
        except ValueError:
            raise RequestError(f"the batch dimensions of shapes {a} and {b} do not broadcast") from None
        return cls(batch, Shape(m, n, k), len(a) == 1, len(b) == 1)

    @property
    def result(self) -> tuple[int, ...]:
        return (*self.batch, *[self.shape.m] * (not self.vector_a), *[self.shape.n] * (not self.vector_b))

    def matrices(self, name: str, view: View) -> View:
        """An operand as a whole batch of matrices."""
        if name in "cd":
            view = view.broadcast(self.result)
        view = view.insert(-1) if self.vector_b and name != "a" else view
        view = view.insert(-2) if self.vector_a and name != "b" else view
        return view.broadcast(self.batch + view.shape[-2:])


def _addend_type(name: str, given: DType, problem: Problem, fixed: bool) -> DType:
    """The type in which a kernel reads C or the bias."""
    wanted: DType | None = getattr(problem, name) if fixed else problem.scale
    if wanted is None:
        raise RequestError(f"this kernel was generated without {name}")
    if not fixed and (given == problem.d or (given in (F32, F16, BF16) and wanted == F32)):
        return given
    if not wanted.holds(given):
        raise RequestError(f"{name} is {given}, which does not convert exactly to {wanted}: convert it first")
    return wanted


def _check_shapes(views: Mapping[str, View], geometry: _Geometry) -> None:
    result, n = geometry.result, geometry.shape.n
    if "d" in views and views["d"].shape != result:
        raise RequestError(f"out has shape {views['d'].shape}, and the result has {result}")
    if "d" in views and views["d"].repeats():
        raise RequestError(f"out has elements that share memory (its strides are {views['d'].strides} bytes)")
    if "bias" in views and views["bias"].shape != (n,):
        raise RequestError(f"bias has shape {views['bias'].shape}, and needs ({n},): one element for each column")
    c = views["c"].shape if "c" in views else ()
    if len(c) > len(result) or any(
        extent not in (1, goal) for extent, goal in zip(c[::-1], result[::-1], strict=False)
    ):
        raise RequestError(f"c has shape {c}, which does not broadcast to the result's {result}")


def _fold(views: dict[str, View], layouts: Mapping[str, list[str]]) -> dict[str, View]:
    """Merges batch dimensions into m for as long as they share one B and the other rows are evenly spaced."""
    while len(shape := views["d"].shape) > 2 and shape[-3] * shape[-2] <= MAX_SIZE and not views["b"].strides[-3]:
        count, m, folded = shape[-3], shape[-2], {}
        for name, (address, extents, strides, dtype) in views.items():
            rows, step = extents[-2], strides[-2]
            if name != "b" and count > 1:
                if m > 1 and strides[-3] != m * step:
                    return views
                rows, step = count * m, step if m > 1 else strides[-3]
            view = View(address, (*extents[:-3], rows, extents[-1]), (*strides[:-3], step, strides[-1]), dtype)
            folded[name] = view
        if not all(_layouts(folded, name, layouts[name]) for name in "abd"):
            break
        views = folded
    return views


def _layouts(views: Mapping[str, View], name: str, allowed: list[str]) -> list[str]:
    """The allowed layouts in which a matrix can be used in place; for D, together with C."""
    together = [views[each].readings() for each in ("cd" if name == "d" else name) if each in views]
    return [letter for letter in allowed if all(letter in readings for readings in together)]


class _Placer:
    """Replaces each operand that a kernel cannot use in place with a copy that it can."""

    def __init__(self, arrays: Arrays, geometry: _Geometry, operands: dict[str, Any], views: dict[str, View]) -> None:
        self.arrays, self.geometry, self.operands, self.given = arrays, geometry, operands, views
        self.views = {name: geometry.matrices(name, view) for name, view in views.items() if name != "bias"}

    def replace(self, name: str, dtype: DType, letter: str) -> None:
        shape = self.geometry.result if name in "cd" else self.given[name].shape
        vector = len(shape) < 2 or (name in "cd" and (self.geometry.vector_a or self.geometry.vector_b))
        if letter == "r" or vector:
            copy = self.arrays.empty(shape, dtype)
        else:
            copy = self.arrays.empty((*shape[:-2], shape[-1], shape[-2]), dtype).swapaxes(-1, -2)
        if name != "d":
            self.arrays.assign(copy, self.operands[name])
        self.operands[name], self.given[name] = copy, self.arrays.view(copy)
        if name != "bias":
            self.views[name] = self.geometry.matrices(name, self.given[name])

    def pack(self, name: str) -> None:
        """The bytes are new, or the caller's `Packed` ones: either way a kernel can use them."""
        axis = -2 if name == "b" and not self.geometry.vector_b else -1
        self.operands[name] = self.arrays.pack(self.operands[name], axis)
        self.given[name] = self.arrays.view(self.operands[name])
        self.views[name] = self.geometry.matrices(name, self.given[name])

    def place(self, problem: Problem, layouts: Mapping[str, list[str]], fresh: bool) -> None:
        views, given = self.views, self.given
        for name in "ab":
            dtype, letters = problem.dtype(name).stored, _layouts(views, name, layouts[name])
            if given[name].dtype != dtype or not (letters or dtype.packing > 1):
                self.replace(name, dtype, (letters or layouts[name])[0])
            if dtype.packing > 1:
                self.pack(name)
        if bias := given.get("bias"):
            assert problem.bias
            if bias.dtype != problem.bias or "r" not in bias.insert(-2).readings():
                self.replace("bias", problem.bias, "r")
        d = views.get("d")
        if d is None or not (letters := [letter for letter in layouts["d"] if letter in d.readings()]):
            letters, fresh = layouts["d"][:1], True
            self.replace("d", problem.d, letters[0])
        if problem.c and "c" in views and (views["c"].dtype != problem.c or not _layouts(views, "d", letters)):
            self.replace("c", problem.c, letters[0])
        inputs = (view for name, view in given.items() if name != "d" and (name != "c" or views["c"] != views["d"]))
        if not fresh and any(map(given["d"].overlaps, inputs)):
            self.replace("d", problem.d, _layouts(views, "d", letters)[0])


def plan(
    arrays: Arrays,
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Any = None,
    out: Any = None,
    dtype: Any = None,
    out_dtype: Any = None,
    accumulate: Any = None,
    conjugate: str | None = None,
    strategy: options.StrategyOption = None,
    kernel: Kernel | None = None,
) -> Work:
    """Checks a call, makes its result and copies, and finds or builds its entry, in `kernel` if given."""
    wishes = options.wishes(strategy)
    operands = {name: x for name, x in {"a": a, "b": b, "c": c, "bias": bias, "d": out}.items() if x is not None}
    if a is None or b is None:
        raise RequestError("a and b are arrays, not None")
    given = {name: arrays.view(array) for name, array in operands.items()}
    held = given["a"].dtype, given["b"].dtype
    alpha, beta = options.scales(alpha, beta, c is not None, held[0].complex or held[1].complex)
    geometry = _Geometry.of(given["a"].shape, given["b"].shape)
    _check_shapes(given, geometry)
    if c is not None and not beta:
        del operands["c"], given["c"]

    if out_dtype is None:
        out_dtype = given["d"].dtype if out is not None else kernel.problem.d if kernel else None
    if kernel:
        accumulate, conjugate = _check_kernel_options(kernel.problem, accumulate, conjugate)
    types = _named_types(held, dtype)
    problem = options.problem(types, out_dtype, accumulate, shape=geometry.shape, conjugate=conjugate)
    if out is not None and given["d"].dtype != problem.d:
        raise RequestError(f"out is {given['d'].dtype}, and out_dtype is {problem.d}")
    layouts: Mapping[str, list[str]]
    if kernel:
        _check_kernel(kernel, problem, arrays.device, bias is not None)
        problem = kernel.problem
        layouts = {name: [letter] for name, letter in zip("abd", problem.layout, strict=True)}
    else:
        problem, layouts = _served(arrays.device, problem)
    addends: dict[str, Any] = {
        name: _addend_type(name, given[name].dtype, problem, bool(kernel)) for name in ("c", "bias") if name in given
    }
    problem = attrs.evolve(problem, **addends)
    if 0 in geometry.result:
        return Work(None, {}, arrays.empty(geometry.result, problem.d) if out is None else out, alpha, beta)

    placer = _Placer(arrays, geometry, operands, given)
    placer.place(problem, layouts, out is None)
    job = make_job(arrays.device, problem, _fold(placer.views, layouts), layouts, wishes, kernel)
    return Work(job, operands, operands["d"] if out is None else out, alpha, beta)


def _named_types(held: tuple[DType, DType], dtype: Any) -> tuple[DType, DType]:
    named = held if dtype is None else options.operand_types(dtype)
    for name, own, wanted in zip("ab", held, named, strict=True):
        if not wanted.stored.holds(own):
            raise RequestError(f"{name} is {own}, which does not convert exactly to {wanted}: convert it first")
    if held[0].integer and held[1].integer and not (named[0].integer and named[1].integer):
        raise RequestError("integers are never multiplied as floats: for a float result, set out_dtype")
    return named


def _served(device: Device, problem: Problem) -> tuple[Problem, Mapping[str, list[str]]]:
    """The problem in operand types that the device has, if it has any that hold these, and its possible layouts."""
    a, b = registry.target(device.arch).operand_types(problem) or (problem.a, problem.b)
    packed = {name: _ANY_LAYOUT[name][:1] for name, each in (("a", a), ("b", b)) if each.packing > 1}
    return attrs.evolve(problem, a=a, b=b), _ANY_LAYOUT | packed


def _check_kernel_options(own: Problem, accumulate: Any, conjugate: str | None) -> tuple[DType, str]:
    if accumulate is not None and options.operand_types(accumulate)[0] != own.accumulate:
        raise RequestError(f"a kernel's accumulate is fixed when it is generated, and this one's is {own.accumulate}")
    if conjugate is not None and options.conjugated(conjugate) != own.conjugate:
        raise RequestError(f"a kernel's conjugate is fixed when it is generated, and this one's is {own.conjugate!r}")
    return own.accumulate, own.conjugate


def _check_kernel(kernel: Kernel, asked: Problem, device: Device, has_bias: bool) -> None:
    own = kernel.problem
    if registry.target(device.arch).name != kernel.arch:
        raise RequestError(f"this kernel is for {kernel.arch}, and {device.name} is a {device.arch}")
    if (own.a.stored, own.b.stored, own.d) != (asked.a.stored, asked.b.stored, asked.d):
        types = [f"{each.a} × {each.b} into {each.d}" for each in (own, asked)]
        raise RequestError(f"this kernel multiplies {types[0]}, and the call is {types[1]}")
    if own.bias and not has_bias:
        raise RequestError("this kernel was generated with a bias, and the call has none")


def describe(
    problem: Problem, views: Mapping[str, View], layouts: Mapping[str, list[str]], units: int
) -> tuple[Problem, dict[str, int], dict[str, int]]:
    """The problem with the views' layout and shape; the call without addresses; and addresses that stand for theirs."""
    letters = {name: views[name].best_layout(_layouts(views, name, layouts[name])) for name in "abd"}
    shape = Shape(views["d"].shape[-2], views["d"].shape[-1], views["a"].shape[-1])
    call = {**shape._asdict(), "units": units, "reads_c": int("c" in views)}
    call["ldc"], stand_ins = 0, {"c": 0, "bias": 0, "workspace": 0}
    for name, view in views.items():
        call[f"ld{name}"] = pitch = view.readings()[letters.get(name, letters["d"])]
        stand_ins[name] = view.alignment()
        if view.dtype.bytes(pitch) > MAX_PITCH:
            raise RequestError(f"rows of {name} are {view.dtype.bytes(pitch)} bytes apart; the limit is {MAX_PITCH}")
    return attrs.evolve(problem, layout="".join(letters.values()), shape=shape), call, stand_ins


def make_job(
    device: Device,
    problem: Problem,
    views: Mapping[str, View],
    layouts: Mapping[str, list[str]],
    wishes: Mapping[str, Any],
    kernel: Kernel | None,
) -> Job:
    problem, call, stand_ins = describe(problem, views, layouts, device.units)
    try:
        kernel, entry = dispatch.choose(device, problem, call | stand_ins, wishes, kernel)
    except Refusal:
        # A single row or column can be read either way, and a forced strategy may suit only the other.
        for name, letter in zip("ab", problem.layout, strict=False):
            if wishes and (others := [each for each in _layouts(views, name, layouts[name]) if each != letter]):
                with contextlib.suppress(Refusal):
                    return make_job(device, problem, views, {**layouts, name: others}, wishes, kernel)
        raise
    workspace = int(evaluate(entry.workspace, call | stand_ins))
    batch = views["d"].shape[:-2]
    strides = {name: view.strides[:-2] for name, view in views.items() if batch and 0 not in view.shape}
    return Job(kernel, entry, dispatch.handle(device, kernel), call, workspace, batch, strides)


def prepare(device: Device, b: View, max_m: int, out_dtype: Any) -> None:
    """Readies the entries for dense activations: the best for each power of two of rows, and one for any address."""
    if len(b.shape) != 2:
        raise RequestError(f"prepare takes a matrix, and b has shape {b.shape}")
    k, n = b.shape
    plain, layouts = _served(device, options.problem(b.dtype, out_dtype, shape=(max_m, n, k)))
    biases = [None, plain.d, plain.scale]  # autocast leaves a layer's bias in f32
    biases += [b.dtype] * (b.dtype in (F16, BF16) and plain.scale == F32)

    def dense(address: int, rows: int, columns: int, dtype: DType) -> View:
        pitch = columns * dtype.size if dtype.packing == 1 else packed_pitch(columns)
        return View(address, (rows, columns), (pitch, dtype.size), dtype)

    if plain.b != b.dtype and list(b.readings()) == ["r"] and plain.b.packing == 1:  # each call will convert it
        b = dense(0, k, n, plain.b)
    elif not b.readings() or plain.b != b.dtype or plain.b.packing > 1:  # or copy it
        b = View(0, b.shape, dense(0, n, k, plain.b).strides[::-1], plain.b)
    calls = [(0, min(1 << power, max_m)) for power in range(max_m.bit_length() + 1)]
    calls += [(b.dtype.size, 1), (b.dtype.size, min(max_m | 1, MAX_SIZE - 1))]
    problems = [attrs.evolve(plain, bias=each) for each in dict.fromkeys(biases)]
    for problem, (address, m) in itertools.product(problems, calls if n else ()):
        views = {"a": dense(address, m, k, plain.a), "b": b, "d": dense(0, m, n, plain.d)}
        problem, call, stand_ins = describe(problem, views, layouts, device.units)
        dispatch.prepare(device, problem, call | stand_ins)
