"""What logs ask for after the product: activations and other element-wise operations, under oneDNN's names."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmforge import math
from gemmforge.core.epilogue import ACTIVATIONS, Input


def _softplus(x: Any) -> Any:
    return math.relu(x) + math.log(math.exp(-abs(x)) + 1.0)


def _test(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: math.where(compare(x, y), 1.0, 0.0)


# Each takes the value, then its input if it has one, then its numbers.
UNARY: dict[str, Callable[..., Any]] = {
    **ACTIVATIONS,
    **{name: getattr(math, name) for name in ("sigmoid", "tanh", "exp", "log", "sqrt")},
    "abs": abs,
    "round": math.rint,
    "square": lambda x: x * x,
    "mish": lambda x: x * math.tanh(_softplus(x)),
}
WITH_ALPHA: dict[str, Callable[..., Any]] = {
    "leaky_relu": lambda x, alpha: math.where(x < 0, x * alpha, x),
    "elu": lambda x, alpha: math.where(x < 0, (math.exp(x) - 1.0) * alpha, x),
    "swish": lambda x, alpha: x * math.sigmoid(x * alpha),
    "soft_relu": lambda x, alpha: _softplus(x * alpha) / alpha,
}
WITH_ALPHA_AND_BETA: dict[str, Callable[..., Any]] = {
    "clip": math.clip,
    "linear": lambda x, alpha, beta: x * alpha + beta,
    "hardsigmoid": lambda x, alpha, beta: math.clip(x * alpha + beta, 0.0, 1.0),
    "hardswish": lambda x, alpha, beta: x * math.clip(x * alpha + beta, 0.0, 1.0),
}
BINARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{name: _test(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "max": math.maximum,
    "min": math.minimum,
    "prelu": WITH_ALPHA["leaky_relu"],
    "sum": lambda x, y, scale, zero: x + (y - zero) * scale,
}
_FUNCTIONS = UNARY | WITH_ALPHA | WITH_ALPHA_AND_BETA | BINARY


class Operation(NamedTuple):
    name: str
    numbers: tuple[float, ...] = ()
    input: Input | None = None

    def __str__(self) -> str:
        read = [self.input.dtype.name, self.input.along or "scalar"] if self.input else []
        return ":".join([self.name, *read, *(repr(each).removesuffix(".0") for each in self.numbers)])


def chain(operations: Sequence[Operation]) -> Callable[..., Any]:
    """An epilogue's function, which applies them in turn."""

    def function(value: Any, *inputs: Any) -> Any:
        unread = iter(inputs)
        for name, numbers, read in operations:
            value = _FUNCTIONS[name](value, *([next(unread)] if read else []), *numbers)
        return value

    return function


def formula(value: str, operations: Sequence[Operation]) -> str:
    """`chain` as text, with the inputs' names in a call.

    >>> from gemmforge.core.types import F32
    >>> formula("A B", [Operation("clip", (0.0, 6.0)), Operation("mul", input=Input(F32, "n"))])
    'mul(clip(A B, 0.0, 6.0), x0)'
    """
    names = (f"x{number}" for number in range(len(operations)))
    for name, numbers, read in operations:
        value = f"{name}({', '.join([value, *([next(names)] if read else []), *map(str, numbers)])})"
    return value
