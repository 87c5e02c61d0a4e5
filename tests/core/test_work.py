"""Parts of K, walks, batches, groups, triangles and epilogues, on the interpreter and a made-up chip."""

import itertools

import attrs
import numpy as np
import pytest

from gemmforge import math, registry
from gemmforge.core import batching, ir, orders, planner
from gemmforge.core.adapters import Interleave, Realign, ShiftPointer
from gemmforge.core.edges import EdgeStrategy
from gemmforge.core.epilogue import Epilogue, Input, compose
from gemmforge.core.expr import evaluate, variable, wrap
from gemmforge.core.interpreter import interpret
from gemmforge.core.kernel import Backend
from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import ALIGNED, MAX_SIZE, Batching, Facts, Problem, Shape
from gemmforge.core.spelling import BASIC
from gemmforge.core.splitting import MAX_ITEMS
from gemmforge.core.strategy import Order, Strategy, parse_wishes
from gemmforge.core.target import Atom, Costs, Target
from gemmforge.core.types import BF16, F32, I32
from gemmforge.errors import Refusal

SQUARE = Layout.of(lane=[(4, ROW, 1)], register=[(4, COLUMN, 1)])
PLAIN = Atom("plain", (4, 4, 4), (BF16, BF16, F32), SQUARE, SQUARE, SQUARE, 100, "made up")
BACKGROUND = attrs.evolve(PLAIN, name="background", reads_shared=True, asynchronous=True)
ATOMS = (PLAIN, BACKGROUND, *(attrs.evolve(each, name=f"rough_{each.name}", promote=8) for each in (PLAIN, BACKGROUND)))
COSTS = Costs(1e9, 1, 100, 10, 100)
TARGET = Target("toy", "toy", 3, 1 << 16, 64, ATOMS, COSTS, dies=2, operations=BASIC | {"lanes", "stacks", "teams"})
BASE = Strategy((16, 8, 16), (2, 1), "plain", group=2, edges=("garbage",) * 3)
ROLES = "lowering=roles,atom=background,routes=shared,stages=3,edges=zeros"
LOWERINGS = ["prefetch=2", "routes=staged,remainders=general,resident=0", f"{ROLES},cluster=2x1"]


class Garbage(EdgeStrategy):
    name, pulls = "garbage", True

    def refusal(self, access):
        return None


class Zeros(Garbage):
    name, zero_fills, halves = "zeros", True, True


EDGES = (Zeros(), Garbage(), Realign(), Interleave(), ShiftPointer())
BACKEND = Backend(TARGET, lambda *_: [BASE], None, None, EDGES, None)


class Call(dict):
    """Its arrays lie in a memory that is otherwise NaN."""

    def __init__(self, problem, units=3, **numbers):
        super().__init__(problem.shape._asdict(), alpha=2.0, beta=0.5, reads_c=1, units=units, **numbers)
        self.problem, self.memory, self.end = problem, np.full(1 << 19, 0xFF, np.uint8), 256
        self.random = np.random.default_rng(0)

    def array(self, name, dtype, shape, values=None, transposed=False):
        stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        padded = np.ndarray((*stored[:-1], stored[-1] + 1), dtype.numpy, self.memory, self.end)
        self[name], self[f"ld{name}"], self.end = self.end, stored[-1] + 1, self.end + padded.nbytes // 256 * 256 + 512
        view = padded[..., :-1].swapaxes(-1, -2) if transposed else padded[..., :-1]
        view[...] = self.random.integers(-3, 4, shape) if values is None else values
        for distance, extent, stride in zip(self.problem.distances(name), shape, view.strides, strict=False):
            self[distance] = stride * (extent > 1)
        return view

    def matrix(self, name, *stack, **sizes):
        axes, problem = {"a": "mk", "b": "kn"}.get(name, "mn"), self.problem
        shape = (*stack, *((self | sizes)[axis] for axis in axes))
        return self.array(name, problem.dtype(name), shape, transposed=problem.dimensions(name) != axes)

    def check(self, wishes, d, expected, tolerance=0):
        """Also that nothing else changes. Returns the programs."""
        strategy = attrs.evolve(BASE, **parse_wishes(wishes))
        entry, programs = planner.write(BACKEND, self.problem, Facts.of(self.problem, self), strategy)
        self["workspace"], old, before = self.end, d.copy(), self.memory.copy()
        assert evaluate(entry.condition, self)
        interpret(programs, self, self.memory)
        np.testing.assert_allclose(d, expected, tolerance, tolerance)
        d[...], self.memory[self.end :][: evaluate(entry.workspace, self)] = old, 0xFF
        assert np.array_equal(self.memory, before)
        return programs


def problem(*shape, **fields):
    return Problem(d=F32, shape=Shape(*shape), **fields)


def wide(*arrays):
    return (each.astype(np.float64) for each in arrays)


def single(wishes, shape, units=3, **fields):
    call = Call(problem(*shape, c=F32, bias=BF16, **fields), units)
    d = call.matrix("d")
    a, b, c, bias = wide(*map(call.matrix, "abc"), call.array("bias", BF16, (shape[1],)))
    written = {"lower": np.tril, "upper": np.triu}.get(call.problem.triangle, np.asarray)(np.ones(d.shape))
    return call.check(wishes, d, np.where(written, 2 * a @ b + c / 2 + bias, d))


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("way", ["split=3", "split=0", "stream=yes,resident=1", "teams=2", "teams=4,split=2"])
def test_parts_of_k(lowering, way):
    for shape, units, layout in (((17, 9, 150), 12, "rcr"), ((33, 20, 85), 4, "crc"), ((3, 5, 0), 2, "rrr")):
        single(f"{lowering},{way}", shape, units, layout=layout)


@pytest.mark.parametrize("wishes", ["split=3,unroll=2", "split=2,remainders=known", "routes=registers,teams=2,split=2"])
def test_parts_of_k_in_the_skewed_pipeline(wishes):
    single(wishes, (17, 9, 230))


def test_atomic_updates_are_only_for_those_who_ask():
    programs = single("split=3,atomic=yes", (17, 9, 150), deterministic=False)
    assert [each.name.rpartition("_")[2] for each in programs] == ["sum", "unaligned"]
    with pytest.raises(Refusal, match="deterministic=False"):
        single("split=3,atomic=yes", (17, 9, 150))


@pytest.mark.parametrize("wishes", ["atom=rough_plain,prefetch=2", f"{ROLES},atom=rough_background,split=2"])
def test_sums_are_promoted(wishes):
    programs = single(wishes, (17, 9, 53))
    assert any(isinstance(op, ir.Compute) for op in ir.walk(programs[0].body))


def test_the_planner_splits_k_only_where_tiles_leave_the_chip_idle():
    def chosen(*shape, **fields):
        best = next(iter(planner.rank(BACKEND, problem(*shape, **fields), ALIGNED, units=8))).strategy
        return best.split, best.stream

    assert chosen(16, 8, 4096) in ((0, False), (1, True))
    assert chosen(48, 24, 4096) == (1, True)
    assert chosen(64, 16, 4096) == chosen(16, 8, 4096, batch_invariant=True) == (1, False)
    assert chosen(16, 8, 4096, batching=Batching(1), count=8) == (1, False)


def best(backend, wanted, wishes=""):
    """The entry for a dense call, its programs, and that call."""
    call = wanted.dense_call() | {"units": backend.target.units}
    facts = Facts.of(wanted, call)
    strategy = next(iter(planner.rank(backend, wanted, facts, parse_wishes(wishes)))).strategy
    return *planner.write(backend, wanted, facts, strategy), call


def test_k_is_split_when_its_rows_are_too_far_apart_to_be_ordinary():
    entry, programs, call = best(BACKEND, problem(1, 1, MAX_SIZE))
    assert evaluate(entry.condition, call) and evaluate(programs[0].grid, call) == TARGET.units


@pytest.mark.parametrize("arch", ["gfx1201", "xe-hpg", "sm90"])
def test_a_batch_of_tiny_matrices_needs_no_workspace(arch):
    entry, _, call = best(registry.backend(arch), Problem(shape=Shape(3, 3, 3), batching=Batching(1), count=10**7))
    assert evaluate(entry.workspace, call) == 0


def test_small_workgroups_share_a_unit_to_hide_their_waits():
    def seconds(resident):
        tiny = problem(8, 4, 4, batching=Batching(1, pointers=True), count=3000)
        return planner.rank(BACKEND, tiny, ALIGNED, {"resident": resident, "tile": (8, 4, 4)}).seconds.min()

    assert seconds(1) > 1.9 * seconds(2)


@pytest.mark.parametrize("wishes", ["split=1", "split=0", "split=2", "stream=yes"])
def test_too_many_tiles_fail_the_condition_and_no_promise(wishes):
    entry, _, call = best(BACKEND, problem(2, 2, 2, batching=Batching(1)), wishes)
    assert [evaluate(entry.condition, call | {"batch0": x}) for x in (MAX_ITEMS // 2, MAX_ITEMS + 1)] == [1, 0]


@pytest.mark.parametrize(("m", "k"), [(1 << 20, 7167), (1 << 21, 7168), (4, (1 << 20) - 8), (1 << 24, 8)])
def test_gathered_rows_have_an_entry_and_a_workspace_of_their_own_size(m, k):
    routed = problem(m, 8, k, batching=Batching(groups=True, gather=True), count=8)
    entry, _, call = best(BACKEND, routed, "split=1")
    assert evaluate(entry.condition, call) and evaluate(entry.workspace, call) < 1.1 * BF16.bytes(m * k)


@pytest.mark.parametrize("order", Order)
@pytest.mark.parametrize(("down", "across"), [(8, 8), (9, 11), (3, 20), (1, 1)])
def test_every_order_visits_each_tile_once(order, down, across):
    strategy, number = attrs.evolve(BASE, walk=order, group=4), variable("number", hi=down * across)
    place = orders.position(strategy, number, wrap(down), wrap(across), wrap(down * across))
    path = [tuple(evaluate(each, {"number": i}) for each in place) for i in range(down * across)]
    assert sorted(path) == list(itertools.product(range(down), range(across)))
    if (down, across) == (8, 8):
        jumps = sum(abs(y - v) + abs(x - u) > 1 for (y, x), (v, u) in itertools.pairwise(path))
        assert jumps == {Order.LINEAR: 7, Order.GROUPED: 15, Order.SERPENTINE: 14, Order.HILBERT: 1}[order]


@pytest.mark.parametrize("side", ["lower", "upper"])
@pytest.mark.parametrize("wishes", [*LOWERINGS, "split=2", "stream=yes"])
def test_triangles(side, wishes):
    for shape in ((50, 50, 20), (17, 40, 5), (70, 9, 16)):
        single(wishes, shape, triangle=side)


@pytest.mark.parametrize("spans", [(16, 16), (8, 32), (48, 32), (40, 24)])
def test_a_folded_triangle_has_each_block_once_and_no_spare_column(spans):
    for m, n in ((480, 480), (481, 481), (100, 300), (300, 100)):
        counts = (-(-m // spans[0]), -(-n // spans[1]))
        triangle = orders.Triangle("lower", tuple(map(wrap, counts)), spans)
        items = {x: triangle.unfold(*map(wrap, x)) for x in itertools.product(*(range(x.lo) for x in triangle.counts))}
        met = [(row, column) for row, column in np.ndindex(counts) if column * spans[1] < (row + 1) * spans[0]]
        assert sorted((row.lo, column.lo) for (row, column), exists in items.values() if exists) == met
        assert m != n or m % spans[0] or any(items[pair, place][1] for pair, place in items if place == max(items)[1])


@pytest.mark.parametrize("side", ["lower", "upper"])
def test_a_triangle_skips_the_other_half(side):
    call = problem(1024, 1024, 16, triangle=side)
    _, (program,) = planner.write(BACKEND, call, ALIGNED, attrs.evolve(BASE, resident=0))
    assert 0.5 < evaluate(program.grid, call.dense_call()) / (64 * 128) < 0.52


@pytest.mark.parametrize(
    "wishes",
    [
        *LOWERINGS,
        "split=2,edges=realign/realign/zeros",
        "stream=yes,edges=zeros/shift-pointer/zeros",
        f"{ROLES},overlap=deferred,edges=interleave/zeros/zeros",
    ],
)
def test_batches_broadcast(wishes):
    call = Call(problem(17, 5, 37, c=F32, layout="rrr", batching=Batching(3)), 5, batch0=2, batch1=3, batch2=2)
    d = call.matrix("d", 2, 3, 2)
    a, b, c = wide(call.matrix("a", 2, 1, 2), call.matrix("b", 1, 3, 2), call.matrix("c", 1, 1, 1))
    call.check(wishes, d, 2 * a @ b + c / 2)


@pytest.mark.parametrize("wishes", [*LOWERINGS, "split=2,edges=realign/realign/zeros", f"{ROLES},overlap=deferred"])
def test_arrays_of_pointers(wishes):
    call = Call(problem(17, 5, 37, c=F32, batching=Batching(1, pointers=True)), batch0=3)
    stacks = {name: call.matrix(name, 3) for name in "abcd"}
    for name, order in zip("abcd", ([2, 0, 1], [1, 1, 0], [0, 1, 2], [0, 1, 2]), strict=True):
        table = call[name] + stacks[name].strides[0] * np.array(order, np.int64)
        call.array("table", I32, (6,), table.view(np.int32))
        call[name] = call["table"]
    a, b, c = wide(stacks["a"][[2, 0, 1]], stacks["b"][[1, 1, 0]], stacks["c"])
    call.check(wishes, stacks["d"], 2 * a @ b + c / 2)


@pytest.mark.parametrize("wishes", [*LOWERINGS, "split=2,edges=realign/realign/zeros", "walk=hilbert"])
@pytest.mark.parametrize("routed", [False, True])
def test_groups(wishes, routed, units=3, k=37):
    """Some are empty; one end is before the last, and rows are left over."""
    ends, m = [0, 3, 3, 40, 20, 41, 41, 41, 58, 58], 61
    routing = Batching(groups=True, gather=routed, scatter=routed, row_scale=F32 if routed else None)
    call = Call(problem(m, 11, k, c=F32, bias=BF16, batching=routing), units, groups=len(ends), a_rows=9, d_rows=70)
    call.array("offsets", I32, (len(ends),), ends)
    d, c = (call.matrix(name, m=70 if routed else m) for name in "dc")
    a, b = wide(call.matrix("a", m=9 if routed else m), call.matrix("b", len(ends)))
    bias, expected = call.array("bias", BF16, (len(ends), 11)).astype(float), d.copy()
    gather = call.array("gather", I32, (m,), call.random.integers(-1, 10, m) if routed else range(m))
    scatter = call.array("scatter", I32, (m,), call.random.permutation(74)[:m] - 2 if routed else range(m))
    scales = call.array("row_scale", F32, (m,), None if routed else 1)
    for row, group in enumerate(np.searchsorted(np.maximum.accumulate(ends), range(58), side="right")):
        if 0 <= scatter[row] < len(d):
            product = a[gather[row]] @ b[group] if 0 <= gather[row] < len(a) else 0
            expected[scatter[row]] = (2 * product + c[scatter[row]] / 2 + bias[group]) * scales[row]
    call.check(wishes, d, expected)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_groups_are_streamed(lowering):
    for routed, units in ((False, 4), (True, 7), (False, 9), (False, 30)):
        test_groups(f"{lowering},stream=yes,resident=1", routed, units, k=150)


@pytest.mark.parametrize("ends", [[0, 0], [16, 16], [1, 18]])
def test_a_stream_is_shared_out_by_the_rows_that_the_groups_have(ends):
    """With the last, the list of bands is full. C is D, so a tile that is finished twice shows."""
    call = Call(problem(18, 16, 256, c=F32, batching=Batching(groups=True)), 4, groups=2)
    call.array("offsets", I32, (2,), ends)
    d, (a, b) = call.matrix("d"), wide(call.matrix("a"), call.matrix("b", 2))
    call |= {"c": call["d"], "ldc": call["ldd"]}
    expected = d.copy()
    for group, rows in enumerate((slice(ends[0]), slice(*ends))):
        expected[rows] = 2 * a[rows] @ b[group] + d[rows] / 2
    call.check("stream=yes,prefetch=2", d, expected)


@pytest.mark.parametrize("wishes", ["group=3", "group=16", "group=40,prefetch=2", f"{ROLES},cluster=2x1,group=14"])
def test_a_walk_down_each_group_meets_every_tile_once(wishes):
    """C is D, so a second visit would show."""
    ends = np.cumsum([16 * 7 - 3, 0, 1, 16 * 18 + 1, 16 * 5])
    call = Call(problem(int(ends[-1]), 19, 4, c=F32, batching=Batching(groups=True)), groups=len(ends))
    call.array("offsets", I32, ends.shape, ends)
    (a, b), d = wide(call.matrix("a"), call.matrix("b", len(ends))), call.matrix("d")
    call |= {"c": call["d"], "ldc": call["ldd"]}
    products = [rows @ each for rows, each in zip(np.split(a, ends[:-1]), b, strict=True)]
    call.check(wishes, d, 2 * np.concatenate(products) + d / 2)


def test_a_quotient_by_a_small_number_that_only_the_device_knows():
    value, divisor = variable("value", hi=MAX_ITEMS), variable("divisor", lo=1, hi=16)
    for by, near in itertools.product(range(1, 17), (17, 1 << 20, MAX_ITEMS)):
        for each in range(near - 17, near + 1):
            assert evaluate(batching._quotient(value, divisor), {"value": each, "divisor": by}) == each // by


@pytest.mark.parametrize("groups", [32, 33, 256, 700, 3000])
def test_the_list_of_bands(groups):
    """Ends fall back, and pass m. However many groups there are, a lane reads few of them."""
    call, m = Call(problem(9000, 1, 1, batching=Batching(groups=True)), groups=groups), 9000
    ends = np.sort(call.random.integers(-9, m + 99, groups)) - call.random.choice([0, 0, 0, 500], groups)
    call.array("offsets", I32, (groups,), ends)
    entry, programs = planner.write_passes(TARGET, call.problem, lambda state: batching.Bands(state, 16, 2))
    call["workspace"] = call.end
    interpret(programs, call, call.memory)
    table = call.memory[call.end :][: evaluate(entry.workspace, call)].view(np.int32).reshape(-1, 4)
    spans = itertools.pairwise(np.maximum.accumulate([0, *ends]).clip(0, m))
    bands = [
        [2 * group + (row - start) // 16 % 2, row, end]
        for group, (start, end) in enumerate(spans)
        for row in range(start, end, 16)
    ]
    assert table[: len(bands), :3].tolist() == bands and table[0, 3] == len(bands)
    assert (table[len(bands) :, 1] >= table[len(bands) :, 2]).all()
    assert max(evaluate(op.stop, call) for op in ir.walk(programs[0].body) if isinstance(op, ir.Loop)) <= 32


def mixture(value, scalar, column, row, full):
    return math.where(value > column, math.tanh(value / 8) * scalar, math.gelu(value / 16 - row)) + abs(full)


@pytest.mark.parametrize("wishes", ["", "split=2", f"{ROLES},overlap=deferred", f"{ROLES},overlap=turns,chunk=4"])
@pytest.mark.parametrize("layout", ["rcr", "rcc"])
def test_an_epilogue_with_inputs(wishes, layout):
    inputs = [Input(F32, ""), Input(BF16, "m"), Input(I32, "n"), Input(F32, "mn")]
    call = Call(problem(70, 19, 64, layout=layout, epilogue=Epilogue.record(mixture, F32, inputs)))
    x = [call.array(f"x{i}", inputs[i].dtype, (size,)) for i, size in enumerate((1, 70, 19))]
    x = [x[0], x[1][:, None], x[2], call.array("x3", F32, (70, 19), transposed=layout[2] == "c")]
    a, b = wide(*map(call.matrix, "ab"))
    call.check(wishes, call.matrix("d"), mixture(2 * a @ b, *wide(*x)), 2e-6)


@pytest.mark.parametrize(
    ("wishes", "launches"),
    [
        ("edges=zeros,prefetch=2", 1),
        ("edges=zeros,routes=staged", 1),
        ("edges=zeros,routes=registers,subtile=0x4", 1),
        (f"{ROLES},overlap=turns", 1),
        (f"{ROLES},overlap=deferred", 1),
        ("edges=zeros/realign/zeros", 2),
        ("", 2),
        (f"{ROLES},split=2,cluster=1x2", 2),
        ("edges=zeros,stream=yes", 2),
        ("stream=yes", 2),
        (f"{ROLES},stream=yes,cluster=2x1", 2),
    ],
)
def test_gated_pairs(wishes, launches):
    function = compose("silu", gated=True)
    call = Call(problem(35, 13, 70, bias=BF16, epilogue=Epilogue.record(function, F32, gated=True)), 5, bias_spacing=2)
    a, b, bias = wide(call.matrix("a"), call.matrix("b", 2), call.array("bias", BF16, (26,)))
    call["bias_gap"] = 2
    expected = function(2 * a @ b[0] + bias[::2], 2 * a @ b[1] + bias[1::2])
    assert len(call.check(wishes, call.matrix("d"), expected, 1e-5)) == launches
