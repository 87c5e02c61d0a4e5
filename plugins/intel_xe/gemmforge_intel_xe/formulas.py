"""Selects instructions for formulas. What is the same in all lanes stays a scalar."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gemmforge.core.formula import Formula, apply, choose, widen
from gemmforge.core.lanes import number_type
from gemmforge.core.spelling import spell
from gemmforge.core.types import F64, I32, DType
from gemmforge.errors import Refusal
from gemmforge_intel_xe.code import immediate
from gemmforge_intel_xe.context import Context
from gemmforge_intel_xe.integers import ZERO, halves, typed
from gemmforge_intel_xe.isa import ELEMENTS, Immediate, Region, Source

Leaf = Callable[[Formula], Source]
Job = tuple[Formula, Leaf]

TOGETHER = 4  # formulas whose instructions take turns, so that few wait for the one before
_MATH = {"rcp": "inv", "exp2": "exp", "log2": "log", "sqrt": "sqt", "rsqrt": "rsqt"}
_TESTS = {"min": "lt", "max": "ge"}
_MASKED = {"or": 0xF8, "xor": 0x78}  # bfn's tables for these, of src0 & src1 with src2
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq"}


def _operands(node: Formula) -> tuple[Formula, ...]:
    """One instruction does an `and` and the `or` or `xor` after it."""
    if node.op in _MASKED:
        for masked, other in (node.args, node.args[::-1]):
            if masked.op == "and":
                return (*masked.args, other)
    return node.args


class Formulas:
    """Does an operation on the same sources once, so it must not outlive a change to any of its leaves."""

    def __init__(self, context: Context) -> None:
        self.context, self.code, self.integers = context, context.code, context.integers
        self._known: dict[Any, Source] = {}
        self._fresh = False  # the last instruction made the last result, and for nothing else

    def compute(self, jobs: Sequence[Job]) -> Iterator[Source]:
        """Each formula's last operation is written as its result is taken."""
        for first in range(0, len(jobs), TOGETHER):
            batch = jobs[first : first + TOGETHER]
            orders = [(formula.args[0] if formula.op == "bits" else formula).nodes() for formula, _ in batch]
            found: list[dict[Formula, Source]] = [{} for _ in batch]
            for nodes in itertools.zip_longest(*(order[:-1] for order in orders)):
                for node, own, (_, leaf) in zip(nodes, found, batch, strict=True):
                    if node is not None:
                        own[node] = self._shared(node, [own[each] for each in _operands(node)], leaf)
            for (*_, root), own, (formula, leaf) in zip(orders, found, batch, strict=True):
                written, args = len(self.code.sink()), [own[each] for each in _operands(root)]
                value = self._operation(root, args) if args else self._leaf(root, leaf)
                self._fresh = bool(args) and len(self.code.sink()) > written
                yield typed(value, ELEMENTS[formula.dtype.name])

    def value(self, formula: Formula, leaf: Leaf) -> Source:
        return next(self.compute([(formula, leaf)]))

    def write(self, jobs: Sequence[Job], targets: Sequence[Region]) -> None:
        """A target of a 16-bit float type rounds, and one of bytes takes the lowest."""
        for value, target in zip(self.compute(jobs), targets, strict=True):
            self.deliver(value, target)

    def deliver(self, value: Source, target: Region) -> None:
        """Of the result that was taken last."""
        code = self.code
        if target.type == "hf" and (target.stride == 1 or target.offset % 4):
            # Only bf may change its place in the register as it is converted.
            self.deliver(value, rounded := code.vector().view("hf"))
            code.emit("mov", target.view("uw"), rounded.view("uw"))
        elif target.type in ("bf", "hf"):
            if not (target.type == "bf" and target.stride > 1 and self._retarget(value, target, ("add", "mul"))):
                code.emit("mov", target, self.register(value))
        elif target.size == 1:
            code.emit("mov", target, self.register(value).view("ub"))
        elif not self._retarget(value, target.view(value.type)):
            code.copy(target, value)

    def _retarget(self, value: Source, target: Region, names: Sequence[str] = ()) -> bool:
        return self._fresh and isinstance(value, Region) and self.code.retarget(value, target, names)

    def register(self, source: Source) -> Region:
        return source if isinstance(source, Region) else self.integers.register(source.value).view(source.type)

    def vector(self, source: Source) -> Region:
        if isinstance(source, Region) and source.stride:
            return source
        return self.code.copy(self.code.vector(source.type), source)

    def number(self, words: Region, dtype: DType) -> Region:
        """The elements of this type at the bottom of each lane's word, in their `number_type`."""
        target = self.context.program.target
        if dtype == F64 and not self.context.chip.wide:
            raise Refusal(f"{target.name} has no f64")
        if dtype.bits >= 32:
            return words.view(ELEMENTS[number_type(dtype).name])
        formula = spell(widen(Formula("lane", (), "word", I32), dtype), target.operations, target.name)
        return self.register(Formulas(self.context).value(formula, lambda _: words.view("d")))

    def convert(self, source: Source, dtype: DType) -> Source:
        code, type = self.code, ELEMENTS[dtype.name]
        if source.type == type:
            return source
        value = self.register(source)
        if (value.type, type) == ("df", "d"):  # the adder rounds, and leaves the integer in the low word
            x = Formula("lane", (), "x", F64)
            held = choose("lt", x, 2**31 - 1, choose("lt", x, -(2**31), -(2**31), x), 2**31 - 1)
            whole = apply("add", choose("eq", x, x, held, 0), 1.5 * 2**52)
            return Formulas(self.context).value(Formula("low", (whole,), None, I32), lambda _: value)
        if type == "d":
            value = code.compute("rnde", value, type="f")
            value = self._select("eq", value, value, value, ZERO).view("f")
        if not value.stride or "df" not in (type, value.type):
            return code.compute("mov", value, type=type)
        # A lane keeps its place in the registers as it is converted.
        if type == "df":
            return code.compute("mov", code.copy(code.vector("q").view(value.type), value), type=type)
        return code.copy(code.vector(type), code.emit("mov", code.vector("q").view(type), value))

    def _shared(self, node: Formula, args: list[Source], leaf: Leaf) -> Source:
        if not args:
            return self._leaf(node, leaf)
        key = (node.op, node.detail, node.dtype, *args)
        if key not in self._known:
            self._known[key] = self._operation(node, args)
        return self._known[key]

    def _leaf(self, node: Formula, leaf: Leaf) -> Source:
        context, integers = self.context, self.integers
        match node.op:
            case "constant" if node.dtype == F64:
                words = (immediate(node.detail), immediate(node.detail >> 32))
                return integers.shared(node, frozenset(), lambda: integers.join(words, self.code.scalar("df")))
            case "constant":
                return immediate(node.detail, ELEMENTS[node.dtype.name])
            case "scalar":
                value: Source = context.argument(node.detail)
            case "integer":
                value = integers.word(context.own(node.detail))
            case "lane" if node in context.variables:
                value = context.variables[node]
            case _:
                value = leaf(node)
        return self.convert(value, node.dtype)

    def _operation(self, node: Formula, args: list[Source]) -> Source:
        code, type = self.code, ELEMENTS[node.dtype.name]
        match node.op:
            case "bits":
                return typed(args[0], type)
            case "convert":
                return self.convert(args[0], node.dtype)
            case "select":
                return self._select(node.detail, *args).view(type)
            case "join":
                return self.integers.join((args[0], args[1]), code.like(args, "df"))
            case "low" | "high":
                return code.compute("mov", halves(self.register(args[0]))[node.op == "high"])
            case "widen":
                return code.compute("mov", self.register(args[0]).view("hf"), type="f")
            case "narrow":
                rounded = code.emit("mov", code.vector().view(ELEMENTS[node.detail.name]), self.register(args[0]))
                return code.compute("mov", rounded.view("uw"))
            case "sub":
                args, name = [args[0], -self.register(args[1])], "add"
            case name:
                pass
        return self._integer(name, args) if node.dtype.integer else self._float(name, args, type)

    def _float(self, name: str, args: list[Source], type: str) -> Source:
        code = self.code
        if name in _MATH:
            result = code.vector("f")
            code.group([code.op("math", result, self.register(args[0]))._replace(function=_MATH[name])])
            return result
        if name == "fma":
            return code.compute("mad", *map(self.register, args[::-1]), type=type)
        first, *rest = sorted(args, key=lambda each: isinstance(each, Immediate))
        return code.compute({"rint": "rnde"}.get(name, name), self.register(first), *rest, type=type)

    def _integer(self, name: str, args: list[Source]) -> Source:
        code, integers = self.code, self.integers
        if name in ("mul", "fma"):
            left, right = sorted(args[:2], key=lambda each: isinstance(each, Immediate))
            if isinstance(right, Immediate) and -(1 << 15) <= right.value < 1 << 15:
                product = code.compute("mul", self.register(left), typed(right, "w"))
            else:
                product = integers.multiply(left, right, high=False)
            return integers.combine("add", product, args[2]) if args[2:] else product
        if len(args) == 3:
            result, sources = code.like(args, "ud"), (self.register(each).view("ud") for each in args)
            code.group([code.op("bfn", result, *sources)._replace(function=_MASKED[name])])
            return result.view("d")
        opcode = "sel" if name in _TESTS else "asr" if name == "sar" else name
        return integers.combine(opcode, args[0], args[1], _TESTS.get(name, ""))

    def _select(self, test: str, left: Source, right: Source, *results: Source) -> Region:
        """Words are chosen as integers, which keeps every bit."""
        code, type = self.code, "df" if results[0].type == "df" else "d"
        if isinstance(left, Immediate):
            test, left, right = _MIRRORED[test], right, left
        then, otherwise = (typed(each, type) for each in results)
        result = code.like((left, right, *results), type)
        choice = code.op("sel", result, self.register(then), otherwise)
        code.group(code.guarded(code.compare(test, self.register(left), right, choice.lanes), [choice]))
        return result
