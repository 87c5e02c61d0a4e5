"""The body, the lowerings and the remainder driver, on the interpreter and a made-up chip."""

import itertools

import attrs
import numpy as np
import pytest

from gemmforge.core import ir, planner
from gemmforge.core.adapters import Interleave, Realign
from gemmforge.core.edges import EdgeStrategy
from gemmforge.core.expr import evaluate
from gemmforge.core.interpreter import interpret
from gemmforge.core.kernel import Backend, Function, Module
from gemmforge.core.launch import Launch
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import ALIGNED, Facts, Problem, Shape
from gemmforge.core.strategy import Mode, Strategy, parse_wishes
from gemmforge.core.target import Atom, Costs, Target
from gemmforge.core.types import BF16, F32
from gemmforge.errors import CheckFailed, Refusal

SQUARE = Layout.of(lane=[(4, ROW, 1)], register=[(4, COLUMN, 1)])
PLAIN = Atom("plain", (4, 4, 4), (BF16, BF16, F32), SQUARE, SQUARE, SQUARE, 1, "made up")
BACKGROUND = attrs.evolve(PLAIN, name="background", reads_shared=True, asynchronous=True)
TARGET = Target("toy", "toy", 3, 1 << 16, 64, (PLAIN, BACKGROUND), Costs(1e9, 1, 100, 10, 100), dies=2)
TARGET = attrs.evolve(TARGET, operations=frozenset(["reduce"]))
BASE = Strategy((16, 8, 16), (2, 1), "plain", group=2, edges=("garbage", "garbage", "garbage"))
ROLES = "lowering=roles,atom=background,routes=shared,stages=3,edges=zeros"


class Garbage(EdgeStrategy):
    name = "garbage"

    def refusal(self, access):
        return None


class Zeros(Garbage):
    name, zero_fills = "zeros", True


class Assembler:
    def assemble(self, functions):
        return Module("", b"", {}, (".s", ".o"))


def select(program):
    if program.strategy.tile[0] > 32:
        raise Refusal("out of registers")
    return Function(Launch(program.name, program.grid, 1, ()), None)


def backend(*strategies):
    edges = (Zeros(), Garbage(), Realign(), Interleave())
    return Backend(TARGET, lambda *_: strategies or [BASE], select, lambda function: function, edges, Assembler())


def run(wishes, shape, layout="rcr", pad=0, beta=0.5, mutate=lambda programs: programs):
    """Checks D exactly, and that nothing else changed, in a memory that is otherwise NaN."""
    problem = Problem(d=F32, c=F32, bias=BF16, layout=layout, shape=Shape(*shape))
    call = problem.shape._asdict() | {"alpha": 2.0, "beta": beta, "reads_c": int(beta != 0), "units": 3}
    memory, random, views, end = np.full(1 << 20, 0xFF, np.uint8), np.random.default_rng(0), {}, 256
    for name, axes in {"a": "mk", "b": "kn", "c": "mn", "d": "mn", "bias": "n"}.items():
        order, dtype = problem.dimensions(name) if name != "bias" else "n", problem.dtype(name)
        call[name], call[f"ld{name}"] = end + pad * dtype.size, call[order[-1]] + pad
        strides = [dtype.size * (1 if axis == order[-1] else call[f"ld{name}"]) for axis in axes]
        views[name] = np.ndarray([call[axis] for axis in axes], dtype.numpy, memory, call[name], strides)
        if name != "d" and (name != "c" or beta):
            views[name][:] = random.integers(-3, 4, views[name].shape)
        end += 1 << 16
    call["workspace"] = end
    a, b, c, bias = (views[name].astype(np.float64) for name in ("a", "b", "c", "bias"))
    before = memory.copy()
    strategy = attrs.evolve(BASE, **parse_wishes(wishes))
    entry, programs = planner.write(backend(), problem, Facts.of(problem, call), strategy)
    assert evaluate(entry.condition, call)
    interpret(mutate(programs), call, memory)
    if not np.array_equal(views["d"], 2 * a @ b + (beta * c if beta else 0) + bias):
        raise CheckFailed("wrong result")
    views["d"].view(np.int32)[:] = -1
    memory[end : end + evaluate(entry.workspace, call)] = 0xFF
    assert np.array_equal(memory, before)


@pytest.mark.parametrize("lowering", ["lowering=skewed", "lowering=roles", ROLES])
@pytest.mark.parametrize("modes", list(itertools.product(Mode, repeat=2)), ids="/".join)
def test_every_remainder_mode(lowering, modes):
    modes = (*modes, modes[0])
    for ragged in ((33, 13, 35), (41, 27, 9)):
        shape = [32 if mode == Mode.IGNORE else size for mode, size in zip(modes, ragged, strict=True)]
        run(f"{lowering},remainders={'/'.join(modes)}", shape, beta=0)


@pytest.mark.parametrize(
    "wishes",
    [
        "resident=0",
        "subtile=8x4,swap=yes",
        "edges=realign/realign/zeros",
        f"{ROLES},cluster=2x1,group=4",
        f"{ROLES},routes=direct/shared,stages=1",
        f"{ROLES},overlap=deferred,chunk=4,cluster=1x2",
        f"{ROLES},overlap=deferred,edges=interleave/zeros/zeros,cluster=1x2",
        f"{ROLES},overlap=turns,stages=3,edges=interleave/zeros/zeros,cluster=1x2",
        f"{ROLES},edges=interleave/realign/zeros",
        f"{ROLES},split=3,edges=interleave/zeros/zeros,cluster=1x2",
        "lowering=roles,split=0,tile=64x64x4",
        f"{ROLES},edges=interleave/zeros/interleave,cluster=2x1,overlap=deferred",
        f"{ROLES},edges=zeros/realign/interleave,remainders=halving",
    ],
)
@pytest.mark.parametrize("shape", [(1, 1, 2), (70, 37, 64), (17, 50, 16)])
def test_strategies(wishes, shape):
    run(wishes, shape, pad=1)


@pytest.mark.parametrize("layout", ["".join(each) for each in itertools.product("rc", repeat=3)])
@pytest.mark.parametrize("wishes", ["", f"{ROLES},edges=realign/realign/zeros"])
def test_layouts_and_empty_k(layout, wishes):
    run(wishes, (20, 10, 18), layout, pad=1)
    run(wishes, (20, 10, 0), layout, pad=1)


@pytest.mark.parametrize("routes", ["direct", "staged", "staged/direct", "registers/direct"])
@pytest.mark.parametrize(("prefetch", "stages"), [(0, 1), (1, 1), (1, 2), (2, 2), (2, 3), (3, 3)])
def test_the_skewed_pipeline_at_every_depth(routes, prefetch, stages):
    wishes = f"routes={routes},prefetch={prefetch},stages={stages}"
    for k in (0, 5, 16, 37, 80):
        run(wishes, (40, 9, k), pad=1)
    run(f"{wishes},subtile=8x4,resident=0,remainders=general", (17, 9, 37))


def test_the_skewed_pipeline_serves_an_asynchronous_atom():
    run(f"{ROLES},lowering=skewed,prefetch=2", (40, 9, 53))


def without(kind, block):
    def strip(op):
        nested = (name for name in ("body", "then", "otherwise", "producer", "consumer") if hasattr(op, name))
        return attrs.evolve(op, **{name: without(kind, getattr(op, name)) for name in nested})

    return tuple(strip(op) for op in block if not isinstance(op, kind))


@pytest.mark.parametrize(
    ("kind", "wishes"),
    [(ir.Mask, ""), (ir.Zero, ""), (ir.Clear, f"{ROLES},edges=interleave/zeros/zeros")]
    + [(kind, ROLES) for kind in (ir.Acquire, ir.Commit, ir.Wait, ir.Release, ir.Retire)],
)
def test_the_interpreter_notices_a_missing_operation(kind, wishes):
    with pytest.raises(CheckFailed):
        run(wishes, (40, 20, 70), pad=1, mutate=lambda ps: [attrs.evolve(p, body=without(kind, p.body)) for p in ps])


def test_the_planner_falls_back_to_a_smaller_strategy():
    large, problem = attrs.evolve(BASE, tile=(64, 64, 16)), Problem()
    both = backend(BASE, large)
    assert [each.strategy for each in planner.rank(both, problem, ALIGNED)] == [large, BASE]
    assert [entry.strategy for entry in planner.build_kernel(both, problem).entries] == [BASE] * 3
    with pytest.raises(Refusal, match="out of registers"):
        planner.build_kernel(both, problem, {"tile": (64, 64, 16)})


def test_the_last_entry_takes_what_the_others_leave():
    problem = Problem(shape=Shape(32, 32, 32))
    kernel = planner.build_kernel(backend(), problem, parse_wishes("remainders=ignore"))
    calls = [problem.dense_call() | change for change in ({}, {"a": 2}, {"m": 33}, {"ldb": 1 << 30}, {"k": 0})]
    taken = [next(entry.name for entry in kernel.entries if evaluate(entry.condition, call)) for call in calls]
    assert taken == ["aligned", "unaligned", "general", "general", "general"]


def test_a_split_leaves_results_too_large_for_its_sums_to_a_later_entry():
    kernel = planner.build_kernel(backend(), Problem(), parse_wishes("lowering=roles,split=0"))
    calls = [Problem(shape=Shape(m, 65536, 16)).dense_call() | {"units": 3} for m in (65535, 65536)]
    taken = [next(entry for entry in kernel.entries if evaluate(entry.condition, call)) for call in calls]
    assert [entry.name for entry in taken] == ["aligned", "general"]
    assert evaluate(taken[0].workspace, calls[0]) == 65535 * 65536 * 4


@pytest.mark.parametrize("wishes", ["stages=1", "prefetch=0,resident=0", "routes=staged,remainders=general"])
def test_the_route_through_registers_prefetches_ahead(wishes):
    def count(programs):
        ops = list(ir.walk(programs[0].body))
        loop = next(op for op in ops if isinstance(op, ir.Loop) and op.variable.detail == "step")
        values = {"step": 5}
        starts = [
            (op.nearest, evaluate(op.source.origin[1], values)) for op in loop.body if isinstance(op, ir.Prefetch)
        ]
        assert starts == [(True, 16 * 7)] * 2 + [(False, 16 * 9)] * 2
        assert [op.matrix.name for op in ops if isinstance(op, ir.Warm)] == ["a", "b"]
        return programs

    run(f"routes=registers,lookahead=2/4,warm=yes,{wishes}", (33, 13, 70), pad=1, mutate=count)


def test_an_edge_strategy_can_leave_calls_to_another_entry():
    class Roomy(Garbage):
        def requirement(self, matrix):
            return matrix.pitch >= 64

    problem, roomy = Problem(shape=Shape(64, 64, 64)), attrs.evolve(backend(), edges=(Roomy(),))
    entry, _ = planner.write(roomy, problem, ALIGNED, BASE)
    calls = [problem.dense_call() | change for change in ({}, {"k": 8, "lda": 56}, {"ldb": 65})]
    assert [evaluate(entry.condition, call) for call in calls] == [1, 0, 0]
