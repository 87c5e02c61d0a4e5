"""A problem as `generate` and the command line state it: in words, without arrays."""

import math
import operator
from collections.abc import Sequence
from typing import Any, get_args, get_type_hints

import attrs

from gemmforge.core import types
from gemmforge.core.epilogue import ACTIVATIONS, Input
from gemmforge.core.problem import MAX_DIMENSIONS, MAX_GROUPS, MAX_SIZE, Batching, Problem
from gemmforge.core.scaling import WHOLE, Output, Scaling
from gemmforge.errors import RequestError
from gemmforge.runtime import outputs, recording
from gemmforge.runtime.request import Options

_OUT_SCALES = {"out_scale": (WHOLE, WHOLE), "out_scale:row": (1, WHOLE), "out_scale:column": (WHOLE, 1)}
_ROUTES = ("gather", "scatter", "row_scale")
_WORDS = ("bias", *ACTIVATIONS, "gated", *_OUT_SCALES, "out_zero_point", "amax", "seed", "a_sums", "b_sums", *_ROUTES)


def stated(
    problem: Problem,
    epilogue: Any,
    out_dtype: Any,
    /,
    *,
    inputs: Any = (),
    clamp: Any = None,
    triangle: Any = None,
    out_block: Any = None,
    batch: int | Sequence[int] | None = None,
    pointers: bool = False,
    groups: int | None = None,
    deterministic: bool = True,
    batch_invariant: bool = False,
    **unknown: Any,
) -> Problem:
    """The problem, which has its types and scales, with all else. See `generate`."""
    for name in unknown:
        worded = name in (*_WORDS, "activation", "gate")
        advice = "name it in epilogue, as in 'bias,gelu,gated'" if worded else "help(gemmforge.generate) lists them"
        raise RequestError(f"generate has no keyword {name!r}; {advice}")
    if not {deterministic, batch_invariant, pointers} <= {True, False}:
        raise RequestError("deterministic, batch_invariant and pointers are True or False")
    words, function = _words(epilogue)
    activations, out_scales = ([word for word in words if word in known] for known in (ACTIVATIONS, _OUT_SCALES))
    if len(activations) > 1 or len(out_scales) > 1:
        raise RequestError(f"an epilogue has one activation and one out_scale, and this has {', '.join(words)}")
    scaling = outputs.computed(problem.d, Options(out_dtype, out_block=out_block))
    if given := out_scales or "out_zero_point" in words:
        if scaling:
            raise RequestError("out_block and the MX types compute the scales, so there is no out_scale")
        block = _OUT_SCALES[out_scales[0] if out_scales else "out_scale"]
        kinds = types.F32 if out_scales else None, types.I32 if "out_zero_point" in words else None
        scaling = Scaling(block, *kinds, "c" if block[1] else "r")
    totals = "".join(name for name in "ab" if f"{name}_sums" in words)
    problem = attrs.evolve(
        problem, output=Output(scaling, bool(scaling and not given), "amax" in words, "seed" in words, totals)
    )

    gate = "halves" if "gated" in words else None
    read = tuple(map(_input, inputs if isinstance(inputs, tuple | list) else [inputs]))
    for each in read:
        if problem.scale.integer > each.dtype.integer:
            raise RequestError(f"an input of {each.dtype} would lose its fraction: set out_dtype to a float type")
    options = Options(activation=next(iter(activations), None), gate=gate, clamp=clamp, epilogue=function)
    batching, count = _batching(words, batch, pointers, groups, problem.scale)
    return attrs.evolve(
        problem,
        bias=addend_type(problem) if "bias" in words else None,
        shape=problem.shape._replace(n=-(-problem.shape.n // 2)) if gate else problem.shape,
        epilogue=attrs.evolve(recording.recorded(options, problem.scale, len(read)), inputs=read),
        batching=batching,
        count=count,
        triangle=triangle or "",
        deterministic=bool(deterministic),
        batch_invariant=bool(batch_invariant),
    )


def addend_type(problem: Problem) -> types.DType:
    """Of C and the bias: the result's, or beside one of 8 bits or fewer, what it would be by default."""
    if problem.d.bits > 8:
        return problem.d
    scaled = any(each and each.scale for each in problem.scaling)
    return types.BF16 if scaled and problem.accumulate.integer else types.defaults(problem.a, problem.b)[0]


def _words(epilogue: Any) -> tuple[list[str], Any]:
    items = epilogue if isinstance(epilogue, tuple | list) else [] if epilogue is None else [epilogue]
    functions = [each for each in items if callable(each)]
    texts = (word.strip().lower() for each in items if not callable(each) for word in str(each).split(","))
    words = [word for word in dict.fromkeys(texts) if word]
    for word in words:
        if word not in _WORDS:
            raise RequestError(f"unknown epilogue {word!r}; its words are {', '.join(_WORDS)}")
    if len(functions) > 1:
        raise RequestError("an epilogue has one function, which may call others")
    return words, next(iter(functions), None)


def _input(given: Any) -> Input:
    if isinstance(given, Input):
        return given
    along: Any
    kind, _, along = (part.strip() for part in str(given).lower().partition(":"))
    if along not in get_args(get_type_hints(Input)["along"]):
        raise RequestError(f"an input is a type, alone or with :m, :n or :mn for what it varies along; not {given!r}")
    return Input(types.dtype(kind), along)


def _batching(
    words: Sequence[str], batch: Any, pointers: bool, groups: Any, scale: types.DType
) -> tuple[Batching, int]:
    if groups is not None:
        if batch is not None or pointers:
            raise RequestError("a kernel is for groups or for a batch, not both")
        gather, scatter, row_scale = (word in words for word in _ROUTES)
        batching = Batching(groups=True, gather=gather, scatter=scatter, row_scale=scale if row_scale else None)
        return batching, _count("groups", groups, MAX_GROUPS)
    if any(word in words for word in _ROUTES):
        raise RequestError("gather, scatter and row_scale are for a kernel with groups")
    extents = [] if batch is None else list(batch) if isinstance(batch, tuple | list) else [batch]
    if len(extents) > MAX_DIMENSIONS or (pointers and len(extents) != 1):
        raise RequestError(f"batch has up to {MAX_DIMENSIONS} extents, or one with pointers; not {batch!r}")
    count = math.prod(_count("batch", each, MAX_SIZE) for each in extents)
    return Batching(len(extents), bool(pointers)), min(count, MAX_SIZE)


def _count(name: str, given: Any, most: int) -> int:
    if not hasattr(given, "__index__") or not 1 <= given <= most:
        raise RequestError(f"{name} is a whole number from 1 to {most}, not {given!r}")
    return operator.index(given)
