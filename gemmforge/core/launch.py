"""The launch plan: which functions a call runs, on what grid and with which arguments, as data.

Expressions here are over the names of a call (see `problem`).
"""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

import attrs

from gemmforge.core.expr import Expr, evaluate
from gemmforge.core.problem import MAX_ADDRESS, Facts
from gemmforge.core.strategy import Strategy
from gemmforge.errors import RequestError

Number = TypeVar("Number", Expr, int)
_SCALARS: dict[str, Any] = {"i32": ctypes.c_uint32, "i64": ctypes.c_uint64, "pointer": ctypes.c_uint64}
_SCALARS |= {"f32": ctypes.c_float, "f64": ctypes.c_double}


@attrs.frozen
class TensorMap(Generic[Number]):
    """A descriptor for a copy engine, which the device encodes. Dimensions run from the contiguous one outward."""

    element_bytes: int
    base: Number
    extents: tuple[Number, ...]
    strides: tuple[Number, ...]  # bytes; the contiguous dimension has none
    box: tuple[Number, ...]
    swizzle: int = 0  # bytes; 0 for none


@attrs.frozen
class Argument:
    """Arguments are packed in order, each naturally aligned. Text names one of the call's scales, as an `i32`, `f32`
    or `f64`: `alpha` or `beta` for its real part, `alpha_imag` or `beta_imag` for its imaginary one.
    """

    name: str
    kind: Literal["i32", "i64", "pointer", "f32", "f64", "tensor_maps"]
    value: Expr | str | tuple[TensorMap[Expr], ...]

    @classmethod
    def integer(cls, value: Expr, number: int) -> "Argument":
        """For what the host computes, as a function's argument of that number."""
        name = value.detail if value.op == "variable" else f"derived_{number}"
        return cls(name, "i32" if not value.wide else "pointer" if value.hi >= MAX_ADDRESS else "i64", value)

    def evaluate(self, call: Mapping[str, Any], memo: dict[Expr, Any]) -> Any:
        def number(value: Expr) -> int:
            return int(evaluate(value, call, memo))

        def bind(each: TensorMap[Expr]) -> TensorMap[int]:
            extents, strides, box = (tuple(map(number, part)) for part in (each.extents, each.strides, each.box))
            return TensorMap(each.element_bytes, number(each.base), extents, strides, box, each.swizzle)

        if isinstance(self.value, tuple):
            return tuple(map(bind, self.value))
        if not isinstance(self.value, str):
            return number(self.value)
        name, _, part = self.value.partition("_")
        scale = float(getattr(call[name], part or "real"))
        if self.kind == "i32" and not (scale.is_integer() and -(1 << 31) <= scale < 1 << 31):
            raise RequestError(f"{name}={scale} is not an i32, as the result is: set out_dtype to a float type")
        return int(scale) if self.kind == "i32" else scale


def argument_places(arguments: Sequence[Argument]) -> Iterator[tuple[int, int]]:
    """The offset and size of each, where none is a tensor map."""
    end = 0
    for argument in arguments:
        size = ctypes.sizeof(_SCALARS[argument.kind])
        end += -end % size + size
        yield end - size, size


@attrs.frozen
class Launch:
    function: str
    grid: Expr  # workgroups, along one axis; 0 launches nothing
    threads: int
    arguments: tuple[Argument, ...]
    dynamic_shared_bytes: int = 0  # what the launch must ask for, beyond what the binary declares
    cluster: int = 1
    overlapped: bool = False  # may start before the stream's previous kernel ends; waits for that itself

    def bind(self, call: Mapping[str, Any]) -> "BoundLaunch":
        memo: dict[Expr, Any] = {}
        values = tuple(argument.evaluate(call, memo) for argument in self.arguments)
        return BoundLaunch(self, int(evaluate(self.grid, call, memo)), values)


@attrs.frozen
class BoundLaunch:
    """A launch for one call: `values` has an int, a float or a tuple of `TensorMap[int]` for each argument."""

    launch: Launch
    grid: int
    values: tuple[Any, ...]

    def fields(self) -> list[bytes]:
        """Each argument's bytes, where none is a tensor map."""
        return [
            bytes(_SCALARS[each.kind](value)) for each, value in zip(self.launch.arguments, self.values, strict=True)
        ]

    def packed(self) -> bytes:
        """Those at their `argument_places`."""
        packed = b""
        for field in self.fields():
            packed += bytes(-len(packed) % len(field)) + field
        return packed


@attrs.frozen
class Entry:
    """One way through a kernel. A call with m and n above 0 takes the first entry whose condition is 1."""

    name: str
    facts: Facts
    strategy: Strategy
    condition: Expr
    workspace: Expr  # bytes, aligned to 256; the contents do not matter
    launches: tuple[Launch, ...]
    decisions: tuple[str, ...] = ()  # what the generator chose, in words
