"""Integer expressions that simplify as they are built.

Values are mathematical integers: nothing wraps. Each expression knows its bounds, a number that divides it and
where it varies, so a selector reads off the register width and file. Equal expressions are the same object.

>>> lane = variable("lane", hi=63, level=Level.LANE)
>>> (lane % 16 + 48) // 8 - (lane % 16) // 8
6
>>> (variable("pitch", hi=1 << 20, divisor=8) * lane + 3) % 8
3
"""

from __future__ import annotations

import enum
import functools
import math
import operator
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gemmforge.errors import CheckFailed


class Level(enum.IntEnum):
    """Where a value is the same: for the whole call, within one wave, or only within one lane."""

    HOST = 0
    WAVE = 1
    LANE = 2


class Expr:
    """One node. `op` is one of:

    const, variable (`detail` is the value or the name); sum (`detail` is the constant, then a coefficient for each of
    `args`); mul, min, max, and, or, xor; div, mod (floored; by a power of two unless the host evaluates them);
    lt, eq (0 or 1); select (condition, then, otherwise); bounded (its argument, promised to lie in `lo`..`hi`);
    argument (its argument, computed by the host).
    """

    __slots__ = ("__weakref__", "args", "detail", "divisor", "hi", "level", "lo", "op", "order", "variables")
    __array_ufunc__ = None

    op: str
    args: tuple[Expr, ...]
    detail: Any
    lo: int
    hi: int
    divisor: int  # 0 for the constant 0
    level: Level
    order: int  # sorts operands the same way in every process
    variables: frozenset[str]

    @property
    def constant(self) -> int | None:
        return self.lo if self.lo == self.hi else None

    @property
    def wide(self) -> bool:
        """Whether it takes more than a signed 32-bit register."""
        return self.lo < -(1 << 31) or self.hi >= 1 << 31

    @property
    def fits_word(self) -> bool:
        """Whether 32 bits hold it, signed or not."""
        return not self.wide or (self.lo >= 0 and self.hi < 1 << 32)

    @property
    def subtracted(self) -> bool:
        """Whether it is a sum whose terms all have negative coefficients."""
        return self.op == "sum" and max(self.detail[1:]) < 0

    @property
    def is_argument(self) -> bool:
        """Whether a kernel receives it from the host instead of computing it."""
        if self.level > Level.HOST:
            return False
        if self.op in ("div", "mod"):
            return not is_power_of_two(self.args[1].constant or 0)
        return self.op in ("variable", "argument")

    def terms(self) -> tuple[int, dict[Expr, int]]:
        """The constant and each term's coefficient."""
        if self.op == "const":
            return self.detail, {}
        if self.op == "sum":
            return self.detail[0], dict(zip(self.args, self.detail[1:], strict=True))
        return 0, {self: 1}

    def split(self) -> tuple[Expr, int]:
        """The varying part and the constant, which can go in an instruction's offset field."""
        offset, terms = self.terms()
        return linear(0, terms), offset

    def __add__(self, other: Integer) -> Expr:
        return _add(self, wrap(other))

    def __mul__(self, other: Integer) -> Expr:
        return _multiply(self, wrap(other))

    def __floordiv__(self, other: Integer) -> Expr:
        return _divide(self, wrap(other))

    def __mod__(self, other: Integer) -> Expr:
        return _remainder(self, wrap(other))

    def __and__(self, other: Integer) -> Expr:
        return _bitwise("and", self, wrap(other))

    def __or__(self, other: Integer) -> Expr:
        return _bitwise("or", self, wrap(other))

    def __xor__(self, other: Integer) -> Expr:
        return _bitwise("xor", self, wrap(other))

    def __lt__(self, other: Integer) -> Expr:
        gap = wrap(other) - self
        if gap.lo > 0 or gap.hi <= 0:
            return wrap(int(gap.lo > 0))
        left, offset = self.split()
        return _node("lt", (left, wrap(other) - offset), None, 0, 1)

    def __gt__(self, other: Integer) -> Expr:
        return wrap(other) < self

    def __le__(self, other: Integer) -> Expr:
        return self < wrap(other) + 1

    def __ge__(self, other: Integer) -> Expr:
        return wrap(other) - 1 < self

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Integer) -> Expr:
        return self + -wrap(other)

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __rfloordiv__(self, other: int) -> Expr:
        return wrap(other) // self

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __bool__(self) -> bool:
        if self.op != "const":
            raise TypeError(f"{self} is known only at run time")
        return bool(self.detail)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_data, (to_data(self),)

    def __repr__(self) -> str:
        if self.op in ("const", "variable"):
            return str(self.detail)
        if self.op in ("bounded", "argument"):
            return repr(self.args[0])
        if self.op == "sum":
            offset, terms = self.terms()
            parts = [repr(term) if each == 1 else f"{each}*{term!r}" for term, each in terms.items()]
            return "(" + " + ".join(parts + [str(offset)] * bool(offset)).replace("+ -", "- ") + ")"
        if self.op in _SYMBOLS:
            return f"({self.args[0]!r} {_SYMBOLS[self.op]} {self.args[1]!r})"
        return f"{self.op}{self.args!r}"


Integer = Expr | int

_SYMBOLS = {"mul": "*", "div": "//", "mod": "%", "and": "&", "or": "|", "xor": "^", "lt": "<", "eq": "=="}
_NODES: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_RANK = operator.attrgetter("level", "order")
_remembered = functools.lru_cache(maxsize=1 << 14)  # unrolled code repeats the same few sums and products


def _node(
    op: str, args: tuple[Expr, ...], detail: Any, lo: int, hi: int, divisor: int = 1, level: Level = Level.HOST
) -> Expr:
    if lo == hi and op != "const":
        return wrap(lo)
    key = (op, args, detail, lo, hi, divisor, level)
    node = _NODES.get(key)
    if node is None:
        node = Expr()
        node.op, node.args, node.detail, node.lo, node.hi, node.divisor = op, args, detail, lo, hi, divisor
        node.level = max([level, *(arg.level for arg in args)])
        node.order = hash((zlib.crc32(f"{op}{detail}".encode()), *(arg.order for arg in args)))
        node.variables = frozenset([detail] * (op == "variable")).union(*(arg.variables for arg in args))
        node = _NODES.setdefault(key, node)
    return node


def _sorted(args: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(sorted(args, key=_RANK))


def is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


def next_power_of_two(number: int) -> int:
    """The least that is no smaller than a positive number."""
    return 1 << (number - 1).bit_length()


def wrap(value: Integer) -> Expr:
    return value if isinstance(value, Expr) else _constant(int(value))


@_remembered
def _constant(value: int) -> Expr:
    return _node("const", (), value, value, value, abs(value))


def variable(name: str, *, hi: int, lo: int = 0, divisor: int = 1, level: Level = Level.HOST) -> Expr:
    return _node("variable", (), name, lo, hi, divisor, level)


def linear(offset: int, terms: Mapping[Expr, int]) -> Expr:
    """offset + Σ coefficient × term, for terms that are neither constants nor sums."""
    args = _sorted(term for term, coefficient in terms.items() if coefficient)
    if not args:
        return wrap(offset)
    if not offset and len(args) == 1 and terms[args[0]] == 1:
        return args[0]
    lo = hi = divisor = offset
    for arg in args:
        by = terms[arg]
        lo, hi = (lo + by * arg.lo, hi + by * arg.hi) if by > 0 else (lo + by * arg.hi, hi + by * arg.lo)
        divisor = math.gcd(divisor, by * arg.divisor)
    return _node("sum", args, (offset, *map(terms.get, args)), lo, hi, divisor)


def bounded(value: Integer, lo: int, hi: int) -> Expr:
    """`value`, with a promise about its range that `evaluate` holds it to."""
    value = wrap(value)
    if lo <= value.lo and value.hi <= hi:
        return value
    return _node("bounded", (value,), None, max(lo, value.lo), min(hi, value.hi), value.divisor)


def unpromised(value: Expr) -> Expr:
    """A host's `value`, which `evaluate` holds to none of its promises of range, nor its variables to theirs."""
    if value.op == "variable":
        return variable(value.detail, lo=value.lo, hi=(1 << 63) - 1)
    if not value.args:
        return value
    op = "argument" if value.op == "bounded" else value.op
    return _node(op, tuple(map(unpromised, value.args)), value.detail, value.lo, value.hi, value.divisor)


def argument(value: Integer) -> Expr:
    """`value`, computed once by the host rather than by every wave."""
    value = wrap(value)
    assert value.level == Level.HOST, value
    return value if value.is_argument else _node("argument", (value,), None, value.lo, value.hi, value.divisor)


def minimum(left: Integer, right: Integer) -> Expr:
    return _extreme("min", wrap(left), wrap(right))


def maximum(left: Integer, right: Integer) -> Expr:
    return _extreme("max", wrap(left), wrap(right))


def _extreme(op: str, left: Expr, right: Expr) -> Expr:
    pick, gap = {"min": min, "max": max}[op], right - left
    if gap.lo >= 0 or gap.hi <= 0:
        return left if (gap.lo >= 0) == (op == "min") else right
    divisor = math.gcd(left.divisor, right.divisor)
    return _node(op, _sorted((left, right)), None, pick(left.lo, right.lo), pick(left.hi, right.hi), divisor)


def equal(left: Integer, right: Integer) -> Expr:
    gap = wrap(left) - right
    if gap.lo > 0 or gap.hi < 0 or gap.op == "const":
        return wrap(int(gap.constant == 0))
    return _node("eq", (wrap(left), wrap(right)), None, 0, 1)


def negate(condition: Expr) -> Expr:
    return condition.args[0] >= condition.args[1] if condition.op == "lt" else condition ^ 1


def all_of(conditions: Iterable[Integer]) -> Expr:
    result = wrap(1)
    for condition in conditions:
        result &= condition
    return result


def select(condition: Integer, then: Integer, otherwise: Integer) -> Expr:
    condition, then, otherwise = wrap(condition), wrap(then), wrap(otherwise)
    if condition.op == "const" or then is otherwise:
        return then if condition.hi else otherwise
    lo, hi, divisor = min(then.lo, otherwise.lo), max(then.hi, otherwise.hi), math.gcd(then.divisor, otherwise.divisor)
    return _node("select", (condition, then, otherwise), None, lo, hi, divisor)


def as_select(extreme: Expr) -> Expr:
    """A min or max, for a selector that has no such instruction at its width."""
    first, second = extreme.args
    return select(first < second, first, second) if extreme.op == "min" else select(first < second, second, first)


def ceil_div(value: Integer, by: Integer) -> Expr:
    return (wrap(value) + by - 1) // by


def round_up(value: Integer, to: int) -> Expr:
    return ceil_div(value, to) * to


@_remembered
def _add(left: Expr, right: Expr) -> Expr:
    (offset, terms), (more, others) = left.terms(), right.terms()
    for term, coefficient in others.items():
        terms[term] = terms.get(term, 0) + coefficient
    return linear(offset + more, terms)


@_remembered
def _multiply(left: Expr, right: Expr) -> Expr:
    if left.op == "const":
        left, right = right, left
    if right.op == "const":
        offset, terms = left.terms()
        return linear(offset * right.lo, {term: each * right.lo for term, each in terms.items()})
    for first, second in ((left, right), (right, left)):  # constants move outward, so that products are shared
        offset, terms = first.terms()
        common = math.gcd(*terms.values())
        if offset or common > 1:
            return linear(0, {term: each // common for term, each in terms.items()}) * second * common + second * offset
    corners = [x * y for x in (left.lo, left.hi) for y in (right.lo, right.hi)]
    return _node("mul", _sorted((left, right)), None, min(corners), max(corners), left.divisor * right.divisor)


def _carve(value: Expr, by: int) -> tuple[Expr, Expr]:
    """(q, r) with value = q × by + r, where q takes the terms whose coefficients `by` divides."""
    offset, terms = value.terms()
    whole = {term: each // by for term, each in terms.items() if each % by == 0}
    return linear(offset // by, whole), linear(offset % by, {t: each for t, each in terms.items() if t not in whole})


def _carve_digit(value: Expr, by: int) -> tuple[int, Expr, Expr] | None:
    """(g, q, r) with value = q × g + r and 0 ≤ r < g, for a proper factor g of `by`."""
    for factor in sorted({math.gcd(each, by) for each in value.terms()[1].values()} - {1, by}, reverse=True):
        quotient, rest = _carve(value, factor)
        if rest.lo >= 0 and rest.hi < factor:
            return factor, quotient, rest
    return None


@_remembered
def _divide(value: Expr, divisor: Expr) -> Expr:
    assert divisor.lo > 0, f"{divisor} may be zero"
    by = divisor.constant
    if by is None:
        assert value.lo >= 0 and divisor.level == Level.HOST, (value, divisor)
        if value.level == Level.HOST:
            return _node("div", (value, divisor), None, 0, value.hi // divisor.lo)
        # The estimate is short by less than a half for values below 2³¹, so one correction is enough.
        assert not value.wide, value
        estimate = bounded(value * argument(((1 << 32) - 1) // divisor) // (1 << 32), 0, value.hi)
        rest = bounded(value - estimate * argument(divisor), 0, value.hi)
        return bounded(estimate + (rest >= argument(divisor)), 0, value.hi // divisor.lo)
    whole, rest = _carve(value, by)
    if rest.lo // by == rest.hi // by:
        return whole + rest.lo // by
    if digit := _carve_digit(rest, by):
        return whole + digit[1] // (by // digit[0])
    if rest.op == "div" and rest.args[1].constant and is_power_of_two(rest.args[1].lo * by):
        return whole + rest.args[0] // (rest.args[1].lo * by)
    if is_power_of_two(by) or rest.level == Level.HOST:
        divides = rest.divisor // by if rest.divisor % by == 0 else 1
        return whole + _node("div", (rest, divisor), None, rest.lo // by, rest.hi // by, divides)
    if rest.lo < 0:
        lift = -(rest.lo // by)
        return whole - lift + bounded(opaque(rest + lift * by) // by, 0, rest.hi // by + lift)
    shift = next(s for s in range(128) if (-(1 << s) % by) * rest.hi < 1 << s)
    return whole + bounded(opaque(rest) * -(-(1 << shift) // by) // (1 << shift), rest.lo // by, rest.hi // by)


def opaque(value: Expr) -> Expr:
    """`value` as a single term, which later arithmetic does not distribute over."""
    return _node("bounded", (value,), None, value.lo, value.hi, value.divisor) if value.op == "sum" else value


@_remembered
def _remainder(value: Expr, divisor: Expr) -> Expr:
    by = divisor.constant
    if by is None:
        if value.level == Level.HOST:
            return _node("mod", (value, divisor), None, 0, min(value.hi, divisor.hi - 1))
        return bounded(value - value // divisor * argument(divisor), 0, min(value.hi, divisor.hi - 1))
    offset, terms = value.terms()
    rest = linear(offset % by, {term: each for term, each in terms.items() if each * term.divisor % by})
    if rest.lo // by == rest.hi // by:
        return rest - rest.lo // by * by
    if digit := _carve_digit(rest, by):
        return digit[1] % (by // digit[0]) * digit[0] + digit[2]
    if rest.op == "mod" and rest.args[1].constant and rest.args[1].lo % by == 0:
        return rest.args[0] % by
    step = math.gcd(rest.divisor, by)
    if is_power_of_two(by) or rest.level == Level.HOST:
        return _node("mod", (rest, divisor), None, 0, by - step, step)
    return _node("bounded", (rest - rest // by * by,), None, 0, by - step, step)


@_remembered
def _bitwise(op: str, left: Expr, right: Expr) -> Expr:
    if left.op == "const" and right.op == "const":
        return wrap(OPERATORS[op](left.lo, right.lo))
    if left is right:
        return wrap(0) if op == "xor" else left
    for first, second in ((left, right), (right, left)):
        if second.constant == 0:
            return second if op == "and" else first
        if op != "xor" and second.constant == 1 and first.lo >= 0 and first.hi <= 1:
            return first if op == "and" else second
        if op == "xor" and first.op == "sum" and second.lo >= 0:  # bits that `second` cannot touch move outside
            span, grain = 1 << second.hi.bit_length(), second.divisor & -second.divisor
            above, rest = _carve(first, span)
            if above.constant != 0 and rest.lo >= 0:
                return above * span + (rest ^ second)
            middle, below = _carve(first, grain)
            if below.constant != 0 and below.lo >= 0 and below.hi < grain:
                return (middle * grain ^ second) + below
    assert left.lo >= 0 and right.lo >= 0, (left, right)
    hi = min(left.hi, right.hi) if op == "and" else (1 << max(left.hi, right.hi).bit_length()) - 1
    common = math.gcd(left.divisor, right.divisor)
    return _node(op, _sorted((left, right)), None, 0, hi - hi % (common & -common), common & -common)


OPERATORS: dict[str, Callable[..., Any]] = {
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lt": lambda x, y: (x < y) * 1,
    "eq": lambda x, y: (x == y) * 1,
    "min": lambda x, y: y + (x < y) * (x - y),
    "max": lambda x, y: x + (x < y) * (y - x),
    "select": lambda condition, x, y: y + (condition != 0) * (x - y),
    "bounded": lambda x: x,
    "argument": lambda x: x,
}


def evaluate(value: Integer, values: Mapping[str, Any], memo: dict[Expr, Any] | None = None) -> Any:
    """The value for these variables, which may be integers or numpy arrays. A broken promise of range is an error."""
    if not isinstance(value, Expr):
        return value
    if value.op == "const":
        return value.detail
    memo = {} if memo is None else memo
    if value not in memo:
        args = [evaluate(arg, values, memo) for arg in value.args]
        if value.op == "variable":
            result = values[value.detail]
        elif value.op == "sum":
            result = sum(map(operator.mul, args, value.detail[1:]), value.detail[0])
        else:
            result = OPERATORS[value.op](*args)
        if value.op in ("variable", "bounded"):
            broken = (result < value.lo) | (result > value.hi) | (result % value.divisor != 0)
            if broken if isinstance(broken, bool) else np.any(broken):
                raise CheckFailed(f"{value} is {result}, not a multiple of {value.divisor} in {value.lo}..{value.hi}")
        memo[value] = result
    return memo[value]


def substitute(value: Expr, values: Mapping[str, Integer]) -> Expr:
    """`value` with these variables replaced, simplified again."""
    if value.variables.isdisjoint(values):
        return value
    if value.op == "variable":
        return wrap(values[value.detail])
    args = [substitute(arg, values) for arg in value.args]
    if value.op == "sum":
        return sum(map(operator.mul, args, value.detail[1:]), wrap(value.detail[0]))
    if value.op == "bounded":
        return bounded(args[0], value.lo, value.hi)
    builders: dict[str, Callable[..., Any]] = {"min": minimum, "max": maximum, "eq": equal, "lt": operator.lt}
    builders |= {"select": select, "argument": argument}
    return wrap((OPERATORS | builders)[value.op](*args))


def to_data(value: Expr) -> Any:
    """The expression as JSON values."""
    if value.op == "const":
        return value.detail
    return [
        value.op,
        [to_data(arg) for arg in value.args],
        value.detail,
        value.lo,
        value.hi,
        value.divisor,
        value.level,
    ]


def from_data(data: Any) -> Expr:
    if isinstance(data, int):
        return wrap(data)
    op, args, detail, lo, hi, divisor, level = data
    if op not in (*OPERATORS, "sum", "variable"):
        raise ValueError(f"{op!r} is not an integer operation")
    detail = tuple(map(operator.index, detail)) if op == "sum" else detail
    arity = {"sum": len(detail or ()) - 1, "variable": 0, "bounded": 1, "argument": 1, "select": 3}.get(op, 2)
    if len(args) != arity or not divisor:
        raise ValueError(f"{op!r} has {len(args)} operands and the divisor {divisor}")
    own_level = Level(level) if op == "variable" else Level.HOST
    return _node(op, tuple(map(from_data, args)), detail, int(lo), int(hi), int(divisor), own_level)
