"""The C launcher's header and source: the call's fields and their checks, and the embedded binaries' loading."""

import itertools
import re
from collections.abc import Iterator, Sequence

import attrs

from gemmforge.core.kernel import Kernel
from gemmforge.core.problem import MAX_GROUPS, MAX_PITCH, MAX_SIZE, MAX_STRIDE, VECTOR, Problem
from gemmforge.errors import RequestError
from gemmforge.runtime import parts
from gemmforge.runtime.c_plan import Body, choosing_function, entry_function, identifier
from gemmforge.runtime.drivers import DRIVERS, Driver

_MOST_ELEMENTS = "0x1p52"  # of a stack, with what is broadcast: the plan's products then fit 64 bits
_USUAL = ("a", "b", "c", "d", "bias")
_COUNTS = {
    "groups": "m is the most rows that they can have",
    "a_rows": "the rows of A, which gather names",
    "d_rows": "the rows of C and D, which scatter names",
    "bias_spacing": "elements from one column's bias to the next",
}
_TAKEN = (  # the headers of C, those of POSIX and glibc that they include or that programs often do, and the drivers'
    "std(align|arg|atomic|bit|bool|ckdint|def|int|io|lib|noreturn)|assert|complex|w?ctype|errno|fenv|float|inttypes"
    "|iso646|limits|locale|(tg)?math|setjmp|signal|strings?|threads|time|[uw]char|alloca|dirent|dlfcn|endian|fcntl"
    "|features|libintl|malloc|memory|pthread|sched|semaphore|syscall|unistd|windows|cl|opencl|cublas(lt|_v2|_api)?"
    "|cuda(_runtime(_api)?|_b?f?p?[0-9]+)?|(builtin|device|driver|library|surface|texture|vector)_types"
)


def stem(text: str) -> str:
    """A name for a header, and for the start of its identifiers."""
    if re.fullmatch(_TAKEN, identifier(text), re.IGNORECASE):
        raise RequestError(f"the name {text!r} would hide a system header or a driver's names: use {text + '_gemm'!r}")
    return text


def reader(problem: Problem, function: str, name: str) -> str:
    """A function that fills in the plan's names from a call, and returns 0 for what no entry may be given."""
    body = Body()
    body.lines += [
        "*v = (values){.m = call->m, .n = call->n, .k = call->k, .lda = call->lda, .ldb = call->ldb, .ldd = call->ldd,",
        "              .a = (intptr_t)call->a, .b = (intptr_t)call->b, .d = (intptr_t)call->d,",
        "              .workspace = (intptr_t)call->workspace, .units = units, .alpha = call->alpha};",
    ]
    faults = [f"v->{size} < 0 || v->{size} > {MAX_SIZE}" for size in "mnk"]
    scales, nonzero = ["alpha", *["beta"] * bool(problem.c)], "call->beta != 0"
    if problem.scale.complex:
        body.lines += [f"v->{each}_imag = call->{each}_imag;" for each in scales]
        nonzero += " || call->beta_imag != 0"
    if problem.scale.integer:
        faults += [f"!(v->{x} >= INT32_MIN && v->{x} <= INT32_MAX) || v->{x} != (int32_t)v->{x}" for x in scales]
    if problem.c:
        reads = "v->c = (intptr_t)call->c; v->ldc = call->ldc; v->beta = call->beta; v->reads_c = 1;"
        body.lines.append(f"if ({nonzero}) {{ {reads} }}")
    for matrix in filter(problem.dtype, "abcd"):
        dtype, dimensions = problem.dtype(matrix), problem.dimensions(matrix)
        used = "v->{} && v->{}".format(*dimensions) + " && v->reads_c" * (matrix == "c")
        faults += [f"(!v->{matrix} && {used}) || v->{matrix} % {dtype.size}"]
        faults += [f"v->ld{matrix} < 0 || v->ld{matrix} > INT64_C({dtype.elements(MAX_PITCH)})"]
        faults += [f"v->ld{matrix} % {dtype.packing}"] * (dtype.packing > 1)
    rows, columns = ("d_rows" if problem.batching.scatter and each == "m" else each for each in problem.dimensions("d"))
    faults.append(f"v->{rows} > 1 && v->ldd < v->{columns}")
    if problem.bias:
        body.lines.append("v->bias = (intptr_t)call->bias;")
        faults.append(f"(!v->bias && v->n) || v->bias % {problem.bias.size}")
    faults += _read_further(problem, body)
    body.lines += [f"if ({fault}) return 0;" for fault in faults]
    extents = [each for each in parts.counts(problem) if each.startswith(("batch", "groups"))]
    body.lines += [*(f"if (!v->{each}) v->m = 0;" for each in extents), "return 1;"]
    return body.function(f"static int {function}(const {name}_call *call, int units, values *v)")


def _read_further(problem: Problem, body: Body) -> list[str]:
    """Copies what a plain call lacks, and returns the faults that it may have."""
    faults, arrays = [], parts.parts(problem)

    def number(name: str, most: int, unit: int = 1, source: str = "") -> None:
        body.lines.append(f"v->{name} = {source or f'call->{name}'};")
        faults.append(f"v->{name} < 0 || v->{name} > INT64_C({most})" + f" || v->{name} % {unit}" * (unit > 1))

    for name, part in arrays.items():
        if name not in _USUAL:
            needed = "v->m && v->n" + " && v->k" * (name[:2] in ("a_", "b_") and not part.written)
            body.lines.append(f"v->{name} = (intptr_t)call->{name};")
            faults.append(f"(!v->{name} && {needed}) || v->{name} % {part.dtype.size}")
            if part.pitched:
                number(f"ld{name}", part.dtype.elements(MAX_PITCH))
        for each in parts.distances(problem, name):
            number(each, MAX_STRIDE, part.dtype.size, f"v->reads_c ? call->{each} : 0" * (name == "c"))
    for name in parts.counts(problem):
        number(name, MAX_GROUPS if name == "groups" else MAX_SIZE)
    for axis in range(problem.batching.dimensions * (not problem.batching.pointers)):
        faults.append(f"v->batch{axis} > 1 && v->m && v->n && !v->d_stride{axis}")
    if stack := [f"v->{each}" for each in parts.counts(problem) if each.startswith(("batch", "groups"))]:
        for rows, columns in map(tuple, ("nk",) if problem.batching.groups else ("mn", "mk", "nk")):
            faults.append(f"(double)v->{rows} * v->{columns} * {' * '.join(stack)} > {_MOST_ELEMENTS}")
    if problem.batching.groups:
        body.lines += [f"v->{name} = v->m;" for name in ("a_rows", "d_rows") if name not in parts.counts(problem)]
    if problem.batching.pointers:
        least = min(arrays[name].dtype.size for name in "abcd" if name in arrays)
        number("alignment", MAX_PITCH, least, f"call->alignment ? call->alignment : {least}")
        faults.append(f"(v->a | v->b | v->c | v->d) % {VECTOR}")
    return faults


def _kernel(number: int, kernel: Kernel, driver: Driver) -> str:
    """A kernel's entries, and the functions that choose one and that load them all."""
    launches = [launch for entry in kernel.entries for launch in entry.launches]
    slots, binary, steps = iter(range(len(launches))), kernel.module.binary, [driver.load(kernel)]
    entries = [
        entry_function(f"entry{number}_{index}", driver, entry, slots) for index, entry in enumerate(kernel.entries)
    ]
    for slot, launch in enumerate(launches):
        identifier(launch.function)
        steps += driver.find(f"functions[{slot}]", launch)
        steps += [step.format(f"functions[{slot}]") for step in driver.indirect if kernel.problem.batching.pointers]
    image = ",\n".join(",".join(map(str, binary[start : start + 32])) for start in range(0, len(binary), 32))
    body = Body()
    body.lines += [f"_Alignas(64) static const unsigned char binary[] = {{\n{image}}};"]
    body.lines += [*(f"TRY({step});" for step in steps), "return 0;"]
    parameters = ", ".join([f"{driver.module} *module", f"{driver.function} *functions", *driver.where])
    load = body.function(f"static {driver.status} load{number}({parameters})")
    return "\n\n".join([*entries, choosing_function(f"choose{number}", kernel), load])


@attrs.frozen
class Interface:
    """A header and a source file around some kernels of one driver."""

    name: str
    noun: str  # the handle's type is `name_noun`
    kernels: Sequence[Kernel]
    driver: Driver

    @property
    def _handle(self) -> str:
        return f"{self.name}_{self.noun} *handle"

    @property
    def parameters(self) -> str:
        """With which every function of a call starts."""
        return f"const {self._handle}, const {self.name}_call *call"

    @property
    def _starts(self) -> list[int]:
        """Where each kernel's functions are in the handle, and their end."""
        counts = (sum(len(entry.launches) for entry in kernel.entries) for kernel in self.kernels)
        return list(itertools.accumulate(counts, initial=0))

    def header(self, title: str, fields: Sequence[str], before: str = "", after: str = "") -> str:
        """`fields` are those of a call, between its sizes and its workspace."""
        name, driver, members = self.name, self.driver, "\n    ".join(fields)
        place = (
            "this device. Queues are in order, and one thread at a time launches through a handle.\n"
            "   Pointers are SVM or USM; those within an array of pointers are USM, which alone the driver finds there"
        )
        return f"""\
/* {title}, for any size. Generated by gemmforge. */
#pragma once
#include <stddef.h>
#include <stdint.h>
{driver.preamble}#include <{driver.header}>

#ifdef __cplusplus
extern "C" {{
#endif

typedef struct {{
    {driver.module} modules[{len(self.kernels)}];
    {driver.function} functions[{self._starts[-1]}];
    int units;
}} {name}_{self.noun};
{before}
/* A is m by k and B is k by n. Leading dimensions count elements. D may be C, and overlaps nothing else. */
typedef struct {{
    int64_t m, n, k;
    {members}
    void *workspace; size_t workspace_bytes; /* on the device, aligned to 256; one for each stream */
}} {name}_call;

/* Loads the {self.noun} on {place if driver.where else "the current device"}. */
{driver.status} {name}_load({", ".join([self._handle, *driver.where])});
{driver.status} {name}_unload({self._handle});
/* The bytes of workspace that this call needs; often none. */
size_t {name}_workspace({self.parameters});
/* Queues the product. A call out of range, or with too little workspace, gives {driver.invalid}. */
{driver.status} {name}_launch({self.parameters}, {driver.stream} stream);
{after}
#ifdef __cplusplus
}}
#endif
"""

    def source(self, planner: str, after: str = "") -> str:
        """`planner` defines `plan(handle, call, p)`, which fills in `p` and returns 0 if the call is out of range."""
        name, driver, starts, lines = self.name, self.driver, self._starts, "\n    ".join
        kernels = "\n\n".join(_kernel(number, kernel, driver) for number, kernel in enumerate(self.kernels))
        choosers = ", ".join(f"choose{number}" for number in range(len(self.kernels)))
        width = max(len(kernel.entries) for kernel in self.kernels)
        cases = (
            f"case {number * width + index}: "
            f"return entry{number}_{index}(handle->functions + {starts[number]}, &p.v, stream);"
            for number, kernel in enumerate(self.kernels)
            for index in range(len(kernel.entries))
        )
        where = "".join(f", {parameter.split()[-1]}" for parameter in driver.where)
        loads = (
            f"TRY(load{number}(handle->modules + {number}, handle->functions + {start}{where}));"
            for number, start in enumerate(starts[:-1])
        )
        releases = (
            f"for (int i = 0; i < {count}; i++) if (handle->{array}[i]) KEEP({step.format(f'handle->{array}[i]')});"
            for array, count, step in (
                ("functions", starts[-1], driver.release),
                ("modules", len(self.kernels), driver.unload),
            )
            if step
        )
        numbers = {each: None for kernel in self.kernels for each in parts.integers(kernel.problem)}
        numbers |= {"alignment": None} if any(kernel.problem.batching.pointers for kernel in self.kernels) else {}
        opening = ", ".join([self._handle, *driver.where])
        return f"""\
/* The launch plans of {name}, as C11. Generated by gemmforge. */
#include "{name}.h"

#define TRY(step) do {{ {driver.status} status = (step); if (status) return status; }} while (0)
#define KEEP(step) do {{ {driver.status} status = (step); if (!first) first = status; }} while (0)

typedef struct {{
    int64_t {", ".join(numbers)};
    double alpha, beta, alpha_imag, beta_imag;
}} values;

typedef struct {{
    values v;
    int kernel, entry;
    size_t bytes; /* of workspace */
}} planned;

{driver.helpers}

{kernels}

/* The first entry of this kernel that serves the call, or -1. An empty result has entry 0, and launches nothing. */
static int choose(planned *p, int kernel) {{
    static int (*const choosers[])(const values *, size_t *) = {{{choosers}}};
    p->kernel = kernel;
    p->bytes = 0;
    return p->entry = p->v.m && p->v.n ? choosers[kernel](&p->v, &p->bytes) : 0;
}}

{planner}

static int ready({self.parameters}, planned *p) {{
    if (!handle->units || !plan(handle, call, p)) return 0;
    return !p->bytes || (p->v.workspace && p->v.workspace % 256 == 0 && call->workspace_bytes >= p->bytes);
}}

size_t {name}_workspace({self.parameters}) {{
    planned p;
    return handle->units && plan(handle, call, &p) ? p.bytes : 0;
}}

{driver.status} {name}_launch({self.parameters}, {driver.stream} stream) {{
    planned p;
    if (!ready(handle, call, &p)) return {driver.invalid};
    if (!p.v.m || !p.v.n) return 0;
    switch (p.kernel * {width} + p.entry) {{
    {lines(cases)}
    default: return {driver.invalid};
    }}
}}

static {driver.status} load_all({opening}) {{
    {lines([*driver.units, *loads])}
    return 0;
}}

{driver.status} {name}_load({opening}) {{
    *handle = ({name}_{self.noun}){{.units = 0}};
    const {driver.status} status = load_all(handle{where});
    if (status) {name}_unload(handle);
    return status;
}}

{driver.status} {name}_unload({self._handle}) {{
    {driver.status} first = 0;
    {lines(releases)}
    *handle = ({name}_{self.noun}){{.units = 0}};
    return first;
}}
{after}"""


def formula(problem: Problem) -> str:
    factors = " ".join(f"conj({x.upper()})" if x in problem.conjugate else x.upper() for x in "ab")
    value = f"alpha * {factors}" + " + beta * C" * bool(problem.c) + " + bias" * bool(problem.bias)
    return f"D = epilogue({value})" if problem.epilogue.steps else f"D = {value}"


def storage(problem: Problem, matrix: str) -> str:
    dtype = problem.dtype(matrix)
    order = "row" if problem.layout[min("abcd".index(matrix), 2)] == "r" else "column"
    group = {2: "two to a byte", 4: "four to three bytes"}.get(dtype.packing)
    packed = f", {group} from the low bits up; ld is a multiple of {dtype.packing}" if group else ""
    return f"{dtype}, {order}-major{packed}"


def _further_fields(problem: Problem) -> Iterator[str]:
    for name, part in parts.parts(problem).items():
        if name not in _USUAL:
            pointer = f"{'const ' * (not part.written)}void *{name};" + f" int64_t ld{name};" * part.pitched
            yield f"{pointer} /* {part.dtype}; {part.holds} */"
    for name in parts.counts(problem):
        yield f"int64_t {name}; /* {_COUNTS.get(name, 'an extent of the batch; the innermost comes last')} */"
    distances = parts.distances(problem)
    if strides := [each for each in distances if not each.endswith("_gap")]:
        yield f"int64_t {', '.join(strides)}; /* bytes to the next matrix; 0 shares one */"
    if gaps := [each for each in distances if each.endswith("_gap")]:
        yield f"int64_t {', '.join(gaps)}; /* bytes from the gates' n columns to the other n */"
    if problem.batching.pointers:
        yield f"/* a, b, c and d are the device's arrays of batch0 pointers, each array aligned to {VECTOR} bytes. */"
        yield "int64_t alignment; /* bytes, which divide every one of those pointers; 0 if you do not know */"


def matrix_fields(matrix: str) -> str:
    return f"{'' if matrix == 'd' else 'const '}void *{matrix}; int64_t ld{matrix};"


def files(kernel: Kernel, name: str) -> dict[str, str]:
    """The texts of `name.h` and `name.c`, by suffix; none if no driver is known for the kernel's binary."""
    driver, problem = DRIVERS.get(kernel.module.suffixes[1]), kernel.problem
    if driver is None:
        return {}
    fields = [f"{matrix_fields(x)} /* {storage(problem, x)} */" for x in "abcd" if problem.dtype(x)]
    fields += [f"const void *bias; /* n of {problem.bias} */"] * bool(problem.bias)
    fields += _further_fields(problem)
    fields += ["double alpha, beta; /* with beta = 0, C is not read */" if problem.c else "double alpha;"]
    fields += ["double alpha_imag, beta_imag;"] * problem.scale.complex
    interface = Interface(name, "kernel", [kernel], driver)
    planner = f"""\
{reader(problem, "read0", name)}

static int plan({interface.parameters}, planned *p) {{
    return read0(call, handle->units, &p->v) && choose(p, 0) >= 0;
}}"""
    return {".h": interface.header(formula(problem), fields), ".c": interface.source(planner)}
