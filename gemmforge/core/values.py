"""Shares and hoists the integer expressions of a program while a selector turns them into instructions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import attrs

from gemmforge.core.expr import Expr, linear

Value = TypeVar("Value")
Shared = TypeVar("Shared")


@attrs.define
class _Scope:
    changing: frozenset[str]  # variables that its own code assigns
    sealed: bool
    code: list[Any] = attrs.Factory(list)
    values: dict[Any, tuple[Any, frozenset[str]]] = attrs.Factory(dict)


class Values(Generic[Value]):
    """Each expression is computed once, as far outside the open blocks as its variables allow.

    `compute` emits the instructions for one node, by appending to `code`, and asks this object for its arguments.
    """

    def __init__(self, compute: Callable[[Expr], Value]) -> None:
        self._compute = compute
        self._scopes = [_Scope(frozenset(), sealed=True)]

    @property
    def code(self) -> list[Any]:
        """Where the next instruction goes."""
        return self._scopes[-1].code

    def __call__(self, expr: Expr) -> Value:
        return self.share(expr, expr.variables, lambda: self._compute(expr))

    def share(self, key: Any, variables: frozenset[str], compute: Callable[[], Shared]) -> Shared:
        """The same for anything else that has no side effect and depends only on these variables."""
        home = self._reach(variables)
        for scope in reversed(self._scopes[home:]):
            if key in scope.values:
                found: Shared = scope.values[key][0]
                return found
        home = self._sealed(home)
        self._scopes, inner = self._scopes[: home + 1], self._scopes[home + 1 :]
        try:
            value = compute()
            self._scopes[home].values[key] = (value, variables)
        finally:
            self._scopes += inner
        return value

    def _reach(self, variables: frozenset[str]) -> int:
        """The innermost open block that changes any of these."""
        depth = len(self._scopes) - 1
        while depth and self._scopes[depth].changing.isdisjoint(variables):
            depth -= 1
        return depth

    def _sealed(self, outermost: int) -> int:
        """The innermost sealed block, unless it lies outside that one."""
        depth = len(self._scopes) - 1
        while depth > outermost and not self._scopes[depth].sealed:
            depth -= 1
        return depth

    def peel(self, expr: Expr) -> tuple[Expr, Expr]:
        """Splits a sum in two, so that the first part can be hoisted further, or shared more, than the whole."""
        offset, terms = expr.terms()
        if offset:
            return linear(0, terms), linear(offset, {})
        last = max(terms, key=lambda term: (self._reach(term.variables), term.level, term.order))
        coefficient = terms.pop(last)
        return linear(0, terms), linear(0, {last: coefficient})

    @contextmanager
    def block(self, changing: frozenset[str], sealed: bool = False) -> Iterator[list[Any]]:
        """Yields the code of a nested block, for the caller to place once it is complete.

        Nothing is hoisted out of a `sealed` block, which keeps its values from holding registers elsewhere.
        """
        self._scopes.append(_Scope(changing, sealed))
        yield self.code
        self._scopes.pop()
        self.forget(changing)

    def forget(self, changed: frozenset[str]) -> None:
        """Call this when variables are assigned."""
        scope = self._scopes[-1]
        scope.values = {key: entry for key, entry in scope.values.items() if entry[1].isdisjoint(changed)}
