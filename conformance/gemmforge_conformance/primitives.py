"""Each lane operation and each primitive of a formula, in a pass of its own, against numpy."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gemmforge import registry
from gemmforge.core import lanes, planner
from gemmforge.core.expr import Expr, Level, variable
from gemmforge.core.formula import Formula, apply, choose, constant, integer, narrow, widen
from gemmforge.core.ir import WORKGROUP
from gemmforge.core.lanes import PASS_THREADS
from gemmforge.core.problem import MAX_ADDRESS, VECTOR, M, Problem
from gemmforge.core.spelling import DOUBLE
from gemmforge.core.state import State
from gemmforge.core.types import BF16, E2M1, E2M3, E3M2, E8M0, F16, F32, F64, FP8, I4, I8, I32, U4, U8, DType
from gemmforge.device import Device
from gemmforge.errors import CheckFailed
from gemmforge.runtime import dispatch, first_use
from gemmforge.runtime.host import HostArrays
from gemmforge.runtime.job import Job
from gemmforge.verify import Guarded, Placement, ranges
from gemmforge.verify.guarded import framed
from gemmforge.verify.ranges import Range, widened
from gemmforge_conformance.plugin import Selection

_GROUPS = 2
_LANES = _GROUPS * PASS_THREADS
_BLANK = 1  # what a word of the result holds before the pass
_THREAD = lanes.thread()
_OWN = WORKGROUP * PASS_THREADS + _THREAD
_NUMBER = np.arange(_LANES)
_CODES = (F16, BF16, *FP8, E2M3, E3M2, E2M1, I8, U8, I4, U4)
_SPECIAL: tuple[float, ...] = (
    0,
    1,
    0.5,
    1.5,
    2.5,
    6,
    7.75,
    30,
    240,
    248,
    448,
    464,
    57344,
    61440,
    65504,
    65520,
    2**31,
    3e38,
    np.inf,
    np.nan,
)
_SPECIAL += (2**-7, 2**-10, 3 * 2**-10, 2**-17, 2**-25, 3 * 2**-25, 0.25, 0.75, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11)


class Probe(NamedTuple):
    """Its pass reads `data` and writes as many words, each a row of four for every lane."""

    data: np.ndarray
    write: Callable[[State, Expr, Expr], None]  # takes the addresses of both
    right: Callable[[np.ndarray], np.ndarray]  # where the words that came back are


def _run(device: Device, probes: Mapping[str, Probe]) -> None:
    """They share one pass, but no value, so a failure names each that is wrong."""

    def work(state: State) -> None:
        source, target = (variable(name, hi=MAX_ADDRESS, divisor=VECTOR) for name in "ad")
        with state.after("all", _GROUPS) as body:
            for number, probe in enumerate(probes.values()):
                probe.write(body, source + number * _LANES * VECTOR, target + number * _LANES * VECTOR)

    kernel = planner.build_passes(registry.backend(device.arch), Problem(F32, F32, F32), work, name="primitives")
    first_use.require_no_finding(kernel)
    dispatch.handle(device, kernel, check=False)
    data, result = (Guarded(I32, (len(probes), _LANES, 4), False, Placement.LAST) for _ in range(2))
    data.write(np.stack([probe.data for probe in probes.values()]))
    result.view[...] = _BLANK
    with framed(device, [data, result]) as twin:
        HostArrays(twin).run(Job.of(twin, kernel, {"m": 3}), {"a": data.view, "d": result.view}, 1, 0)
    failures = []
    for (name, probe), got in zip(probes.items(), result.read(), strict=True):
        with np.errstate(all="ignore"):
            (wrong,) = np.nonzero(~probe.right(got).reshape(_LANES, -1).all(1))
        if wrong.size:
            had, gave = (" ".join(f"{x:08x}" for x in each[wrong[0]].view("u4")) for each in (probe.data, got))
            failures.append(f"{name} is wrong in {wrong.size} lanes: lane {wrong[0]} had {had} and gave {gave}")
    if result.trampled() is not None:
        failures.append("a write outside the result")
    if failures:
        raise CheckFailed("\n".join(failures))


def _words(random: np.random.Generator) -> np.ndarray:
    words = random.integers(-(2**31), 2**31, (_LANES, 4)) >> random.integers(0, 2, (_LANES, 4)) * 24
    words[:32] = random.choice([0, 1, -1, 2**31 - 1, -(2**31), 2**24 + 1], (32, 4))
    return words.astype(np.int32)


def _lane_probes(random: np.random.Generator) -> Iterator[tuple[str, Probe]]:
    data, some = _words(random), _THREAD % 3 > 0
    chosen, raw = _NUMBER % PASS_THREADS % 3 > 0, data.view(np.uint8)

    def moving(wanted: np.ndarray, move: Callable[[State, Expr, Formula], list[Formula]]) -> Probe:
        """`move` gets the data's address and the lane's first word, and returns the words to store."""

        def write(state: State, source: Expr, target: Expr) -> None:
            words = move(state, source, lanes.fetch_words(state, source + VECTOR * _OWN, 4)[0])
            lanes.put(state, I32, target + VECTOR * _OWN, words)

        wanted = wanted.reshape(_LANES, -1)
        return Probe(data, write, lambda got: got[:, : wanted.shape[1]] == wanted)

    def fetch(size: int, state: State, source: Expr, _: Formula) -> list[Formula]:
        return lanes.fetch_words(state, source + VECTOR * _OWN + VECTOR - size, size, some)

    def put(size: int, state: State, source: Expr, target: Expr) -> None:
        words = lanes.fetch_words(state, source + VECTOR * _OWN, VECTOR)[: -(-size // 4)]
        state.emit(lanes.Put(tuple(words), target + VECTOR * _OWN + VECTOR - size, size, some))

    def meet(size: int, state: State, source: Expr, _: Formula) -> list[Formula]:
        scratch, words = state.scratch(size * PASS_THREADS), lanes.fetch_words(state, source + VECTOR * _OWN, size)
        state.emit(lanes.Put(tuple(words), scratch + size * _THREAD, size, _THREAD >= 0, "scratch"), lanes.Meet())
        return lanes.fetch_words(state, scratch + size * (PASS_THREADS - 1 - _THREAD), size, 1, "scratch")

    for size in (1, 2, 4, 8, 16):
        extended, blank = ((0, 0), (0, -size % 4)), np.full_like(data, _BLANK)
        fetched = np.pad(raw[:, -size:] * chosen[:, None], extended).view(np.int32)
        yield f"a Fetch of {size} bytes", moving(fetched, functools.partial(fetch, size))
        blank.view(np.uint8)[chosen, -size:] = raw[chosen, :size]
        yield f"a Put of {size} bytes", Probe(data, functools.partial(put, size), blank.__eq__)
        mirrored = np.pad(raw[_NUMBER ^ PASS_THREADS - 1, :size], extended).view(np.int32)
        yield f"a Meet round {size} bytes of scratch", moving(mirrored, functools.partial(meet, size))

    def exchange(mask: int, state: State, _: Expr, word: Formula) -> list[Formula]:
        return [lanes.exchange(state, word, mask)]

    for mask in range(1, lanes.MAX_MASK + 1):
        yield f"an Exchange by {mask}", moving(data[_NUMBER ^ mask, 0], functools.partial(exchange, mask))

    def index(level: Level, state: State, source: Expr, word: Formula) -> list[Formula]:
        word = word if level == Level.LANE else lanes.fetch_words(state, source + VECTOR * (WORKGROUP + 40), 4)[0]
        row = lanes.index(state, (word & 0xFF) - 100, -100, 155, level)
        return lanes.fetch_words(state, source + VECTOR * (row + 100), 4)

    for level, rows in ((Level.LANE, _NUMBER), (Level.WAVE, _NUMBER // PASS_THREADS + 40)):
        yield f"an Index by {level.name}", moving(data[data[rows, 0] & 0xFF, 0], functools.partial(index, level))

    def loop(state: State, _: Expr, word: Formula) -> list[Formula]:
        total = lanes.let(state, word)
        with state.loop("turn", 0, M) as (body, turn):
            body.emit(lanes.Let(total, total * 5 + integer(turn)))
        return [total, word]

    yield "a Let in a loop", moving(np.stack([data[:, 0] * 125 + 7, data[:, 0]], 1), loop)

    def atomic(kind: Any, state: State, source: Expr, target: Expr) -> None:
        (word,) = lanes.fetch_words(state, source + VECTOR * _OWN, 4)
        value = word if kind == "max" else ((word & 7) + 1).to(F32)
        state.emit(lanes.Atomic(kind, value, target + VECTOR * (_THREAD % 5), some))

    sums, most, places = np.zeros(5, np.float32), np.full_like(data, _BLANK), (_NUMBER % PASS_THREADS % 5)[chosen]
    np.add.at(sums, places, (data[chosen, 0] & 7) + 1)  # to a blank word, which is too small to count
    np.maximum.at(most[:, 0], places, data[chosen, 0])
    added = np.full_like(data, _BLANK)
    added[:5, 0] = sums.view(np.int32)
    for kind, wanted in (("add", added), ("max", most)):
        yield f"an Atomic {kind}", Probe(data, functools.partial(atomic, kind), wanted.__eq__)


def _numbers(random: np.random.Generator, dtype: DType) -> np.ndarray:
    """Rows of 16 bytes. Floats have ties, limits and what is not finite, in pairs too; and no subnormal."""
    if dtype.integer:
        return _words(random)
    shape = (_LANES, dtype.elements(VECTOR))
    values, special = random.standard_normal(shape) * 2.0 ** random.integers(-9, 9, shape), np.array(_SPECIAL)
    special = np.concatenate([special, -special])
    values[: 3 * len(special)] = np.tile(special, 3)[:, None]
    values[len(special) : 3 * len(special), 1:] = random.choice(special, (2 * len(special), shape[1] - 1))
    return values.astype(dtype.numpy)


def _formula_probes(random: np.random.Generator, doubles: bool) -> Iterator[tuple[str, Probe]]:
    def probe(data: np.ndarray, formula: Callable[..., Formula], wanted: Range, read: DType | None = None) -> Probe:
        """`read` is the type of the code that the formula gives, if it gives one."""
        held = {"int32": I32, "float32": F32, "float64": F64}[data.dtype.name]
        kind = formula(*[Formula("lane", (), "any", held)] * data.shape[1]).dtype

        def write(state: State, source: Expr, target: Expr) -> None:
            result = formula(*lanes.fetch(state, held, source + VECTOR * _OWN, count=data.shape[1]))
            lanes.put(state, kind, target + VECTOR * _OWN, [result])

        def right(got: np.ndarray) -> np.ndarray:
            own = wanted.holds(widened(got.view((read or kind).numpy)[:, 0]))
            return np.asarray(own & (got[:, 0] >> read.bits == 0)) if read else own

        return Probe(data.view(np.int32), write, right)

    def operation(op: str, count: int, *args: Formula) -> Formula:
        return apply(op, *args[:count])

    def select(test: str, *args: Formula) -> Formula:
        return choose(test, args[0], args[1], args[1], constant(9, args[0].dtype))

    def first(change: Callable[..., Formula], *more: Any) -> Callable[..., Formula]:
        return lambda *args: change(args[0], *more)

    for dtype in (I32, F32, *[F64] * doubles):
        counts = (
            dict.fromkeys(("add", "sub", "mul", "max", "min"), 2) | {"abs": 1} | ({} if dtype == F64 else {"fma": 3})
        )
        counts |= dict.fromkeys(("and", "or", "xor", "shl", "shr", "sar") * dtype.integer, 2)
        counts |= dict.fromkeys(("rcp", "exp2", "log2", "sqrt", "rsqrt", "rint", "tanh", "erf") * (dtype == F32), 1)
        for op, count in counts.items():
            data = _numbers(random, dtype)
            if op in ("shl", "shr", "sar"):
                data[:, 1] &= 31
            wanted = ranges.apply(op, dtype, *map(Range.point, widened(data).T[:count]))
            yield f"{op}.{dtype}", probe(data, functools.partial(operation, op, count), wanted)
        data = _numbers(random, dtype)
        x, y = widened(data).T[:2]
        for test in ("lt", "le", "eq"):
            wanted = Range.point(np.where(getattr(operator, test)(x, y), y, 9))
            yield f"select.{dtype} if {test}", probe(data, functools.partial(select, test), wanted)
        for other in (each for each in (I32, F32, *[F64] * doubles) if each != dtype):
            yield (
                f"convert.{other} of {dtype}",
                probe(data, first(Formula.to, other), ranges.stored(Range.point(x), other)),
            )

    for code in (*_CODES, E8M0):
        data = _words(random)
        data[:, 0] = data[:, 0] << 8 | _NUMBER % 256 if code.bits <= 8 else data[:, 0]
        wanted = Range.point(ranges.numbers(code)[data[:, 0] & (1 << code.bits) - 1])
        yield f"widen.{code}", probe(data, first(widen, code), wanted)
    for code in _CODES:
        data = _numbers(random, I32 if code.integer else F32)
        yield f"narrow.{code}", probe(data, first(narrow, code), ranges.stored(Range.point(data[:, 0]), code), code)


def lane_operations(device: Device, selection: Selection) -> None:
    _run(device, dict(_lane_probes(np.random.default_rng(selection.seed))))


def formulas(device: Device, selection: Selection) -> None:
    """Whether the target has an instruction for it, or the core spells it."""
    doubles = registry.target(device.arch).operations >= DOUBLE
    with np.errstate(all="ignore"):
        probes = dict(_formula_probes(np.random.default_rng(selection.seed), doubles))
    _run(device, probes)
