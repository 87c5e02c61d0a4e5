"""Calls with more than a product and its addends: the operator `gemmforge::fused`, and the way that each call takes."""

import functools
import json
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmforge.core import types
from gemmforge.core.epilogue import Epilogue, Step
from gemmforge.core.scaling import WHOLE
from gemmforge.errors import RequestError
from gemmforge.quantized.options import HUGE
from gemmforge.runtime import asking, outputs, recording
from gemmforge.runtime.geometry import oriented
from gemmforge.runtime.request import Codes, Options, inputs
from gemmforge.runtime.views import View, element_type
from gemmforge.torch import dispatcher, eager, op
from gemmforge.torch.dispatcher import constant, transformed, watched
from gemmforge.torch.tensors import torch_type

Tensors = dict[str, Tensor]


@constant
def _text(*values: Any) -> str:
    return json.dumps(values)


@constant
def _steps(function: Any, scale: str, inputs: int, paired: bool) -> str:
    """A function as text, if its code alone decides that: a compiler would not check what else it reads."""
    if not recording.self_contained(function):
        return ""
    options = Options(gate="halves" if paired else None, epilogue=function)
    steps = recording.recorded(options, types.dtype(scale), inputs).steps
    return json.dumps([(each.op, each.dtype.name, each.args, each.detail) for each in steps])


def spelled_function(given: Tensors, options: Options) -> str:
    if not isinstance(options.epilogue, FunctionType) or options.epilogue.__code__.co_freevars:
        return ""
    paired = bool(options.gate) and options.activation is None
    return _steps(options.epilogue, result_types(given, options).scale, len(inputs(given)), paired)  # type: ignore[no-any-return]


def _out_block(options: Options) -> list[int]:
    """As `block_sides` gives it, for sides that may be symbols."""
    if options.out_block is None:
        return []
    if not isinstance(options.out_block, tuple) or len(options.out_block) != 2:
        raise RequestError(f"out_block is (rows, columns), with None for all of either, not {options.out_block!r}")
    return [WHOLE if side is None or side == -1 or side >= HUGE else side for side in options.out_block]


def _spelled(options: Options, function: str = "") -> tuple[Any, Any, list[int], str]:
    """An operator takes no Python objects, and a compiler may make symbols of numbers."""
    if options.clamp is not None and (not isinstance(options.clamp, tuple) or len(options.clamp) != 2):
        raise RequestError(f"clamp is a pair (lowest, highest), with None for no limit, not {options.clamp!r}")
    lowest, highest = options.clamp or (None, None)
    sizes = [size for each in options.codes if each for size in (*each.block, each.k)]
    sizes += _out_block(options)
    codes = [part for each in options.codes for part in ((each.dtype, each.transposed) if each else (None, None))]
    words = (function, options.activation, options.gate, options.triangle, options.packed)
    return lowest, highest, sizes, _text(*op.texts(options), *words, *codes)


def read(lowest: Any, highest: Any, sizes: Sequence[int], settings: str) -> Options:
    words, left = json.loads(settings), iter(sizes)
    a, b, d = (
        Codes(dtype, (int(next(left)), int(next(left))), next(left), transposed) if dtype else None
        for dtype, transposed in zip(words[-6::2], words[-5::2], strict=True)
    )
    named = dict(zip(("activation", "gate", "triangle", "packed"), words[-10:-6], strict=True))
    clamp = None if lowest is None and highest is None else (lowest, highest)
    steps = (
        Step(op, types.dtype(kind), tuple(args), detail) for op, kind, args, detail in json.loads(words[-11] or "[]")
    )
    named |= {"clamp": clamp, "codes": (a, b, d), "epilogue": Epilogue(tuple(steps)) if words[-11] else None}
    return Options(*words[:-11])._replace(out_block=tuple(map(int, left)) or None, **named)


_remembered = functools.lru_cache(maxsize=1024, typed=True)(read)


def compute(arrays: list[Tensor], names: str, alpha: float, beta: float, *spelled: Any) -> list[Tensor]:
    """It changes none of its arrays: those that the call writes are copied first, and returned."""
    given, (lowest, highest, sizes, settings) = dict(zip(names.split(), arrays, strict=True)), spelled
    options = _remembered(lowest, highest, tuple(sizes), settings)
    written = outputs.written(given, options)
    given |= {name: given[name].clone() for name in written}
    result = _eagerly(given, alpha, beta, options)
    new = [] if "d" in given else outputs.arrays(result)
    return [given[name] for name in written] + (new[:1] if given.keys() & outputs.RESULT else new)


def _describe(arrays: list[Tensor], names: str, alpha: float, beta: float, *spelled: Any) -> list[Tensor]:
    given, options = dict(zip(names.split(), arrays, strict=True)), read(*spelled)
    found = [torch.empty_like(given[name]) for name in outputs.written(given, options)]
    if "d" in given:
        return found
    seen = views(given, options)
    a, b = seen["a"].shape, seen["b"].shape
    if "offsets" in given:
        a, b = (given.get("gather", given["a"]).shape[0], a[-1]), b[1:]
    shape = op.result_shape(a, b)
    shape = (*shape[:-1], shape[-1] // 2) if options.gate else shape
    d = asking.typed({name: view.dtype for name, view in seen.items()}, options).d
    fresh = outputs.fresh(shape, d, outputs.computed(d, options), options.packed).values()
    return found + [given["a"].new_empty_strided(x.shape, x.steps, dtype=torch_type(x.dtype)) for x in fresh]


def views(given: Tensors, options: Options) -> dict[str, View]:
    """With shapes and types alone."""
    bare = ((name, View(0, tuple(x.shape), (0,) * x.dim(), element_type(x.dtype))) for name, x in given.items())
    return {name: oriented(name, view, options) for name, view in bare}


operator = dispatcher.define(  # `composed` adds its derivatives
    "fused(Tensor[] arrays, str names, float alpha, float beta, Scalar? lowest, Scalar? highest, SymInt[] sizes,"
    " str settings) -> Tensor[]",
    compute,
    _describe,
)


def _eagerly(given: Tensors, alpha: float, beta: float, options: Options) -> Any:
    further = dict(given)
    a, b, c, bias, out = (further.pop(name, None) for name in ("a", "b", "c", "bias", "d"))
    assert a is not None and b is not None
    return eager.multiply(a, b, c, bias, alpha, beta, options, out, further=further)


_outside_graphs = torch._disable_dynamo(_eagerly)  # type: ignore[attr-defined]


class Result(NamedTuple):
    scale: str  # the type in which the epilogue computes
    floats: Any  # the result's type and that one in torch, if it is a plain array of floats and the only output
    codes: str  # the result's type, if it is a `Quantized`
    block: tuple[int, int]  # which an MX type implies


@constant
def _types(names: str, settings: str, blocked: bool, *dtypes: torch.dtype) -> tuple[Any, ...]:
    options = read(None, None, [1, 32, 1] * 3, settings)._replace(out_block=(1, 32) if blocked else None)
    bare = ((name, View(0, (1, 1), (0, 0), element_type(x))) for name, x in zip(names.split(), dtypes, strict=True))
    problem = asking.typed({name: oriented(name, view, options).dtype for name, view in bare}, options)
    d, scaling = problem.d, outputs.computed(problem.d, options)
    alone = not (outputs.ARRAYS & {*names.split()} or options.packed)
    floats = (torch_type(d), torch_type(problem.scale)) if d.bits > 8 and not d.integer and alone else None
    return problem.scale.name, floats, d.name if scaling or d.packing > 1 else "", scaling.block if scaling else (0, 0)


def result_types(given: Tensors, options: Options) -> Result:
    dtypes = [each.dtype for each in given.values()]
    return Result(*_types(" ".join(given), _spelled(options)[-1], options.out_block is not None, *dtypes))


def run(given: Tensors, alpha: float, beta: float, options: Options) -> Any:
    """For calls in which reverse mode has no part, as far as can be seen outside the operator."""
    if not (watched(*given.values()) or transformed()):
        return _eagerly(given, alpha, beta, options)
    function = spelled_function(given, options)
    if options.epilogue is not None and not function:
        if transformed() or not torch.compiler.is_compiling():
            needs = "a new result of floats, and no other"
            raise RequestError(f"under tracing or a transform, a function that reads outer values needs {needs}")
        return _outside_graphs(given, alpha, beta, options)
    found = operator(list(given.values()), " ".join(given), alpha, beta, *_spelled(options, function))
    written = outputs.written(given, options)
    for name, each in zip(written, found, strict=False):
        given[name].copy_(each)
    if "d" in given:
        return given["d"]
    _, _, coded, block = result_types(given, options)
    if not coded:
        return found[-1]
    b, codes = given["b"], options.codes[1]
    n = (b.shape[-2] if codes.transposed else codes.k) if codes else b.shape[-1]
    if sides := _out_block(options):
        block = (sides[0], sides[1])
    data, *scales = found[len(written) :]
    scales = scales or [given.get(name) for name in outputs.RESULT[1:]]
    return outputs.quantized(Codes(coded, block, n // 2 if options.gate else n, False), data, *scales)
