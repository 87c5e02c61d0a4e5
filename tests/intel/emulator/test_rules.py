"""Each rule, tripped by a few lines; and the same lines mended, which pass."""

import re

import attrs
import numpy as np
import pytest
from xe_peers import matrix

from gemmforge.emulation import GlobalMemory
from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.checks import findings
from gemmforge_intel_xe.checks.banks import conflicts
from gemmforge_intel_xe.emulator import Dispatch, run

HPG, HPC, XE2 = "xe-hpg", "xe-hpc", "xe2"


def expand(lines):
    """Of `a[wrong||right]b`, both ways. A bare `r2:d` is a vector, with the usual region."""

    def regions(line):
        if re.search("dpas|send", line):
            return line
        line = (
            re.sub(r"(?<![\w.])(r\d+|acc0|null):", r"\1<1>:", line, count=1)
            if re.search(r"\) (r\d+|null):", line)
            else line
        )
        bare = re.findall(r"\b(?:r\d+|acc0):", line)
        forms = iter(["<1;0>", "<1;0>", "<1>"] if re.search("mad|add3|bfn", line) else ["<1;1,0>"] * len(bare))
        return re.sub(r"\b(r\d+|acc0):", lambda found: f"{found[1]}{next(forms)}:", line)

    versions = (re.sub(r"\[([^]]*)\|\|([^]]*)\]", rf"\{side}", lines) for side in (1, 2))
    return ["; ".join(map(regions, version.split("; "))) for version in versions]


LOAD = "(W) send.ugm (16) r10 r2 null:0 0x0 0x04100580"
STORE = "(W) send.ugm (16) null r2 r10:1 0x0 0x04000584"
DPAS = "dpas.8x8 (16) r8:f r8:f r20:bf r30:bf"
OTHER_DPAS = "dpas.8x8 (16) r40:f r40:f r20:bf r34:bf"
FILLER = "mov (8) r9:d 0:w; " * 9

STATIC = [
    # The scoreboard.
    (XE2, "mov (8) r2:d 1:w; mov (8) r3:d r2:d [||{I@1}]", "r2 is still being written: it needs I@1"),
    (XE2, "mov (8) r2:d 1:w; mov (8) r4:d 1:w; mov (8) r3:d r2:d {[I@3||I@2]}", "needs I@2"),
    (XE2, "mov (8) r2:f 1.0:f; mov (8) r3:d r2:d {[I@1||F@1]}", "needs F@1"),
    (XE2, "mov (8) r2:d 1:w; mov (8) r3:f r2:f {[@1||A@1]}", "needs I@1"),
    (XE2, "mov (8) r3:d r2:d; mov (8) r2:f 1.0:f [||{I@1}]", "still being read: it needs I@1"),
    (XE2, "mov (8) r2:d 1:w; mov (8) r2:[f 1.0:f||d 2:w]", "still being written"),
    (XE2, "mov (8) r2:df 1.0:df; mov (8) r3:d r2:d {[F@1||L@1]}", "needs L@1"),
    (XE2, "math.inv (8) r2:f r4:f; mov (8) r3:f r2:f {[F@1||M@1]}", "needs M@1"),
    (HPG, "math.inv (8) r2:f r4:f {$1}; mov (8) r3:f r2:f {[F@1||$1.dst]}", r"needs \$1.dst"),
    (XE2, f"mov (8) r2:d 1:w; {FILLER}[||mov (8) r9:d 0:w; ]mov (8) r3:d r2:d", "needs I@7"),
    (XE2, "mov (1) r2.0<2>:ub 1:w; mov (1) r2.[1||2]<2>:ub 1:w", "needs I@1"),
    (XE2, "mov (8) acc0<1>:d 1:w; mov (8) acc0<1>:f 1.0:f [||{I@1}]", "acc0 is still being written"),
    (XE2, f"{LOAD} {{$1}}; mov (8) r3:d r10:d {{$1.[src||dst]}}", r"r10 is still being written: it needs \$1.dst"),
    (XE2, f"{LOAD} {{$1}}; sync.[allrd||allwr] ($1,$4); mov (8) r3:d r10:d", r"needs \$1.dst"),
    (XE2, f"{STORE} {{$1}}; mov (8) r10:d 0:w [||{{$1.src}}]", r"still being read: it needs \$1.src"),
    (XE2, f"{STORE} {{$1}}; {STORE} {{$2}}; mov (8) r10:d 0:w {{$[1||2].src}}", r"needs \$2.src"),
    (HPC, f"{STORE} {{$1}}; mov (8) r10:d 0:w {{$1.[src||dst]}}", "releases .src early"),
    (HPC, f"{STORE} {{$1}}; mov (1) null:d r[2||10]:d {{$1.src}}; mov (8) r10:d 0:w", "releases .src early"),
    (XE2, f"{LOAD} {{$1}}; {STORE.replace('(W)', '[(W&f0.0)||(W)]')} {{$1}}", r"needs \$1.dst"),
    (
        XE2,
        f"L:; mov (8) r3:d r10:d [||{{$1.dst}}]; {LOAD} {{A@1,$1}}; sync.nop null {{$1.src}}; (W&f0.0) jmpi L",
        r"\$1.dst",
    ),
    (XE2, f"{LOAD} {{$1}}; [(W&f0.0) jmpi L||nop]; sync.nop null {{$1.dst}}; L:; mov (8) r4:d r10:d", r"\$1.dst"),
    (XE2, f"{LOAD} [||{{$1}}]", "needs a token"),
    (XE2, f"{LOAD} {{$[16||15]}}", "only 16 tokens"),
    (XE2, f"{DPAS} {{$1}}; [||sync.nop null {{$1.dst}}; ]{DPAS} {{$2}}", r"needs \$1.dst"),
    (XE2, f"{DPAS} {{Atomic}}; [{DPAS}||{OTHER_DPAS}] {{$2}}", "an end to the Atomic chain"),
    (XE2, f"{DPAS} {{Atomic}}; {OTHER_DPAS} {{$2}}; mov (8) r3:f r8:f {{$2.[src||dst]}}", r"needs \$2.dst"),
    (XE2, f"{DPAS} {{Atomic}}; {OTHER_DPAS} {{[@1,||]$2}}", "waits before its first member"),
    (XE2, f"{DPAS} {{Atomic}}; [nop; ||]{OTHER_DPAS} {{$2}}", "only DPAS of one kind"),
    (XE2, "(W) or (1) cr0.0<1>:ud cr0.0<0;1,0>:ud 0x4C0:uw {A@1}; sync.nop null {[I||A]@1}", "write to cr0"),
    (XE2, "(W) mov (1) r2:ud cr0.0<0;1,0>:ud [||{A@1}]", "read of cr0 needs A@1"),
    # Regions.
    (XE2, "mov (16) r2:d r4.[4||0]<2;1,0>:d", "more than two registers"),
    (HPG, "mov ([32||16]) null:d 0:w", "fill more than two registers"),
    (XE2, "mov (4) r2:d r4.0<[8;8||4;4],1>:d", "wider than the instruction"),
    (XE2, "mov (8) r2:d r4.12<[8;8||4;4],1>:d", "crosses into the next register"),
    (XE2, "mov (16|M[8||16]) r2:d 0:w", "first channel"),
    (XE2, "mov (8) r2.0<[1||2]>:w r4:d", "4 bytes apart"),
    (XE2, "mov (8) r2.[1||0]<2>:w r4:d", "4 bytes apart"),
    (XE2, "add (8) r2:f r4.[1||0]<1;1,0>:f r5:f", "one offset"),
    (XE2, "mov (8) r2:q r4.0<[1||2];1,0>:d", "one offset"),
    (XE2, "mov (8) r2.[8||16]<1>:bf r4:f", "beginning or the middle"),
    (XE2, "mov (8) r2.8<1>:w r4.[0||16]<2;1,0>:w", "packing of bytes or words"),
    # Types.
    (HPG, "add (4) r2:[q r4:q||d r4:d] 1:w", "no 64-bit arithmetic"),
    (HPC, "[and||add] (4) r2:q r4:q 1:w", "no 64-bit and"),
    (XE2, "mul (8) r2:d r4:d r5.0<2;1,0>:[d||uw]", "16 bits at most"),
    (HPG, "addc (8) r2:ud r4:ud r5:ud [||{AccWrEn}]", "needs AccWrEn"),
    (XE2, "add (8) r2:f r4:[d||f] r5:f", "do not mix"),
    (XE2, "add (8) r2:[d||f] r4:f r5:f", "only a mov converts between integers"),
    (XE2, "add (8) r2:f r4:[hf||f] r5:f", "between these floats"),
    (XE2, "[and||add] (8) r2:f r4:f r5:f", "does not take these types"),
    (XE2, "add3 (8) r2:d r4:d r5:d r6:[b||w]", "operands of this size"),
    (XE2, "mov (1) r2:q r4.0<0;1,0>:[b||w]", "between 64 bits and bytes"),
    (XE2, "mul (16) r2.[2||1]<2>:bf r4:f r5:f", "one offset"),
    (HPG, "mov (8) r2.1<2>:[hf||bf] r4:f", "4 bytes apart"),
    (XE2, "mov (8) r2:[bf r4:bf||uw r4:uw]", "only beside f"),
    (HPG, "mov ([16||8]) r2:bf r4:f", "8 lanes at most"),
    (XE2, "mul (8) r2:f [r4:f r5:bf||r5:bf r4:f]", "never bf"),
    (XE2, "add (8) r2:f r4.0<[0||1];1,0>:bf r5:f", "broadcast"),
    # DPAS and messages.
    (HPC, DPAS.replace("(16)", "([8||16])") + " {$1}", "has 16 lanes"),
    (HPG, "dpas.8x8 (8) [r8:bf r8:bf||r8:f r8:f] r20:bf r30:bf {$1}", "no DPAS of these types"),
    (XE2, "dpas.8x8 (16) r8:f r8:f r20:[hf||bf] r30:bf {$1}", "no DPAS of these types"),
    (XE2, "dpas.8x1 (16) r8:f r8:f r20:bf r30.[8||16]:bf {$1}", "src2 at a row"),
    (XE2, DPAS.replace("r30", "r[125||124]") + " {$1}", "only 128 registers"),
    (XE2, "send.ugm (16) r10 r2 null:0 0x0 0x04[2||1]00580 {$1}", "lengths of its"),
    (XE2, "send.ugm (16) [null||r10] r2 null:0 0x0 0x04100580 {$1}", "null operand"),
    (XE2, "send.ugm (16) r10 r2 null:0 0x0 [0x02100500||0x04100580] {$1}", "64-bit ones"),
    (XE2, "send.ugm ([16||1]) r10 r2 null:0 0x0 0x0210D580 {$1}", "has one lane"),
    (XE2, "send.ugm (16) r10 r2 null:0 0x0 0x04100[3||B]80 {$1}", "of 32 or 64 bits in each"),
    (XE2, "send.ugm (16) r10 r2 null:0 0x0 0x04201[B||5]80 {$1}", "one to a lane"),
    (XE2, "send.ugm ([32||16]) r10 r2 null:0 0x0 [0x09004580||0x04804580] {$1}", "8 registers of data"),
    (XE2, "send.ugm (16) r10 r2 null:0 0x[2||4]000 0x04100580 {$1}", "multiple of 4"),
    (HPC, "send.ugm (16) r10 r2 null:0 0x[4000||0] 0x04100580 {$1}", "no immediate offsets"),
    (HPG, "send.ugm (1) r10 r2 null:0 0x0 [0x02400203||0x0210C580] {$1}", "no 2D block"),
    (XE2, "send.ugm (1) r10 r2 null:0 0x0 0x02800[4||2]83 {$1}", "VNNI takes"),
    (XE2, "send.ugm (1) r10 r2 null:0 0x0 0x02808[2||4]03 {$1}", "transposing load"),
    (XE2, "send.ugm (1) null r2 r10:8 0x0 0x0200[8||0]407 {$1}", "neither transposes"),
    (XE2, "(W) send.gtwy (1) null r[5||112] null:0 0x0 0x02000010 {EOT}", "last 16 registers"),
    (XE2, "(W) send.gtwy (1) null r127 null:0 0x0 0x02000010 {[$1||EOT]}", "EOT goes with"),
    (XE2, "send.ugm (16) null r2 r10:1 0x0 0x040005[93||84] {$1}", "has_global_atomics"),
    # What the reader does not know.
    (XE2, "send.ugm (16) [null r2 r10:1 0x0 0x0400058C||r10 r2 null:0 0x0 0x04100580] {$1}", "unknown message"),
    (XE2, "[fbh||fbl] (8) r2:ud r4:ud", "unknown opcode"),
    (XE2, "mov (16) r2:d r4:d [{Compacted}||]", "compacted"),
]


@pytest.mark.parametrize(("arch", "lines", "reason"), STATIC, ids=[f"{n}-{row[2]}" for n, row in enumerate(STATIC)])
def test_checkers(written, arch, lines, reason):
    wrong, right = (findings(written(version, arch)) for version in expand(lines))
    assert any(re.search(reason, finding) for finding in wrong), wrong
    assert not right


@pytest.mark.parametrize(
    ("declared", "reason"),
    [
        ({"has_dpas": False}, "has_dpas"),
        ({"barrier_count": 0}, "declares no barrier"),
        ({"grf_count": 192}, "128 or 256"),
        ({"simd_size": 8}, "simd_size of 8"),
        ({"slm_size": 1 << 18}, "shared memory at most"),
        ({"offset_to_skip_per_thread_data_load": 16}, "multiple of 64"),
        ({"inline_data_payload_size": 8}, "inline data"),
    ],
)
def test_declarations(written, declared, reason):
    (finding,) = findings(written(f"{DPAS} {{$1}}; {SIGNAL} {{$2}}", **declared))
    assert reason in finding


def test_a_finding_names_its_line(written):
    (finding,) = findings(written(expand("mov (8) r2:d 1:w; mov (8) r3:d r2:d")[0]))
    assert finding.startswith("line 3 `mov (8) r3<1>:d r2<1;1,0>:d`: ")


@pytest.mark.parametrize(("arch", "opcode", "name"), [(HPG, 0x53, "macl"), (XE2, 0x5A, "dpasw")])
def test_another_chip_has_this_instruction(written, arch, opcode, name):
    kernel = written("nop", arch)
    assert f"has no {name}" in findings(attrs.evolve(kernel, code=bytes([opcode]) + kernel.code[1:]))[0]


def test_running_off_the_end(written):
    kernel = written("nop")
    assert "beyond the kernel's code" in findings(attrs.evolve(kernel, code=kernel.code[:-16]))[0]


@pytest.mark.parametrize(("arch", "apart"), [(HPG, 64), (HPC, 32), (XE2, 16)])
def test_bank_conflicts(written, arch, apart):
    lanes, bank = (8, 2) if arch == HPG else (16, 1)
    starts = [(12, 24), (apart + bank, 24), (12, apart), (12, apart + bank), (12, apart + 12)]
    lines = [f"dpas.8x8 ({lanes}) r8:f r8:f r{8 + b}:bf r{8 + a}:bf" for b, a in starts]
    kernel = written("; ".join(lines), arch)
    assert [conflicts(kernel.instructions[at], kernel.chip) for at in range(5)] == [0, 1, 1, 0, 1]


# r1 holds the addresses of an operand and the result, r3.0 the thread, and r4 a barrier's header.
START = (
    "(W) and (1) r2.0<1>:ud r0.0<0;1,0>:ud 0xFFFFFFC0:ud; (W) send.ugm (1) r1 r2 null:0 0xFF000000 0x6210B500 {$0}; "
    "(W) mov (1) r3.0<1>:d r0.8<0;1,0>:ub; (W) mov (1) r4.2<1>:ud 0:w; (W) mov (2) r4.10<1>:ub r0.11<0;1,0>:ub; "
    "(W) cmp (16) (eq)f0.0 null<1>:d r3.0<0;1,0>:d 0:w"
)
SIGNAL = "(W) send.gtwy (1) null r4 null:0 0x0 0x02000004"
BARRIER = f"{SIGNAL} {{$3}}; sync.bar null"
SLOT = "(W) shl (1) r5:d r3.0<0;1,0>:d 6:w"
PUT, GET = "(W) send.slm (1) null r5 r10:1 0x0 0x0200D504 {$4}", "(W) send.slm (1) r11 r6 null:0 0x0 0x0210D500 {$5}"
FENCE = "(W) send.slm (1) r12 r0 null:0 0x0 0x0210001F {$6}"
SWAP = f"{SLOT}; (W) xor (1) r6:d r5.0<0;1,0>:d 64:w; {PUT}"
READ = "(W) send.ugm (1) r10 r5 null:0 0x0 0x0210D580 {$7}"
WRITE = "(W) send.ugm (1) null r5 r10:1 0x0 0x0200D584 {$7}"


def surface(base="0", width="63", height="7", pitch="127", x="0", shape="0x70F", descriptor="0x02400203"):
    fields = enumerate((width, height, pitch, x, "0", shape), 2)
    lines = [f"(W) add (1) r5:q r1.0<0;1,0>:q {base}:w", *(f"(W) mov (1) r5.{n}<1>:ud {v}:ud" for n, v in fields)]
    return "; ".join([*lines, f"(W) send.ugm (1) r10 r5 null:0 0x0 {descriptor} {{$7}}"])


DYNAMIC = [
    (f"{SWAP}; [||{FENCE}; sync.nop null {{$6.dst}}; ]{BARRIER}; {GET}", "race: thread . reads"),
    (f"{SWAP}; {FENCE}; sync.nop null {{$6.[src||dst]}}; {BARRIER}; {GET}", "race: thread . reads"),
    (
        f"{SWAP}; {FENCE}; sync.nop null {{$6.dst}}; {SIGNAL} {{$3}}; [{GET}; sync.bar null||sync.bar null; {GET}]",
        "race",
    ),
    (f"{SWAP}; {FENCE}; sync.allwr ($6); {BARRIER}; {GET}; [||sync.allwr ($5); ]{BARRIER}; {PUT}", "overwrites"),
    (f"(W) mov (1) r6:d [964||960]:w; {GET}", "beyond 1024 bytes"),
    (f"(W) mov (1) r6:d [2||4]:w; {GET}", "not a multiple of 4"),
    (f"[(W&f0.0) jmpi L||nop]; {BARRIER}; L:; nop", "deadlock"),
    (f"[||{SIGNAL} {{$3}}; ]sync.bar null", "has not signalled"),
    (f"{SIGNAL} {{$3}}; [||sync.bar null; ]{BARRIER}", "signals the barrier again"),
    (f"{SIGNAL} {{$3}}[||; sync.bar null]", "ends between"),
    (f"(W) mov (1) r4.10<2>:ub [3||2]:w; {BARRIER}", "all of the workgroup's threads"),
    ("(W) mov (1) r[0||9].1<1>:d 7:w", "copy of the r0"),
    (
        "(W) add (1) r2:ud r2.0<0;1,0>:ud [4096||0]:w; (W) send.ugm (1) r9 r2 null:0 0xFF000000 0x6210B500 {$8}",
        "block of arg",
    ),
    (f"(W) add (1) r5:q r1.0<0;1,0>:q [964||960]:w; {READ}", "a read of 64 bytes"),
    (f"{SLOT}; (W) add (1) r5:q r1.[0||1]<0;1,0>:q r5.0<0;1,0>:d; {WRITE}", "outside the result"),
    (f"{SLOT}; (W) add (1) r5:q r1.1<0;1,0>:q [0:w||r5.0<0;1,0>:d]; {WRITE}", "both store the byte"),
    ("[||(W) or (1) cr0.0<1>:ud cr0.0<0;1,0>:ud 0x4C0:uw {A@1}; ]add (8) r9:f r8:f 1.0:f", "flushes denormals"),
    ("mul (8) acc0<1>:d r8:d r[0||9].0<2;1,0>:uw; macl (8) r7:d r8:d r9:d", "acc0 does not hold"),
    ("[||(W) ]" + DPAS.replace("(16)", "(16|M16)") + " {$9}", "channels off"),
    (surface(base="[32||64]"), "base is a multiple of 64"),
    (surface(pitch="[71||79]"), "pitch is a multiple of 16"),
    (surface(width="[65||67]"), "multiples of 4 bytes"),
    (surface(x="[1||2]"), "multiples of 4 bytes"),
    (surface(width="[59||63]"), "between 64 bytes and its pitch"),
    (surface(width="[131||127]"), "between 64 bytes and its pitch"),
    (surface(height="[0x1000000||0xFFFFFF]"), r"2\^24 at most"),
    (surface(shape="[0x20F||0x70F]"), "fill 2 registers, not 4"),
    (surface(shape="[0x2070F||0x1030F]"), "1, 2 or 4 blocks"),
    (surface(shape="[0x13F||0x31F]"), "64 bytes across"),
    (surface(shape="[0x702||0x70F]"), "whole dwords"),
    (surface(shape="[0x30F||0x707]", descriptor="0x02408403"), "32 bytes wide"),
]


def launch(written, lines, arch=XE2, threads=2):
    """Every instruction waits for all before it, but for the tokens of shared memory."""
    waited = []
    for line in f"{START}; {lines}".split("; "):
        waited += [line] if line.endswith(":") else ["sync.nop null {A@1}", "sync.allrd null", "sync.allwr ($0)", line]
    kernel, memory = written("; ".join(waited), arch, arguments=2), GlobalMemory()
    operand, result = matrix(8, 64, "h"), matrix(1, 256, "i")
    addresses = memory.map(operand, "A"), memory.map(result, "D", writable=True)
    group = (threads * kernel.stated("simd_size"), 1, 1)
    run(Dispatch(kernel, (1, 1, 1), group, [np.uint64(each).tobytes() for each in addresses]), memory)
    return operand, result


@pytest.mark.parametrize(("lines", "reason"), DYNAMIC, ids=[f"{n}-{row[1]}" for n, row in enumerate(DYNAMIC)])
def test_emulator(written, lines, reason):
    wrong, right = expand(lines)
    with pytest.raises(CheckFailed, match=reason):
        launch(written, wrong)
    launch(written, right)


def test_dpasw_needs_both_threads(written):
    dpasw = "dpasw.8x8 (8) r8:f r8:f r20:bf r30:bf {$9}"
    launch(written, dpasw, HPG)
    for lines, threads in ((dpasw, 3), (f"(W&f0.0) jmpi L; {dpasw}; L:; nop", 2)):
        with pytest.raises(CheckFailed, match="fused pair"):
            launch(written, lines, HPG, threads)
    with pytest.raises(CheckFailed, match="uneven dpasw"):
        launch(written, dpasw.replace("8x8", "8x3"), HPG)


def test_a_workgroup_has_a_limit(written):
    with pytest.raises(CheckFailed, match="64 threads"):
        launch(written, "nop", threads=65)


def test_registers_start_poisoned_and_blocks_read_zero_outside_their_surface(written):
    store = "(W) mov (1) r5:q r1.1<0;1,0>:q; sync.allwr null; (W) send.ugm (1) null r5 r10:8 0x0 0x0200F784 {$8}"
    operand, result = launch(written, expand(f"{surface(height='4', x='24')}; {store}")[0], threads=1)
    block, untouched = result.view("h")[0, :256].reshape(2, 8, 16)
    np.testing.assert_array_equal(block, np.pad(operand[:5, 24:32], ((0, 3), (0, 8))))
    assert all(np.isnan(untouched.view(kind)).all() for kind in "efd")
