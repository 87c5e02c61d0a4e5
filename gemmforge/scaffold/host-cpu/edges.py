"""The edge strategy: how tiles are loaded and stored where a matrix ends."""

from gemmforge.core import ir
from gemmforge.core.edges import Access, EdgeStrategy
from gemmforge.core.formula import Formula
from gemmforge.core.strategy import Route

from .selector import Selector
from .target import TYPES

_FLOATS = {"add": "({0} + {1})", "mul": "({0} * {1})", "fma": "({0} * {1} + {2})"}
_TESTS = {"lt": "<", "le": "<=", "eq": "=="}


class Guards(EdgeStrategy):
    """One element at a time, each behind a test that the window simplifies away where it can."""

    name = "guards"
    zero_fills = True

    def refusal(self, access: Access) -> str | None:
        if access.route not in (Route.REGISTERS, None):
            return "there is no shared memory, so the only route is registers"
        others = [each for each in (access.dtype, access.problem.c, access.problem.bias) if each not in (*TYPES, None)]
        return f"it has no conversion for {others[0]}" if others else None

    def select(self, selector: Selector, op: ir.Copy | ir.Store) -> None:
        window = op.source if isinstance(op, ir.Copy) else op.window
        along = window.matrix.contiguous
        with selector.count("i", window.shape[1 - along]) as outer, selector.count("j", window.shape[along]) as inner:
            row, column = (outer, inner) if along else (inner, outer)
            inside = selector.integer(window.inside(row, column))

            def address(matrix: ir.Matrix) -> str:
                return selector.integer(matrix.address + matrix.locate(*window.position(row, column)))

            def load(matrix: ir.Matrix) -> str:
                return f"load_{matrix.dtype}({address(matrix)})"

            if isinstance(op, ir.Copy):
                selector.emit(
                    f"{selector.element(op.destination, row, column)} = {inside} ? {load(window.matrix)} : 0;"
                )
                return

            def visit(node: Formula, args: list[str]) -> str:
                match node.op:
                    case "accumulator":
                        return selector.element(op.source, row + op.origin[0], column + op.origin[1])
                    case "scalar":
                        return selector.argument(node.detail)
                    case "load":
                        return load(node.detail)
                    case "constant":
                        return f"(word){{.bits = {node.detail}u}}.value"
                    case "select":
                        return f"({args[0]} {_TESTS[node.detail]} {args[1]} ? {args[2]} : {args[3]})"
                return _FLOATS[node.op].format(*args)

            value = op.formula.fold(visit)
            selector.emit(f"if ({inside}) store_{window.matrix.dtype}({address(window.matrix)}, {value});")
