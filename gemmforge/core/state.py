"""One generation in progress: the program so far, the facts of the branch being written, and the decisions taken."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Integer, Level, argument, negate, round_up, unpromised, variable, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.problem import VECTOR, WORKSPACE, Facts, Problem
from gemmforge.core.spelling import spell
from gemmforge.core.strategy import Strategy
from gemmforge.core.target import Atom, Target
from gemmforge.errors import Refusal


class Pass(NamedTuple):
    """A launch of lane operations, on `grid` workgroups of `lanes.PASS_THREADS`."""

    name: str
    grid: Expr
    body: ir.Block
    scratch: int  # bytes


@attrs.define
class Ledger:
    """What all branches of one entry add to."""

    requirements: list[Expr] = attrs.Factory(list)  # of a call, beyond the facts
    decisions: list[str] = attrs.Factory(list)
    workspace: Expr = attrs.Factory(lambda: wrap(0))
    preparations: list[tuple[Expr, Callable[[State, Expr], None]]] = attrs.Factory(list)  # workgroups, and their work
    before: list[Pass] = attrs.Factory(list)  # in order, ahead of the preparations
    after: list[Pass] = attrs.Factory(list)
    scratch: int = 0  # bytes of shared memory for the lane operations of the program being written
    names: Iterator[int] = attrs.Factory(itertools.count)


@attrs.define
class State:
    target: Target
    problem: Problem
    facts: Facts
    strategy: Strategy
    ledger: Ledger = attrs.Factory(Ledger)
    ops: list[ir.Op] = attrs.Factory(list)
    known: frozenset[Expr] = frozenset()  # conditions that hold on this branch

    @property
    def atom(self) -> Atom:
        return self.target.atom(self.strategy.atom)

    @property
    def block(self) -> ir.Block:
        return tuple(self.ops)

    def emit(self, *ops: ir.Op) -> None:
        self.ops += (self._spelled(op) if isinstance(op, ir.Computing) else op for op in ops)

    def _spelled(self, op: Any) -> Any:
        def spelled(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(spelled, value))
            return spell(value, self.target.operations, self.target.name) if isinstance(value, Formula) else value

        return type(op)(*map(spelled, attrs.astuple(op, recurse=False)))

    def unique(self, stem: str) -> str:
        return f"{stem}{next(self.ledger.names)}"

    def before(self, name: str, grid: Integer) -> AbstractContextManager[State]:
        """Yields the state of a pass that runs before the GEMM, and after those that were added earlier."""
        return self._pass(self.ledger.before, name, grid)

    def after(self, name: str, grid: Integer) -> AbstractContextManager[State]:
        return self._pass(self.ledger.after, name, grid)

    @contextmanager
    def _pass(self, passes: list[Pass], name: str, grid: Integer) -> Iterator[State]:
        if "lanes" not in self.target.operations:
            raise Refusal(f"{self.target.name} has no lane operations, which the pass {name!r} needs")
        kept, self.ledger.scratch = self.ledger.scratch, 0
        yield (body := attrs.evolve(self, ops=[], known=frozenset()))
        passes.append(Pass(name, wrap(grid), body.block, self.ledger.scratch))
        self.ledger.scratch = kept

    def scratch(self, size: int) -> int:
        """The address of `size` bytes of scratch memory. Ask before an Elements is selected, not in its `write`."""
        start = self.ledger.scratch
        self.ledger.scratch += size + -size % VECTOR
        return start

    def fork(self, *conditions: Expr) -> State:
        """An empty block in which these conditions hold too."""
        return attrs.evolve(self, ops=[], known=self.known.union(conditions))

    def fold(self, condition: Integer) -> Expr:
        """The condition, or a constant if this branch has settled it."""
        condition = wrap(condition)
        if condition.op != "const" and not self.known.isdisjoint((condition, negate(condition))):
            return wrap(condition in self.known)
        return condition

    def decide(self, decision: str) -> None:
        if decision not in self.ledger.decisions:
            self.ledger.decisions.append(decision)

    def require(self, condition: Expr) -> None:
        """Leaves calls of which this does not hold to a later entry. It is asked of those that fail others too."""
        self.ledger.requirements.append(unpromised(condition))

    def reserve(self, size: Expr) -> Expr:
        """The address of `size` bytes of workspace."""
        address = argument(WORKSPACE + self.ledger.workspace)
        self.ledger.workspace += round_up(size, 256)
        return address

    def declare(self, name: str, value: Integer, hi: int | None = None) -> Expr:
        """A new variable that starts as `value`. If it will be assigned again, it has to stay from 0 to `hi`."""
        value = wrap(value)
        if hi is None and value.op == "const":
            return value
        divisor = value.divisor if hi is None else 1
        lo, hi = (value.lo, value.hi) if hi is None else (0, hi)
        declared = variable(name, lo=lo, hi=hi, divisor=divisor, level=Level.WAVE)
        self.assign(declared, value)
        return declared

    def assign(self, name: Expr, value: Integer) -> None:
        if name.op != "const":  # a variable with one possible value is that value
            self.emit(ir.Assign(name, wrap(value)))
            self._forget(name.variables)

    def _forget(self, names: frozenset[str]) -> None:
        self.known = frozenset(condition for condition in self.known if condition.variables.isdisjoint(names))

    @contextmanager
    def loop(self, name: str, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[tuple[State, Expr]]:
        """Yields the state of the loop's body and its counter."""
        start, stop = wrap(start), wrap(stop)
        counter = variable(name, lo=start.lo, hi=max(stop.hi - 1, start.lo + 1), level=Level.WAVE)
        # The body may change any variable, and that takes effect at its top too.
        body = attrs.evolve(self, ops=[], known=frozenset(c for c in self.known if c.level == Level.HOST))
        yield body, counter
        self.emit(ir.Loop(counter, start, stop, wrap(step), body.block))
        self._forget(ir.assigned(body.block))

    @contextmanager
    def when(self, condition: Integer) -> Iterator[State]:
        """Yields the state of a block that runs only if the condition holds."""
        then = self.fork(wrap(condition))
        yield then
        self.branch([(condition, lambda state: state.ops.extend(then.ops))])

    def branch(self, cases: Sequence[tuple[Integer, Callable[[State], None]]]) -> None:
        """Runs the first case whose condition holds. Cases that cannot be reached are not written."""
        if not cases:
            return None
        condition, write = self.fold(cases[0][0]), cases[0][1]
        if condition.op == "const":
            return write(self) if condition else self.branch(cases[1:])
        then, otherwise = self.fork(condition), self.fork(negate(condition))
        write(then)
        otherwise.branch(cases[1:])
        if then.ops or otherwise.ops:
            self.emit(ir.If(condition, then.block, otherwise.block))
        return self._forget(ir.assigned(then.block + otherwise.block))
