"""The problem that a call's arrays and options ask for; or whether a given kernel is for that problem."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs

from gemmforge import registry
from gemmforge.core import types
from gemmforge.core.epilogue import Input
from gemmforge.core.kernel import Backend
from gemmforge.core.problem import Batching, Problem
from gemmforge.core.scaling import Output, Scaling, sum_block
from gemmforge.core.types import BF16, F16, F32, I8, I32, U8, DType
from gemmforge.device import Device
from gemmforge.errors import RequestError
from gemmforge.runtime import options as readers
from gemmforge.runtime import outputs, recording
from gemmforge.runtime.geometry import Geometry
from gemmforge.runtime.parts import parts
from gemmforge.runtime.reading import ANY_LAYOUT, Reading, Views
from gemmforge.runtime.request import Options, inputs, shown
from gemmforge.runtime.views import BOOL, WIDE_INTEGERS

_INDICES = ("offsets", "gather", "scatter", "seed")


def typed(held: Mapping[str, DType], options: Options) -> Problem:
    """With the types of the operands, the sums and the result, given those of the `oriented` arrays."""
    for name, dtype in held.items():
        index = name in _INDICES
        if name == "seed" and dtype != I32:  # wider ones would saturate, so that most seeds were the same
            raise RequestError(f"seed is an integer, or an array of one i32, not of {dtype.numpy_name}")
        if index and dtype not in (I32, *WIDE_INTEGERS):
            raise RequestError(f"{name} holds whole numbers, as int32 or int64, and not {dtype}")
        if not index and dtype not in types.TYPES and (name[0], dtype) != ("x", BOOL):
            raise RequestError(f"{shown(name)} has the unknown type {dtype.numpy_name}: convert it first")
    own = options.kernel.problem if options.kernel else None
    out_dtype, accumulate, conjugate = options.out_dtype, options.accumulate, options.conjugate
    if out_dtype is None:
        out_dtype = held.get("d", own and own.d)
    if own:
        _unchanged("accumulate", accumulate and readers.operand_types(accumulate)[0], own.accumulate)
        _unchanged("conjugate", conjugate and readers.conjugated(conjugate), own.conjugate)
        accumulate, conjugate = own.accumulate, own.conjugate
    scaled = any(not held[name].integer for name in ("a_scale", "b_scale", "a_zero", "b_zero") if name in held)
    problem = readers.typed(_named_types(held, options), out_dtype, accumulate, conjugate, scaled)
    if held.get("d", problem.d) != problem.d:
        raise RequestError(f"out is {held['d']}, and out_dtype is {problem.d}")
    if held.keys() & {"d_scale", "d_zero"}:  # which may make the epilogue's type a float
        return attrs.evolve(problem, output=Output(Scaling(scale=held.get("d_scale"), zero=held.get("d_zero"))))
    return problem


def _named_types(held: Mapping[str, DType], options: Options) -> tuple[DType, DType]:
    own = held["a"], held["b"]
    named = own if options.dtype is None else readers.operand_types(options.dtype)
    for name, given, wanted, codes in zip("ab", own, named, options.codes, strict=False):
        if codes and given != wanted:
            raise RequestError(f"{name} has {given} codes, and dtype says {wanted}: leave dtype out")
        if not wanted.stored.holds(given):
            raise RequestError(f"{name} is {given}, which does not convert exactly to {wanted}: convert it first")
    if own[0].integer and own[1].integer and not (named[0].integer and named[1].integer):
        raise RequestError("integers are never multiplied as floats: for a float result, set out_dtype")
    return named


def ask(device: Device, geometry: Geometry, views: Views) -> tuple[Problem, Reading]:
    """For `oriented` views. The layouts and the batch's dimensions are still open."""
    options, held = geometry.options, {name: view.dtype for name, view in views.items()}
    for name in ("deterministic", "batch_invariant", "packed"):
        if getattr(options, name) not in (True, False):
            raise RequestError(f"{name} is True or False, not {getattr(options, name)!r}")
    problem = attrs.evolve(
        typed(held, options),
        shape=geometry.shape,
        triangle=options.triangle or "",
        scaling=(_scaling("a", geometry, held), _scaling("b", geometry, held)),
        deterministic=bool(options.deterministic),
        batch_invariant=bool(options.batch_invariant),
    )
    if (output := _output(problem, geometry, views)) != Output():
        problem = attrs.evolve(problem, output=output)
    for name, rows in (("a_sums", views["a"].shape[-2:-1]), ("b_sums", views["b"].shape[-1:])):
        needed = (*rows, Scaling((1, sum_block(problem))).extents(1, geometry.shape.k)[1])
        if name in views and views[name].shape[-2:] != needed:
            raise RequestError(f"{shown(name)} has shape {views[name].shape}, and these operands' blocks need {needed}")
    if options.kernel:
        return _of_kernel(device, problem, held, options)
    read = {
        name: _read_type(name, held[name], problem)
        for name in ("c", "bias", "row_scale", *inputs(held))
        if name in held
    }
    epilogue = recording.recorded(options, problem.scale, len(inputs(held)))
    epilogue = attrs.evolve(epilogue, inputs=tuple(Input(read[name], "") for name in inputs(held)))
    batching = Batching(0, False, "offsets" in held, "gather" in held, "scatter" in held, read.get("row_scale"))
    problem = attrs.evolve(problem, c=read.get("c"), bias=read.get("bias"), epilogue=epilogue, batching=batching)
    return served(device, problem, any(options.codes[:2]))


@functools.lru_cache(maxsize=1024)
def _native(backend: Backend, problem: Problem) -> tuple[DType, DType] | None:
    return backend.target.operand_types(problem)


def served(device: Device, problem: Problem, quantized: bool = False) -> tuple[Problem, Reading]:
    """Plain arrays are converted to types that the device has, if any hold theirs. Codes stay as they are."""
    own = problem.a, problem.b
    a, b = own if quantized else _native(registry.backend(device.arch), problem.shapeless) or own
    layouts = {name: ANY_LAYOUT[name][0] for name, each in (("a", a), ("b", b)) if each.packing > 1}
    layouts |= dict.fromkeys("ad" * problem.batching.groups + "d" * (problem.d.packing > 1), "r")
    return attrs.evolve(problem, a=a, b=b), Reading(ANY_LAYOUT | layouts)


def _output(problem: Problem, geometry: Geometry, views: Views) -> Output:
    options, d = geometry.options, problem.d
    codes, own = options.codes[2], options.kernel and options.kernel.problem.output
    scale, zero = (views[name].dtype if name in views else None for name in ("d_scale", "d_zero"))
    if "d" in views and not codes and (d.packing > 1 or outputs.computed(d, options)):
        raise RequestError(f"a result of {d} with these options is a Quantized, and so out has to be")
    if codes and (codes.transposed or views.keys() & {"d_order", "d_sums", "d_words"}):
        raise RequestError("a Quantized out is not transposed, and has no order or sums, and is not prepacked as a b")
    scaling = outputs.computed(d, options) or (own.scaling if own and own.computed else None)
    if scaling and geometry.output_block:
        raise RequestError("out_block and the MX types compute the scales, so there is no out_scale or out_zero_point")
    if codes:
        given = Scaling(codes.block, scale, zero) if scale or zero else None
        size = geometry.rows, geometry.shape.n
        if (scaling and (not given or _cut(given.block, size) != _cut(scaling.block, size))) or (zero and not scale):
            raise RequestError(f"out has {given or 'no scales'}, and the call computes {scaling or 'scales too'}")
        scaling = given
    elif geometry.output_block:
        scaling = Scaling(geometry.output_block, scale, zero)
    totals = {name: I32 if problem.dtype(name).integer else F32 for name in "ab" if f"{name}_total" in views}
    for name, dtype in {"amax": F32, **{f"{name}_total": each for name, each in totals.items()}}.items():
        if name in views and views[name].dtype != dtype:
            raise RequestError(f"{shown(name)} is an array of {dtype}, not of {views[name].dtype}")
    computed = bool(scaling and not geometry.output_block)
    return Output(scaling, computed, "amax" in views, "seed" in views, "".join(totals))


def _scaling(name: str, geometry: Geometry, held: Mapping[str, DType]) -> Scaling | None:
    codes = geometry.options.codes[name == "b"]
    if codes is None:
        return None
    ordered, summed = f"{name}_order" in held, f"{name}_sums" in held
    if codes.transposed != (name == "b") and (held[name].packing > 1 or ordered):
        way = "matmul(x, w.T) with w of n × k" if name == "b" else "a matrix of m × k, not transposed"
        raise RequestError(f"{name}'s codes are packed or ordered along the other dimension: pass {way}")
    scale, zero = held.get(f"{name}_scale"), held.get(f"{name}_zero")
    if not (scale or zero or ordered or summed):
        return None
    return Scaling(geometry.block(name), scale, zero, ordered=ordered, summed=summed, worded=f"{name}_words" in held)


def _read_type(name: str, given: DType, problem: Problem) -> DType:
    """The type in which a kernel reads an array of the epilogue."""
    given, scale = U8 if given == BOOL else given, problem.scale
    if (given == problem.d and given.bits > 8) or (given in (F32, F16, BF16) and scale == F32):
        return given
    if given == problem.accumulate == I32:
        return given
    if name[0] == "x" and given in (I32, I8, U8) and scale in (F32, I32):
        return given
    return _converted(name, given, scale)


def _converted(name: str, given: DType, wanted: DType) -> DType:
    if not wanted.holds(U8 if given == BOOL else given):
        advice = "set out_dtype to a float type" if wanted.integer > given.integer else "convert it first"
        raise RequestError(f"{shown(name)} is {given}, which does not convert exactly to {wanted}: {advice}")
    return wanted


def _unchanged(what: str, asked: Any, own: Any) -> None:
    if asked and asked != own:
        raise RequestError(f"a kernel's {what} is fixed when it is generated, and this one's is {own or 'none'}")


def _cut(block: tuple[int, int], size: tuple[int, int]) -> list[int]:
    """Blocks that are equal in this cut such a matrix alike."""
    return [min(side or extent, extent) for side, extent in zip(block, size, strict=True)]


def _of_kernel(device: Device, asked: Problem, held: Mapping[str, DType], options: Options) -> tuple[Problem, Reading]:
    kernel, own = options.kernel, options.kernel.problem
    if registry.target(device.arch).name != kernel.arch:
        raise RequestError(f"this kernel is for {kernel.arch}, and {device.name} is a {device.arch}")
    if (own.a.stored, own.b.stored, own.d) != (asked.a.stored, asked.b.stored, asked.d):
        kinds = [f"{each.a} × {each.b} into {each.d}" for each in (own, asked)]
        raise RequestError(f"this kernel multiplies {kinds[0]}, and the call is {kinds[1]}")
    read = parts(own)
    for name in held.keys() - read.keys():
        raise RequestError(f"this kernel was generated without {shown(name)}")
    for name in (
        name for name, part in read.items() if name not in (*held, "c") and not (part.written and name[0] == "d")
    ):
        raise RequestError(f"this kernel was generated with {shown(name)}, and the call has none")
    for name in held.keys() - {"a", "b", "d", *_INDICES}:
        if not (name[0] == "x" and held[name] == I32):  # a Python integer
            _converted(name, held[name], read[name].dtype)
    layouts = dict(zip("abd", own.layout, strict=True))
    m, n, k = asked.shape
    for name, size, usual, mine, theirs in (
        ("a", (m, k), "rc", own.scaling[0], asked.scaling[0]),
        ("b", (n, k), "cr", own.scaling[1], asked.scaling[1]),
        ("d", (m, n), "rc", own.output.scaling, asked.output.scaling),
    ):
        if mine and theirs and mine.parts:
            if _cut(theirs.block, size) != _cut(mine.block, size):
                _unchanged(f"block for {shown(name)}", theirs.block, mine.block)
            layouts[f"{name}_scale"] = usual[mine.layout == "c"]
    if own.output.computed != asked.output.computed:
        raise RequestError(f"this kernel {'computes' if own.output.computed else 'does not compute'} scales for out")
    _unchanged("triangle", asked.triangle, own.triangle)
    if own.epilogue.gated != bool(options.gate):
        needs = "is gated: say gate='interleaved' or 'halves'" if own.epilogue.gated else "was generated without a gate"
        raise RequestError(f"this kernel {needs}")
    if options._replace(gate=None).fused:
        steps = recording.recorded(options, own.scale, len(inputs(held))).steps
        if steps != own.epilogue.steps:
            raise RequestError("a kernel's epilogue is fixed when it is generated, and this one has another")
    fixed = {f"x{number}": each.along for number, each in enumerate(own.epilogue.inputs)}
    problem = attrs.evolve(own, batch_invariant=own.batch_invariant or asked.batch_invariant)
    return problem, Reading(ANY_LAYOUT | layouts, fixed)
