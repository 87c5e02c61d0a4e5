"""The functions that an epilogue may use, beside Python's arithmetic and comparisons.

Each computes on numpy arrays and numbers, which gives the reference, and records into a kernel when `matmul` calls the
epilogue with values that stand for a lane's results.

>>> import numpy as np
>>> def leaky(value):
...     return where(value < 0, 0.25 * value, value)
>>> leaky(np.array([-4.0, 2.0]))
array([-1.,  2.])
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmforge.core import formula
from gemmforge.core.formula import Formula

_LOG2_E = math.log2(math.e)


def _recording(*values: Any) -> bool:
    return any(isinstance(value, Formula) for value in values)


def _of_floats(op: str, on_arrays: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: formula.apply(op, x.real) if _recording(x) else on_arrays(x)


_erf, _erfc = (np.vectorize(each, otypes=[float]) for each in (math.erf, math.erfc))
exp2, log2, sqrt = _of_floats("exp2", np.exp2), _of_floats("log2", np.log2), _of_floats("sqrt", np.sqrt)
tanh, erf, rint = _of_floats("tanh", np.tanh), _of_floats("erf", _erf), _of_floats("rint", np.rint)
rsqrt = _of_floats("rsqrt", lambda x: 1 / np.sqrt(x))
_tail = _of_floats("erfc", _erfc)  # for x ≥ 0


def exp(x: Any) -> Any:
    return exp2(x * _LOG2_E)


def log(x: Any) -> Any:
    return log2(x) * (1 / _LOG2_E)


def maximum(x: Any, y: Any) -> Any:
    """NaN if either is."""
    return formula.apply("max", x, y) if _recording(x, y) else np.maximum(x, y)


def minimum(x: Any, y: Any) -> Any:
    return formula.apply("min", x, y) if _recording(x, y) else np.minimum(x, y)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    if _recording(condition):
        return formula.where(condition, then, otherwise)
    return (then if condition else otherwise) if _recording(then, otherwise) else np.where(condition, then, otherwise)


def clip(x: Any, lowest: Any = None, highest: Any = None) -> Any:
    x = x if lowest is None else maximum(x, lowest)
    return x if highest is None else minimum(x, highest)


def relu(x: Any) -> Any:
    return maximum(x, 0)


def sigmoid(x: Any) -> Any:
    with np.errstate(over="ignore"):
        return 1 / (exp2(x * -_LOG2_E) + 1.0)


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def gelu(x: Any) -> Any:
    """x Φ(x), with the error function."""
    below = _tail(abs(x) * math.sqrt(0.5)) * 0.5
    return x * where(x < 0, below, 1.0 - below)


def gelu_tanh(x: Any) -> Any:
    """x (1 + tanh(u)) / 2 with u = √(2/π) (x + 0.044715 x³), which is x sigmoid(2u)."""
    slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    with np.errstate(over="ignore"):
        return x / (exp2((x * x * (0.044715 * slope) + slope) * x) + 1.0)
