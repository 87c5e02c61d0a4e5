"""What the public functions' arguments may be, by name.

A call that works never looks here. One that fails in a way that gemmforge did not intend is searched for the cause.
"""

import contextlib
import functools
import inspect
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np

from gemmforge.core.kernel import Kernel
from gemmforge.errors import Error, RequestError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
MAX_RANK = 32  # an array's dimensions


def _number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and (not isinstance(value, int) or -(1 << 63) <= value < 1 << 63)


def _plain(value: Any, depth: int = 2) -> bool:
    """Text, a number, a type or a function; or a few of them."""
    if isinstance(value, tuple | list | Mapping):
        items = [*value, *value.values()] if isinstance(value, Mapping) else value
        return depth > 0 and all(_plain(each, depth - 1) for each in items)
    if isinstance(value, type) and issubclass(value, np.generic):
        return value in np.sctypeDict.values()
    return _number(value) or not (isinstance(value, numbers.Number) or hasattr(value, "ndim"))


def _arrays(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_arrays, value))
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        dense = value.layout == sys.modules["torch"].strided and not value.is_nested
        return dense and not value.is_meta and value.ndim <= MAX_RANK
    return _number(value) if isinstance(value, int) else getattr(value, "ndim", 0) <= MAX_RANK


def _path(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return not isinstance(value, bytes) and b"\0" not in os.fsencode(value)
    return False


_KINDS: tuple[tuple[str, Callable[[Any], bool], str], ...] = (
    ("text", lambda x: isinstance(x, str), "arch layout operand checkpoint_format"),
    ("text or None", lambda x: isinstance(x, str | None), "activation gate triangle conjugate name"),
    ("True or False", lambda x: isinstance(x, bool | np.bool_), "deterministic batch_invariant packed pointers"),
    ("a whole number of 64 bits", lambda x: x is None or _number(x), "max_m groups group_size"),
    ("a number within the range of a float", _plain, "alpha beta"),
    ("a path", _path, "path folder"),
    ("a type", _plain, "dtype out_dtype accumulate scale_dtype"),
    ("made of numbers of 64 bits", _plain, "shape block out_block clamp batch"),
    ("made of text, or of gemmforge's own objects", _plain, "strategy device epilogue"),
    (
        f"a dense array with data and up to {MAX_RANK} dimensions, or a number of 64 bits",
        _arrays,
        "a b c out bias x experts offsets gather scatter row_scale out_scale out_zero_point seed amax a_sums b_sums "
        "data scale zero_point order sums qweight qzeros scales g_idx blocks",
    ),
    ("a tuple of dense arrays and numbers of 64 bits", lambda x: isinstance(x, tuple | list) and _arrays(x), "inputs"),
    ("no keyword; call the kernel itself", lambda x: isinstance(x, Kernel), "kernel"),
)


def blame(error: Exception, given: Mapping[str, Any]) -> None:
    """Raises RequestError if `error` is not gemmforge's own, and one of these arguments is not of its kind."""
    for kind, holds, names in () if isinstance(error, Error) else _KINDS:
        for name in names.split():
            if name in given and not holds(given[name]):
                raise RequestError(f"{name} cannot be this {type(given[name]).__name__}: it is {kind}") from error


def explained(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The function, with `blame` for its failures. Its work is the host's, so `torch.compile` is kept out of it."""

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if "torch" in sys.modules and (compiler := sys.modules["torch"].compiler).is_dynamo_compiling():
            return compiler.disable(call)(*arguments, **keywords)  # type: ignore[no-any-return]
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            blame(error, dict(zip(inspect.signature(function).parameters, arguments, strict=False)) | keywords)
            raise

    return call
