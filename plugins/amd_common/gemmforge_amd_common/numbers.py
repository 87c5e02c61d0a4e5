"""Selects formulas: each operation in each type, and the conversions to and from the types of matrices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from gemmforge.core import codes
from gemmforge.core.formula import Formula, constant, widen
from gemmforge.core.problem import Problem
from gemmforge.core.spelling import BASIC, DOUBLE, spell
from gemmforge.core.types import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, F16, F32, F64, I8, I32, U8, DType
from gemmforge.machine.program import Register
from gemmforge_amd_common.code import Source, is_vector
from gemmforge_amd_common.context import Context, Element
from gemmforge_amd_common.isa import HALVES, MOVE, OPCODES, SIGN, VGPR, is_inline, signed

T = TypeVar("T")
Number = tuple[Source, ...]  # its one part, or its real and imaginary ones; a part of 64 bits is always a register
Leaves = Callable[[Formula], Sequence[Number]]

_BF16_NAN = 0x7FC00000
_LOW_BYTES = 0x0C0C0400  # v_perm_b32's selector for those of two words
_FLOAT8 = {E4M3: "fp8", E5M2: "bf8", E4M3FNUZ: "fp8", E5M2FNUZ: "bf8"}  # a chip has one flavour under these names
_SHIFTS = {"shl": "v_lshlrev_b32", "shr": "v_lshrrev_b32", "sar": "v_ashrrev_i32"}
_INSTRUCTIONS = {
    **{f"{op}.{kind}": f"v_{op}_{kind}" for op in ("add", "mul", "fma") for kind in ("f32", "f64")},
    **{f"{op}.f32": f"v_{op}_f32" for op in ("sub", "rcp", "sqrt")},
    **{f"{op}.i32": f"v_{op}_b32" for op in ("and", "or", "xor", "lshl_or")},
    **{f"{op}.i32": f"v_{op}_u32" for op in ("add", "sub", "add3", "bfe")},
    "exp2.f32": "v_exp_f32",
    "log2.f32": "v_log_f32",
    "rsqrt.f32": "v_rsq_f32",
    "rint.f32": "v_rndne_f32",
    "mul.i32": "v_mul_lo_u32",
    "min.i32": "v_min_i32",
    "max.i32": "v_max_i32",
}
_PACKED = {f"{op}.f32": f"v_pk_{op}_f32" for op in ("add", "mul", "fma")}
_WORD = Formula("word", dtype=I32)


def operations(float8: Sequence[DType] = (), keeps_nan: bool = False) -> frozenset[str]:
    """Of a chip that converts these types itself, and has a minimum and a maximum that keep NaN, or not."""
    conversions = [f"{op}.{dtype}" for op in ("widen", "narrow") for dtype in (BF16, *float8)]
    extremes = ["min.f32", "max.f32"] * keeps_nan
    return BASIC.union(DOUBLE, _INSTRUCTIONS, conversions, extremes, ("lanes", "stacks", "teams"))


def types(problem: Problem) -> tuple[DType, ...]:
    """Those that C, D and the bias may have."""
    others = {F32: (BF16, F16, *_FLOAT8, I32, I8, U8), F64: (F32,), I32: (I8, U8)}
    return problem.scale, *others.get(problem.scale, ())


def variables(context: Context) -> dict[str, Register]:
    """Where each lane variable lives."""
    return context.remembered("lane variables", dict)


@functools.lru_cache(maxsize=256)
def _fused(formula: Formula) -> Formula:
    """With the pairs of operations that are one instruction, and `pair`, which rounds two numbers into a word."""

    def change(node: Formula) -> Formula:
        def made(op: str, *args: Formula, detail: Any = None) -> Formula:
            return Formula(op, args, detail, node.dtype)

        if node.op == "widen" and node.detail == BF16 and _is(node.args[0], "shr", 16):
            return made("upper", node.args[0].args[0])
        for x, y in (node.args, node.args[::-1]) if len(node.args) == 2 and node.dtype == I32 else ():
            if node.op == "or" and _is(y, "shl", 16) and x.name == y.args[0].name in ("narrow.bf16", "narrow.f16"):
                return made("pair", *x.args, *y.args[0].args, detail=x.detail)
            if (node.op, y.op) in (("or", "shl"), ("add", "add")):
                return made("lshl_or" if node.op == "or" else "add3", *y.args, x)
            if (node.op, x.op, y.op) == ("and", "shr", "constant") and y.detail & y.detail + 1 == 0 < y.value:
                return made("bfe", *x.args, made("constant", detail=y.detail.bit_length()))
        return node

    return formula.rewrite(change)


def _is(node: Formula, op: str, by: int) -> bool:
    return node.op == op and node.args[1].op == "constant" and node.args[1].detail == by


def _identity(numbers: Sequence[Number]) -> tuple[Any, ...]:
    return tuple(part if isinstance(part, int) else part.units for number in numbers for part in number)


class Numbers:
    """Selects the formulas of one operation, during which no variable changes: nothing is computed twice.

    With `packs`, f32 arithmetic takes two elements at a time where the chip can. That never issues beside an MFMA.
    """

    def __init__(self, context: Context, packs: bool = False) -> None:
        self.packs = packs and any(atom.name == _PACKED["fma.f32"] for atom in context.program.target.atoms)
        self.context, self.code, self.integers = context, context.code, context.integers
        self._known: dict[Any, Any] = {}

    def _once(self, key: Any, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return cast(T, self._known[key])

    def one(self, formula: Formula) -> Source:
        """A real formula of no element."""
        return self.several(formula, 1, lambda node: ())[0][0]

    def several(self, formula: Formula, count: int, leaves: Leaves) -> Sequence[Number]:
        """For `count` elements, side by side, which fills the wait states after comparisons and transcendentals.

        `leaves` gives those that depend on the element.
        """

        formula, packs = _fused(formula), self.packs and count % 2 == 0
        paired = {arg for node in formula.nodes() if node.name in _PACKED for arg in node.args} if packs else set()

        def compute(node: Formula, args: list[Sequence[Number]]) -> Sequence[Number]:
            if not args:
                return leaves(node) or [self._once(node, lambda: self._leaf(node))] * count
            rows = list(zip(*args, strict=True))
            if packs and node.name in _PACKED:
                pairs = zip(*map(self._pairs, args), strict=True)
                return [(half,) for sources in pairs for half in self._packed(_PACKED[node.name], sources)]
            keys = [(node, _identity(row)) for row in rows]
            new = {key: row for key, row in zip(keys, rows, strict=True) if key not in self._known}
            self._known.update(zip(new, self._apply(node, list(new.values())), strict=True))
            return [self._known[key] for key in keys]

        def visit(node: Formula, args: list[Sequence[Number]]) -> Sequence[Number]:
            values = compute(node, args)  # all its users take it from the pairs, so the copies into those are coalesced
            return [(half,) for pair in self._pairs(values) for half in pair] if node in paired else values

        return formula.fold(visit)

    def _pairs(self, values: Sequence[Number]) -> list[Register]:
        def pair(low: Source, high: Source) -> Register:
            if isinstance(low, Register) and is_vector(low) and low.offset % 2 == low.root.alignment % 2 == 0:
                both = low.root[low.offset : low.offset + 2]
                if isinstance(high, Register) and both.units[1:] == high.units:
                    return both
            return self._once(_identity([(low, high)]), lambda: self.code.copy(self.code.vgpr(2), [low, high]))

        return [pair(*low, *high) for low, high in zip(values[::2], values[1::2], strict=True)]

    def _packed(self, name: str, sources: Sequence[Register]) -> Register:
        return self._once((name, _identity([tuple(sources)])), lambda: self._result(name, *sources, words=2))

    def _leaf(self, node: Formula) -> Number:
        integers, scale = self.integers, self.context.program.problem.scale
        match node.op:
            case "constant":
                bits = node.dtype.part.bits
                parts = (node.detail >> at & (1 << bits) - 1 for at in range(0, node.dtype.bits, bits))
                return tuple(integers.vector(part, 2) if bits == 64 else part for part in parts)
            case "scalar":
                return self.converted(self._scalar(node.detail, scale), scale, node.dtype)
            case "integer":
                return self.converted((integers.word(node.detail),), I32, node.dtype)
            case "lane":
                return (self._in_vgprs(variables(self.context)[node.detail]),)
        raise AssertionError(f"{node} belongs in a Store or a Compute")

    def _scalar(self, name: str, dtype: DType) -> Number:
        """Shared as a lane's values are: out of a loop, but not from one loop to the next."""
        read, names = self.integers.kernargs.scale, (name, f"{name}_imag")[: 1 + dtype.complex]
        return self.integers.shared(
            (name, "scalar"), self.context.thread.variables, lambda: tuple(read(each, dtype.part) for each in names)
        )

    def read(self, element: Element, dtype: DType, to: DType) -> Number:
        """An element of a fragment or of a load."""

        def make() -> Number:
            parts = tuple(self._widened(self._in_vgprs(part), element.byte, dtype) for part in element.parts)
            return self.converted(parts, dtype if dtype.bits >= 32 else I32 if dtype.integer else F32, to)

        return self._once((_identity([element.parts]), element.byte, dtype, to), make)

    def _in_vgprs(self, register: Register) -> Register:
        if register.files == (VGPR,):
            return register
        copy = self.code.vgpr(register.size)
        for target, source in zip(copy, register, strict=True):
            self.code.emit(MOVE, target, source)
        return copy

    def _widened(self, word: Register, byte: int, dtype: DType) -> Source:
        if dtype.bits >= 32:
            return word
        formula = _widening(dtype, byte, self.context.program.target.operations)
        return self.several(formula, 1, lambda node: [(word,)] * (node is _WORD))[0][0]

    def converted(self, value: Number, dtype: DType, to: DType) -> Number:
        """Between f32, i32 and f64; a narrower float is held as an f32."""
        dtype, to = (F32 if each.bits < 32 else each.stored for each in (dtype, to))
        if dtype == to:
            return value
        (part,) = value
        if to == I32:  # the conversion itself truncates
            part = self._result(f"v_rndne_{dtype}", part, words=dtype.size // 4)
        return (self._result(f"v_cvt_{to}_{dtype}", part, words=to.size // 4),)

    def _apply(self, node: Formula, rows: list[tuple[Number, ...]]) -> Sequence[Number]:
        if node.op == "select":
            test = f"v_cmp_{node.detail}_{node.args[0].dtype}"
            masks = [self._emit(test, self.code.mask(), *x, *y) for x, y, _, _ in rows]
            return [(self._chosen(mask, *p, *q),) for mask, (_, _, p, q) in zip(masks, rows, strict=True)]
        if node.op == "complex":
            return [real + imag for real, imag in rows]
        if node.op in ("real", "imag"):
            return [(value[node.op == "imag"],) for (value,) in rows]
        if node.dtype.complex:
            return [self._complex(node.op, node.dtype.part, *row) for row in rows]
        return [(self._real(node, *(part for (part,) in row)),) for row in rows]

    def _chosen(self, mask: Register, then: Any, otherwise: Any) -> Register:
        if isinstance(then, Register) and then.size == 2:
            return self.code.copy(self.code.vgpr(2), [*map(functools.partial(self._chosen, mask), then, otherwise)])
        return self._result("v_cndmask_b32", otherwise, then, mask)

    def _real(self, node: Formula, *args: Any) -> Source:
        x: Source = args[0]
        if name := _INSTRUCTIONS.get(node.name):
            return self._result(name, *args, words=node.dtype.size // 4)
        match node.op:
            case "shl" | "shr" | "sar":
                return self._result(_SHIFTS[node.op], args[1], x)
            case "fma":
                return self._result("v_add_u32", self._result("v_mul_lo_u32", x, args[1]), args[2])
            case "min" | "max":
                return self._result(f"v_{node.op}imum3_f32", *args, max(args, key=is_vector))
            case "convert":
                return self.converted(args, node.args[0].dtype, node.dtype)[0]
            case "bits":
                return x
            case "join":
                return self.code.copy(self.code.vgpr(2), args)
            case "low" | "high":
                return list[Register](args[0])[node.op == "high"]
            case "upper":
                return self._result("v_and_b32", 0xFFFF0000, x)
            case "widen" if node.detail == BF16:
                return self._result("v_lshlrev_b32", 16, x)
            case "widen":
                return self._result(f"v_cvt_f32_{_FLOAT8.get(node.detail, F16)}", self.code.in_vgpr(x))
            case "narrow" if node.detail in _FLOAT8:
                return self._float8(x, node.detail)
            case "narrow" | "pair":
                return self.packed([*self.rounded([(each,) for each in args], node.detail), (0,)][:2], node.detail)
        raise AssertionError(f"{node} has no instruction")

    def _float8(self, value: Source, dtype: DType) -> Register:
        """The instruction neither saturates nor promises a NaN's sign, and it leaves the word's upper half."""
        form = codes.FORMATS[dtype]
        is_nan = self._emit("v_cmp_u_f32", self.code.mask(), value, value)
        largest = constant(form.largest, F32).detail
        held = self._result("v_med3_f32", value, largest, largest | SIGN)
        code = self._result("v_and_b32", 0xFF, self._result(f"v_cvt_pk_{_FLOAT8[dtype]}_f32", held, 0))
        return self._chosen(is_nan, form.nan, code)

    def _complex(self, op: str, part: DType, *args: Number) -> Number:
        def real(op: str, *sources: Source) -> Register:
            return self._result(f"v_{op}_{part}", *sources, words=part.size // 4)

        if op == "add":
            return tuple(real(op, *parts) for parts in zip(*args, strict=True))
        (a, b), (c, d), *addend = args
        first, second = (real(op, a, x, *(each[i] for each in addend)) for i, x in enumerate((c, d)))
        negated = self._once((_identity([(b,)]), "negated"), lambda: self._negated(b))
        return real("fma", negated, d, first), real("fma", b, c, second)

    def _negated(self, value: Source) -> Source:
        if isinstance(value, int):
            return value ^ SIGN
        code, (*low, high) = self.code, value
        if is_vector(value):
            return code.copy(code.vgpr(value.size), [*low, code.vector("v_xor_b32", SIGN, high)])
        return code.copy(code.sgpr(value.size), [*low, code.scalar("s_xor_b32", high, SIGN)])

    def _result(self, name: str, *sources: Source, words: int = 1) -> Register:
        return self._emit(name, self.code.vgpr(words), *sources)

    def _emit(self, name: str, result: Register, *sources: Source) -> Register:
        """A constant or an SGPR that the encoding has no room for goes into a VGPR once, rather than at each use."""
        dialect, fitted = self.code.dialect, list(sources)
        room, literal = dialect.scalar_sources, dialect.long_literals or OPCODES[name].short
        for place, source in reversed(list(enumerate(sources))):  # a lane mask comes last
            if isinstance(source, int):
                if not is_inline(source) and room and literal:
                    room, literal = room - 1, False
                elif not is_inline(source) or (name.endswith("f32") and 0 < abs(signed(source)) <= 64):
                    fitted[place] = self.integers.vector(source)
            elif not is_vector(source):
                if room:
                    room -= 1
                else:
                    fitted[place] = self._once(source.units, functools.partial(self._copied, source))
        self.code.emit(name, result, *fitted)
        return result

    def _copied(self, scalar: Register) -> Register:
        return self.code.copy(self.code.vgpr(scalar.size), list(scalar))

    def rounded(self, values: Sequence[Number], dtype: DType) -> Sequence[Number]:
        """An f32 to nearest even, unless packing does that: f16 in the low half of a word, bf16 in the high half."""
        code, integers = self.code, self.integers
        if dtype == F16:
            return [(self._result("v_cvt_f16_f32", value),) for (value,) in values]
        if dtype != BF16 or self.context.features.rounds_to_bf16:
            return values
        result = []
        for (value,) in values:  # the comparison goes first, as its mask takes two instructions to arrive
            value = code.in_vgpr(value)
            is_nan = code.compare("u_f32", value, value)
            odd = code.vector("v_bfe_u32", value, 16, 1)
            nearest = code.vector("v_add3_u32", value, odd, integers.constant(0x7FFF))
            result.append((code.vector("v_cndmask_b32", nearest, integers.vector(_BF16_NAN), is_nan),))
        return result

    def packed(self, values: Sequence[Number], dtype: DType) -> Register:
        """Rounded values, or codes of 8 bits, as they lie in memory."""
        code, selector = self.code, self.integers.constant
        words = [word for value in values for part in value for word in ([part] if isinstance(part, int) else part)]
        data = code.vgpr(-(-len(values) * dtype.size // 4))
        if dtype.bits == 8 and len(words) > 1:
            pairs = zip(words[::2], words[1::2], strict=True)
            words = [code.vector("v_perm_b32", high, low, selector(_LOW_BYTES)) for low, high in pairs]
        if dtype.bits >= 32 or (dtype != BF16 and len(words) == 1):
            return code.copy(data, words)
        for word, low, high in zip(data, words[::2], words[1::2] or words, strict=True):
            if dtype == BF16 and self.context.features.rounds_to_bf16:
                code.emit("v_cvt_pk_bf16_f32", word, low, high)
            else:
                code.emit("v_perm_b32", word, high, low, selector(HALVES[dtype == BF16]))
        return data


@functools.cache
def _widening(dtype: DType, byte: int, known: frozenset[str]) -> Formula:
    """From one of `_WORD`'s bytes."""
    return spell(widen(codes.shr(_WORD, 8 * byte) if byte else _WORD, dtype), known | {_WORD.name}, "")
