"""Selects instructions for integer expressions: scalar or in every lane, 32 bits wide where their bounds allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gemmforge.core.expr import Expr, Integer, Level, as_select, is_power_of_two, linear, wrap
from gemmforge.core.values import Values
from gemmforge_intel_xe.chips import Chip
from gemmforge_intel_xe.code import Code, immediate
from gemmforge_intel_xe.isa import ACCUMULATOR, Immediate, Op, Region, Source

Pair = tuple[Source, Source]  # the low and the high dword

ZERO = immediate(0)
_MIRRORED = {"lt": "gt", "eq": "eq", "ne": "ne"}


def typed(source: Source, type: str) -> Source:
    return immediate(source.value, type) if isinstance(source, Immediate) else source.view(type)


def halves(long: Region) -> tuple[Region, Region]:
    return long.view("d"), long.view("d", 4)


def _whole(pair: Pair) -> Region | None:
    """The 64-bit region whose halves these are, if there is one."""
    low = pair[0]
    if isinstance(low, Region) and low.stride != 1 and low.offset % 8 == 0 and pair[1] == low.view(skip=4):
        return low.view("q")
    return None


class Integers:
    """Owns the code being written. `argument` gives the register of an expression that the host computes."""

    def __init__(self, name: str, chip: Chip, argument: Callable[[Expr], Region]) -> None:
        self.values: Values[Source] = Values(self.word)
        self.shared = self.values.share
        self.code = Code(name, chip, lambda: self.values.code)
        self.argument = argument
        self.variables: dict[str, Region] = {}
        self.moving: frozenset[str] = frozenset()  # the variables that change in the loop along K, while in it

    def assign(self, variable: Expr, value: Integer) -> None:
        self.store(variable, self.pair(wrap(value)) if variable.wide else (self.word(value),))

    def store(self, variable: Expr, sources: Sequence[Source]) -> None:
        """Gives a variable its one or two dwords."""
        if variable.detail not in self.variables:
            new = self.code.vector if variable.level == Level.LANE else self.code.scalar
            self.variables[variable.detail] = new("q" if variable.wide else "d")
        for half, source in zip(halves(self.variables[variable.detail]), sources, strict=False):
            self.code.emit("mov", half, source)
        self.values.forget(variable.variables)

    def word(self, value: Integer) -> Source:
        """The low 32 bits."""
        expr = wrap(value)
        if expr.op == "const":
            return immediate(expr.lo)
        return self.shared((expr, 1), expr.variables, lambda: self._word(expr))

    def pair(self, value: Expr) -> Pair:
        """The low 64 bits."""
        if value.op == "const":
            return immediate(value.lo), immediate(value.lo >> 32)
        return self.shared((value, 2), value.variables, lambda: self._pair(value))

    def register(self, value: Integer) -> Region:
        expr = wrap(value)
        return self.shared((expr, "register"), expr.variables, lambda: self._in_register(self.word(expr)))

    def into(self, target: Region, value: Expr) -> Region:
        """Writes a value to a given place, with its last addition if it ends in one."""
        (offset, terms), long = value.terms(), target.size == 8
        if len(terms) + bool(offset) < 2 or (long and not self.code.chip.wide):
            return self.join(self.pair(value), target) if long else self.code.emit("mov", target, self.word(value))
        sources = map(self._addend if long else self._signed_word, self._peel(value))
        return self.code.emit("add", target, *sorted(sources, key=lambda each: isinstance(each, Immediate)))

    def address(self, value: Expr, lanes: bool) -> Region:
        """A message's 64-bit addresses: one at the start of a GRF, or with `lanes` one for each lane."""
        if value.level == Level.LANE:
            return self._long(value)
        return self.into(self.code.vector("q") if lanes else self.code.registers(8, "q").view(stride=0), value)

    def compare(self, condition: Expr, lanes: int, holds: bool = True) -> Op | None:
        """The instruction that sets a flag where the condition holds (or fails); None if that is everywhere."""
        if condition.constant == holds:
            return None
        test, left, right = self._comparison(condition)
        opposite = {"lt": "ge", "gt": "le", "eq": "ne", "ne": "eq"}
        return self.code.compare(test if holds else opposite[test], left, right, lanes)

    def _peel(self, value: Expr) -> tuple[Expr, Expr]:
        """Splits a sum in two. In the loop along K, one addition joins all that moves to all that does not."""
        offset, terms = value.terms()
        moving = linear(0, {term: each for term, each in terms.items() if not term.variables.isdisjoint(self.moving)})
        still = value - moving - offset
        if moving.op == "const" or still.op == "const":
            return self.values.peel(value)
        return (still, moving + offset) if still.level == Level.LANE else (still + offset, moving)

    def _comparison(self, condition: Expr) -> tuple[str, Source, Source]:
        if condition.op not in ("lt", "eq"):
            return "ne", self.register(condition), ZERO
        left, right = condition.args
        if left.wide or right.wide:
            low, high = self.pair(left - right)
            return (
                condition.op,
                self._in_register(high if condition.op == "lt" else self.combine("or", low, high)),
                ZERO,
            )
        if left.op == "const":
            return _MIRRORED[condition.op], self.word(right), self.word(left)
        return condition.op, self.word(left), self.word(right)

    def _in_register(self, source: Source) -> Region:
        return source if isinstance(source, Region) else self.code.compute("mov", source)

    def _home(self, value: Expr) -> Region | None:
        if value.is_argument:
            return self.argument(value)
        return self.variables[value.detail] if value.op == "variable" else None

    def _word(self, value: Expr) -> Source:
        if home := self._home(value):
            return home.view("d")
        args = value.args
        match value.op:
            case "bounded":
                return self.word(args[0])
            case "sum":
                if len(args) == 1 and not value.detail[0]:
                    return self._product(args[0], wrap(value.detail[1]))
                left, right = map(self._signed_word, self._peel(value))
                return self.combine("add", left, right)
            case "mul":
                return self._product(*args)
            case "div":
                return self._quotient(args[0], args[1].lo.bit_length() - 1)[0]
            case "mod":
                return self.combine("and", self.word(args[0]), self.word(args[1] - 1))
            case "and" | "or" | "xor":
                return self.combine(value.op, self.word(args[0]), self.word(args[1]))
            case "min" | "max" if not args[0].wide and not args[1].wide:
                return self.combine("sel", self.word(args[0]), self.word(args[1]), "lt" if value.op == "min" else "ge")
            case "min" | "max":
                return self.word(as_select(value))
            case "lt" | "eq":
                return self._choose(value, immediate(1), ZERO)
        return self._choose(args[0], self.word(args[1]), self.word(args[2]))

    def _signed_word(self, value: Expr) -> Source:
        """A source of an addition, which negates for free."""
        return -self.register(-value) if value.subtracted else self.word(value)

    def _pair(self, value: Expr) -> Pair:
        if (home := self._home(value)) and home.size == 8:
            return halves(home)
        if value.fits_word:
            low = self.word(value)
            return low, ZERO if value.lo >= 0 else self.combine("asr", low, immediate(31))
        args = value.args
        match value.op:
            case "bounded":
                return self.pair(args[0])
            case "sum" if len(args) == 1 and not value.detail[0]:
                term, factor = args[0], value.detail[1]
                if term.op == "mul" and (term.args[0] * factor).fits_word:
                    return self._long_product(term.args[0] * factor, term.args[1])
                return self._long_product(term, wrap(factor))
            case "sum":
                return halves(self._long_sum(value))
            case "mul":
                return self._long_product(*args)
            case "div":
                return self._quotient(args[0], args[1].lo.bit_length() - 1)
            case "min" | "max":
                return self.pair(as_select(value))
            case "select":
                (a, b), (c, d) = self.pair(args[1]), self.pair(args[2])
                return self._choose(args[0], a, c), self._choose(args[0], b, d)
        name, second = ("and", args[1] - 1) if value.op == "mod" else (value.op, args[1])
        (a, b), (c, d) = self.pair(args[0]), self.pair(second)
        return self.combine(name, a, c), self.combine(name, b, d)

    def combine(self, name: str, left: Source, right: Source, test: str = "") -> Source:
        if name not in ("shl", "shr", "asr") and isinstance(left, Immediate):
            left, right = right, left
        if right == ZERO and name != "sel" and not (isinstance(left, Region) and left.negated):
            return ZERO if name == "and" else left
        if name == "shr":
            return self.code.compute(name, self._in_register(left).view("ud"), right, type="ud").view("d")
        return self.code.compute(name, self._in_register(left), right, test=test)

    def _choose(self, condition: Expr, then: Source, otherwise: Source) -> Region:
        varies = condition.level == Level.LANE
        result = self.code.vector() if varies else self.code.like((then, otherwise))
        flipped = isinstance(then, Immediate) and isinstance(otherwise, Region)
        if flipped:
            then, otherwise = otherwise, then
        choice = self.code.op("sel", result, self._in_register(then), otherwise)
        self.code.group(self.code.guarded(self.compare(condition, choice.lanes, not flipped), [choice]))
        return result

    def _product(self, left: Expr, right: Expr) -> Source:
        if right.op == "const" and is_power_of_two(right.lo):
            return (
                self.combine("shl", self.word(left), immediate(right.lo.bit_length() - 1))
                if right.lo < 1 << 32
                else ZERO
            )
        for first, second in ((left, right), (right, left)):  # the multiplier takes 32 bits by 16
            if first.op != "const" and second.lo >= -(1 << 15) and second.hi < 1 << 15:
                return self.code.compute("mul", self.word(first), typed(self.word(second), "w"))
        return self.multiply(self.word(left), self.word(right), high=False)

    def multiply(self, left: Source, right: Source, high: bool) -> Region:
        """One half of an unsigned product. It passes through the accumulator, whose lanes line up with a GRF's."""
        code, x, y = self.code, self._in_register(left).view("ud"), self._in_register(right).view("ud")
        result = code.vector("ud").view(stride=int(bool(x.stride or y.stride)))
        finish = code.op("macl" if code.chip.wide and not high else "mach", result, x, y)
        finish = finish._replace(options=("AccWrEn",) * (high and not code.chip.wide))
        code.group([code.op("mul", ACCUMULATOR, x, y.view("uw"), lanes=finish.lanes), finish])
        return result.view("d") if result.stride else code.compute("mov", result.view("d"))

    def _long_product(self, left: Expr, right: Expr) -> Pair:
        (a, b), (c, d) = self.pair(left), self.pair(right)
        high: Source
        if right.op == "const" and is_power_of_two(right.lo) and right.lo < 1 << 32:
            shift = right.lo.bit_length() - 1
            high = self.combine("shr", a, immediate(32 - shift))
            high = high if b == ZERO else self.combine("or", high, self.combine("shl", b, immediate(shift)))
            return self.combine("shl", a, immediate(shift)), high
        high = self.multiply(a, c, high=True)
        for x, y in ((a, d), (b, c)):
            high = high if ZERO in (x, y) else self.combine("add", high, self.multiply(x, y, high=False))
        return self._product(left, right), high

    def _quotient(self, value: Expr, shift: int) -> Pair:
        """By a power of two. The high half is right only if the value itself takes two."""
        name = "shr" if value.lo >= 0 else "asr"
        if value.fits_word:
            return self.combine(name, self.word(value), immediate(min(shift, 31))), ZERO
        low, high = self.pair(value)
        if shift >= 32:
            return self.combine(name, high, immediate(shift - 32)), ZERO
        low = self.combine(
            "or", self.combine("shr", low, immediate(shift)), self.combine("shl", high, immediate(32 - shift))
        )
        return low, self.combine(name, high, immediate(shift))

    def _long(self, value: Expr) -> Region:
        def make() -> Region:
            pair = self.pair(value)
            return _whole(pair) or self.join(pair, self.code.like(pair, "q"))

        return self.shared((value, "long"), value.variables, make)

    def join(self, pair: Pair, target: Region) -> Region:
        for half, source in zip(halves(target), pair, strict=True):
            self.code.emit("mov", half, source)
        return target

    def _addend(self, value: Expr) -> Source:
        """A source of a 64-bit add, which widens a dword that lies where its lane's result does."""
        if not value.fits_word:
            return self._long(value)
        type = "d" if value.lo < 0 else "ud"
        if value.level < Level.LANE:
            return typed(self.word(value), type)

        def spread() -> Region:
            return self.into(self.code.vector("q").view("d"), value).view(type)

        return self.shared((value, "spread"), value.variables, spread)

    def advance(self, long: Region, by: Expr) -> Region:
        """A 64-bit value plus an expression."""
        if by.constant == 0:
            return long
        result = self.code.vector("q") if long.stride or by.level == Level.LANE else self.code.scalar("q")
        if self.code.chip.wide:
            return self.code.emit("add", result, long, self._addend(by))
        return self._carry(result, halves(long), self.pair(by))

    def _long_sum(self, value: Expr) -> Region:
        result = self.code.vector("q") if value.level == Level.LANE else self.code.scalar("q")
        if self.code.chip.wide:
            return self.into(result, value)
        return self._carry(result, *map(self.pair, self._peel(value)))

    def _carry(self, result: Region, left: Pair, right: Pair) -> Region:
        """A 64-bit addition on a chip without one: the low half has wrapped if it came out below an addend."""
        code, (a, b), (c, d), (low, high) = self.code, left, right, halves(result)
        code.emit("add", low, a, c)
        carry = code.like([low])
        code.group([code.compare("lt", low.view("ud"), typed(c, "ud"), code.op("", low).lanes, carry.view("ud"))])
        code.emit("add", high, -carry, self.combine("add", b, d))
        return result
