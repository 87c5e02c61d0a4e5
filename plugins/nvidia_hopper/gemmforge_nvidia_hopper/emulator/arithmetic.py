"""Instructions that only compute: integers, predicates, floats, moves and shuffles."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .decode import Scope, instruction
from .parse import Instruction, Name
from .state import RANK_SHIFT, Step, Warps
from .values import (
    LANE,
    WARP,
    Fault,
    Value,
    choose,
    extend,
    from_float,
    narrow,
    ones,
    signed,
    spread,
    to_float,
    uniform,
    widened,
)

_INTEGER = r"\.([bsu])(16|32|64)"
_WORD = ones(32)
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}


def compute(function: Callable[..., Value], bits: int, result: Name, *operands: Name) -> Step:
    """The step `result = function(*operands)`, with immediates cut to `bits` bits."""
    sources = [name & ones(bits) if isinstance(name, int) else name for name in operands]
    if len(sources) == 2:
        a, b = sources

        def binary(warps: Warps) -> None:
            registers = warps.registers
            registers[result] = function(registers[a], registers[b])

        return binary

    def step(warps: Warps) -> None:
        registers = warps.registers
        registers[result] = function(*[registers[name] for name in sources])

    return step


def _collapsed(step: Step, result: Name) -> Step:
    def collapsed(warps: Warps) -> None:
        step(warps)
        warps.registers[result] = warps.collapse(warps.registers[result])

    return collapsed


def _lanewise(function: Callable[..., int]) -> Callable[..., Value]:
    """For rare instructions: a function of Python integers, applied lane by lane."""

    def apply(*values: Value) -> Value:
        if all(map(uniform, values)):
            return function(*values)
        return np.array(list(map(function, *(spread(value).tolist() for value in values))), np.uint64)

    return apply


def _at_most(value: Value, limit: int) -> Value:
    return min(value, limit) if uniform(value) else np.minimum(value, limit)


@instruction(r"mov\.(?:[bsuf](16|32|64)|pred)", writes=True)
def _move(width: str, result: Any, source: Any) -> Step:
    if not width:
        return compute(lambda a: a != 0, 1, result, source)
    if isinstance(source, tuple):
        part = int(width) // len(source)
        return compute(
            lambda *all_: sum((a & ones(part)) << part * i for i, a in enumerate(all_)), part, result, *source
        )
    if not isinstance(result, tuple):
        return compute(lambda a: a, int(width), result, source)
    part = int(width) // len(result)

    def unpack(warps: Warps) -> None:
        value = warps.registers[source]
        warps.registers.update((name, value >> part * index & ones(part)) for index, name in enumerate(result))

    return unpack


@instruction(r"cvta\.(?:to\.)?(?:global|param)\.u64", writes=True)
def _convert_address(result: Name, source: Name) -> Step:
    return compute(lambda a: a, 64, result, source)


@instruction(r"mapa\.shared::cluster\.u32", writes=True)
def _map_address(*operands: Name) -> Step:
    return compute(lambda a, rank: (a & ones(RANK_SHIFT) | rank << RANK_SHIFT) & _WORD, 32, *operands)


@instruction(r"(add|sub|mul\.lo|mad\.lo|neg|abs|not|and|or|xor|shl|min|max|selp)" + _INTEGER, writes=True)
def _integer(name: str, kind: str, width: str, *operands: Name) -> Step:
    bits = int(width)
    mask, bias = ones(bits), (kind == "s") << bits - 1
    functions: dict[str, Callable[..., Value]] = {
        "add": lambda a, b: a + b & mask,
        "sub": lambda a, b: a - b & mask,
        "mul.lo": lambda a, b: a * b & mask,
        "mad.lo": lambda a, b, c: (a * b & mask) + c & mask,
        "neg": lambda a: -a & mask,
        "abs": lambda a: choose(a & bias, -a & mask, a),
        "not": lambda a: a ^ mask,
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "shl": lambda a, b: a << _at_most(b, bits) & mask,
        "min": lambda a, b: choose(a ^ bias < b ^ bias, a, b),
        "max": lambda a, b: choose(a ^ bias > b ^ bias, a, b),
        "selp": lambda a, b, c: choose(c, a, b),
    }
    return compute(functions[name], bits, *operands)


@instruction(r"selp\.f32", writes=True)
def _select_float(*operands: Name) -> Step:
    return _integer("selp", "b", "32", *operands)


@instruction("shr" + _INTEGER, writes=True)
def _shift_right(kind: str, width: str, result: Name, *sources: Name) -> Step:
    bits = int(width)
    mask, bias = ones(bits), (kind == "s") << bits - 1

    def shift(a: Value, amount: Value) -> Value:
        amount = _at_most(amount, bits - (kind == "s"))
        return ((a ^ bias) >> amount) - (bias >> amount) & mask

    return _collapsed(compute(shift, bits, result, *sources), result)


@instruction(r"(?:mul|mad)\.(wide|hi)\.([su])(16|32)", writes=True)
def _multiply_wide(part: str, kind: str, width: str, result: Name, *sources: Name) -> Step:
    bits = int(width)
    shift, mask = (bits, ones(bits)) if part == "hi" else (0, ones(2 * bits))

    def multiply(a: Value, b: Value, c: Value = 0) -> Value:
        product = extend(a, bits) * extend(b, bits) if kind == "s" else a * b
        return (product >> shift & mask) + c & mask

    factors = (name & ones(bits) if isinstance(name, int) else name for name in sources[:2])
    return compute(multiply, 64, result, *factors, *sources[2:])


@instruction(r"(div|rem|mul\.hi)\.([su])(16|32|64)", writes=True)
def _long_integer(name: str, kind: str, width: str, *operands: Name) -> Step:
    bits = int(width)

    def function(a: int, b: int) -> int:
        if kind == "s":
            a, b = signed(a, bits), signed(b, bits)
        if name == "mul.hi":
            return a * b >> bits & ones(bits)
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else -1  # by zero: unspecified
        return (quotient if name == "div" else a - quotient * b) & ones(bits)

    return compute(_lanewise(function), bits, *operands)


@instruction(r"bfe\.([su])32", writes=True)
def _extract_field(kind: str, *operands: Name) -> Step:
    def extract(a: Value, start: Value, size: Value) -> Value:
        size = 1 << _at_most(size & 255, 32)
        field = (extend(a, 32) if kind == "s" else a) >> _at_most(start & 255, 32) & size - 1
        return (field ^ size >> 1) - (size >> 1) & _WORD if kind == "s" else field

    return compute(extract, 32, *operands)


@instruction(r"shf\.([lr])\.(clamp|wrap)\.b32", writes=True)
def _funnel_shift(direction: str, mode: str, *operands: Name) -> Step:
    def shift(low: Value, high: Value, amount: Value) -> Value:
        amount = _at_most(amount, 32) if mode == "clamp" else amount & 31
        return (high << 32 | low) >> (amount if direction == "r" else 32 - amount) & _WORD

    return compute(shift, 32, *operands)


@instruction(r"prmt\.b32", writes=True)
def _permute(*operands: Name) -> Step:
    def permute(a: Value, b: Value, selectors: Value) -> Value:
        both, result = b << 32 | a, 0
        for position in range(4):
            selector = selectors >> 4 * position
            byte = both >> 8 * (selector & 7) & 255
            if not uniform(selector) or selector & 8:
                byte = choose(selector & 8, (byte >> 7) * 255, byte)
            result = result | byte << 8 * position
        return result

    return compute(permute, 32, *operands)


@instruction(r"(and|or|xor|not)\.pred", writes=True)
def _logic(name: str, *operands: Name) -> Step:
    functions: dict[str, Callable[..., Value]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
    return compute(functions.get(name, lambda a: a == 0), 1, *operands)


@instruction(r"setp\.(eq|ne|lt|le|gt|ge|lo|ls|hi|hs)(?:\.(and|or))?" + _INTEGER, writes=True)
def _compare(name: str, combine: str, kind: str, width: str, *operands: Name) -> Step:
    compare, bias = _COMPARISONS[name], (kind == "s") << int(width) - 1
    function = (lambda a, b: compare(a ^ bias, b ^ bias)) if bias else compare
    if combine:
        logic = getattr(operator, combine + "_")
        return compute(lambda a, b, c: logic(function(a, b), c), int(width), *operands)
    return compute(function, int(width), *operands)


@instruction(r"setp\.(eq|ne|lt|le|gt|ge)(u?)\.f32", writes=True)
def _compare_floats(name: str, unordered: str, *operands: Name) -> Step:
    def compare(a: Value, b: Value) -> Value:
        a, b = to_float(a), to_float(b)
        result = np.where(np.isnan(a) | np.isnan(b), bool(unordered), _COMPARISONS[name](a, b))
        return result if result.ndim else bool(result)

    return compute(compare, 32, *operands)


@instruction(r"cvt\.[su](16|32|64)\.([su])(16|32|64)", writes=True)
def _convert_integer(to_width: str, kind: str, width: str, *operands: Name) -> Step:
    bits, mask = int(width), ones(int(to_width))
    if kind == "s":
        return compute(lambda a: extend(a & ones(bits), bits) & mask, bits, *operands)
    mask &= ones(bits)
    return compute(lambda a: a & mask, bits, *operands)


@instruction(r"cvt\.f32\.(bf16|f16)", writes=True)
def _widen(kind: str, *operands: Name) -> Step:
    return compute(lambda a: from_float(widened(kind)[a & 0xFFFF]), 16, *operands)


@instruction(r"cvt\.rn\.(bf16|f16)(x2)?\.f32", writes=True)
def _narrow(kind: str, pair: str, *operands: Name) -> Step:
    if pair:
        return compute(lambda high, low: narrow(high, kind) << 16 | narrow(low, kind), 32, *operands)
    return compute(lambda a: narrow(a, kind), 32, *operands)


def _fused_multiply_add(a: Value, b: Value, c: Value) -> Value:
    """Rounds once: the f64 sum is rounded to odd, by the sign of its exact error (Knuth's two-sum)."""
    product = a.astype(np.float64) * b
    total = np.asarray(product + c)
    share = total - product
    error = (product - (total - share)) + (c - share)
    inexact = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total) if inexact.any() else total


_FLOAT: dict[str, Callable[..., Value]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": _fused_multiply_add,
    "min": np.fmin,
    "max": np.fmax,
    "neg": np.negative,
    "abs": np.abs,
}


@instruction(rf"({'|'.join(_FLOAT)})(?:\.rn)?\.f32", writes=True)
def _float(name: str, *operands: Name) -> Step:
    function = _FLOAT[name]
    return compute(lambda *values: from_float(function(*map(to_float, values))), 32, *operands)


def batches(program: Sequence[Instruction]) -> Iterator[tuple[int, Step]]:
    """Steps that stand for a run of independent fma, by the index of its first: a GEMM is little else."""
    if any(each.opcode.startswith("wgmma") for each in program):  # then each use of a register is watched
        return
    run: dict[Name, Instruction] = {}
    for index, each in enumerate(program):
        plain = each.opcode == "fma.rn.f32" and each.guard is None and not any(type(x) is int for x in each.operands)
        if not plain or not run.keys().isdisjoint(each.operands):
            if len(run) > 1:
                yield index - len(run), _batch(list(run.values()))
            run = {}
        if plain:
            run[each.operands[0]] = each


def _batch(run: Sequence[Instruction]) -> Step:
    results, *sources = zip(*(each.operands for each in run), strict=True)

    def step(warps: Warps) -> None:
        registers = warps.registers
        factors = (to_float(np.array([spread(registers[name]) for name in names])) for names in sources)
        registers.update(zip(results, from_float(_fused_multiply_add(*factors)), strict=True))
        warps.next += len(run) - 1

    return step


def _whole_warp(members: Name) -> None:
    if members not in (-1, _WORD):
        raise Fault("unknown instruction: only whole warps are emulated")


@instruction(r"shfl\.sync\.(idx|up|down|bfly)\.b32", Scope.WARP, writes=True)
def _shuffle(mode: str, result: Name, source: Name, index: Name, control: int, members: Name) -> Step:
    _whole_warp(members)
    lane, segment = LANE % WARP, control >> 8 & 31
    limit = lane & segment | control & 31 & ~segment

    def shuffle(a: Value, b: Value) -> Value:
        if uniform(a):
            return a
        b = (spread(b) & 31).astype(np.int64)
        other = {"idx": lane & segment | b & ~segment, "up": lane - b, "down": lane + b, "bfly": lane ^ b}[mode]
        return a[LANE - lane + np.where(other >= limit if mode == "up" else other <= limit, other, lane)]

    return _collapsed(compute(shuffle, 32, result, source, index), result)


@instruction(r"elect\.sync", Scope.WARP, writes=True)
def _elect(results: tuple[Name, Name], members: Name) -> Step:
    _whole_warp(members)
    leader = 5  # the ISA promises only that it is the same lane each time, so code must not count on lane 0
    values = dict(zip(results, (leader, leader == LANE % WARP), strict=True))
    return lambda warps: warps.registers.update(values)
