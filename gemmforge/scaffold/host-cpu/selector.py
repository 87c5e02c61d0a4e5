"""The instruction selector: from the tile IR to one C function, which runs one workgroup."""

from collections.abc import Iterator
from contextlib import contextmanager

from gemmforge.core import ir
from gemmforge.core.expr import Expr, Level, variable
from gemmforge.core.kernel import Function
from gemmforge.core.launch import Argument, Launch
from gemmforge.core.problem import MAX_ADDRESS
from gemmforge.core.values import Values
from gemmforge.errors import Refusal

# A kernel divides only by powers of two, and C's shift and mask round down as the IR does.
_INTEGERS = {
    "mul": "{0} * {1}",
    "div": "{0} >> __builtin_ctzll({1})",
    "mod": "{0} & ({1} - 1)",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "lt": "{0} < {1}",
    "eq": "{0} == {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} < {1} ? {1} : {0}",
    "select": "{0} ? {1} : {2}",
    "bounded": "{0}",
}
_MOST_ELEMENTS = 1 << 17  # of all fragments, which live on the thread's stack


def select(program: ir.Program) -> Function:
    strategy = program.strategy
    if strategy.waves != (1, 1) or strategy.cluster != (1, 1):
        raise Refusal("a workgroup is one thread, so waves and cluster are 1x1")
    return Selector(program).function()


class Selector:
    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.integer = Values(self._compute)  # gives an expression's C name, sharing and hoisting what it can
        self._arguments: dict[Expr | str, Argument] = {}
        self._fragments: dict[ir.Fragment, str] = {}
        self._temporaries = 0

    def function(self) -> Function:
        program = self.program
        with self.nested("", ir.assigned(program.body)):
            self._block(program.body)
        if sum(each.shape[0] * each.shape[1] for each in self._fragments) > _MOST_ELEMENTS:
            raise Refusal(f"its fragments have more than {_MOST_ELEMENTS} elements")
        arguments = tuple(self._arguments.values())
        parameters = "".join(f", {'float' if each.kind == 'f32' else 'i64'} {each.name}" for each in arguments)
        body = [f"i64 {name};" for name in sorted(ir.assigned(program.body))]
        body += [f"float {name}[{each.shape[1]}][{each.shape[0]}];" for each, name in self._fragments.items()]
        lines = [f"// assumes {program.facts}", f"// {program.strategy}"]
        lines += [f"void {program.name}(i64 workgroup{parameters}) {{", *_indented(body + self.integer.code), "}\n"]
        return Function(Launch(program.name, program.grid, 1, arguments), "\n".join(lines))

    def emit(self, line: str) -> None:
        self.integer.code.append(line)

    @contextmanager
    def nested(self, head: str, changing: frozenset[str]) -> Iterator[None]:
        with self.integer.block(changing) as lines:
            yield
        self.integer.code.extend([f"{head} {{".lstrip(), *_indented(lines), "}"])

    @contextmanager
    def count(self, name: str, size: int) -> Iterator[Expr]:
        """A loop of a fixed length."""
        with self.nested(f"for (i64 {name} = 0; {name} < {size}; {name}++)", frozenset([name])):
            yield variable(name, hi=size - 1, level=Level.LANE)

    def element(self, fragment: ir.Fragment | ir.View, row: object, column: object) -> str:
        """Fragments are f32 arrays, stored by columns so that the multiply's inner loop is a vector one."""
        assert isinstance(fragment, ir.Fragment)
        return f"{self._fragments.setdefault(fragment, f'{fragment.name}_{len(self._fragments)}')}[{column}][{row}]"

    def argument(self, value: Expr | str) -> str:
        """The parameter for an integer that the host computes, or for one of the call's scales."""
        if isinstance(value, str):
            return self._arguments.setdefault(value, Argument(value, "f32", value)).name
        name = value.detail if value.op == "variable" else f"derived{len(self._arguments)}"
        argument = Argument(name, "pointer" if value.hi >= MAX_ADDRESS else "i64", value)
        return self._arguments.setdefault(value, argument).name

    def _compute(self, value: Expr) -> str:
        if value.is_argument:
            return self.argument(value)
        if value.op in ("const", "variable"):
            return str(value.detail)
        if value.op == "sum":
            offset, terms = value.terms()
            text = " + ".join([*(f"{by} * {self.integer(term)}" for term, by in terms.items()), str(offset)])
        else:
            text = _INTEGERS[value.op].format(*map(self.integer, value.args))
        self._temporaries += 1
        self.emit(f"const i64 t{self._temporaries} = {text};")
        return f"t{self._temporaries}"

    def _block(self, block: ir.Block) -> None:
        for op in block:
            match op:
                case ir.Note():
                    self.emit(f"// {op.text}")
                case ir.Assign():
                    self.emit(f"{op.variable.detail} = {self.integer(op.value)};")
                    self.integer.forget(op.variable.variables)
                case ir.Loop():
                    name, (start, stop, step) = op.variable.detail, map(self.integer, (op.start, op.stop, op.step))
                    with self.nested(f"for ({name} = {start}; {name} < {stop}; {name} += {step})", ir.assigned((op,))):
                        self._block(op.body)
                case ir.If():
                    condition = self.integer(op.condition)
                    for head, branch in ((f"if ({condition})", op.then), (f"if (!{condition})", op.otherwise)):
                        if branch:
                            with self.nested(head, ir.assigned(branch)):
                                self._block(branch)
                case ir.Copy():
                    op.operand.edge.select(self, op)
                case ir.Store():
                    op.edge.select(self, op)
                case ir.Zero():
                    with self.count("j", op.fragment.shape[1]), self.count("i", op.fragment.shape[0]):
                        self.emit(f"{self.element(op.fragment, 'i', 'j')} = 0;")
                case ir.Mma():
                    self._multiply(op)
                case ir.Acquire() | ir.Commit() | ir.Wait() | ir.Release() | ir.Prefetch() | ir.Warm():
                    pass  # one thread, whose loads are synchronous, has nothing to wait for
                case _:
                    raise Refusal(f"{self.program.target.name} has no code for {type(op).__name__}")

    def _multiply(self, op: ir.Mma) -> None:
        (rows, depth), columns = op.a.shape, op.b.shape[0]
        total = self.element(op.accumulator, f"{op.origin[0]} + i", f"{op.origin[1]} + j")
        with self.count("j", columns), self.count("l", depth), self.count("i", rows):
            self.emit(f"{total} += {self.element(op.a, 'i', 'l')} * {self.element(op.b, 'j', 'l')};")


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
