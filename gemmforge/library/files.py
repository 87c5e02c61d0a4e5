"""Writes a library: its kernels' files, a C header and source with the dispatcher, a CMake file and a manifest.

Nothing of the workload's file reaches the C text but numbers and gemmforge's own type names.
"""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gemmforge import storage
from gemmforge.core.problem import MAX_DIMENSIONS, MAX_SIZE, VECTOR
from gemmforge.library.build import Library
from gemmforge.library.family import BATCH_BOUNDS, BOUNDS
from gemmforge.library.kinds import Kind
from gemmforge.runtime import launcher, manifest, parts
from gemmforge.runtime.drivers import DRIVERS
from gemmforge.workloads.record import COLUMNS

FORMAT, VERSION = "gemmforge library", 1
_USUAL = ("a", "b", "c", "d", "bias")


def _listed(items: Iterable[object]) -> str:
    return textwrap.fill(", ".join(map(str, items)), 120, initial_indent="    ", subsequent_indent="    ")


def _further(kinds: Iterable[Kind]) -> dict[str, str]:
    """The fields that a call of these kinds has beside a plain one's, with their C types."""
    fields = {}
    for problem in (kind.stated for kind in kinds):
        for name, part in parts.parts(problem).items():
            if name not in ("a", "b", "c", "d"):
                fields[name] = "const " * (not part.written and not name.startswith("d_")) + "void *"
                fields |= {f"ld{name}": "int64_t "} if part.pitched else {}
        numbers = parts.counts(problem) + parts.distances(problem) + ["alignment"] * problem.batching.pointers
        fields |= dict.fromkeys(numbers, "int64_t ")
    return fields


def _reader(kind: Kind, number: int, kinds: list[Kind], name: str) -> str:
    """A call that sets another kind's array or batch is refused, as it would get less than it asks for."""
    text = launcher.reader(kind.problem, f"read{number}", name)
    head, _, body = re.sub(r"(?<=call->)\w+", lambda found: kind.field(found[0]), text).partition("\n")
    own = _further([kind])
    foreign = [
        f"call->{field}" + " > 1" * field.startswith("batch")
        for field, declared in _further(kinds).items()
        if field not in own and ("*" in declared or field.startswith("batch"))
    ]
    return "\n".join([head, *(f"    if ({each}) return 0;" for each in foreign), body])


def _rank(size: str, bounds: tuple[int, ...]) -> str:
    return f"rank({size}, (const int64_t[]){{{', '.join(map(str, bounds[:-1]))}, INT64_MAX}})"


def _dispatcher(library: Library, kinds: list[Kind], interface: launcher.Interface) -> str:
    name, families = interface.name, {problem: index for index, problem in enumerate(library.families)}
    orders: list[int] = []
    starts: dict[tuple[int, ...], int] = {}
    cells: list[int] = []
    first_cells = {}
    for problem, family in library.families.items():
        first, first_cells[problem] = library.first(family), len(cells)
        for order in family.orders():
            if (kernels := (*(first + index for index in order), -1)) not in starts:
                starts[kernels] = len(orders)
                orders += kernels
            cells.append(starts[kernels])
    listed: dict[tuple[int, ...], float] = {}  # with its modelled time, as strides may give one size several kernels
    for call, kind in library.kinds.items():
        family, use = library.families[kind.problem], kind.use(library.completed[call])
        index, seconds, _ = family.serving(use)
        listed[families[kind.problem], *use.shape, use.batch, library.first(family) + index] = seconds or 0
    readers = "\n\n".join(_reader(kind, number, kinds, name) for number, kind in enumerate(kinds))
    rows = "\n".join(
        f"    {{read{number}, {families[kind.problem]}, {first_cells[kind.problem]}}},"
        for number, kind in enumerate(kinds)
    )
    extents = [each for each in map("batch{}".format, range(MAX_DIMENSIONS)) if each in _further(kinds)]
    steps = [f"if (p->v.{each} && batch <= {MAX_SIZE}) batch *= p->v.{each};" for each in extents]
    steps.append(f"int cell = {_rank('batch', BATCH_BOUNDS)};")
    steps += [f"cell = cell * {len(y)} + {_rank(f'p->v.{x}', y)};" for x, y in zip("mnk", BOUNDS, strict=True)]
    cell = "\n    ".join(steps)
    return f"""\
{readers}

/* Kinds of one family share kernels. One with a bias along m is read as the product of the transposes. */
static const struct {{
    int (*read)(const {name}_call *, int, values *);
    int family, first_cell;
}} kinds[] = {{
{rows}
}};

/* The workload's problems, sorted: family, m, n, k, batch and kernel. */
static const int32_t listed[][6] = {{
{_listed("{" + ",".join(map(str, row)) + "}" for row in sorted(listed, key=lambda row: (row[:-1], listed[row])))}
}};

/* For every other size: by family and cell, where in `orders` its kernels start, fastest first and ended by -1. */
static const int32_t cells[] = {{
{_listed(cells)}
}};
static const int32_t orders[] = {{
{_listed(orders)}
}};

static int compare(int row, const int64_t *key) {{
    for (int i = 0; i < 5; i++)
        if (listed[row][i] != key[i]) return listed[row][i] < key[i] ? -1 : 1;
    return 0;
}}

static int rank(int64_t size, const int64_t *bounds) {{
    int i = 0;
    while (size > bounds[i]) i++;
    return i;
}}

/* The first kernel whose fast entry serves the call; failing that, a compact entry. */
static int plan({interface.parameters}, planned *p) {{
    if (call->kind < 1 || call->kind > {len(kinds)}) return 0;
    if (!kinds[call->kind - 1].read(call, handle->units, &p->v)) return 0;
    int64_t batch = 1;
    {cell}
    const int64_t key[5] = {{kinds[call->kind - 1].family, p->v.m, p->v.n, p->v.k, batch}};
    int row = 0;
    for (int high = {len(listed)}; row < high;) {{
        const int middle = (row + high) / 2;
        if (compare(middle, key) < 0) row = middle + 1;
        else high = middle;
    }}
    for (; row < {len(listed)} && !compare(row, key); row++)
        if (choose(p, listed[row][5]) == 0) return 1;
    const int32_t *const order = orders + cells[kinds[call->kind - 1].first_cell + cell];
    for (const int32_t *each = order; *each >= 0; each++)
        if (choose(p, *each) == 0) return 1;
    return choose(p, *order) >= 0;
}}"""


def _names(library: Library, interface: launcher.Interface) -> str:
    return f"""
const char *{interface.name}_kernel_name({interface.parameters}) {{
    static const char *const names[] = {{
{_listed(f'"{manifest.name(kernel)}"' for kernel in library.kernels)}
    }};
    planned p;
    return handle->units && plan(handle, call, &p) ? names[p.kernel] : NULL;
}}
"""


def _about(kind: Kind) -> Iterator[str]:
    problem = kind.stated
    yield kind.formula
    yield "; ".join(f"{x}: {launcher.storage(problem, x)}" for x in "abcd")
    if problem.bias:
        yield f"bias: {kind.field('n')} of {problem.bias}"
    yield from (f"{x}: {y.dtype}; {y.holds}" for x, y in parts.parts(problem).items() if x not in _USUAL)
    if counts := parts.counts(problem):
        yield f"{', '.join(counts)}: how many; {', '.join(parts.distances(problem))}".removesuffix("; ")
    if problem.batching.pointers:
        yield f"a, b, c and d are arrays of pointers on the device, each array aligned to {VECTOR} bytes"
        yield "alignment: bytes that divide every one of those pointers, or 0 if you do not know"


def _header(library: Library, kinds: list[Kind], interface: launcher.Interface) -> str:
    name = interface.name

    def constant(number: int, kind: Kind) -> str:
        about = "\n     * ".join(line for each in _about(kind) for line in textwrap.wrap(each, 110))
        return f"    /* {about} */\n    {name.upper()}_{kind.name} = {number},\n"

    fields = [f"{name}_kind kind;", *map(launcher.matrix_fields, "abcd")]
    fields += ["double alpha, beta; /* with beta = 0, C is not read */"]
    fields += ["double alpha_imag, beta_imag; /* for complex kinds */"]
    if further := _further(kinds):
        fields.append(
            "/* For the kinds that name them, else 0. X_strideN is the bytes to X's next matrix, or 0 to share"
        )
        fields.append("   one, along the extent batchN; the innermost comes last. Every array is on the device. */")
        fields += [f"{declared}{field};" for field, declared in further.items()]
    before = f"\ntypedef enum {{\n{''.join(constant(*each) for each in enumerate(kinds, 1))}}} {name}_kind;\n"
    after = f"""\
/* The kernel that would run, or NULL for a call out of range. */
const char *{name}_kernel_name({interface.parameters});
"""
    return interface.header(f"Products of these kinds on {library.arch}", fields, before, after)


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
        index, seconds, best = family.serving(kind.use(library.completed[call]))
        yield dict(zip(COLUMNS, call, strict=False)) | {
            "count": tally.calls,
            "line": tally.first.line,
            "kind": kind.name,
            "kernel": names[library.first(family) + index],
            "without": library.completed[call].without,
            "modelled_seconds": seconds,
            "best_modelled_seconds": best,
        }


def write(library: Library, folder: Path, name: str) -> tuple[dict[str, Any], dict[str, Path]]:
    """The manifest's data, in which paths are relative to it, and the paths of the library's own files."""
    kinds, names = list(dict.fromkeys(library.kinds.values())), list(map(manifest.name, library.kernels))
    texts = {}
    if driver := DRIVERS.get(library.kernels[0].module.suffixes[1]):
        interface = launcher.Interface(launcher.stem(name), "library", library.kernels, driver)
        source = interface.source(_dispatcher(library, kinds, interface), _names(library, interface))
        texts = {"header": _header(library, kinds, interface), "launcher": source, "cmake": _cmake(interface)}
    suffixes = {"header": ".h", "launcher": ".c", "cmake": ".cmake", "manifest": ".json"}
    paths = {part: folder / f"{name}{suffixes[part]}" for part in (*texts, "manifest")}
    storage.spare(paths.values())
    kernels = []
    for kernel, stem in zip(library.kernels, names, strict=True):
        saved, fast = manifest.save(kernel, folder / f"{name}_kernels", stem, with_launcher=False), kernel.entries[0]
        about = {"name": stem, "arch": kernel.arch, "assumes": str(fast.facts), "strategy": str(fast.strategy)}
        kernels.append(about | {part: str(path.relative_to(folder)) for part, path in saved.items()})
    data = {"format": FORMAT, "version": VERSION, "name": name, "arch": library.arch, "kernels": kernels}
    data |= {"kinds": {kind.name: index for index, kind in enumerate(kinds, 1)}}
    data |= {"problems": list(_problems(library, names))}
    texts["manifest"] = json.dumps(data, indent=1) + "\n"
    storage.write({paths[part]: text.encode() for part, text in texts.items()})
    return data, paths
