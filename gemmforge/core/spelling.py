"""The operations that a target need not have, each defined through simpler ones."""

import functools
import math
from collections.abc import Callable

from gemmforge.core import codes
from gemmforge.core.formula import Formula, apply, choose
from gemmforge.errors import Refusal

LOG2_E = math.log2(math.e)
TAIL_END = 15.0  # from which on the normal distribution's tail is less than any f32
ARITHMETIC = ("add", "mul", "fma")  # every target has these, in the types that it sums in


def _names(dtype: str, ops: str) -> set[str]:
    return {f"{op}.{dtype}" for op in ops.split()}


# A selector that has these can compute every formula in f32 and i32, and with DOUBLE move and compare f64.
BASIC = frozenset(
    _names("f32", "constant lane element select rcp exp2 log2 sqrt convert bits")
    | _names("i32", "constant lane element integer position select and or xor shl shr sar convert bits")
    | {"widen.f16", "narrow.f16"}
)
DOUBLE = frozenset(_names("f64", "constant lane element select convert join") | _names("i32", "low high"))


def _extreme(x: Formula, y: Formula, greater: bool) -> Formula:
    """NaN if either is, as in numpy."""
    x, y = (y, x) if x.op == "constant" else (x, y)
    chosen = choose("lt", *((x, y) if greater else (y, x)), y, x)
    return chosen if y.dtype.integer or (y.op == "constant" and y.value == y.value) else choose("eq", y, y, chosen, y)


def _polynomial(x: Formula, *coefficients: float) -> Formula:
    """The highest power first."""
    return functools.reduce(
        lambda value, each: value * x + each, coefficients[2:], x * coefficients[0] + coefficients[1]
    )


def _tanh(x: Formula) -> Formula:
    """Taylor's series near zero, where the other form cancels."""
    near = _polynomial(x * x, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0) * x
    return choose("lt", x * x, 0.08, near, 1 / (apply("exp2", x * (2 * LOG2_E)) + 1.0) * -2.0 + 1.0)


def _tail(x: Formula) -> Formula:
    """The normal distribution's Φ(−x) from 0 to TAIL_END: a minimax fit, with which x Φ(−x) is within 1.3e-7."""
    coefficients = (2.6573506e-05, -0.000711012907, 0.0078856768, -0.0531052176, -0.459001827, -1.15112768, -1.0)
    return apply("exp2", _polynomial(x, *coefficients))


def _erf(x: Formula) -> Formula:
    near = _polynomial(x * x, *(2 / math.sqrt(math.pi) / each for each in (216, -42, 10, -3, 1))) * x
    far = _tail(apply("min", abs(x) * math.sqrt(2), TAIL_END)) * -2.0 + 1.0
    return choose("lt", x * x, 0.16, near, (far.bits | x.bits & 1 << 31).bits)


def _rint(x: Formula) -> Formula:
    whole = 2.0**23  # from here on, every f32 is
    rounded = apply("add", apply("add", abs(x), whole), -whole)
    return choose("lt", abs(x), whole, (rounded.bits | x.bits & 1 << 31).bits, x)


# By the operation alone, or with its type.
_DEFINITIONS: dict[str, Callable[..., Formula]] = {
    "sub": lambda x, y: apply("fma", y, -1, x),
    "max": functools.partial(_extreme, greater=True),
    "min": functools.partial(_extreme, greater=False),
    "abs": lambda x: choose("le", x, 0, 0 - x, x),
    "abs.f32": lambda x: (x.bits & (1 << 31) - 1).bits,
    "rint.f32": _rint,
    "rsqrt.f32": lambda x: 1 / apply("sqrt", x),
    "tanh.f32": _tanh,
    "tail.f32": _tail,
    "erf.f32": _erf,
}
# Every target has these, in the types that it has.
_EVERYWHERE = (*ARITHMETIC, "accumulator", "scalar", "load", "complex", "real", "imag")
_SHOWN = {"tail": "gelu", "rcp": "a division"}  # as a function has them


def spell(formula: Formula, operations: frozenset[str], target: str) -> Formula:
    """The formula in these operations alone. Raises Refusal, naming one that they cannot spell."""

    def change(node: Formula) -> Formula:
        if node.name in operations or node.op in _EVERYWHERE or (node.op == "lane" and node.dtype.complex):
            return node
        if node.op in ("widen", "narrow") and node.name not in BASIC:
            return (codes.widened if node.op == "widen" else codes.narrowed)(node.args[0], node.detail).rewrite(change)
        if definition := _DEFINITIONS.get(node.name) or _DEFINITIONS.get(node.op):
            return definition(*node.args).rewrite(change)
        shown = _SHOWN.get(node.op, node.op)
        raise Refusal(f"{target} cannot compute {shown} in {node.dtype}: its operations lack {node.name!r}")

    return formula.rewrite(change)
