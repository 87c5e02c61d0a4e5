"""Formulas on numpy arrays, with the bits that a chip gives wherever `formula` defines them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmforge.core.formula import Formula
from gemmforge.core.spelling import BASIC, DOUBLE, spell
from gemmforge.core.types import F32

_TESTS = {"lt": np.less, "le": np.less_equal, "eq": np.equal}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "mul": np.multiply,
    "rcp": np.reciprocal,
    "exp2": np.exp2,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "sar": np.right_shift,
    "shr": lambda x, by: x.view(np.uint32) >> by.view(np.uint32),
    "join": lambda low, high: (high.astype(np.int64) << 32 | low.view(np.uint32)).view(np.float64),
    "low": lambda x: x.view(np.int64),
    "high": lambda x: x.view(np.int64) >> 32,
    "complex": lambda real, imag: np.stack(np.broadcast_arrays(real, imag), -1).view(f"c{2 * real.itemsize}")[..., 0],
    "real": np.real,
    "imag": np.imag,
    "widen": lambda x: x.astype(np.uint16).view(np.float16),
    "narrow": lambda x: x.astype(np.float16).view(np.uint16),
}


def compute(formula: Formula, leaf: Callable[[Formula], Any]) -> np.ndarray:
    """`leaf` gives the value of each leaf that is no constant."""

    def visit(node: Formula, args: list[np.ndarray]) -> np.ndarray:
        dtype = node.dtype.numpy
        match node.op:
            case "constant":
                value = node.value
            case "select":
                value = np.where(_TESTS[node.detail](args[0], args[1]), args[2], args[3])
            case "fma":
                value = args[0].astype(np.float64 if node.dtype == F32 else dtype) * args[1] + args[2]
            case "convert" if node.dtype.integer:
                value = np.clip(np.rint(np.nan_to_num(args[0].astype(np.float64))), -(2**31), 2**31 - 1)
            case "convert":
                value = args[0]
            case "bits":
                value = args[0].view(dtype)
            case _:
                value = _OPERATIONS[node.op](*args) if args else leaf(node)
        return np.asarray(value).astype(dtype)

    with np.errstate(all="ignore"):
        return spell(formula, BASIC | DOUBLE, "numpy").fold(visit)
