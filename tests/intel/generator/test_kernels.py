"""The generated kernels: against Intel's tools, beside Intel's compiler, and with strategies that are not defaults."""

import functools
import re

import numpy as np
import pytest
import xe_few_rows
import xe_loops

import gemmforge
from gemmforge import registry, verify
from gemmforge.core import planner
from gemmforge.core.problem import ALIGNED, NOTHING, UNALIGNED, Facts, Problem, Shape
from gemmforge.core.strategy import Route, parse_wishes
from gemmforge.core.types import BF16, F16, F32, F64, I8, I32
from gemmforge_intel_xe.reader.zebin import read

ARCHS = ("xe-hpg", "xe-hpc", "xe2")
SMALL = "tile=64x64x32,waves=2x2"
ODD_D = Facts(16, 16, 2, ordinary=True)


def entry(arch, facts, wishes, problem):
    backend = registry.backend(arch)
    build = functools.partial(planner.build_entry, backend, problem, facts)
    return planner.first_built(backend, problem, facts, parse_wishes(wishes), build)


def instructions(text):
    """Without comments, and with each label as the number of the instruction that it stands before."""
    lines, labels = [], {}
    for line in (line.partition("//")[0].split() for line in text.splitlines()):
        if len(line) == 1 and line[0].endswith(":"):
            labels[line[0][:-1]] = len(lines)
        elif line and line != ["illegal"]:
            lines.append(line)
    return [[labels.get(word, word) for word in line] for line in lines]


def assert_intel_agrees(intel, module, arch):
    complaints, sections = intel.dump(module.binary, arch)
    assert not complaints
    kernels = read(module.binary)
    texts = re.split(rf"^(?=(?:{'|'.join(kernels)}):)", module.assembly, flags=re.M)[1:]
    for (name, kernel), text in zip(kernels.items(), texts, strict=True):
        assert instructions(sections[f".text.{name}.asm"].decode()) == instructions(text)
        assert intel.assemble(text, arch).ljust(len(kernel.code), b"\0") == kernel.code


@pytest.mark.parametrize("arch", ARCHS)
def test_ocloc_reads_the_default_zebin_back_to_our_text(intel, arch):
    module = gemmforge.generate(arch).built.module
    assert_intel_agrees(intel, module, arch)
    assert "Binary is VALID" in intel.run("ocloc", "validate", "-file", "given", given=module.binary)[0]


@pytest.mark.parametrize("arch", ARCHS)
def test_ocloc_reads_gathers_from_odd_rows_back_to_our_text(intel, arch):
    kernel = entry(arch, UNALIGNED, "tile=32x32x32,waves=2x2,edges=masks,routes=staged", Problem())
    assert_intel_agrees(intel, kernel.module, arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_iga_encodes_every_atom_as_we_do(intel, arch):
    for number, atom in enumerate(registry.target(arch).atoms):
        a, b, sums = atom.types
        d = (F16, BF16, F32)[number % 3] if sums == F32 else sums
        layout = "rcr" if a.bits < 8 else ("rcr", "rrr", "crr")[number % 3]
        problem, (m, n, k) = Problem(a, b, d, d, None, sums, layout), atom.shape
        wishes = (
            f"atom={atom.name},swap=no,tile={m}x{2 * n}x{k * atom.burst},waves=1x2,routes=registers,remainders=general"
        )
        wishes += ",edges=masks" * (number > 2) + ",warm=yes,lookahead=1/2" * (number < 2)
        module = entry(arch, (ALIGNED, UNALIGNED, NOTHING)[number // 2 % 3], wishes, problem).module
        assert intel.assemble(module.assembly, arch).replace(b"\0", b"") == b"".join(
            kernel.code.replace(b"\0", b"") for kernel in read(module.binary).values()
        )


@pytest.mark.parametrize("layout", ["rcr", "rrr"])
@pytest.mark.parametrize("arch", ARCHS[1:])
def test_main_loops_are_lean(arch, layout):
    strategy, loop = xe_loops.ours(arch, layout, aligned=True)
    assert (loop.dpas, loop.moves, loop.conflicts) == (32, 0, 0)
    assert strategy.routes == (Route.REGISTERS,) * 2
    assert loop.others <= 26


@pytest.mark.parametrize("feature", ["pointers", "groups", "stream"])
def test_windows_that_vary_by_tile_add_nothing_to_the_main_loop(feature):
    fields, wishes = xe_loops.FEATURES[feature]
    _, loop = xe_loops.built("xe2", Problem(**fields), ALIGNED, parse_wishes(wishes))
    assert (loop.dpas, loop.moves, loop.conflicts) == (32, 0, 0)
    assert loop.others <= 21


@pytest.mark.parametrize(("weights", "most"), [("bf16", 24), ("u4 as f16, 128", 400)])
def test_few_rows_take_teams_and_few_instructions(weights, most):
    teams, instructions, bound = xe_few_rows.counted("xe-hpc", weights, Shape(1, 8192, 8192))
    assert teams > 1 and round(instructions) <= most and bound > 1


@pytest.mark.parametrize("layout", ["rcr", "rrr"])
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("arch", ARCHS[1:])
def test_main_loops_beside_intels_compiler(intel, arch, aligned, layout):
    """Odd strides are read in place, as the peer reads them."""
    strategy, loop = xe_loops.ours(arch, layout, aligned, "auto" if aligned else "masks")
    peer = xe_loops.main_loop(xe_loops.peer(arch, layout, aligned, strategy).kernel)
    assert (loop.dpas, loop.conflicts) == (peer.dpas, 0)
    assert loop.others <= peer.others * (1 if aligned else 0.5)


@pytest.mark.parametrize(("operand", "sums"), [(BF16, F32), (I8, I32)])
def test_unrolled_gathers_share_their_addresses(operand, sums):
    problem = Problem(operand, operand, sums, accumulate=sums, layout="rcr")
    kernel = entry("xe2", UNALIGNED, "tile=32x32x64,waves=2x2,edges=masks,routes=staged", problem)
    (built,), (code,) = kernel.entries, read(kernel.module.binary).values()
    messages = [each.message for each in code.instructions.values() if each.message]
    assert built.strategy.unroll == 4
    assert len({each.offset for each in messages if (each.target, each.operation) == ("ugm", "load")}) > 4
    for k in (5 * 64 + 63, 6 * 64, 11 * 64 + 1):  # no trip of the unrolled loop, one, and two
        case = verify.Case(problem, Shape(35, 33, k)).fitted(built)
        verify.check(case, registry.device("emulator:xe2"), gemmforge.Kernel(kernel))


def test_xe_hpg_multiplies_with_dpasw_from_slm():
    strategy, loop = xe_loops.ours("xe-hpg", "rcr", aligned=True)
    assert strategy.routes == (Route.STAGED,) * 2
    assert (loop.opcodes["dpasw"], loop.moves, loop.conflicts) == (32, 0, 0)


@pytest.mark.parametrize(("wishes", "file"), [("tile=64x128x32,waves=4x4", 128), ("tile=256x256x32,waves=4x8", 256)])
def test_the_small_register_file_is_taken_where_it_fits(wishes, file):
    (resources,) = entry("xe2", ALIGNED, wishes, Problem()).module.resources.values()
    assert resources["grf_file"] == file >= resources["grfs"]


def test_what_does_not_fit_is_refused():
    with pytest.raises(gemmforge.Error, match="runs out of vector registers"):
        entry("xe2", ALIGNED, "tile=256x256x32,waves=4x4,routes=registers,edges=block2d", Problem())


@pytest.mark.parametrize(
    ("arch", "facts", "wishes", "layout", "sums"),
    [
        ("xe2", ALIGNED, f"{SMALL},lookahead=1/3,warm=yes,resident=1", "rrr", F32),
        ("xe-hpc", ALIGNED, "tile=32x16x16,waves=2x2,edges=masks,routes=registers,lookahead=2/4", "ccc", F32),
        (
            "xe-hpg",
            UNALIGNED,
            "tile=32x32x32,waves=2x4,edges=masks,lookahead=2/0,warm=yes,prefetch=3,stages=3",
            "crr",
            F32,
        ),
        ("xe-hpg", ALIGNED, "tile=32x32x32,waves=2x2,atom=dpas_bf16,routes=registers,remainders=halving", "rcr", F32),
        ("xe2", ODD_D, f"{SMALL},edges=auto/auto/interleave64", "rcr", F32),
        ("xe-hpg", UNALIGNED, "tile=16x16x32,waves=2x1,edges=masks/masks/interleave64", "rcc", F32),
        ("xe-hpc", UNALIGNED, "tile=96x96x16,waves=2x3,edges=masks,routes=staged,subtile=48x0", "rrr", F32),
        ("xe-hpc", ALIGNED, "tile=16x32x8,waves=1x2", "crc", F64),
        ("xe2", UNALIGNED, "tile=32x64x64,waves=2x2,edges=masks,routes=staged", "crr", I32),
    ],
)
def test_strategies(arch, facts, wishes, layout, sums):
    operand = {F32: BF16, F64: F64, I32: I8}[sums]
    d = BF16 if sums == F32 else sums
    kernel = entry(arch, facts, wishes, Problem(operand, operand, d, d, d, sums, layout))
    device, (built,) = registry.device(f"emulator:{arch}"), kernel.entries
    for shape in (Shape(70, 101, 133), Shape(1, 3, 5)):
        case = verify.Case(kernel.problem, shape, alpha=2.0, beta=-3.0).fitted(built)
        verify.check(case, device, gemmforge.Kernel(kernel))


def test_a_prefetch_asks_for_the_cache_that_the_strategy_names():
    def policies(wishes):
        text = entry("xe2", ALIGNED, f"{SMALL},{wishes}", Problem()).module.assembly
        prefetches = re.findall(r"send\.ugm \S+ +null +r\d+ +null:0 +\S+ +(\S+)", text)
        return {int(descriptor, 16) >> 16 & 15 for descriptor in prefetches}

    assert [policies(f"lookahead={each}") for each in ("0/0", "2/0", "0/2", "1/3")] == [set(), {8}, {4}, {4, 8}]
    assert policies("lookahead=0/0,warm=yes") == {4}


@pytest.mark.parametrize(("k", "blocks"), [(56, False), (64, True)])
def test_rows_too_close_for_a_2d_surface_take_another_edge_strategy(k, blocks):
    a, b = np.ones((200, k), np.float16), np.ones((128, k), np.float16).T
    assert (gemmforge.matmul(a, b, device="emulator:xe2") == k).all()
    (built,) = gemmforge.kernel_for(a, b, device="emulator:xe2").entries
    assert ("block2d" in built.strategy.edges[:2]) == blocks
