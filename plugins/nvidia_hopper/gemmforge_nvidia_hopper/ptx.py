"""PTX as objects, and integer expressions as PTX."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import attrs

from gemmforge.core.expr import Expr, Integer, Level, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.launch import Argument, TensorMap
from gemmforge.core.values import Values

Kind = Literal["pred", "b16", "b32", "b64"]
PREFIXES: dict[Kind, str] = {"pred": "%p", "b16": "%h", "b32": "%r", "b64": "%rd"}

KINDS: dict[int, Kind] = {16: "b16", 32: "b32", 64: "b64"}
ACCESSES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}  # of so many bytes, in words
HALVES = ("0x5410", "0x7632")  # prmt's selectors of two words' low halves, and of their high halves


@attrs.frozen
class Register:
    kind: Kind
    number: int

    def __str__(self) -> str:
        return f"{PREFIXES[self.kind]}{self.number}"


Scalar = Register | int


class Address(NamedTuple):
    base: Scalar | str
    offset: int = 0
    coordinates: tuple[Scalar, ...] = ()  # in the tensor map at `base`


@attrs.frozen
class Instruction:
    opcode: str
    operands: tuple[Any, ...]
    guard: Register | None = None
    negated: bool = False

    def __str__(self) -> str:
        guard = f"@{'!' * self.negated}{self.guard} " if self.guard else ""
        return f"    {guard}{self.opcode} {', '.join(map(_spell, self.operands))}".rstrip() + ";"


def access_type(vector: Sequence[Register]) -> str:
    """Of a load or store of these registers."""
    return f"v{len(vector)}." * (len(vector) > 1) + vector[0].kind


def _spell(operand: Any) -> str:
    if isinstance(operand, Address):
        place = f"{operand.base}+{operand.offset}" if operand.offset else str(operand.base)
        return f"[{place}, {_spell(operand.coordinates)}]" if operand.coordinates else f"[{place}]"
    return f"{{{', '.join(map(str, operand))}}}" if isinstance(operand, list | tuple) else str(operand)


class Writer:
    """Collects one function's instructions, labels and comments, and the arguments that they turn out to need."""

    def __init__(self) -> None:
        self.values: Values[Scalar] = Values(lambda value: self.integer(value, 64 if value.wide else 32))
        self.counts: Counter[Kind] = Counter()
        self.variables: dict[str, Register] = {}
        self.lane_variables: dict[Formula, Register] = {}
        self.arguments: dict[Any, Argument] = {}
        self._labels: Counter[str] = Counter()

    def new(self, kind: Kind = "b32") -> Register:
        self.counts[kind] += 1
        return Register(kind, self.counts[kind] - 1)

    def emit(self, opcode: str, *operands: Any, guard: Register | None = None, negated: bool = False) -> None:
        self.values.code.append(Instruction(opcode, operands, guard, negated))

    def make(self, opcode: str, *sources: Any, kind: Kind = "b32") -> Register:
        """Emits an instruction with one result, in a new register."""
        result = self.new(kind)
        self.emit(opcode, result, *sources)
        return result

    def note(self, text: str) -> None:
        self.values.code.append(f"    // {text}")

    def label(self, name: str) -> str:
        self._labels[name] += 1
        return f"{name}_{self._labels[name]}"

    def place(self, label: str) -> None:
        self.values.code.append(f"{label}:")

    @contextmanager
    def sealed(self, changing: frozenset[str] = frozenset()) -> Iterator[None]:
        """Code whose addresses and masks are computed where they are used."""
        with self.values.block(changing, sealed=True) as code:
            yield
        self.values.code.extend(code)

    def elect(self) -> Register:
        """True in one lane of the warp, the same one each time."""
        chosen = self.new("pred")
        self.emit("elect.sync", f"_|{chosen}", "0xffffffff")
        return chosen

    def parameter(self, kind: Any, value: Any, name: str = "") -> str:
        if value not in self.arguments:
            self.arguments[value] = Argument(name or f"derived{len(self.arguments)}", kind, value)
        return f"param_{self.arguments[value].name}"

    def scalar(self, name: str, dtype: str) -> Register:
        """One of the call's scales, as an f32, f64 or i32."""
        source, opcode = Address(self.parameter(dtype, name, name)), f"ld.param.{dtype.replace('i', 's')}"
        return self._shared(name, lambda: self.make(opcode, source, kind=KINDS[int(dtype[1:])]))

    def constant(self, bits: int, kind: Kind = "b32") -> Register:
        return self._shared((bits, kind), lambda: self.make(f"mov.{kind}", hex(bits), kind=kind))

    def evict_first(self) -> Register:
        return self._shared("policy", lambda: self.make("createpolicy.fractional.L2::evict_first.b64", kind="b64"))

    def _shared(self, key: Any, make: Callable[[], Register]) -> Register:
        found = self.values.share(key, frozenset(), make)
        assert isinstance(found, Register)
        return found

    def lane_variable(self, name: Formula) -> Register:
        if name not in self.lane_variables:
            self.lane_variables[name] = self.new(KINDS[name.dtype.bits])
        return self.lane_variables[name]

    def tensor_map(self, maps: tuple[TensorMap[Expr], ...], index: Integer) -> Scalar:
        """The generic address of one of these maps."""
        name, offset = self.parameter("tensor_maps", maps, f"maps{len(self.arguments)}"), wrap(index) * 128

        def first() -> Scalar:
            return self.make("cvta.param.u64", self.make("mov.u64", name, kind="b64"), kind="b64")

        def chosen() -> Scalar:
            return self.make(
                "add.s64", self.values.share(name, frozenset(), first), self.integer(offset, 64), kind="b64"
            )

        return self.values.share((name, offset), offset.variables, chosen)

    def address(self, value: Expr, bits: int = 32) -> Address:
        base, offset = value.split()
        return Address(self.integer(base, bits), offset)

    def guard(self, condition: Expr) -> Register | None:
        return None if condition.constant == 1 else self.predicate(condition)

    def predicate(self, condition: Expr) -> Register:
        def compute() -> Register:
            if condition.op in ("and", "or") and all(arg.hi <= 1 for arg in condition.args):
                return self.make(f"{condition.op}.pred", *map(self.predicate, condition.args), kind="pred")
            test, args = (
                (condition.op, condition.args) if condition.op in ("lt", "eq") else ("ne", (condition, wrap(0)))
            )
            bits = _bits(args)
            return self.make(f"setp.{test}.s{bits}", *(self.integer(arg, bits) for arg in args), kind="pred")

        result = self.values.share((condition, "pred"), condition.variables, compute)
        assert isinstance(result, Register)
        return result

    def register(self, value: Integer) -> Register:
        """For operands that cannot be immediates."""
        found = self.integer(value)
        return found if isinstance(found, Register) else self.make("mov.b32", found)

    def integer(self, value: Integer, bits: int = 32) -> Scalar:
        """The value's low `bits`."""
        value = wrap(value)
        if value.op == "const":
            return (value.lo + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
        return self.values.share((value, bits), value.variables, lambda: self._compute(value, bits))

    def _compute(self, value: Expr, bits: int) -> Scalar:
        op, args = value.op, value.args
        if op == "bounded":
            return self.integer(args[0], bits) if value.wide or bits == 32 else self._convert(value, 32, bits)
        own = _bits([value] if value.is_argument or op in ("variable", "select") else [value, *args])
        if not value.is_argument and op in ("sum", "mul", "mod"):  # their low bits need only their arguments' low bits
            own = min(bits, _bits([value]))
        elif op in ("lt", "eq"):
            own = 32
        if own != bits:
            return self._convert(value, own, bits)
        kind = KINDS[bits]

        def make(opcode: str, *sources: Expr | Register | int) -> Register:
            return self.make(opcode, *(self.integer(x, bits) if isinstance(x, Expr) else x for x in sources), kind=kind)

        if value.is_argument:
            name = value.detail if op == "variable" else ""
            pointer = name in ("a", "b", "c", "d", "bias", "workspace")
            parameter = self.parameter("pointer" if pointer else f"i{bits}", value, name)
            return self.make(f"ld.param.b{bits}", Address(parameter), kind=kind)
        match op:
            case "variable":
                assert value.level > Level.HOST
                return self.variables[value.detail]
            case "sum" if len(args) > 1 or value.detail[0]:
                return make(f"add.s{bits}", *self.values.peel(value))
            case "sum" | "mul":
                factors = args if op == "mul" else (args[0], wrap(value.detail[1]))
                if bits == 64 and _bits(factors) == 32:
                    return self.make("mul.wide.s32", *map(self.integer, factors), kind=kind)
                return make(f"mul.lo.s{bits}", *factors)
            case "div":
                return make(f"shr.s{bits}", args[0], args[1].lo.bit_length() - 1)
            case "mod":
                return make(f"and.b{bits}", args[0], args[1] - 1)
            case "min" | "max":
                return make(f"{op}.s{bits}", *args)
            case "lt" | "eq":
                return make("selp.b32", 1, 0, self.predicate(value))
            case "select":
                return make(f"selp.b{bits}", args[1], args[2], self.predicate(args[0]))
        return make(f"{op}.b{bits}", *args)

    def _convert(self, value: Expr, source: int, bits: int) -> Register:
        return self.make("cvt.s64.s32" if bits == 64 else "cvt.u32.u64", self.integer(value, source), kind=KINDS[bits])


def _bits(values: Sequence[Expr]) -> int:
    return 64 if any(value.wide for value in values) else 32
