"""The part of the tile IR that says what each lane does, on 32-bit words, and functions that write it in any type.

A lane variable is a formula's leaf: it keeps its value round a loop and can be given another. Addresses and guards are
expressions that may differ between lanes, through THREAD or an Index; the conditions of If and Loop may not differ
within a wave. These operations can stand anywhere in a program, and a pass has no others. A target that selects them
has "lanes" among its `operations`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Integer, Level, variable, wrap
from gemmforge.core.formula import Formula, apply, constant, narrow, widen
from gemmforge.core.layout import Layout
from gemmforge.core.problem import MAX_ADDRESS, VECTOR
from gemmforge.core.types import F32, F64, I32, TF32, DType
from gemmforge.errors import Refusal

if TYPE_CHECKING:
    from gemmforge.core.state import State

PASS_THREADS = 256
MAX_MASK = 7  # of an Exchange: the narrowest wave has eight lanes
Space = Literal["global", "scratch"]  # scratch: the program's `scratch` bytes of shared memory, beside the ring


def thread(threads: int = PASS_THREADS) -> Expr:
    """A lane's number in a workgroup of so many. In a GEMM, those of the waves that multiply come first."""
    return variable("thread", hi=threads - 1, level=Level.LANE)


@attrs.frozen
class Let(ir.Computing):
    """Gives a lane variable a value of its own type."""

    name: Formula
    value: Formula


@attrs.frozen
class Index(ir.Computing):
    """Gives a variable of expressions an i32 within its bounds. Below the level LANE, a wave's lanes agree on it."""

    variable: Expr
    value: Formula


@attrs.frozen
class Fetch(ir.Op):
    """Loads 1, 2, 4, 8 or 16 bytes from a multiple of that size into i32 lane variables, extending them with zeros.

    Where the guard is 0, nothing is read and they become 0. Loads that follow one another may be in flight together.
    """

    words: tuple[Formula, ...]
    address: Expr
    size: int
    guard: Expr
    space: Space = "global"


@attrs.frozen
class Put(ir.Computing):
    """Stores the first `size` bytes of i32 values, likewise."""

    words: tuple[Formula, ...]
    address: Expr
    size: int
    guard: Expr
    space: Space = "global"


@attrs.frozen
class Atomic(ir.Computing):
    """Updates a word of global memory where the guard is 1: `add` takes an f32, and `max` an i32."""

    kind: Literal["add", "max"]
    value: Formula
    address: Expr
    guard: Expr


@attrs.frozen
class Exchange(ir.Computing):
    """Gives an i32 lane variable the value of lane `thread ^ mask`, for a mask up to MAX_MASK."""

    name: Formula
    value: Formula
    mask: int


@attrs.frozen
class Meet(ir.Op):
    """Waits for all the waves of a pass, or all that multiply, and for their Puts and Fetches in scratch memory."""


@attrs.frozen
class Elements(ir.Op):
    """Runs the block that `write(layout, sums)` returns, for a fragment that is laid out as the accumulator.

    The selector gives its own layout, with the inputs `thread` and `register`, and for each register a lane variable of
    its own naming: an f32, i32 or f64. A Let of one changes the fragment; a complex sum is any formula, and is only
    read. It may run a Fetch, Put or Meet.
    """

    fragment: ir.Fragment
    write: Callable[[Layout, Sequence[Formula]], ir.Block]


def number_type(dtype: DType) -> DType:
    """In which lanes compute with elements of this type."""
    if dtype.complex:
        raise Refusal("lanes do not compute with complex numbers")
    return I32 if dtype.integer else F64 if dtype == F64 else F32


def new(state: State, dtype: DType) -> Formula:
    return Formula("lane", (), state.unique("value"), dtype)


def let(state: State, value: Formula) -> Formula:
    """A new lane variable that starts as `value`."""
    state.emit(Let(name := new(state, value.dtype), value))
    return name


def index(state: State, value: Formula, lo: int, hi: int, level: Level = Level.LANE, divisor: int = 1) -> Expr:
    """An i32 as an expression."""
    name = variable(state.unique("index"), lo=lo, hi=hi, divisor=divisor, level=level)
    state.emit(Index(name, value))
    return name


def fetch_words(state: State, address: Expr, size: int, guard: Integer = 1, space: Space = "global") -> list[Formula]:
    words = [new(state, I32) for _ in range(-(-size // 4))]
    state.emit(Fetch(tuple(words), address, size, wrap(guard), space))
    return words


def fetch(
    state: State, dtype: DType, address: Expr, guard: Integer = 1, count: int = 1, space: Space = "global"
) -> list[Formula]:
    """So many neighbouring elements, from a multiple of their size or of VECTOR bytes, in their `number_type`."""
    if dtype.complex:
        parts = fetch(state, dtype.part, address, guard, 2 * count, space)
        return [Formula("complex", pair, None, dtype) for pair in zip(parts[::2], parts[1::2], strict=True)]
    size = dtype.bytes(count)
    pieces = range(0, size, VECTOR)
    words = [word for at in pieces for word in fetch_words(state, address + at, min(size, VECTOR), guard, space)]
    if number_type(dtype) == F64:
        return [Formula("join", pair, None, F64) for pair in zip(words[::2], words[1::2], strict=True)]
    if dtype.bits == 32:
        return [word if dtype.integer else word.bits for word in words]
    places = (divmod(each * dtype.bits, 32) for each in range(count))
    return [widen(apply("shr", words[word], bit) if bit else words[word], dtype) for word, bit in places]


def pack(values: Sequence[Formula], dtype: DType) -> list[Formula]:
    """The words that hold these numbers, rounded to this type."""
    if dtype.complex:
        return pack([Formula(part, (x,), None, x.dtype.part) for x in values for part in ("real", "imag")], dtype.part)
    if number_type(dtype) == F64:
        return [Formula(half, (value.to(F64),), None, I32) for value in values for half in ("low", "high")]
    if dtype in (F32, TF32, I32):
        return [value.to(I32) if dtype.integer else value.to(F32).bits for value in values]
    words: list[Formula] = []
    for each, value in enumerate(values):
        code, bit = narrow(value, dtype), each * dtype.bits % 32
        words.append(words.pop() | code << bit if bit else code)
    return words


def put(
    state: State, dtype: DType, address: Expr, values: Sequence[Formula], guard: Integer = 1, space: Space = "global"
) -> None:
    """Stores neighbouring elements, aligned as `fetch` wants them."""
    size, words = dtype.bytes(len(values)), pack(values, dtype)
    for at in range(0, size, VECTOR):
        state.emit(Put(tuple(words[at // 4 :][:4]), address + at, min(size, VECTOR), wrap(guard), space))


def pointer(state: State, address: Expr, alignment: int, guard: Integer = 1) -> Expr:
    """The address, a multiple of `alignment`, that all of a wave's lanes find at this one."""
    low, high = fetch_words(state, address, 8, guard)
    cut = 28  # so that both parts are positive i32
    top = (apply("shr", low, cut) | high << 32 - cut) & (MAX_ADDRESS >> cut) - 1
    bottom = index(state, low & (1 << cut) - 1, 0, (1 << cut) - alignment, Level.WAVE, alignment)
    return index(state, top, 0, (MAX_ADDRESS >> cut) - 1, Level.WAVE) * (1 << cut) + bottom


def exchange(state: State, value: Formula, mask: int) -> Formula:
    """The f32 or i32 that lane `thread ^ mask` has."""
    assert 0 < mask <= MAX_MASK
    state.emit(Exchange(word := new(state, I32), value if value.dtype.integer else value.bits, mask))
    return word if value.dtype.integer else word.bits


def zero(dtype: DType) -> Formula:
    return constant(0, number_type(dtype))
