"""Formulas as PTX, one element at a time."""

import functools
from collections.abc import Callable, Sequence

from gemmforge.core import ir
from gemmforge.core.expr import Expr
from gemmforge.core.formula import Formula, constant, widen
from gemmforge.core.spelling import spell
from gemmforge.core.types import BF16, E4M3, E5M2, F16, F32, F64, I32, DType
from gemmforge.errors import Refusal
from gemmforge_nvidia_hopper.operations import OPERATIONS
from gemmforge_nvidia_hopper.ptx import KINDS, Register, Writer, access_type

Leaves = Callable[[Formula], Register]  # for those that depend on where the formula stands
PAIRED = (BF16, F16, E4M3, E5M2)  # one instruction narrows two numbers to these

_OPCODES = {
    **{f"{op}.{dtype}": f"{op}.rn.{dtype}" for op in ("add", "sub", "mul", "fma") for dtype in ("f32", "f64")},
    **{f"{op}.f32": f"{op}.approx.ftz.f32" for op in ("rcp", "sqrt", "rsqrt")},
    **{f"{op}.f32": f"{op}.NaN.f32" for op in ("min", "max")},
    **{f"{op}.i32": f"{op}.s32" for op in ("add", "sub", "min", "max", "abs")},
    **{f"{op}.i32": f"{op}.b32" for op in ("and", "or", "xor", "shl")},
    "exp2.f32": "ex2.approx.ftz.f32",
    "log2.f32": "lg2.approx.ftz.f32",
    "abs.f32": "abs.f32",
    "rint.f32": "cvt.rni.f32.f32",
    "mul.i32": "mul.lo.s32",
    "fma.i32": "mad.lo.s32",
    "shr.i32": "shr.u32",
    "sar.i32": "shr.s32",
}


def _type(dtype: DType) -> str:
    return "s32" if dtype.integer else dtype.name


def evaluate(
    writer: Writer, formula: Formula, leaves: Leaves, known: dict[Formula, Register] | None = None
) -> Register:
    """`known` has the nodes that are computed already, and gains the others."""
    known = {} if known is None else known
    nodes = _in_order(formula)
    for node in nodes:
        if node not in known:
            known[node] = instruction(writer, node, [known[arg] for arg in node.args], leaves)
    return known[nodes[-1]]


@functools.lru_cache(maxsize=256)
def _in_order(formula: Formula) -> list[Formula]:
    return formula.rewrite(_paired).nodes()


def _paired(node: Formula) -> Formula:
    """Finds two codes that `lanes.pack` puts side by side."""

    def placed(part: Formula) -> tuple[Formula, int]:
        shifted = part.op == "shl" and part.args[1].op == "constant"
        return (part.args[0], part.args[1].detail) if shifted else (part, 0)

    if node.op != "or":
        return node
    *rest, last = node.args[0].args if node.args[0].op == "or" else node.args[:1]
    (low, start), (high, middle) = placed(last), placed(node.args[1])
    if not (
        low.op == "narrow" and low.name == high.name and low.detail in PAIRED and middle - start == low.detail.bits
    ):
        return node
    both = Formula("narrow", low.args + high.args, low.detail, I32)
    both = both << start if start else both
    return rest[0] | both if rest else both


def instruction(writer: Writer, node: Formula, args: Sequence[Register], leaves: Leaves) -> Register:
    bits = node.dtype.bits
    kind = KINDS[bits]
    if node.name == "mul.f32" and node.args[1] is constant(-1, F32):  # which ptxas folds into the next instruction
        return writer.make("neg.f32", args[0])
    if opcode := _OPCODES.get(node.name):
        return writer.make(opcode, *args, kind=kind)
    match node.op:
        case "constant":
            return writer.constant(node.detail, kind)
        case "scalar":
            return writer.scalar(node.detail, node.dtype.name)
        case "integer":
            return convert(writer, writer.register(node.detail), I32, node.dtype)
        case "lane":
            return writer.lane_variable(node)
        case "select":
            holds = writer.make(f"setp.{node.detail}.{_type(node.args[0].dtype)}", *args[:2], kind="pred")
            return writer.make(f"selp.{kind}", *args[2:], holds, kind=kind)
        case "convert":
            return convert(writer, args[0], node.args[0].dtype, node.dtype)
        case "bits":
            return args[0]
        case "join":
            return writer.make("mov.b64", list(args), kind=kind)
        case "low" | "high":
            return split(writer, args[0])[node.op == "high"]
        case "widen":
            half = writer.make("cvt.u16.u32", args[0], kind="b16")
            if node.detail != F16:
                half = split(writer, writer.make(f"cvt.rn.f16x2.{node.detail}x2", half))[0]
            return convert(writer, half, F16, F32)
        case "narrow":
            return narrow(writer, node.detail, *args)
        case "accumulator" | "element" | "load" | "position":
            return leaves(node)
    raise Refusal(f"sm90 cannot compute {node.op} in {node.dtype}")


def split(writer: Writer, value: Register) -> list[Register]:
    """Its halves, the low one first."""
    halves = [writer.new("b32" if value.kind == "b64" else "b16") for _ in range(2)]
    writer.emit(f"mov.{value.kind}", halves, value)
    return halves


def narrow(writer: Writer, dtype: DType, low: Register, high: Register | None = None) -> Register:
    """The codes of one or two f32 at the bottom of a word."""
    high = high or writer.constant(0)
    if dtype.bits == 16:
        return writer.make(f"cvt.rn.{dtype}x2.f32", high, low)
    return writer.make("cvt.u32.u16", writer.make(f"cvt.rn.satfinite.{dtype}x2.f32", high, low, kind="b16"))


def convert(writer: Writer, value: Register, source: DType, dtype: DType) -> Register:
    """Among i32 and the floats of 16 bits and more, each in a register of its own size."""
    source, dtype = (F32 if each.bits == 32 and not each.integer else each for each in (source, dtype))
    if source == dtype:
        return value
    if {source.bits, dtype.bits} == {16} or (I32 in (source, dtype) and 16 in (source.bits, dtype.bits)):
        return convert(writer, convert(writer, value, source, F32), F32, dtype)
    rounding = ".rni" if dtype.integer else ".rn" * (dtype.bits < source.bits or source.integer)
    result = writer.make(f"cvt{rounding}.{_type(dtype)}.{_type(source)}", value, kind=KINDS[dtype.bits])
    if source == F64 and dtype.integer:  # this one turns NaN into the least integer (PTX ISA, cvt)
        return writer.make("selp.b32", result, 0, writer.make("setp.eq.f64", value, value, kind="pred"))
    return result


def decode(writer: Writer, word: Register, source: DType, dtype: DType) -> Register:
    """The number whose code is at the bottom of a word."""
    return evaluate(writer, _decoding(source, dtype), lambda _: word)


@functools.cache
def _decoding(source: DType, dtype: DType) -> Formula:
    return spell(widen(Formula("accumulator", dtype=I32), source).to(dtype), OPERATIONS, "sm90")


def load(
    writer: Writer, matrix: ir.Matrix, address: Expr, wanted: Expr, count: int, dtype: DType = F32
) -> list[Register]:
    """One or two neighbouring elements as `dtype`; zeros where they are not wanted."""
    bits, guard = matrix.dtype.bits, writer.guard(wanted)
    if bits == 8:
        word = writer.make("mov.b32", 0)
        writer.emit(f"ld.global.u{bits * count}", word, writer.address(address, 64), guard=guard)
        codes = [writer.make("shr.u32", word, bits) if each else word for each in range(count)]
        return [decode(writer, each, matrix.dtype, dtype) for each in codes]
    raw = [writer.make(f"mov.b{bits}", 0, kind=KINDS[bits]) for _ in range(count)]
    writer.emit(f"ld.global.{access_type(raw)}", raw, writer.address(address, 64), guard=guard)
    return [convert(writer, each, matrix.dtype, dtype) for each in raw]
