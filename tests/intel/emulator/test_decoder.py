"""Intel's assembler makes the same bytes of what the decoder understood, so no field is lost or misread."""

import pytest
from xe_peers import Peer

from gemmforge_intel_xe.reader.instruction import FILES

SAMPLES = [
    "(W) add (8|M8) (sat)r3.1<2>:w -(abs)r4.3<4;2,1>:b r5.6<0;1,0>:ub {F@3}",
    "(~f1.1) mad (8|M16) (le)f1.1 r3.0<2>:hf 0x3C00:hf -r4.0<8;2>:hf (abs)r5.2<0>:hf {@2,$5.dst}",
    "add3 (4|M0) r3.4<1>:d r4.0<4;1>:w -r6.1<0;0>:ud -7:w {$15.src}",
    "math.rsqt (8|M0) r3.0<1>:f r4.0<1;1,0>:f {L@7}",
    "mov (8|M0) r3.0<1>:uw 0x76543210:uv",
    "sync.allrd ($0,$15)",
]
NARROW = ["(f0.1.any16h) mov (16|M16) acc1.0<1>:w r3.0<16;16,1>:w", "(f1.0.all4h) not (4|M4) r1.0<1>:d r2.0<1;1,0>:d"]
WIDE = [
    "(f3.1.all) mov (1|M0) r255.63<1>:ub r3.61<0;1,0>:ub {M@1}",
    "(f2.0.any) mov (16|M16) r2.0<1>:uq 0x123456789ABCDEF0:uq {A@4,$31.dst}",
    "dpas.8x3 (16|M0) r8:d null:d r20:s2 r30.0:u4 {@3,$17.src}",
    "dpas.8x8 (16|M0) r8:bf r12:bf r20:bf r30.16:bf {@1,$17.dst}",
]


def place(operand, grf, typed=True):
    size = 4 if operand.file == "f" else grf
    number, byte = divmod(operand.start - FILES[operand.file], size)
    if operand.file == "null":
        return "null"
    return f"{operand.file}{number}" + (f".{byte // operand.size}" if typed else "")


def source(operand, grf, region, logical=False):
    if operand.file == "imm":
        return f"{operand.start:#x}:{operand.type}"
    modifiers = "~-"[not logical] * operand.negate + "(abs)" * operand.absolute
    return f"{modifiers}{place(operand, grf)}<{region.format(*operand.region)}>:{operand.type}"


def operands(at, each, grf):
    if each.jumps:
        return [f"L{at + jump}" for jump in each.jumps]
    if each.opcode == "sync":
        return [f"{each.sources[0].start:#x}:{each.sources[0].type}" if each.sources else "null"]
    if each.message:
        names, message = [place(operand, grf, False) for operand in each.operands], each.message
        return [*names[:2], f"{names[2]}:{message.lengths[2]}", hex(message.extended), hex(message.descriptor)]
    if each.is_dpas:
        starts = [(operand.start - FILES["r"]) % grf // 2 for operand in each.operands]
        return [
            f"{place(x, grf, False)}{f'.{n}' * bool(n)}:{x.type}" for x, n in zip(each.operands, starts, strict=True)
        ]
    regions = ["{0};{2}", "{0};{2}", "{0}"] if len(each.sources) == 3 else ["{};{},{}"] * len(each.sources)
    logical = each.opcode in ("and", "or", "xor", "not")
    sources = [source(operand, grf, region, logical) for operand, region in zip(each.sources, regions, strict=True)]
    return ["(sat)" * each.saturate + source(each.destination, grf, "{0}"), *sources]


def text(at, each, chip):
    if each.opcode == "nop":
        return "nop"
    flag, note = "f{}.{}".format(*divmod((each.flag - FILES["f"]) // 2, 2)), each.annotation
    control = f".{each.predicate}{f'{each.group}h' * (not chip.wide)}" * (each.predicate != "each")
    guard = "&".join(["W"] * each.no_mask + [f"{'~' * each.invert}{flag}{control}"] * bool(each.predicate))
    suffix = "b" if each.backward else each.function
    if each.message:
        legacy = "dc0" if each.message.operation == "oword" else "ugm"
        suffix = {"gateway": "gtwy", "arguments": legacy}.get(each.message.target, each.message.target)
    elif each.is_dpas or each.opcode == "bfn":
        suffix = f"8x{suffix}" if each.is_dpas else hex(suffix)
    options = ["Atomic"] * each.atomic + ["AccWrEn"] * each.writes_accumulator + ["EOT"] * each.end
    options += [f"{note.pipe}@{note.distance}"] * bool(note.distance)
    options += [f"${note.token}.{note.use}".removesuffix(".set")] * bool(note.use)
    words = [f"({guard})" * bool(guard), each.opcode + f".{suffix}" * bool(suffix)]
    words += [f"({each.lanes}|M{each.channel})" * (each.opcode not in ("sync", "jmpi"))]
    words += [f"({each.condition}){flag}" * bool(each.condition), *operands(at, each, chip.grf)]
    return " ".join([*words, f"{{{','.join(options)}}}"])


@pytest.mark.parametrize("arch", ["xe-hpg", "xe-hpc", "xe2"])
def test_round_trip(intel, foreign, written, arch):
    kernels = [foreign(name, arch) for name in ("f16", "i4_u4", "u8_i8", "to_bf16", "to_f16", "dots", "integers")]
    kernels += [Peer("staged", arch, (16, 16, 16), (2, 2), registers=128).kernel]
    kernels += [written("; ".join(SAMPLES + (NARROW if arch == "xe-hpg" else WIDE)), arch)]
    if arch != "xe-hpg":
        kernels += [foreign(name, arch) for name in ("tf32", "f64", "bytes")]
    for kernel in kernels:
        lines = {at: text(at, each, kernel.chip) for at, each in kernel.instructions.items()}
        again = intel.assemble("\n".join(f"L{at}:\n{lines.get(at, 'nop')}" for at in range(max(lines) + 1)), arch)
        assert [line for at, line in lines.items() if again[16 * at :][:16] != kernel.code[16 * at :][:16]] == []
