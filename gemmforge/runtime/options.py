"""Reads the options that the Python functions and the command line share."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from gemmforge.core import types
from gemmforge.core.problem import Problem, Shape
from gemmforge.core.strategy import Strategy, parse_wishes
from gemmforge.core.types import operand_types as operand_types
from gemmforge.errors import RequestError
from gemmforge.quantized.options import scalings
from gemmforge.runtime.stating import stated

StrategyOption = str | Strategy | Mapping[str, Any] | None
LARGE = Problem().shape
_COMPLEX = (complex, np.complexfloating)


def wishes(strategy: StrategyOption) -> dict[str, Any]:
    """The fields that a text form, a mapping or a whole strategy fixes."""
    if strategy is None or isinstance(strategy, str):
        return parse_wishes(strategy or "")
    if isinstance(strategy, Strategy):
        return attrs.asdict(strategy, recurse=False)
    if not isinstance(strategy, Mapping):
        raise RequestError(f"strategy is text such as 'tile=256x256x64,waves=2x2', not {strategy!r}")
    fields = attrs.fields_dict(Strategy)

    def spell(name: str, value: Any) -> str:
        joined = isinstance(value, tuple | list) and name in fields
        return f"{name}={fields[name].metadata['separator'].join(map(str, value)) if joined else value}"

    return parse_wishes(",".join(spell(name, value) for name, value in strategy.items()))


def scales(alpha: Any, beta: Any, has_c: bool, complex_operands: bool = False) -> tuple[Any, Any]:
    """Floats, or complex numbers if they are, and the operands too."""
    beta = int(has_c) if beta is None else beta
    try:
        if complex_operands:
            alpha, beta = (each if each.imag else each.real for each in (complex(alpha), complex(beta)))
        elif isinstance(alpha, _COMPLEX) or isinstance(beta, _COMPLEX):  # numpy's would drop the imaginary part
            raise TypeError
        else:
            alpha, beta = float(alpha), float(beta)
    except (TypeError, ValueError):
        raise RequestError(f"alpha and beta are real numbers, not {alpha!r} and {beta!r}") from None
    except OverflowError:
        raise RequestError("alpha or beta is too large for a float") from None
    if beta and not has_c:
        raise RequestError(f"beta={beta} scales c, and no c was given; to add to out, pass it as c too")
    return alpha, beta


def parse_shape(shape: str | Sequence[int]) -> Shape:
    try:
        if isinstance(shape, str):
            return Shape(*map(int, re.split("[xX×]", shape)))
        return Shape(*map(operator.index, shape))
    except (TypeError, ValueError):
        raise RequestError(f"shape {shape!r} is not three whole numbers MxNxK, such as 4096x4096x4096") from None


def problem(
    dtype: Any,
    out_dtype: Any = None,
    accumulate: Any = None,
    layout: str = "rcr",
    shape: str | Sequence[int] = LARGE,
    epilogue: Any = None,
    conjugate: str | None = None,
    *,
    scales: Any = None,
    **more: Any,
) -> Problem:
    """`dtype` is one type, or A's and B's as a pair or as `bf16,u4`. The other types default from it."""
    operands, scaling = operand_types(dtype), scalings(dtype, scales)
    scaled = any(not kind.integer for each in scaling if each for kind in each.parts.values())
    found = typed(operands, out_dtype, accumulate, conjugate, scaled)
    found = attrs.evolve(found, layout=str(layout).strip().lower(), shape=parse_shape(shape), scaling=scaling)
    return stated(found, epilogue, out_dtype, **more)


def typed(
    operands: tuple[types.DType, types.DType],
    out_dtype: Any = None,
    accumulate: Any = None,
    conjugate: str | None = None,
    scaled: bool = False,
) -> Problem:
    """With types alone. Integers that are `scaled` by floats give floats."""
    a, b = operands
    result, sums = types.defaults(a, b)
    result = types.BF16 if scaled and result.integer else result
    d = result if out_dtype is None else types.dtype(out_dtype).stored
    named = sums if accumulate is None else types.dtype(accumulate)
    if (named.integer, named.complex) != (sums.integer, sums.complex):
        raise RequestError(f"products of {a} and {b} are not summed in {named}; leave accumulate out for {sums}")
    if d.complex != sums.complex or (d.bits > 8 and d.integer > result.integer):
        raise RequestError(f"products of {a} and {b} cannot be stored as {d}; leave out_dtype out for {result}")
    return Problem(a, b, d, accumulate=named, conjugate=conjugated(conjugate) * sums.complex)


def conjugated(names: str | None) -> str:
    """The letters of the operands, in order."""
    if not isinstance(names, str | None) or set(letters := (names or "").lower()) - set("ab, "):
        raise RequestError(f"conjugate is a, b or ab, not {names!r}")
    return "".join(name for name in "ab" if name in letters)
