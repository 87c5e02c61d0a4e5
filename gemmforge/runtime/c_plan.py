"""Prints a launch plan as C: its expressions, the choice of an entry, and the launches of each."""

import re
from collections.abc import Iterator

from gemmforge.core import expr
from gemmforge.core.expr import Expr
from gemmforge.core.kernel import Kernel
from gemmforge.core.launch import Argument, Entry
from gemmforge.errors import RequestError
from gemmforge.runtime.drivers import Driver

_TYPES = {"i32": "int32_t", "i64": "int64_t", "pointer": "int64_t", "f32": "float", "f64": "double"}
_FORMS = {
    "mul": "{} * {}",
    "div": "{} / {}",
    "mod": "{} % {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "lt": "{} < {}",
    "eq": "{} == {}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} < {1} ? {1} : {0}",
    "select": "{} ? {} : {}",
}
_FLOORED = {"div": "{0} / {1} - ({0} % {1} < 0)", "mod": "({0} % {1} + {1}) % {1}"}  # C rounds toward zero


def identifier(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", text):
        raise RequestError(f"the name {text!r} is not a C identifier: use up to 128 letters, digits and underscores")
    return text


class Body:
    """Statements, with each subexpression computed once."""

    def __init__(self, outer: "Body | None" = None) -> None:
        self.lines: list[str] = []
        self._names: dict[Expr, str] = dict(outer._names) if outer else {}

    def value(self, value: Expr) -> str:
        if value.op == "const":
            return f"INT64_C({int(value.detail)})" if value.wide else str(int(value.detail))
        if value.op == "variable":
            return f"v->{identifier(value.detail)}"
        if value.op in ("bounded", "argument"):
            return self.value(value.args[0])
        if value not in self._names:
            args = [self.value(arg) for arg in value.args]
            if value.op == "sum":
                offset, *coefficients = map(expr.wrap, value.detail)
                pairs = zip(map(self.value, coefficients), args, strict=True)
                terms = [part if by == "1" else f"{by} * {part}" for by, part in pairs]
                text = " + ".join(terms + [self.value(offset)] * bool(offset)).replace("+ -", "- ")
            else:
                text = (_FORMS | _FLOORED if value.args[0].lo < 0 else _FORMS)[value.op].format(*args)
            self._names[value] = f"t{len(self._names)}"
            self.lines.append(f"const int64_t {self._names[value]} = {text};")
        return self._names[value]

    def argument(self, name: str, argument: Argument) -> None:
        value = argument.value
        if not isinstance(value, tuple):
            text = f"v->{identifier(value)}" if isinstance(value, str) else self.value(value)
            self.lines.append(f"{_TYPES[argument.kind]} {name} = ({_TYPES[argument.kind]}){text};")
            return
        self.lines.append(f"_Alignas(128) CUtensorMap {name}[{len(value)}];")
        for index, each in enumerate(value):
            extents, strides = (", ".join(map(self.value, part)) or "0" for part in (each.extents, each.strides))
            head = f"&{name}[{index}], {each.element_bytes}, {self.value(each.base)}, {len(each.extents)}"
            sizes = f"(cuuint64_t[]){{{extents}}}, (cuuint64_t[]){{{strides}}}"
            box = f"(cuuint32_t[]){{{', '.join(map(self.value, each.box))}}}"
            self.lines.append(f"TRY(encode({head}, {sizes}, {box}, {each.swizzle}));")

    def when(self, condition: str, block: "Body") -> None:
        self.lines += [f"if ({condition}) {{", *(f"    {line}" for line in block.lines), "}"]

    def function(self, signature: str) -> str:
        return "\n    ".join([f"{signature} {{", *self.lines]) + "\n}"


def entry_function(name: str, driver: Driver, entry: Entry, slots: Iterator[int]) -> str:
    body = Body()
    for launch in entry.launches:
        slot, grid = next(slots), body.value(launch.grid)
        block, names = Body(body), [f"argument{position}" for position in range(len(launch.arguments))]
        for each, argument in zip(names, launch.arguments, strict=True):
            block.argument(each, argument)
        shape = f"{launch.threads}, {launch.dynamic_shared_bytes}, {launch.cluster}, {launch.overlapped:d}"
        block.lines.append(f"void *arguments[] = {{{', '.join(f'&{each}' for each in names)}}};")
        sizes = (f"sizeof {x}" if y.kind != "pointer" else "0" for x, y in zip(names, launch.arguments, strict=True))
        rest = "stream, arguments" + f", {len(names)}, (size_t[]){{{', '.join(sizes)}}}" * driver.sized
        block.lines.append(f"TRY(launch(functions[{slot}], (unsigned){grid}, {shape}, {rest}));")
        body.lines.append(f"if ({grid} > INT32_MAX) return {driver.invalid};")
        body.when(f"{grid} > 0", block)
    body.lines.append("return 0;")
    signature = f"{name}(const {driver.function} *functions, const values *v, {driver.stream} stream)"
    return f"/* Assumes {entry.facts}. */\n" + body.function(f"static {driver.status} {signature}")


def choosing_function(name: str, kernel: Kernel) -> str:
    body = Body()
    if kernel.problem.batching.pointers:  # conditions are about the matrices, and not their arrays of pointers
        body.lines += ["values own = *v;", "own.a = own.b = own.c = own.d = v->alignment;", "v = &own;"]
    for index, entry in enumerate(kernel.entries):
        condition, block = body.value(entry.condition), Body(body)
        workspace = block.value(entry.workspace)  # which may divide by what only the condition keeps above 0
        block.lines += [f"*workspace_bytes = (size_t){workspace};", f"return {index};"]
        body.when(condition, block)
    body.lines += ["(void)v;", "return -1;"]
    return body.function(f"static int {name}(const values *v, size_t *workspace_bytes)")
