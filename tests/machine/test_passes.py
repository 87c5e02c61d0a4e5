"""The machine passes, on a toy instruction set."""

import random

import attrs
import pytest

from gemmforge.errors import Refusal
from gemmforge.machine.allocate import Budget, allocate
from gemmforge.machine.coalesce import coalesce
from gemmforge.machine.hazards import pad_hazards
from gemmforge.machine.liveness import remove_dead_code
from gemmforge.machine.program import MARKER, Block, Counter, File, Instruction, Pipe, Program
from gemmforge.machine.schedule import schedule
from gemmforge.machine.waits import insert_waits

V, A = File("v", 16, 0), File("a", 8, 100)
COUNTER = Counter("count", 15)
ALU = Pipe("alu")
LOAD = Pipe("load", latency=32, interval=4, queued=True, counter=COUNTER)
SCALAR_LOAD = Pipe("scalar load", counter=COUNTER, in_order=False)
MATRIX = Pipe("matrix", interval=16, matrix=True)


def op(name, results=(), sources=(), pipe=ALU, **more):
    reads, writes = ([unit for register in group for unit in register.units] for group in (sources, results))
    return Instruction(name, pipe, [*results, *sources], reads, writes, effect=not results, **more)


def add_block(program, *instructions, loops=False):
    block = Block(f"b{len(program.blocks)}", instructions=list(instructions))
    if loops:
        block.branch, block.target = op("branch"), block
    program.blocks.append(block)
    return block


def names(block):
    return [instruction.name for instruction in block.instructions]


def wait(counts):
    return op(f"wait {counts[COUNTER]}")


def observe(program):
    """What the instructions without results see, the loop running twice. A value is the hash of its history."""
    values, seen = {}, []
    for block in program.blocks:
        for instruction in block.instructions * (2 if block.target else 1):
            inputs = [values[unit] for unit in instruction.reads]
            for position, unit in enumerate(instruction.writes):
                values[unit] = inputs[0] if instruction.name == "copy" else hash((instruction.name, position, *inputs))
            if instruction.effect:
                seen.append((instruction.name, inputs))
    return sorted(seen)


@pytest.mark.parametrize("seed", range(60))
def test_the_passes_keep_what_a_random_program_computes(seed):
    choose, program, file = random.Random(seed), Program(), File("v", 64, 0)
    known = [program.register((file,))]
    add_block(program, op("start", known))
    for loops in (False, True, False):
        block = add_block(program, loops=loops)
        for i in range(30):
            size = choose.choice((1, 1, 1, 2, 4))
            sources = choose.choices(known[-8:], k=2)
            result = choose.choice(known) if choose.random() < 0.3 else program.register((file,), size, size)
            if result.size == sources[0].size == 1 and choose.random() < 0.5:
                block.instructions.append(op("copy", [result], sources[:1]))
            else:
                block.instructions.append(
                    op(f"{block.label}.{i}", [result], sources, choose.choice((ALU, LOAD, MATRIX)))
                )
            known.append(result)
        block.instructions.append(op(block.label, sources=known[-4:]))
    expected = observe(program)
    remove_dead_code(program)
    coalesce(program, lambda instruction: instruction.name == "copy")
    schedule(program, file, 40)
    allocate(program)
    assert observe(program) == expected
    assert all(register.index % register.alignment == 0 for register in known)


def test_tuples_overflow_into_the_second_file_and_then_are_refused():
    def attempt(count):
        program = Program()
        tuples = [program.register((A, V), 4, 4) for _ in range(count)]
        add_block(program, op("make", tuples), op("use", sources=tuples))
        return allocate(program, [Budget((V, A), 20, 4)])

    assert attempt(5) == {A: 8, V: 12}
    with pytest.raises(Refusal, match="runs out of a or v registers"):
        attempt(6)


@pytest.mark.parametrize(("limit", "expected"), [(16, "LMLLLMMM"), (2, "LMLMLMLM"), (0, "LMLMLMLM")])
def test_loads_move_into_shadows_as_far_as_the_registers_allow(limit, expected):
    program = Program()
    block, total = add_block(program), program.register((A,))
    for _ in range(4):
        fragment = program.register((V,), 2)
        block.instructions += [op("L", [fragment], pipe=LOAD), op("M", [total], [total, fragment], MATRIX)]
    schedule(program, V, limit)
    assert "".join(names(block)) == expected


def test_a_wait_counts_the_younger_operations():
    program = Program()
    x, y, z = (program.register((V,)) for _ in range(3))
    block = add_block(program, *(op("load", [each], pipe=LOAD) for each in (x, y, z)))
    block.instructions += [op("y", sources=[y]), op("x", sources=[x]), op("z", [z])]
    insert_waits(program, wait)
    assert names(block)[3:] == ["wait 1", "y", "x", "wait 0", "z"]


def test_nothing_but_zero_proves_anything_beside_an_unordered_operation():
    program = Program()
    x, y = program.register((V,)), program.register((V,))
    block = add_block(program, op("load", [x], pipe=LOAD), op("load", [y], pipe=SCALAR_LOAD), op("x", sources=[x]))
    insert_waits(program, wait)
    assert names(block)[2] == "wait 0"


def test_groups_are_followed_round_a_loop():
    program = Program()
    copy, commit = op("copy", pipe=LOAD, joins="ring"), op("commit", pipe=MARKER, commits="ring")
    add_block(program, copy, copy, commit, copy, copy, commit)
    loop = add_block(program, copy, op("barrier", awaits=[("ring", 2)]), copy, commit, loops=True)
    insert_waits(program, wait)
    assert names(loop) == ["copy", "wait 3", "barrier", "copy", "commit"]


def test_a_hazard_is_padded_across_a_back_edge():
    class Rules:
        window = 5

        def after_write(self, first, second, unit):
            return 5 * (first.name == "slow" and unit in second.reads)

        def after_read(self, first, second, unit):
            return 0

    program = Program()
    x = program.register((V,))
    add_block(program, op("fast", [x]))
    loop = add_block(program, op("use", sources=[x]), op("slow", [x]), op("other"), loops=True)
    pad_hazards(program, Rules(), lambda count: [op(f"nop {count}")])
    assert names(loop) == ["nop 3", "use", "slow", "other"]


def test_suits_keeps_registers_out_of_each_others_bank():
    program = Program()
    first, second = program.register((V,), 2), program.register((V,))
    add_block(program, op("make", [first]), op("make", [second]), op("use", [], [first, second]))
    allocate(program, suits=lambda register, index: register is first or index % 2 != first.index % 2)
    assert (first.index, second.index) == (0, 3)


def shadowed(pipe, count, multiplies, *others):
    """The schedule of independent instructions, whose results the next trip needs, among multiplies of 16 cycles."""
    program = Program()
    block, total = add_block(program), program.register((A,))
    block.instructions += [op("L", [program.register((V,))], pipe=pipe) for _ in range(count)]
    matrix = Pipe("matrix", interval=16, matrix=True)
    block.instructions += [op("M", [total], [total], matrix) for _ in range(multiplies)]
    block.instructions += others
    schedule(program, V, 64)
    return "".join(names(block))


def test_spread_loads_are_spaced_over_the_block_and_end_early_beside_a_lazy_barrier():
    pipe = Pipe("load", latency=128, interval=16, queued=True, counter=LOAD.counter)
    assert shadowed(pipe, 4, 20) == "MLM" * 4 + "M" * 12
    spread, barrier = attrs.evolve(pipe, spread=True), op("B", pipe=Pipe("barrier", lazy=True))
    assert shadowed(spread, 4, 20) == "MLMMMM" * 4
    assert shadowed(spread, 4, 20, barrier).replace("B", "") == "MLMMM" * 4 + "M" * 4


def test_a_lead_leaves_less_of_each_shadow():
    assert shadowed(Pipe("vector"), 6, 4) == "MLLLMLLLMM"
    assert shadowed(Pipe("vector", lead=8), 6, 4) == "MLLMLLMLLM"
