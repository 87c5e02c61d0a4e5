"""Writes a library: its kernels' files, a C header and source with the dispatcher, a CMake file and a manifest.

Nothing of the workload's file reaches the C text but numbers and gemmforge's own type names.
"""

import json
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gemmforge.errors import RequestError
from gemmforge.library.build import Kind, Library
from gemmforge.library.family import BOUNDS
from gemmforge.runtime import launcher, manifest
from gemmforge.runtime.cache import replace
from gemmforge.runtime.drivers import DRIVERS
from gemmforge.workloads.record import COLUMNS

FORMAT, VERSION = "gemmforge library", 1
MAX_BATCH, MAX_STRIDE = 1 << 22, 1 << 36  # so that no offset overflows


def _listed(items: Iterable[object]) -> str:
    return textwrap.fill(", ".join(map(str, items)), 120, initial_indent="    ", subsequent_indent="    ")


def _dispatcher(library: Library, kinds: list[Kind], interface: launcher.Interface) -> str:
    name, families = interface.name, {problem: index for index, problem in enumerate(library.families)}
    orders: list[int] = []
    starts: dict[tuple[int, ...], int] = {}
    cells = []
    for family in library.families.values():
        first = library.first(family)
        for order in family.orders():
            if (kernels := (*(first + index for index in order), -1)) not in starts:
                starts[kernels] = len(orders)
                orders += kernels
            cells.append(starts[kernels])
    listed = set()
    for call, kind in library.kinds.items():
        family, shape = library.families[kind.problem], kind.shape(call)
        listed.add((families[kind.problem], *shape, library.first(family) + family.serving(shape)[0]))
    readers = "\n\n".join(launcher.reader(problem, f"read{index}", name) for problem, index in families.items())
    rows = "\n".join(
        f"    {{read{families[kind.problem]}, {families[kind.problem]}, {kind.swapped:d}, "
        f"{{{', '.join(str(kind.stated.dtype(matrix).bits) for matrix in 'abcd')}}}}},"
        for kind in kinds
    )
    cell = "\n    ".join(
        f"cell = cell * {len(bounds)} + rank(p->v.{size}, "
        f"(const int64_t[]){{{', '.join(map(str, bounds[:-1]))}, INT64_MAX}});"
        for size, bounds in zip("mnk", BOUNDS, strict=True)
    )
    return f"""\
{readers}

/* Kinds of one family share kernels. A swapped kind runs as the product of the transposes. */
static const struct {{
    int (*read)(const {name}_call *, int, values *);
    int family, swapped, bits[4];
}} kinds[] = {{
{rows}
}};

/* The workload's problems, sorted: family, m, n, k and kernel. */
static const int32_t listed[][5] = {{
{_listed("{" + ",".join(map(str, row)) + "}" for row in sorted(listed))}
}};

/* For every other size: by family and cell, where in `orders` its kernels start, fastest first and ended by -1. */
static const int32_t cells[] = {{
{_listed(cells)}
}};
static const int32_t orders[] = {{
{_listed(orders)}
}};

static int known(const {name}_call *call) {{ return call->kind >= 1 && call->kind <= {len(kinds)}; }}

static int find_listed(int family, const values *v) {{
    const int64_t key[4] = {{family, v->m, v->n, v->k}};
    for (int low = 0, high = {len(listed)}; low < high;) {{
        const int middle = (low + high) / 2;
        int i = 0;
        while (i < 4 && listed[middle][i] == key[i]) i++;
        if (i == 4) return listed[middle][4];
        if (listed[middle][i] < key[i]) low = middle + 1;
        else high = middle;
    }}
    return -1;
}}

static int rank(int64_t size, const int64_t *bounds) {{
    int i = 0;
    while (size > bounds[i]) i++;
    return i;
}}

/* The first kernel whose fast entry serves the call; failing that, a compact entry. */
static int plan({interface.parameters}, planned *p) {{
    if (!known(call)) return 0;
    {name}_call own = *call;
    if (kinds[call->kind - 1].swapped) {{
        own.m = call->n, own.a = call->b, own.lda = call->ldb;
        own.n = call->m, own.b = call->a, own.ldb = call->lda;
    }}
    if (!kinds[call->kind - 1].read(&own, handle->units, &p->v)) return 0;
    int cell = kinds[call->kind - 1].family;
    const int kernel = find_listed(cell, &p->v);
    if (kernel >= 0 && choose(p, kernel) == 0) return 1;
    {cell}
    for (const int32_t *each = orders + cells[cell]; *each >= 0; each++)
        if (choose(p, *each) == 0) return 1;
    return choose(p, kernel >= 0 ? kernel : orders[cells[cell]]) >= 0;
}}"""


def _batches(library: Library, interface: launcher.Interface) -> str:
    name, driver, parameters = interface.name, interface.driver, interface.parameters
    return f"""
const char *{name}_kernel_name({parameters}) {{
    static const char *const names[] = {{
{_listed(f'"{manifest.name(kernel)}"' for kernel in library.kernels)}
    }};
    planned p;
    return handle->units && plan(handle, call, &p) ? names[p.kernel] : NULL;
}}

/* The call for one matrix of a batch; 0 if the batch is out of range. */
static int member(const {name}_call *call, const {name}_batch *batch, int64_t index, {name}_call *own) {{
    const int64_t strides[4] = {{batch->stride_a, batch->stride_b, batch->stride_c, batch->stride_d}};
    uintptr_t starts[4] = {{(uintptr_t)call->a, (uintptr_t)call->b, (uintptr_t)call->c, (uintptr_t)call->d}};
    if (!known(call) || batch->count > {MAX_BATCH} || (index && !batch->stride_d && call->m && call->n)) return 0;
    for (int i = 0; i < 4; i++) {{
        const int bits = kinds[call->kind - 1].bits[i];
        if (strides[i] < 0 || strides[i] > INT64_C({MAX_STRIDE}) || strides[i] * bits % 8) return 0;
        if (starts[i]) starts[i] += (uintptr_t)(strides[i] * bits / 8 * index);
    }}
    *own = *call;
    own->a = (void *)starts[0], own->b = (void *)starts[1], own->c = (void *)starts[2], own->d = (void *)starts[3];
    return 1;
}}

size_t {name}_batch_workspace({parameters}, const {name}_batch *batch) {{
    size_t most = 0;
    {name}_call own;
    for (int64_t index = 0; index < batch->count && member(call, batch, index, &own); index++) {{
        const size_t bytes = {name}_workspace(handle, &own);
        if (bytes > most) most = bytes;
    }}
    return most;
}}

{driver.status} {name}_batch_launch({parameters}, const {name}_batch *batch, {driver.stream} stream) {{
    {name}_call own;
    planned p;
    if (batch->count < 0) return {driver.invalid};
    for (int64_t index = 0; index < batch->count; index++) /* so that a refusal leaves all of D as it was */
        if (!member(call, batch, index, &own) || !ready(handle, &own, &p)) return {driver.invalid};
    for (int64_t index = 0; index < batch->count && member(call, batch, index, &own); index++)
        TRY({name}_launch(handle, &own, stream));
    return 0;
}}
"""


def _header(library: Library, kinds: list[Kind], interface: launcher.Interface) -> str:
    name, driver, parameters = interface.name, interface.driver, interface.parameters

    def constant(kind: Kind) -> str:
        matrices = (("A", "a"), ("B", "b"), ("C and D", "d"))
        about = [f"{words}: {launcher.storage(kind.stated, matrix)}" for words, matrix in matrices]
        about += [f"bias: {'nm'[kind.swapped]} of {kind.stated.bias}"] * bool(kind.stated.bias)
        about += [launcher.formula(kind.stated)] * bool(kind.stated.conjugate)
        return f"    {name.upper()}_{kind} = {kinds.index(kind) + 1}, /* {'. '.join(about)} */\n"

    fields = [f"{name}_kind kind;", *map(launcher.matrix_fields, "abcd"), "const void *bias; /* if the kind has one */"]
    fields += ["double alpha, beta; /* with beta = 0, C is not read */"]
    fields += ["double alpha_imag, beta_imag; /* for complex kinds */"]
    before = f"\ntypedef enum {{\n{''.join(map(constant, kinds))}}} {name}_kind;\n"
    after = f"""\
/* The kernel that would run, or NULL for a call out of range. */
const char *{name}_kernel_name({parameters});

/* A batch is a loop of launches. Strides count elements; one of 0 shares that A, B or C. All share the bias. */
typedef struct {{ int64_t count, stride_a, stride_b, stride_c, stride_d; }} {name}_batch;
size_t {name}_batch_workspace({parameters}, const {name}_batch *batch);
{driver.status} {name}_batch_launch({parameters}, const {name}_batch *batch, {driver.stream} stream);
"""
    return interface.header(f"D = alpha * A B + beta * C + bias on {library.arch}", fields, before, after)


def _cmake(interface: launcher.Interface) -> str:
    name, (package, target) = interface.name, interface.driver.package
    return f"""\
# include() this file, then link with {name}. Generated by gemmforge.
enable_language(C)
find_package({package} REQUIRED)
add_library({name} STATIC "${{CMAKE_CURRENT_LIST_DIR}}/{name}.c")
set_target_properties({name} PROPERTIES C_STANDARD 11 POSITION_INDEPENDENT_CODE ON)
target_include_directories({name} PUBLIC "${{CMAKE_CURRENT_LIST_DIR}}")
target_compile_definitions({name} PUBLIC {name.upper()}_{package.upper().removesuffix("TOOLKIT")})
target_link_libraries({name} PUBLIC {target})
"""


def _problems(library: Library, names: list[str]) -> Iterable[dict[str, Any]]:
    for call, kind in library.kinds.items():
        family, tally = library.families[kind.problem], library.workload.calls[call]
        index, seconds, best = family.serving(kind.shape(call))
        yield dict(zip(COLUMNS, call, strict=False)) | {
            "count": tally.calls,
            "line": tally.first.line,
            "kind": str(kind),
            "kernel": names[library.first(family) + index],
            "without": call.extras,
            "modelled_seconds": seconds and seconds * call.batch,
            "best_modelled_seconds": best and best * call.batch,
        }


def write(library: Library, folder: Path, name: str) -> tuple[dict[str, Any], dict[str, Path]]:
    """The manifest's data, in which paths are relative to it, and the paths of the library's own files."""
    kinds, names = list(dict.fromkeys(library.kinds.values())), list(map(manifest.name, library.kernels))
    texts = {}
    if driver := DRIVERS.get(library.kernels[0].module.suffixes[1]):
        interface = launcher.Interface(launcher.identifier(name), "library", library.kernels, driver)
        source = interface.source(_dispatcher(library, kinds, interface), _batches(library, interface))
        texts = {"header": _header(library, kinds, interface), "launcher": source, "cmake": _cmake(interface)}
    suffixes = {"header": ".h", "launcher": ".c", "cmake": ".cmake", "manifest": ".json"}
    paths = {part: folder / f"{name}{suffixes[part]}" for part in (*texts, "manifest")}
    try:
        kernels = []
        for kernel, stem in zip(library.kernels, names, strict=True):
            saved, fast = (
                manifest.save(kernel, folder / f"{name}_kernels", stem, with_launcher=False),
                kernel.entries[0],
            )
            about = {"name": stem, "arch": kernel.arch, "assumes": str(fast.facts), "strategy": str(fast.strategy)}
            kernels.append(about | {part: str(path.relative_to(folder)) for part, path in saved.items()})
        data = {"format": FORMAT, "version": VERSION, "name": name, "arch": library.arch, "kernels": kernels}
        data |= {"kinds": {str(kind): index for index, kind in enumerate(kinds, 1)}}
        data |= {"problems": list(_problems(library, names))}
        for part, text in (texts | {"manifest": json.dumps(data, indent=1) + "\n"}).items():
            replace(paths[part], text.encode())
    except OSError as error:
        raise RequestError(f"cannot write into {folder}: {error.strerror}") from None
    return data, paths
