"""Kernels as JSON data, and as files: a manifest with its assembly and binary beside it. Reading runs no code."""

import base64
import codecs
import contextlib
import json
import os
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import cattrs

from gemmforge import storage
from gemmforge.core import expr
from gemmforge.core.kernel import Kernel, Module
from gemmforge.core.launch import Argument, Entry, TensorMap
from gemmforge.core.problem import Problem, Shape
from gemmforge.core.strategy import Strategy, parse_wishes
from gemmforge.core.types import DType, dtype
from gemmforge.errors import RequestError
from gemmforge.runtime import launcher
from gemmforge.runtime.cache import digest
from gemmforge.runtime.options import parse_shape
from gemmforge.runtime.parts import SCALES, integers

FORMAT, VERSION = "gemmforge kernel", 1


@cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(detailed_validation=False)

    def write_argument(argument: Argument) -> dict[str, Any]:
        value: Any = argument.value
        written = converter.unstructure(value, list[TensorMap[expr.Expr]] if isinstance(value, tuple) else None)
        return {"name": argument.name, "kind": argument.kind, "value": written}

    def read_argument(data: Any) -> Argument:
        kind, value = data["kind"], data["value"]
        if kind == "tensor_maps":
            value = converter.structure(value, tuple[TensorMap[expr.Expr], ...])
        elif kind in ("i32", "i64", "pointer") and not isinstance(value, str):
            value = expr.from_data(value)
        elif kind not in ("i32", "f32", "f64") or value not in SCALES:
            raise ValueError(f"no argument is of kind {kind!r} with value {value!r}")
        return Argument(str(data["name"]), kind, value)

    forms: dict[type, tuple[Any, Any]] = {
        expr.Expr: (expr.to_data, expr.from_data),
        DType: (str, dtype),
        Shape: (str, parse_shape),
        Strategy: (str, lambda text: Strategy(**parse_wishes(text))),
        Argument: (write_argument, read_argument),
    }
    for kind, (write, read) in forms.items():
        converter.register_unstructure_hook(kind, write)
        converter.register_structure_hook(kind, partial(lambda read, data, _: read(data), read))
    return converter


def to_data(kernel: Kernel) -> dict[str, Any]:
    """All but the assembly and the binary."""
    return {
        "arch": kernel.arch,
        "problem": _converter().unstructure(kernel.problem),
        "resources": {function: dict(used) for function, used in kernel.module.resources.items()},
        "suffixes": kernel.module.suffixes,
        "entries": _converter().unstructure(kernel.entries, list[Entry]),
    }


def from_data(data: Any, assembly: str, binary: bytes) -> Kernel:
    structure = _converter().structure
    resources = structure(data["resources"], dict[str, dict[str, int]])
    module = Module(assembly, binary, resources, structure(data["suffixes"], tuple[str, str]))
    entries = structure(data["entries"], tuple[Entry, ...])
    return Kernel(structure(data["problem"], Problem), str(data["arch"]), entries, module)


def pack(kernel: Kernel) -> dict[str, Any]:
    """All of it, as JSON can hold it."""
    code = {"assembly": kernel.module.assembly, "binary": base64.b64encode(kernel.module.binary).decode()}
    return to_data(kernel) | code


def unpack(data: Any) -> Kernel:
    return from_data(data, data["assembly"], base64.b64decode(data["binary"]))


def name(kernel: Kernel) -> str:
    """A C identifier and a file stem, which differs between any two kernels."""
    problem = kernel.problem
    words = [kernel.arch, problem.a.name, *[problem.b.name] * (problem.b != problem.a), problem.d.name, problem.layout]
    mark = digest(json.dumps(to_data(kernel)["entries"]).encode() + kernel.module.assembly.encode())[:8]
    return re.sub(r"[^A-Za-z0-9]", "_", "_".join(["gemm", *words, *["bias"] * bool(problem.bias), mark]))


def _plan_digest(data: dict[str, Any]) -> str:
    """Does not depend on how the JSON is laid out."""
    return digest(json.dumps({key: value for key, value in data.items() if key != "sha256"}, sort_keys=True).encode())


def save(kernel: Kernel, folder: Path, stem: str, with_launcher: bool = True) -> dict[str, Path]:
    """Writes the assembly, the binary, the C launcher and, last, the manifest; returns their paths."""
    module = kernel.module
    if not all(re.fullmatch(r"\.[A-Za-z0-9]+", suffix) for suffix in module.suffixes):
        raise RequestError(f"{module.suffixes} are not suffixes of file names")
    contents = {"assembly": module.assembly.encode(), "binary": module.binary}
    paths = {part: folder / f"{stem}{suffix}" for part, suffix in zip(contents, module.suffixes, strict=True)}
    files = {part: {"file": paths[part].name, "sha256": digest(data)} for part, data in contents.items()}
    data = {"format": FORMAT, "version": VERSION, "name": stem, **files, **to_data(kernel)}
    for suffix, text in launcher.files(kernel, stem).items() if with_launcher else ():
        part = {".c": "launcher", ".h": "header"}[suffix]
        contents[part], paths[part] = text.encode(), folder / f"{stem}{suffix}"
    lines = (
        f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in (data | {"sha256": _plan_digest(data)}).items()
    )
    contents["manifest"], paths["manifest"] = ("{\n" + ",\n".join(lines) + "\n}\n").encode(), folder / f"{stem}.json"
    marked = [paths[part] for part in ("launcher", "header", "manifest") if part in paths]
    if not any(map(os.path.exists, marked)):  # or else the assembly and the binary there are an earlier kernel's
        marked = [path for part, path in paths.items() if os.path.isfile(path) and storage.read(path) != contents[part]]
    storage.spare(marked)
    storage.write({path: contents[part] for part, path in paths.items()})
    return paths


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Names the file, whatever goes wrong as its JSON is taken apart."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{path}: {error}") from None
    except Exception as error:  # of json, of cattrs, or of any constructor
        raise RequestError(f"{path} is not {kind}: {type(error).__name__}: {error}") from None


def load(manifest: str | os.PathLike[str]) -> Kernel:
    content = storage.read(path := storage.path(manifest))
    with reading(path, "a kernel's manifest"):
        return _load(path, json.loads(content))


def _load(path: Path, data: Any) -> Kernel:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise RequestError("it is JSON, but not a kernel's manifest")
    if isinstance(data["version"], int) and data["version"] > VERSION:
        raise RequestError(f"it has version {data['version']!r}, and this gemmforge reads {VERSION}: upgrade gemmforge")
    # The plan and the code are one unit: an edit to either alone makes a kernel write where it should not.
    if data["sha256"] != _plan_digest(data):
        raise RequestError("its values have changed since it was written: generate the kernel again")

    def read(part: str) -> bytes:
        file = data[part]["file"]
        if Path(file).name != file:
            raise RequestError(f"its {part} {file!r} is not a file beside it")
        content = storage.read(path.with_name(file))
        if part == "assembly":  # as an editor or git may have saved it
            content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        if digest(content) != data[part]["sha256"]:
            raise RequestError(f"{file} has changed since it was written: generate the kernel again")
        return content

    kernel = from_data(data, read("assembly").decode(), read("binary"))
    if unknown := {name for value in _expressions(kernel) for name in value.variables} - {*integers(kernel.problem)}:
        raise RequestError(f"its plan reads {', '.join(sorted(unknown))}, which its calls do not have")
    return kernel


def _expressions(kernel: Kernel) -> Iterator[expr.Expr]:
    for entry in kernel.entries:
        yield from (entry.condition, entry.workspace, *(launch.grid for launch in entry.launches))
        for value in (argument.value for launch in entry.launches for argument in launch.arguments):
            for each in value if isinstance(value, tuple) else ():
                yield from (each.base, *each.extents, *each.strides, *each.box)
            yield from [value] if isinstance(value, expr.Expr) else []
