"""The functions that an epilogue may use, beside Python's arithmetic and comparisons.

Each computes on numpy arrays and numbers, which gives the reference, and on torch tensors, which gives derivatives. It
records into a kernel when `matmul` calls the epilogue with values that stand for a lane's results.

>>> import numpy as np
>>> def leaky(value):
...     return where(value < 0, 0.25 * value, value)
>>> leaky(np.array([-4.0, 2.0]))
array([-1.,  2.])
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmforge.core import formula
from gemmforge.core.formula import Formula
from gemmforge.core.spelling import TAIL_END

_LOG2_E = math.log2(math.e)


def _recording(*values: Any) -> bool:
    return any(isinstance(value, Formula) for value in values)


def _torch(*values: Any) -> Any:
    """The module, if one of them is its tensor."""
    return sys.modules["torch"] if any(hasattr(value, "requires_grad") for value in values) else None


def _of_floats(op: str, on_arrays: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        if _torch(x):
            return x.round() if op == "rint" else getattr(x, op)()
        return formula.apply(op, x.real) if _recording(x) else np.asanyarray(on_arrays(x))[()]

    return function


_erf, _erfc = (np.vectorize(each, otypes=[float]) for each in (math.erf, math.erfc))
exp2, log2, sqrt = _of_floats("exp2", np.exp2), _of_floats("log2", np.log2), _of_floats("sqrt", np.sqrt)
tanh, erf, rint = _of_floats("tanh", np.tanh), _of_floats("erf", _erf), _of_floats("rint", np.rint)
rsqrt = _of_floats("rsqrt", lambda x: 1 / np.sqrt(x))


def exp(x: Any) -> Any:
    return exp2(x * _LOG2_E)


def log(x: Any) -> Any:
    return log2(x) * (1 / _LOG2_E)


def maximum(x: Any, y: Any) -> Any:
    """NaN if either is."""
    if _torch(x, y):
        return x.clamp(min=y) if _torch(x) else y.clamp(min=x)
    return formula.apply("max", x, y) if _recording(x, y) else np.maximum(x, y)


def minimum(x: Any, y: Any) -> Any:
    if _torch(x, y):
        return x.clamp(max=y) if _torch(x) else y.clamp(max=x)
    return formula.apply("min", x, y) if _recording(x, y) else np.minimum(x, y)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    if _recording(condition):
        return formula.where(condition, then, otherwise)
    if torch := _torch(condition):
        return torch.where(condition.bool(), then, otherwise)
    chosen = _recording(then, otherwise) or _torch(then, otherwise)
    return (then if condition else otherwise) if chosen else np.where(condition, then, otherwise)[()]


def clip(x: Any, lowest: Any = None, highest: Any = None) -> Any:
    x = x if lowest is None else maximum(x, lowest)
    return x if highest is None else minimum(x, highest)


def relu(x: Any) -> Any:
    return x.relu() if _torch(x) else maximum(x, 0)


def sigmoid(x: Any) -> Any:
    if _torch(x):  # whose derivative does not overflow
        return x.sigmoid()
    with np.errstate(over="ignore"):
        return 1 / (exp2(x * -_LOG2_E) + 1.0)


def silu(x: Any) -> Any:
    return torch.nn.functional.silu(x) if (torch := _torch(x)) else x * sigmoid(x)


def gelu(x: Any) -> Any:
    """x Φ(x), with the error function."""
    if torch := _torch(x):
        return torch.nn.functional.gelu(x)
    if not _recording(x):
        return maximum(x, -40.0) * _erfc(x * -math.sqrt(0.5)) / 2  # from there down it is 0, at -inf too
    size = minimum(abs(x), TAIL_END)
    return -size * formula.apply("tail", size) + maximum(x, 0)


def gelu_tanh(x: Any) -> Any:
    """x (1 + tanh(u)) / 2 with u = √(2/π) (x + 0.044715 x³), which is x sigmoid(2u)."""
    if torch := _torch(x):
        return torch.nn.functional.gelu(x, approximate="tanh")
    slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    with np.errstate(over="ignore"):
        return x / (exp2((x * x * (0.044715 * slope) + slope) * x) + 1.0)
