"""Selects scalar or vector instructions for integer expressions, sharing values and hoisting them out of loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gemmforge.core.expr import Expr, Integer, Level, as_select, is_power_of_two, wrap
from gemmforge.core.values import Values
from gemmforge.machine.program import Register
from gemmforge_amd_common.code import Code, Source, is_vector
from gemmforge_amd_common.isa import Dialect, signed
from gemmforge_amd_common.kernargs import Kernargs

Words = tuple[Source, ...]  # lowest first

_OPCODES = {  # scalar, vector
    "add": ("s_add_u32", "v_add_u32"),
    "sub": ("s_sub_u32", "v_sub_u32"),
    "mul": ("s_mul_i32", "v_mul_lo_u32"),
    "mul24": ("s_mul_i32", "v_mul_u32_u24"),
    "high": ("s_mul_hi_u32", "v_mul_hi_u32"),
    "and": ("s_and_b32", "v_and_b32"),
    "or": ("s_or_b32", "v_or_b32"),
    "xor": ("s_xor_b32", "v_xor_b32"),
    "min": ("s_min_i32", "v_min_i32"),
    "max": ("s_max_i32", "v_max_i32"),
    "left": ("s_lshl_b32", "v_lshlrev_b32"),
    "right": ("s_lshr_b32", "v_lshrrev_b32"),
    "signed right": ("s_ashr_i32", "v_ashrrev_i32"),
}
_MASKS = 6  # that are kept for reuse
_KEEPS_LEFT = ("add", "sub", "or", "xor", "left", "right", "signed right")  # when the right operand is 0


def _unsigned(value: Expr, bits: int = 32) -> bool:
    return value.lo >= 0 and value.hi < 1 << bits


def word_count(value: Expr) -> int:
    return 2 if value.wide else 1


class Integers:
    """Owns the code being written."""

    def __init__(self, name: str, dialect: Dialect) -> None:
        self.values: Values[Source] = Values(self.word)
        self.shared = self.values.share
        self.code = Code(name, dialect, lambda: self.values.code)
        self.kernargs = Kernargs(self.code)
        self.variables: dict[str, Register] = {}
        self._masks: dict[Any, Register] = {}  # the most recently used last
        self._waiting: list[list[Register]] = []  # masks that an instruction will read once it has its other sources
        self._masks_in: list[Any] | None = None

    def assign(self, variable: Expr, value: Integer) -> None:
        name, count = variable.detail, word_count(variable)
        words = self.words(wrap(value), count)
        if name not in self.variables:
            self.variables[name] = self.code.sgpr(count)
        self.code.copy(self.variables[name], words)
        self.forget(variable.variables)

    def forget(self, variables: frozenset[str]) -> None:
        """Drops the values that were computed from these variables, and all masks."""
        self.values.forget(variables)
        self._masks_in = None

    def constant(self, bits: int) -> Register:
        """A constant in an SGPR, for encodings that take no literal."""
        return self.shared((bits, "constant"), frozenset(), lambda: self.code.scalar("s_mov_b32", bits))

    def word(self, value: Integer) -> Source:
        """The low 32 bits."""
        return self.words(wrap(value), 1)[0]

    def vector(self, value: Integer, count: int = 1) -> Register:
        """The low words, in a tuple of VGPRs."""
        expr = wrap(value)

        def make() -> Register:
            words = self.words(expr, count)
            return self.code.in_vgpr(words[0]) if count == 1 else self.code.copy(self.code.vgpr(count), words)

        return self.shared((expr, count, "vector"), expr.variables, make)

    def words(self, value: Expr, count: int) -> Words:
        """The low `count` words (one or two) in two's complement."""
        if value.op == "const":
            return tuple(signed(value.lo >> 32 * i) for i in range(count))
        return self.shared((value, count), value.variables, lambda: self._compute(value, count))

    def test(self, condition: Expr) -> None:
        """Sets SCC to a condition that is the same in every lane."""
        test, left, right = self._comparison(condition)
        self.code.emit(f"s_cmp_{test}", left, right)

    def choose(self, target: Register, condition: Expr, then: int, otherwise: int) -> None:
        """Writes one of two constants straight into an SGPR."""
        if condition.op == "const":
            self.code.copy(target, [then if condition else otherwise])
        else:
            self.test(condition)
            self.code.emit("s_cselect_b32", target, then, otherwise)

    def mask(self, condition: Expr) -> Register:
        """The lanes in which a condition holds. Use it at once: see `recent_mask`."""
        bits = self.code.dialect.wave_size
        if condition.level < Level.LANE:
            self.test(condition)
            return self.recent_mask(condition, f"s_cselect_b{bits}", lambda: (-1, 0))
        if condition.op in ("and", "or") and all(_unsigned(arg, 1) for arg in condition.args):
            return self.recent_mask(condition, f"s_{condition.op}_b{bits}", lambda: [*map(self.mask, condition.args)])
        test, left, right = self._comparison(condition)
        return self.recent_mask(condition, f"v_cmp_{test}", lambda: (left, right))

    def recent_mask(self, key: Any, name: str, sources: Callable[[], Sequence[Source]]) -> Register:
        """The mask that this instruction makes, unless it is among the last few that this code has used.

        SGPRs are too scarce to keep masks as other values are kept. Reusing a few also stops the scheduler from making
        many at once.
        """
        if self._masks_in is not self.values.code:
            self._masks_in, self._masks = self.values.code, {}
        masks = self._masks
        if key not in masks:
            self._waiting.append([])
            try:
                operands = sources()
            finally:
                self._waiting.pop()
            spare = [each for each in masks if not any(masks[each] is held for x in self._waiting for held in x)]
            masks[key] = masks.pop(spare[0]) if spare and len(masks) >= _MASKS else self.code.mask()
            self.code.emit(name, masks[key], *operands)
        masks[key] = masks.pop(key)
        if self._waiting:
            self._waiting[-1].append(masks[key])
        return masks[key]

    def _comparison(self, condition: Expr) -> tuple[str, Source, Source]:
        if condition.op not in ("lt", "eq"):
            return "gt_u32", self.word(condition), 0
        left, right = condition.args
        if not left.wide and not right.wide:
            test = "lt_i32" if condition.op == "lt" else "eq_u32"
            return test, self.word(left), self._passing(right, 1, condition.level)[0]
        low, high = self.words(left - right, 2)
        return ("lt_i32", high, 0) if condition.op == "lt" else ("eq_u32", self._op("or", low, high), 0)

    def _compute(self, value: Expr, count: int) -> Words:
        if value.is_argument or value.op == "variable":
            home = self.kernargs.integer(value) if value.is_argument else self.variables[value.detail]
            if count <= home.size:
                return tuple(home)[:count]
        if count == 2 and value.fits_word:
            low = self.word(value)
            return low, 0 if value.lo >= 0 else self._op("signed right", low, 31)
        args = value.args
        match value.op:
            case "bounded":
                return self.words(args[0], count)
            case "sum":
                return self._sum(value, count)
            case "mul":
                return self._product(args[0], args[1], count)
            case "div":
                return self._shifted(args[0], args[1].lo.bit_length() - 1, count)
            case "mod":
                return self._bitwise("and", args[0], args[1] - 1, count)
            case "and" | "or" | "xor":
                return self._bitwise(value.op, args[0], args[1], count)
            case "min" | "max" if not args[0].wide and not args[1].wide:
                return (self._op(value.op, self.word(args[0]), self.word(args[1])),)
            case "min" | "max":
                return self.words(as_select(value), count)
            case "lt" | "eq":
                return self._select(value, (1,), (0,), value.level)
            case "select":
                return self._select(args[0], self.words(args[1], count), self.words(args[2], count), value.level)
        raise AssertionError(f"{value} has no instruction")

    def _op(self, name: str, left: Source, right: Source) -> Source:
        if right == 0 and name in _KEEPS_LEFT:
            return left
        if left == 0 and name in ("add", "or", "xor"):
            return right
        if 0 in (left, right) and name in ("and", "mul", "high"):
            return 0
        scalar, vector = _OPCODES[name]
        if is_vector(left) or is_vector(right):
            return self.code.vector(vector, *((right, left) if "rev" in vector else (left, right)))
        return self.code.scalar(scalar, left, right)

    def _bitwise(self, name: str, left: Expr, right: Expr, count: int) -> Words:
        pairs = zip(self.words(left, count), self.words(right, count), strict=True)
        return tuple(self._op(name, *pair) for pair in pairs)

    def _select(self, condition: Expr, then: Words, otherwise: Words, level: Level) -> Words:
        pairs = list(zip(then, otherwise, strict=True))
        if level == Level.LANE:
            return tuple(self.code.vector("v_cndmask_b32", no, yes, self.mask(condition)) for yes, no in pairs)
        self.test(condition)
        return tuple(self.code.scalar("s_cselect_b32", yes, no) for yes, no in pairs)

    def _sum(self, value: Expr, count: int) -> Words:
        offset, terms = value.terms()
        if not offset and len(terms) == 1:
            term, factor = value.args[0], terms[value.args[0]]
            if term.op == "mul" and count == 2 and _unsigned(term.args[0] * factor):  # saves a 64-bit shift
                return self._product(term.args[0] * factor, term.args[1], count)
            return self._product(term, wrap(factor), count)
        left, right = self.values.peel(value)
        if left.subtracted:
            left, right = right, left
        subtract = right.subtracted
        parts = (left, -right if subtract else right)
        first, second = (self._passing(part, count, value.level) for part in parts)
        return self._add(first, second, subtract)

    def _passing(self, value: Expr, count: int, user: Level) -> Words:
        """Does not keep a multiple of a pitch, or an edge less a constant, that a lane uses: there are too many."""
        cheap = value.op == "sum" and len(value.args) == 1 and value.level < user == Level.LANE
        return self._compute(value, count) if cheap else self.words(value, count)

    def _add(self, left: Words, right: Words, subtract: bool) -> Words:
        name, carrying, code = ("sub", "subb", self.code) if subtract else ("add", "addc", self.code)
        if len(left) == 1:
            return (self._op(name, left[0], right[0]),)
        if not any(map(is_vector, (*left, *right))):
            return code.scalar(f"s_{name}_u32", left[0], right[0]), code.scalar(f"s_{carrying}_u32", left[1], right[1])
        low, high, carry = code.vgpr(), code.vgpr(), code.mask()
        code.emit(f"v_{name}_co_u32", low, carry, left[0], right[0])
        code.emit(f"v_{carrying}_co_u32", high, code.mask(), left[1], right[1], carry)
        return low, high

    def _product(self, left: Expr, right: Expr, count: int) -> Words:
        x, y = self.words(left, count), self.words(right, count)
        if right.op == "const" and is_power_of_two(right.lo) and right.lo < 1 << 32:
            shift = right.lo.bit_length() - 1
            low = self._op("left", x[0], shift)
            if count == 1:
                return (low,)
            carried = self._op("right", x[0], 32 - shift)
            return low, carried if x[1] == 0 else self._op("or", self._op("left", x[1], shift), carried)
        low = self._op("mul24" if _unsigned(left, 24) and _unsigned(right, 24) else "mul", x[0], y[0])
        if count == 1:
            return (low,)
        crossed = self._op("add", self._op("mul", x[0], y[1]), self._op("mul", x[1], y[0]))
        return low, self._op("add", self._op("high", x[0], y[0]), crossed)

    def _shifted(self, value: Expr, shift: int, count: int) -> Words:
        right = "right" if value.lo >= 0 else "signed right"
        if value.fits_word:
            return (self._op(right, self.word(value), min(shift, 31)),)
        assert _unsigned(value, 64) or max(-value.lo, value.hi) < 1 << 63, f"{value} does not fit 64 bits"
        low, high = self.words(value, 2)
        if shift >= 32:
            return (self._op(right, high, shift - 32),)
        low = self._op("or", self._op("right", low, shift), self._op("left", high, 32 - shift))
        return (low,) if count == 1 else (low, self._op(right, high, shift))
