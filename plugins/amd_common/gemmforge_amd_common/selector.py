"""The instruction selector: walks the tile IR, and handles control flow and the ring's barriers itself."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import attrs

from gemmforge.core import ir
from gemmforge.core.launch import Launch
from gemmforge.core.problem import VECTOR
from gemmforge.core.strategy import Route
from gemmforge.errors import Refusal
from gemmforge.machine.program import MARKER, Instruction, Program, Register
from gemmforge_amd_common import copies, epilogue, kernargs, lanewise, slides, sums
from gemmforge_amd_common.context import COPIES, READS, Context
from gemmforge_amd_common.fragments import Fragments
from gemmforge_amd_common.isa import MOVE, SGPR, VGPR, Kind

_MAX_THREADS = 1024
_FEW_LOADS, _KEPT_BESIDE_LOADS = 2, 12  # formulas that read more matrices leave room for so many words of arguments


class Selector(Context):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        ring = self.slot_bytes * program.strategy.stages
        self.lanewise = lanewise.Lanewise(self, ring + -ring % VECTOR)
        self.lds_bytes = self.lanewise.start + program.scratch
        if self.lds_bytes > program.target.shared_bytes:
            raise Refusal(f"it takes {self.lds_bytes} bytes of LDS, and there are {program.target.shared_bytes}")
        if self.threads > _MAX_THREADS or program.strategy.cluster != (1, 1):
            raise Refusal(f"{program.target.name} has no clusters, and at most {_MAX_THREADS} threads in a workgroup")
        self.fragments = Fragments(self)
        self.recomputed = self.thread.variables  # what depends on these is not kept from one loop to the next
        formulas = {op.formula for op in ir.walk(program.body) if isinstance(op, ir.Store | ir.Compute)}
        if len({matrix.name for each in formulas for matrix in each.leaves("load")}) > _FEW_LOADS:
            self.integers.kernargs.kept = _KEPT_BESIDE_LOADS
        self._lazy_barrier = attrs.evolve(self.code.dialect.pipes[Kind.BARRIER], lazy=True)

    def select(self) -> tuple[Launch, Program]:
        code, variables = self.code, self.integers.variables
        variables["thread"] = code.program.pinned(VGPR, 0)
        variables[ir.WORKGROUP.detail] = self._workgroup_id()
        variables["wave"] = code.scalar("s_lshr_b32", self._first_thread(), self.lanes.bit_length() - 1)
        if self.program.operands and (strategy := self.program.strategy).teams > 1:
            self.integers.assign(ir.team(strategy), self.wave // math.prod(strategy.waves))
        self.lanewise.survey(ops := sums.inlined(self, self.program.body))
        body = self._nested(ops, frozenset())
        self.integers.kernargs.load_kept()
        code.sink().extend(body)
        code.emit("s_endpgm")
        launch = Launch(self.program.name, self.program.grid, self.threads, tuple(self.integers.kernargs.arguments))
        return launch, self.integers.kernargs.gathered(code.finish(code.sink()))

    def _workgroup_id(self) -> Register:
        """Copied out of the way if the arguments will overwrite it."""
        place = self.code.dialect.workgroup_id
        source = place if isinstance(place, str) else self.code.program.pinned(SGPR, place)
        if isinstance(source, Register) and source.index < kernargs.FIRST:
            return source
        self.code.emit("s_mov_b32", copy := self.code.sgpr(), source)
        return copy

    def _first_thread(self) -> Register:
        self.code.emit("v_readfirstlane_b32", first := self.code.sgpr(), self.integers.variables["thread"])
        return first

    def _nested(self, block: ir.Block, changing: frozenset[str], sealed: bool = True) -> list[Any]:
        with self.integers.values.block(ir.assigned(block) | changing, sealed) as items:
            for op, also in _merge_barriers(block, self.program):
                if not isinstance(op, ir.Read | ir.Mask | ir.Mma):
                    self.fragments.flush()
                self._operation(op, also)
            self.fragments.flush()
        return items

    def _operation(self, op: ir.Op, acquires: bool) -> None:
        code = self.code
        match op:
            case ir.Assign():
                self.integers.assign(op.variable, op.value)
            case ir.Loop():
                self._loop(op)
            case ir.If():
                self._if(op)
            case ir.Note():
                code.start(code.new_block(comment=op.text))
            case ir.Acquire():
                code.emit("s_barrier", writes=[self.landed, self.free]).awaits = [(READS, 0)]
            case ir.Wait():
                self.integers.word(
                    op.slot.index * self.slot_bytes
                )  # scalar code keeps its order: reads need this first
                barrier = code.emit("s_barrier", writes=[self.landed, self.order, *[self.free] * acquires])
                barrier.awaits = [(COPIES, op.younger + 1), *[(READS, 0)] * acquires]
                barrier.pipe = barrier.pipe if acquires else self._lazy_barrier
            case ir.Commit():
                tokens = [self.free, self.order]
                code.sink().append(Instruction("commit", MARKER, writes=tokens, effect=True, commits=COPIES))
            case ir.Release():
                pass  # the next Acquire waits for this wave's reads, and then for the other waves
            case ir.Copy():
                op.operand.edge.select(self, op)
            case ir.Store():
                op.edge.select(self, op)
            case ir.Compute():
                epilogue.compute(self, op)
            case ir.Write():
                copies.write_staged(self, op)
            case ir.Transfer():
                copies.transfer(self, op)
            case ir.Read():
                self.fragments.read(op)
            case ir.Mask():
                self.fragments.mask(op)
            case ir.Mma():
                self.fragments.multiply(op)
            case ir.Shift():
                for each in slides.expand(self, op):
                    self._operation(each, False)
            case slides.Slide():
                slides.slide(self, op)
            case ir.Zero():
                for word in (word for register in self._registers_of(op.fragment) for word in register):
                    code.emit(MOVE, word, 0)
            case _ if isinstance(op, lanewise.OPERATIONS):
                self.lanewise.select(op)
            case _:
                raise Refusal(f"{self.program.target.name} has no instructions for {type(op).__name__}")

    def _registers_of(self, fragment: ir.Fragment) -> list[Register]:
        if fragment.operand is None:
            return sums.registers(self, fragment)
        if any(isinstance(op, ir.Copy) and op.destination == fragment for op in ir.walk(self.program.body)):
            return copies.Staging.of(self, fragment.operand).registers(self, fragment)
        return self.fragments.define(fragment, carried=True)

    def _if(self, op: ir.If) -> None:
        code = self.code
        otherwise, end = code.new_block("else"), code.new_block("endif")
        self.integers.test(op.condition)
        code.emit("s_cbranch_scc0", (otherwise if op.otherwise else end).label)
        then = self._nested(op.then, frozenset())
        code.sink().extend(then)
        if op.otherwise:
            code.emit("s_branch", end.label)
            code.start(otherwise)
            rest = self._nested(op.otherwise, frozenset())
            code.sink().extend(rest)
        code.start(end)
        self.integers.forget(frozenset())

    def _loop(self, op: ir.Loop) -> None:
        """Only an innermost loop has values hoisted out of it; per-lane values are computed again around it."""
        code, integers = self.code, self.integers
        per_lane = self.recomputed | integers.kernargs.passing
        innermost = not any(isinstance(each, ir.Loop) for each in ir.walk(op.body))
        top, end = code.new_block(f"{op.variable.detail}_loop"), code.new_block(f"{op.variable.detail}_done")
        integers.assign(op.variable, op.start)
        counter, stop, step = integers.variables[op.variable.detail], integers.word(op.stop), integers.word(op.step)
        body = self._nested(op.body, op.variable.variables | (frozenset() if innermost else per_lane), not innermost)
        code.emit("s_cmp_lt_i32", counter, stop)
        code.emit("s_cbranch_scc0", end.label)
        code.start(top)
        code.sink().extend(body)
        code.emit("s_add_u32", counter, counter, step)
        code.emit("s_cmp_lt_i32", counter, stop)
        code.emit("s_cbranch_scc1", top.label)
        code.start(end)
        integers.forget(per_lane | integers.kernargs.passing)


def _merge_barriers(block: ir.Block, program: ir.Program) -> Iterator[tuple[ir.Op, bool]]:
    """Each operation, and whether it is a Wait that stands for the Acquire before it too.

    They stay apart where that would leave no load in flight: copies then start between the two barriers.
    """
    direct = any(operand.route == Route.DIRECT for operand in program.operands)
    merged = False
    for op, following in zip(block, (*block[1:], None), strict=False):
        if isinstance(op, ir.Acquire) and isinstance(following, ir.Wait) and (following.younger or not direct):
            merged = True
        else:
            yield op, merged
            merged = False
