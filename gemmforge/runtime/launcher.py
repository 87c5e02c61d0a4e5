"""Prints a kernel's launch plan as C, with its binary embedded, for the driver that loads that kind of binary."""

import re
from collections.abc import Callable, Iterator

import attrs

from gemmforge.core import expr
from gemmforge.core.expr import Expr
from gemmforge.core.kernel import Kernel
from gemmforge.core.launch import Argument, Entry, Launch
from gemmforge.core.problem import MAX_PITCH, MAX_SIZE
from gemmforge.errors import RequestError


@attrs.frozen
class Driver:
    """How one driver's C interface spells each step. Steps are calls that return a status, of which 0 is success."""

    header: str
    status: str
    invalid: str
    module: str
    function: str
    stream: str
    open: tuple[str, ...]  # set `kernel->units`, and load `binary` into `kernel->module`
    find: Callable[[str, Launch], list[str]]  # sets the given variable to the launch's function
    unload: str
    helpers: str  # define `launch`, and `encode` if the driver has tensor maps


HIP = Driver(
    "hip/hip_runtime_api.h",
    "hipError_t",
    "hipErrorInvalidValue",
    "hipModule_t",
    "hipFunction_t",
    "hipStream_t",
    (
        "hipGetDevice(&device)",
        "hipDeviceGetAttribute(&kernel->units, hipDeviceAttributeMultiprocessorCount, device)",
        "hipModuleLoadData(&kernel->module, binary)",
    ),
    lambda slot, launch: [f'hipModuleGetFunction(&{slot}, kernel->module, "{launch.function}")'],
    "hipModuleUnload(kernel->module)",
    """\
static hipError_t launch(hipFunction_t function, unsigned grid, unsigned threads, unsigned shared_bytes,
                         unsigned cluster, int overlapped, hipStream_t stream, void **arguments) {
    (void)overlapped;
    if (cluster > 1) return hipErrorInvalidValue;
    return hipModuleLaunchKernel(function, grid, 1, 1, threads, 1, 1, shared_bytes, stream, arguments, NULL);
}""",
)

CUDA = Driver(
    "cuda.h",
    "CUresult",
    "CUDA_ERROR_INVALID_VALUE",
    "CUmodule",
    "CUfunction",
    "CUstream",
    (
        "cuCtxGetDevice(&device)",
        "cuDeviceGetAttribute(&kernel->units, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device)",
        "cuModuleLoadData(&kernel->module, binary)",
    ),
    lambda slot, launch: [
        f'cuModuleGetFunction(&{slot}, kernel->module, "{launch.function}")',
        f"cuFuncSetAttribute({slot}, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, {launch.dynamic_shared_bytes})",
    ],
    "cuModuleUnload(kernel->module)",
    """\
static CUresult launch(CUfunction function, unsigned grid, unsigned threads, unsigned shared_bytes,
                       unsigned cluster, int overlapped, CUstream stream, void **arguments) {
    CUlaunchAttribute attributes[2] = {
        {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
         .value.programmaticStreamSerializationAllowed = overlapped},
        {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {cluster, 1, 1}},
    };
    CUlaunchConfig config = {grid, 1, 1, threads, 1, 1, shared_bytes, stream, attributes, cluster > 1 ? 2 : 1};
    return cuLaunchKernelEx(&config, function, arguments, NULL);
}

static inline CUresult encode(CUtensorMap *map, int element_bytes, int64_t base, unsigned rank,
                              const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
                              int swizzle) {
    static const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                               : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                               : element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                                    : CU_TENSOR_MAP_DATA_TYPE_UINT64;
    CUtensorMapSwizzle pattern = swizzle == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                 : swizzle == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                 : swizzle == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                 : CU_TENSOR_MAP_SWIZZLE_NONE;
    return cuTensorMapEncodeTiled(map, type, rank, (void *)(intptr_t)base, extents, strides, box, steps,
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, pattern, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}""",
)

DRIVERS = {".hsaco": HIP, ".cubin": CUDA}  # by the binary's suffix; a plugin with another format may add its own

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


class _Body:
    """Statements, with each subexpression computed once."""

    def __init__(self, outer: "_Body | None" = None) -> None:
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
            parts = [self.value(arg) for arg in value.args]
            if value.op == "sum":
                offset, *coefficients = map(expr.wrap, value.detail)
                pairs = zip(map(self.value, coefficients), parts, strict=True)
                terms = [part if by == "1" else f"{by} * {part}" for by, part in pairs]
                text = " + ".join(terms + [self.value(offset)] * bool(offset)).replace("+ -", "- ")
            else:
                text = (_FORMS | _FLOORED if value.args[0].lo < 0 else _FORMS)[value.op].format(*parts)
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

    def when(self, condition: str, block: "_Body") -> None:
        self.lines += [f"if ({condition}) {{", *(f"    {line}" for line in block.lines), "}"]

    def function(self, signature: str) -> str:
        return "\n    ".join([f"{signature} {{", *self.lines]) + "\n}"


def _entry(name: str, driver: Driver, index: int, entry: Entry, slots: Iterator[int]) -> str:
    body = _Body()
    for launch in entry.launches:
        slot, grid = next(slots), body.value(launch.grid)
        block, names = _Body(body), [f"argument{position}" for position in range(len(launch.arguments))]
        for each, argument in zip(names, launch.arguments, strict=True):
            block.argument(each, argument)
        shape = f"{launch.threads}, {launch.dynamic_shared_bytes}, {launch.cluster}, {launch.overlapped:d}"
        block.lines.append(f"void *arguments[] = {{{', '.join(f'&{each}' for each in names)}}};")
        block.lines.append(f"TRY(launch(kernel->functions[{slot}], (unsigned){grid}, {shape}, stream, arguments));")
        body.lines.append(f"if ({grid} > INT32_MAX) return {driver.invalid};")
        body.when(f"{grid} > 0", block)
    body.lines.append("return 0;")
    signature = f"entry{index}(const {name}_kernel *kernel, const values *v, {driver.stream} stream)"
    return f"/* Assumes {entry.facts}. */\n" + body.function(f"static {driver.status} {signature}")


def _choose(kernel: Kernel) -> str:
    body = _Body()
    for index, entry in enumerate(kernel.entries):
        condition, block = body.value(entry.condition), _Body(body)
        workspace = block.value(entry.workspace)  # which may divide by what only the condition keeps above 0
        block.lines += [f"*workspace_bytes = (size_t){workspace};", f"return {index};"]
        body.when(condition, block)
    body.lines += ["(void)v;", "return -1;"]
    return body.function("static int choose(const values *v, size_t *workspace_bytes)")


def _read(kernel: Kernel, name: str) -> str:
    """Fills in the plan's names from a call, and refuses what no entry may be given."""
    problem, body = kernel.problem, _Body()
    body.lines += [
        "*v = (values){.m = call->m, .n = call->n, .k = call->k, .lda = call->lda, .ldb = call->ldb, .ldd = call->ldd,",
        "              .a = (intptr_t)call->a, .b = (intptr_t)call->b, .d = (intptr_t)call->d,",
        "              .workspace = (intptr_t)call->workspace, .units = kernel->units, .alpha = call->alpha};",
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
    faults.append("v->{} > 1 && v->ldd < v->{}".format(*problem.dimensions("d")))
    if problem.bias:
        body.lines.append("v->bias = (intptr_t)call->bias;")
        faults.append(f"(!v->bias && v->n) || v->bias % {problem.bias.size}")
    body.lines += [*(f"if ({fault}) return 0;" for fault in faults), "return 1;"]
    return body.function(f"static int read_call(const {name}_kernel *kernel, const {name}_call *call, values *v)")


def _header(kernel: Kernel, name: str, driver: Driver, functions: int) -> str:
    problem = kernel.problem

    def matrix(letter: str) -> str:
        order = "row" if problem.layout[min("abcd".index(letter), 2)] == "r" else "column"
        fields = f"{'' if letter == 'd' else 'const '}void *{letter}; int64_t ld{letter};"
        packed = ", two to a byte with the low half first; ld is even" * (problem.dtype(letter).packing > 1)
        return f"{fields} /* {problem.dtype(letter)}, {order}-major{packed} */"

    fields = [matrix(letter) for letter in "abcd" if problem.dtype(letter)]
    fields += [f"const void *bias; /* n of {problem.bias} */"] * bool(problem.bias)
    fields += ["double alpha, beta; /* with beta = 0, C is not read */" if problem.c else "double alpha;"]
    fields += ["double alpha_imag, beta_imag;"] * problem.scale.complex
    factors = " ".join(f"conj({x.upper()})" if x in problem.conjugate else x.upper() for x in "ab")
    addends = " + beta * C" * bool(problem.c) + " + bias" * bool(problem.bias)
    members = "\n    ".join(fields)
    return f"""\
/* D = alpha * {factors}{addends}, for any size. Generated by gemmforge. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <{driver.header}>

#ifdef __cplusplus
extern "C" {{
#endif

typedef struct {{
    {driver.module} module;
    {driver.function} functions[{functions}];
    int units;
}} {name}_kernel;

/* A is m by k and B is k by n. Leading dimensions count elements. D may be C, and overlaps nothing else. */
typedef struct {{
    int64_t m, n, k;
    {members}
    void *workspace; size_t workspace_bytes; /* on the device, aligned to 256; one for each stream */
}} {name}_call;

/* Loads the kernel on the current device. */
{driver.status} {name}_load({name}_kernel *kernel);
{driver.status} {name}_unload({name}_kernel *kernel);
/* The bytes of workspace that this call needs; often none. */
size_t {name}_workspace(const {name}_kernel *kernel, const {name}_call *call);
/* Queues the product. A call out of range, or with too little workspace, gives {driver.invalid}. */
{driver.status} {name}_launch(const {name}_kernel *kernel, const {name}_call *call, {driver.stream} stream);

#ifdef __cplusplus
}}
#endif
"""


def files(kernel: Kernel, name: str) -> dict[str, str]:
    """The texts of `name.h` and `name.c`, by suffix; none if no driver is known for the kernel's binary."""
    driver, binary = DRIVERS.get(kernel.module.suffixes[1]), kernel.module.binary
    if driver is None:
        return {}
    launches = [launch for entry in kernel.entries for launch in entry.launches]
    slots, steps = iter(range(len(launches))), list(driver.open)
    for slot, launch in enumerate(launches):
        identifier(launch.function)
        steps += driver.find(f"kernel->functions[{slot}]", launch)
    entries = "\n\n".join(_entry(name, driver, index, entry, slots) for index, entry in enumerate(kernel.entries))
    cases = "\n    ".join(
        f"case {index}: return entry{index}(kernel, &v, stream);" for index in range(len(kernel.entries))
    )
    loading = "\n    ".join(f"TRY({step});" for step in steps)
    image = ",\n".join(",".join(map(str, binary[start : start + 32])) for start in range(0, len(binary), 32))
    source = f"""\
/* The launch plan of {name}, as C11. Generated by gemmforge. */
#include "{name}.h"

#define TRY(step) do {{ {driver.status} status = (step); if (status) return status; }} while (0)

typedef struct {{
    int64_t m, n, k, a, b, c, d, bias, workspace, lda, ldb, ldc, ldd, reads_c, units;
    double alpha, beta, alpha_imag, beta_imag;
}} values;

{driver.helpers}

{_read(kernel, name)}

{_choose(kernel)}

{entries}

size_t {name}_workspace(const {name}_kernel *kernel, const {name}_call *call) {{
    values v;
    size_t bytes = 0;
    if (read_call(kernel, call, &v) && v.m && v.n) choose(&v, &bytes);
    return bytes;
}}

{driver.status} {name}_launch(const {name}_kernel *kernel, const {name}_call *call, {driver.stream} stream) {{
    values v;
    size_t bytes = 0;
    if (!read_call(kernel, call, &v)) return {driver.invalid};
    if (!v.m || !v.n) return 0;
    const int entry = choose(&v, &bytes);
    if (bytes && (!v.workspace || v.workspace % 256 || call->workspace_bytes < bytes)) return {driver.invalid};
    switch (entry) {{
    {cases}
    default: return {driver.invalid};
    }}
}}

_Alignas(64) static const unsigned char binary[] = {{
{image}
}};

{driver.status} {name}_load({name}_kernel *kernel) {{
    int device;
    {loading}
    return 0;
}}

{driver.status} {name}_unload({name}_kernel *kernel) {{ return {driver.unload}; }}
"""
    return {".h": _header(kernel, name, driver, len(launches)), ".c": source}
