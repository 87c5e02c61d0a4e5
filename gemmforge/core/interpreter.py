"""Runs the tile IR on numpy arrays, to test the core apart from any chip.

It is adversarial: copies land at their Wait, asynchronous multiplies at their Retire, and whatever is undefined is NaN.
"""

from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from gemmforge.core import ir, lanes
from gemmforge.core.arrays import compute
from gemmforge.core.expr import Expr, evaluate, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.lane_interpreter import Lanes
from gemmforge.core.layout import Layout
from gemmforge.core.problem import VECTOR
from gemmforge.core.tiling import accumulator_layout
from gemmforge.core.types import DType
from gemmforge.errors import CheckFailed


def interpret(programs: Sequence[ir.Program], call: Mapping[str, Any], memory: np.ndarray) -> None:
    """Runs each program's whole grid. The call's addresses are indices into `memory`, an array of bytes."""
    with np.errstate(invalid="ignore", over="ignore"):
        for program in programs:
            own = {**call, **{name: evaluate(value, call) for name, value in program.bindings.items()}}
            for workgroup in reversed(range(evaluate(program.grid, own))):
                ring = [_Slot() for _ in range(program.strategy.stages)]
                _run_together([_Waves(program, {**own, "workgroup": workgroup}, memory, ring).run(program.body)])


def _run_together(roles: list[Iterator[bool]]) -> None:
    """Each role yields False while it waits, and True when it has got further."""
    while roles:
        steps = [(role, next(role, None)) for role in roles]
        if all(progress is False for _, progress in steps):
            raise CheckFailed("deadlock: every wave waits for a slot of the ring")
        roles = [role for role, progress in steps if progress is not None]


class _Slot:
    """Goes round free → acquired → committed → landed → free."""

    def __init__(self) -> None:
        self.state = "free"
        self.tiles: dict[str, np.ndarray] = {}

    def move(self, before: str, after: str) -> Iterator[bool]:
        while self.state != before:
            yield False
        self.state = after
        yield True


class _Waves:
    """The waves of one role, acting as one."""

    def __init__(self, program: ir.Program, values: Mapping[str, Any], memory: np.ndarray, ring: list[_Slot]) -> None:
        self.program, self.memory, self.ring = program, memory, ring
        self.values: ChainMap[str, Any] = ChainMap({"team": 0}, dict(values))
        strategy = program.strategy
        threads = program.threads or program.atom.lanes * strategy.waves[0] * strategy.waves[1] * strategy.teams
        self.lanes = Lanes(self.values, memory, threads, program.scratch)
        self.undefined = complex(np.nan) if program.problem.accumulate.complex else np.nan
        self.fragments: dict[tuple[ir.Fragment, int], np.ndarray] = {}  # each team has its own
        self.multiplies: deque[Callable[[], None]] = deque()

    def number(self, value: Expr) -> int:
        return int(evaluate(value, self.values))

    def run(self, block: ir.Block) -> Iterator[bool]:
        for op in block:
            match op:
                case ir.Loop():
                    for value in range(*map(self.number, (op.start, op.stop, op.step))):
                        self.values[op.variable.detail] = value
                        yield from self.run(op.body)
                case ir.If():
                    yield from self.run(op.then if self.number(op.condition) else op.otherwise)
                case ir.Roles():
                    _run_together(list(self.roles(op)))
                case ir.Handover():
                    yield from self.values["baton"].move("free", f"for {1 - self.number(ir.TURN)}")
                case ir.Takeover():
                    yield from self.values["baton"].move(f"for {self.number(ir.TURN)}", "free")
                case ir.Acquire():
                    yield from self.slot(op.slot).move("free", "acquired")
                    tiles = {each.name: np.full(each.shape, self.undefined) for each in self.program.operands}
                    self.slot(op.slot).tiles = tiles
                case ir.Commit():
                    yield from self.slot(op.slot).move("acquired", "committed")
                case ir.Wait():
                    yield from self.slot(op.slot).move("committed", "landed")
                case ir.Release():
                    yield from self.slot(op.slot).move("landed", "free")
                case lanes.Elements():
                    yield from self.hand_over(op)
                case ir.Copy() | ir.Write() | ir.Read() | ir.Mask() | ir.Zero() | ir.Mma() | ir.Shift() | ir.Compute():
                    for team in reversed(range(self.program.strategy.teams)):
                        self.values["team"] = team
                        self.execute(op)
                case _:
                    self.execute(op)

    def roles(self, op: ir.Roles) -> Iterator[Iterator[bool]]:
        shared = {**self.values, "baton": _Slot()}
        yield _Waves(self.program, shared, self.memory, self.ring).run(op.producer)
        for turn in reversed(range(self.program.strategy.turns)):
            yield _Waves(self.program, {**shared, "turn": turn}, self.memory, self.ring).run(op.consumer)

    def hand_over(self, op: lanes.Elements) -> Iterator[bool]:
        """Only the first team runs a branch on the team, so then the others' lanes do nothing."""
        spread, teams = accumulator_layout(self.program.atom, self.program.strategy), self.program.strategy.teams
        layout = Layout.of(thread=spread.digits("lane") + spread.digits("wave"), register=spread.digits("register"))
        own, threads = op.fragment.dtype, layout.size("thread")
        dtype = own if own.complex else lanes.number_type(own)
        names = [Formula("lane", (), f"sum{each}", dtype) for each in range(layout.size("register"))]
        places = [layout.coordinates(thread=np.arange(threads), register=each) for each in range(len(names))]
        block = op.write(layout, names)
        merging = any(isinstance(each, lanes.Meet) for each in block)
        arrays = [self.fragments[op.fragment, team if merging else 0] for team in range(teams)]
        for name, place in zip(names, places, strict=True):
            self.lanes.held[name] = _rounded(np.concatenate([array[place] for array in arrays]), dtype)
        self.values["team"] = np.arange(threads * teams) // threads if merging else 0
        yield from self.run(block)
        self.values["team"] = 0
        for name, place in zip(names, places, strict=True):
            arrays[0][place] = self.lanes.held[name][:threads]

    def execute(self, op: ir.Op) -> None:
        match op:
            case ir.Note() | ir.Warm():
                pass
            case ir.Prefetch():
                self.elements(op.source, op.source.matrix)
            case ir.Assign():
                self.values[op.variable.detail] = self.number(op.value)
            case ir.Copy():
                outside = 0.0 if op.operand.edge.zero_fills else np.nan
                self.place(op.destination, "acquired")()[:] = self.values_of(op.source, outside)
            case ir.Write():
                self.place(op.destination, "acquired")()[:] = self.place(op.source)()
            case ir.Read():
                self.place(op.destination)()[:] = self.place(op.source)()
            case ir.Clear():
                for view in op.views:
                    self.place(view)()[:, : self.number(op.columns)] = 0
            case ir.Mask():
                self.place(op.fragment)()[:, max(self.number(op.valid), 0) :] = 0
            case ir.Zero():
                self.place(op.fragment)()[:] = 0
            case ir.Mma():
                self.multiply(op)
            case ir.Retire():
                while len(self.multiplies) > op.pending:
                    self.multiplies.popleft()()
            case ir.Shift():
                vector = self.place(op.accumulator)().swapaxes(0, op.axis)[self.number(op.start) :][: op.width]
                vector[:] = np.concatenate([vector, np.full_like(vector, np.nan)])[self.number(op.by) :][: op.width]
            case ir.Compute():
                result = self.apply(op.formula, self.place(op.source)(), op.window, (0, 0))
                self.place(op.destination)()[:] = _rounded(result, op.destination.dtype)
            case ir.Store():
                source = _part(self.place(op.source)(), op.origin, op.window.shape)
                result = self.apply(op.formula, source, op.window, op.origin)
                coded = op.window.matrix.dtype.bits == 8
                self.scatter(op.window, result.astype(np.uint8).view(op.window.matrix.dtype.numpy) if coded else result)
            case ir.Reduce():
                self.reduce(op)
            case ir.Transfer():
                self.scatter(op.destination, self.gather(op.source, op.source.matrix, np.nan))
            case _:
                self.lanes.execute(op)

    def slot(self, slot: ir.Slot) -> _Slot:
        return self.ring[self.number(slot.index)]

    def place(self, where: ir.Fragment | ir.View, state: str = "landed") -> Callable[[], np.ndarray]:
        """Fixes which data is meant now, and returns a function that reaches it, checking its slot's state then."""
        if isinstance(where, ir.Fragment):
            array = self.fragments.setdefault((where, self.values["team"]), np.full(where.shape, self.undefined))
            return lambda: array
        slot, origin = self.slot(where.slot), (where.origin[0], where.origin[1] + self.number(where.skip))

        def reach() -> np.ndarray:
            if slot.state != state:
                raise CheckFailed(f"{where.operand.name} is used in a slot that is {slot.state}, not {state}")
            return _part(slot.tiles[where.operand.name], origin, where.shape)

        return reach

    def multiply(self, op: ir.Mma) -> None:
        a, b, accumulate = self.place(op.a), self.place(op.b), self.number(op.accumulate)
        sums = _part(self.place(op.accumulator)(), op.origin, (op.a.shape[0], op.b.shape[0]))
        wanted = len(sums) if op.wanted is None else self.number(op.wanted) - op.origin[0]
        conjugate = self.program.problem.conjugate

        def finish() -> None:
            left, right = (x.conj() if name in conjugate else x for name, x in (("a", a()), ("b", b())))
            sums[:] = left @ right.T + (sums if accumulate else 0)
            sums[max(wanted, 0) :] = self.undefined

        if self.program.atom.asynchronous:
            self.multiplies.append(finish)
        else:
            finish()

    def reduce(self, op: ir.Reduce) -> None:
        matrix, width = op.partials, op.partials.dtype.elements(VECTOR)
        start, size = self.number(op.start), self.number(op.size)
        for vector in range(start, min(start + op.vectors, size // VECTOR)):
            order = 1 if matrix.contiguous else -1
            origin, shape = divmod(vector * width, self.number(matrix.pitch))[::order], (1, width)[::order]
            window = ir.Window(op.result, (wrap(0), wrap(0)), (0, 0), matrix.extents)
            window = window.part((origin[0], origin[1]), (shape[0], shape[1]))
            parts = (attrs.evolve(matrix, address=matrix.address + size * i) for i in range(self.number(op.count)))
            sums = np.sum([self.gather(window, each, 0) for each in parts], 0)
            self.scatter(window, self.apply(op.formula, sums, window, (0, 0)))

    def apply(self, formula: Formula, source: np.ndarray, window: ir.Window, origin: tuple[int, int]) -> np.ndarray:
        def leaf(node: Formula) -> Any:
            match node.op:
                case "accumulator":
                    return source
                case "element":
                    fragment, rows, columns = node.detail
                    return _part(self.place(fragment)(), (origin[0] + rows, origin[1] + columns), window.shape)
                case "load":
                    return self.gather(window, node.detail, np.nan)
                case "position":
                    steps = np.indices(window.shape)[node.detail] * window.step[node.detail]
                    return self.number(window.origin[node.detail]) + steps
            return np.ravel(self.lanes.leaf(node))[0]

        return np.broadcast_to(compute(formula, leaf), window.shape)

    def elements(self, window: ir.Window, matrix: ir.Matrix) -> tuple[np.ndarray, ...]:
        """The bytes and first bits of the window's elements, which are in the matrix, and which precede their row."""
        positions = []
        for axis, valid in enumerate(window.valid):
            position = self.number(window.origin[axis]) + np.arange(window.shape[axis]) * window.step[axis]
            before_end = position < self.number(matrix.extents[axis])
            claimed = np.arange(window.shape[axis]) < (window.shape[axis] if valid is None else self.number(valid))
            if (claimed != before_end).any():
                raise CheckFailed(f"a window of {matrix.name} is wrong about where axis {axis} ends")
            if matrix.pull and axis == matrix.contiguous:  # whole vectors are loaded, unless they stay where they are
                starts = np.arange(window.shape[axis]) // matrix.pull.width * matrix.pull.width
                back = np.array([self.number(window.pulled(int(start))) for start in starts])
                position, before_end = position - back, np.where(back, before_end[starts], before_end)
            positions.append(np.where(before_end, position, np.iinfo(np.int32).max))
        grid = np.broadcast_arrays(*np.ix_(*positions))
        inside = (np.minimum(*grid) >= 0) & (np.maximum(*grid) < np.iinfo(np.int32).max)
        blocks = [each // side if side else 0 * each for each, side in zip(grid, matrix.block, strict=True)]
        outer, inner = blocks[:: 1 if matrix.contiguous else -1]
        pitch, spacing = self.number(matrix.pitch), self.number(matrix.spacing)
        first = self.number(matrix.address) + matrix.dtype.bytes((outer * pitch + inner * spacing)[inside])
        shifts = inner[inside] % matrix.dtype.packing * matrix.dtype.bits
        return (
            first[:, None] + np.arange(matrix.dtype.size),
            shifts.astype(np.uint8)[:, None],
            inside,
            grid[matrix.contiguous] < 0,
        )

    def gather(self, window: ir.Window, matrix: ir.Matrix, outside: float) -> np.ndarray:
        indices, shifts, inside, early = self.elements(window, matrix)
        tile = np.where(early, self.undefined, outside)
        codes = self.memory[indices] >> shifts & 0xFF >> -matrix.dtype.bits % 8
        tile[inside] = codes.view(matrix.dtype.numpy).ravel()
        return tile

    def values_of(self, window: ir.Window, outside: float) -> np.ndarray:
        """An operand's, with the scales that travel with it."""
        tile, scales = self.gather(window, window.matrix, outside), window.matrix.scales or ir.Scales(None, None)
        zero, scale = (
            self.gather(window, attrs.evolve(each, extents=window.matrix.extents), neutral) if each else neutral
            for each, neutral in ((scales.zero, 0), (scales.scale, 1))
        )
        return np.asarray((tile - zero) * scale)

    def scatter(self, window: ir.Window, tile: np.ndarray) -> None:
        indices, shifts, inside, _ = self.elements(window, window.matrix)
        self.memory[indices] = 0
        codes = _rounded(tile[inside], window.matrix.dtype).view(np.uint8).reshape(indices.shape)
        np.bitwise_or.at(self.memory, indices, codes << shifts)


def _rounded(values: np.ndarray, dtype: DType) -> np.ndarray:
    return (values.real.astype(np.int64) if dtype.integer else values).astype(dtype.numpy)


def _part(array: np.ndarray, origin: tuple[int, int], shape: tuple[int, int]) -> np.ndarray:
    return array[origin[0] : origin[0] + shape[0], origin[1] : origin[1] + shape[1]]
