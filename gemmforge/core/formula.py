"""Formulas: what each lane computes, as a graph that selectors and numpy both evaluate. Equal ones are one object.

A node's `dtype` is f32, i32, f64 or, for add, mul, fma and complex alone, a complex type. Integers wrap.

| leaf | is, converted to the node's type |
|---|---|
| constant | `detail` is its bits, as an unsigned integer |
| scalar | the call's scale that `detail` names |
| integer | the expression `detail`, which fits an i32 |
| lane | the lane variable that `detail` names (see `lanes`) |
| accumulator | in a Store or Compute: the element of its source |
| element | there: `detail` is (a fragment laid out as the accumulator, rows, columns): that far on, in this lane |
| load | there: the Matrix `detail` at the element's own position; one that is not `plain` is read through `locate` |
| position | there: the element's row (`detail` 0) or column (1) in its matrix |

| operation | does |
|---|---|
| add, mul, fma | fma is x × y + z, rounded once or twice |
| select | of (x, y, p, q): p if x `detail` y, which is lt, le or eq, and else q, so q for a NaN. x may be of any type |
| rcp, exp2, log2, sqrt | within 2 units in the last place (log2 near 1: within 2⁻²²); subnormals may count as zero |
| and, or, xor, shl, shr, sar | shifts are by 0 to 31; shr brings in zeros, sar the sign |
| convert | from its argument's type; to i32 it rounds to nearest even, saturates, and gives 0 for NaN |
| bits | f32 as i32, or i32 as f32 |
| join, low, high | an f64 from its two words, the low one first; and those words |
| complex, real, imag | a complex number from its parts; and those parts. Only a target with complex atoms meets these |
| widen | the code of type `detail` at the bottom of a word, whose other bits are anything, as a number |
| narrow | a number as such a code, the other bits zero: rounded to nearest even and, up to 8 bits, saturated |

`spelling` has further operations, and defines each through these for a target that lacks it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from numbers import Real
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from gemmforge.core.expr import Integer, wrap
from gemmforge.core.types import F32, I32, DType

Value = TypeVar("Value")
_NODES: WeakValueDictionary[tuple[Any, ...], Formula] = WeakValueDictionary()
# While a user's function runs, the type that it computes in. Operators then follow numpy's rules, or refuse.
RECORDING: ContextVar[DType | None] = ContextVar("recording", default=None)
_BITWISE = ("and", "or", "xor", "shl", "shr", "sar")


def _operator(op: str, reflected: bool = False) -> Callable[[Formula, Number], Formula]:
    return lambda own, other: apply(op, *(own, other)[:: -1 if reflected else 1])


class Formula:
    """Python's operators build these, and convert as C does. A comparison is an i32, 0 or 1, but see RECORDING."""

    __slots__ = ("__weakref__", "args", "detail", "dtype", "op")
    __array_ufunc__ = None

    op: str
    args: tuple[Formula, ...]
    detail: Any
    dtype: DType

    def __new__(cls, op: str, args: tuple[Formula, ...] = (), detail: Any = None, dtype: DType = F32) -> Formula:
        node = super().__new__(cls)
        node.op, node.args, node.detail, node.dtype = op, args, detail, dtype
        return _NODES.setdefault((op, args, detail, dtype), node)

    @property
    def name(self) -> str:
        """As in `Target.operations`: "exp2.f32", "select.i32", "widen.f16", "narrow.e4m3"."""
        return f"{self.op}.{self.detail if self.op in ('widen', 'narrow') else self.dtype}"

    @property
    def value(self) -> Any:
        """Of a constant."""
        return np.frombuffer(self.detail.to_bytes(self.dtype.size, "little"), self.dtype.numpy_name)[0]

    def __add__(self, other: Number) -> Formula:
        if RECORDING.get() and _truth(self) and _truth(other):
            return self | other
        left, right = _computing(self, other)
        for product, addend in ((right, left), (left, right)):
            if product.op == "mul":
                return apply("fma", *product.args, addend)
        return apply("add", left, right)

    def __sub__(self, other: Number) -> Formula:
        return apply("sub", self, other) if isinstance(other, Formula) else self + -_python(other)

    def __truediv__(self, other: Number) -> Formula:
        if isinstance(other, Formula):
            return self * apply("rcp", other.real)
        divisor: float = _python(other)
        if not divisor:
            return self * math.copysign(math.inf, divisor)
        if 2.0**-126 <= abs(divisor) <= 2.0**126:
            return self * (1 / divisor)
        step = 2.0**64 if abs(divisor) < 1 else 2.0**-64  # in two, since the reciprocal may be no normal number
        return self * step * (1 / (divisor * step))

    def __rtruediv__(self, other: float) -> Formula:
        return apply("rcp", self.real) if other == 1 else apply("rcp", self.real) * other

    def __neg__(self) -> Formula:
        return self * -1

    def __pos__(self) -> Formula:
        return self

    def __invert__(self) -> Formula:
        """Of a comparison, as in numpy."""
        if RECORDING.get() and not _truth(self):
            raise TypeError("~ takes a comparison; for a mask, write mask == 0")
        return _select(self, 0, 1)

    def __abs__(self) -> Formula:
        return apply("abs", self)

    def __pow__(self, power: int) -> Formula:
        if not isinstance(power, Real) or power not in range(-64, 65):
            raise TypeError(f"an exponent is a whole number from -64 to 64, not {power!r}")
        if (power := int(power)) <= 0:
            return (1 / self) ** -power if power else constant(1, self.dtype)
        return self if power == 1 else self ** (power // 2) * self ** (power - power // 2)

    def __lt__(self, other: Number) -> Formula:
        return choose("lt", self, other, 1, 0)

    def __le__(self, other: Number) -> Formula:
        return choose("le", self, other, 1, 0)

    def __gt__(self, other: Number) -> Formula:
        return choose("lt", other, self, 1, 0)

    def __ge__(self, other: Number) -> Formula:
        return choose("le", other, self, 1, 0)

    def __eq__(self, other: Any) -> Any:
        return equal(self, other) if RECORDING.get() else self is other

    def __ne__(self, other: Any) -> Any:
        same = self == other
        return ~same if isinstance(same, Formula) else not same

    __hash__ = object.__hash__
    __radd__, __rsub__ = __add__, _operator("sub", True)
    __mul__ = __rmul__ = _operator("mul")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lshift__, __rlshift__, __rshift__ = _operator("shl"), _operator("shl", True), _operator("sar")

    def __bool__(self) -> bool:
        raise TypeError("a value is known only at run time: use gemmforge.math.where, not if, and, or, min or max")

    def __repr__(self) -> str:
        return f"{self.name}({self.value if self.op == 'constant' else '' if self.detail is None else self.detail})"

    def to(self, dtype: DType) -> Formula:
        if self.op == "constant" and self.dtype.integer:
            return constant(int(self.value), dtype)
        return self if dtype == self.dtype else Formula("convert", (self,), None, dtype)

    @property
    def real(self) -> Formula:
        """As a float."""
        return self.to(F32) if self.dtype.integer else self

    @property
    def bits(self) -> Formula:
        """An f32 as the i32 with its bits, or the other way round."""
        return self.args[0] if self.op == "bits" else Formula("bits", (self,), None, F32 if self.dtype.integer else I32)

    def nodes(self) -> list[Formula]:
        """Each once, after its arguments."""
        found: dict[Formula, None] = {}
        waiting = [self]
        while waiting:
            if missing := [arg for arg in waiting[-1].args if arg not in found]:
                waiting.append(missing[0])
            else:
                found[waiting.pop()] = None
        return list(found)

    def fold(self, visit: Callable[[Formula, list[Value]], Value]) -> Value:
        """Calls `visit` once on each node, with the results for its arguments."""
        results: dict[Formula, Value] = {}
        for node in self.nodes():
            results[node] = visit(node, [results[arg] for arg in node.args])
        return results[self]

    def rewrite(self, change: Callable[[Formula], Formula]) -> Formula:
        """With `change` applied to each node, from the leaves up."""
        return self.fold(lambda node, args: change(Formula(node.op, tuple(args), node.detail, node.dtype)))

    def leaves(self, op: str) -> list[Any]:
        """The details of the leaves of one kind."""
        return [node.detail for node in self.nodes() if node.op == op]


Number = Formula | float


def constant(value: complex, dtype: DType) -> Formula:
    """An i32 may be given as unsigned, but not by a user's function."""
    if dtype.integer:
        if not -(1 << 31) <= value.real < 1 << (31 if RECORDING.get() else 32):
            raise TypeError(f"{value} does not fit an i32")
        return Formula("constant", (), int(value.real) % (1 << 32), dtype)
    with np.errstate(over="ignore"):
        return Formula("constant", (), int.from_bytes(np.array(value, dtype.numpy_name).tobytes(), "little"), dtype)


def integer(value: Integer) -> Formula:
    value = wrap(value)
    return Formula("integer", (), value, I32) if value.constant is None else constant(value.constant, I32)


def _python(number: Any) -> Any:
    """A numpy scalar as Python's, since its own negation may wrap and its reciprocal be rounded too coarsely."""
    return number.item() if isinstance(number, np.generic) else number


def alike(*numbers: Number) -> tuple[Formula, ...]:
    """In their widest type. A Python float makes that a float type, but no wider than f32."""
    numbers = tuple(map(_python, numbers))
    if strange := [x for x in numbers if not isinstance(x, Formula | Real)]:
        raise TypeError(f"a {type(strange[0]).__name__} is not one real number")
    types = (x.dtype if isinstance(x, Formula) else I32 if isinstance(x, int) else F32 for x in numbers)
    dtype = max(types, key=lambda each: (not each.integer, each.bits, each.complex))
    return tuple(x.to(dtype) if isinstance(x, Formula) else constant(x, dtype) for x in numbers)


def _computing(*numbers: Number) -> tuple[Formula, ...]:
    """`alike`; and in a user's function, no narrower than the type that it computes in."""
    least = RECORDING.get()
    return alike(*numbers, constant(0, least))[:-1] if least else alike(*numbers)


def _truth(x: Number) -> bool:
    """Whether it is a comparison, or several combined."""
    if not isinstance(x, Formula):
        return False
    if x.op == "select":
        return {*x.args[2:]} == {*alike(0, 1)}
    return x.op in _BITWISE[:3] and all(map(_truth, x.args))


def apply(op: str, *numbers: Number) -> Formula:
    """An operation whose arguments and result have one type."""
    args = alike(*numbers) if op in _BITWISE else _computing(*numbers)
    if op in _BITWISE and not args[0].dtype.integer:
        raise TypeError(f"{op} takes integers and comparisons; for a mask, write mask != 0")
    if op in _BITWISE[3:] and RECORDING.get() and not (args[1].op == "constant" and args[1].detail < 32):
        raise TypeError("a shift is by a number from 0 to 31")
    return Formula(op, args, None, args[0].dtype)


def choose(test: str, x: Number, y: Number, then: Number, otherwise: Number) -> Formula:
    """`then` if x `test` y, which is lt, le or eq."""
    results = alike(then, otherwise)
    if RECORDING.get():
        x, y = _bound(test, x, y, test == "le"), _bound(test, y, x, test == "lt")
    return Formula("select", (*alike(x, y), *results), test, results[0].dtype)


def _bound(test: str, number: Number, other: Number, upward: bool) -> Number:
    """A float that an i32 is compared with, as the integer that gives the same answers; an f32 would round them."""
    own = _python(number)
    if not (isinstance(own, float) and math.isfinite(own) and isinstance(other, Formula) and other.dtype.integer):
        return number
    whole = math.ceil(own) if upward else math.floor(own)
    if -(1 << 31) <= whole < 1 << 31 and (test != "eq" or whole == own):
        return whole
    return math.nan if test == "eq" else math.copysign(math.inf, own)


def equal(x: Number, y: Number) -> Formula:
    return choose("eq", x, y, 1, 0)


def where(condition: Formula, then: Number, otherwise: Number) -> Formula:
    return _select(condition, *_computing(then, otherwise))


def _select(condition: Formula, then: Number, otherwise: Number) -> Formula:
    if condition.op == "select" and all(map(operator.is_, condition.args[2:], alike(1, 0))):
        return choose(condition.detail, condition.args[0], condition.args[1], then, otherwise)
    return choose("eq", condition, 0, otherwise, then)


def widen(word: Formula, dtype: DType) -> Formula:
    return Formula("widen", (word,), dtype, I32 if dtype.integer else F32)


def narrow(value: Formula, dtype: DType) -> Formula:
    return Formula("narrow", (value.to(I32 if dtype.integer else F32),), dtype, I32)


ACCUMULATOR = Formula("accumulator")
