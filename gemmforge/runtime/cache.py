"""The disk cache: one checksummed file for each key, put in place by a rename.

A kill leaves no partial entry, a damaged entry reads as a miss, and two processes that write one key write equal files.
"""

import contextlib
import hashlib
import importlib.util
import inspect
import json
import os
import pkgutil
import uuid
import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from gemmforge import registry


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gemmforge")
    return Path(os.environ.get("GEMMFORGE_CACHE_DIR") or default).expanduser()


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def generator() -> str:
    """A digest of the source of gemmforge, of each plugin's package, and of all packages named `gemmforge*`."""
    plugins = registry.manager().list_name_plugin()
    modules = (inspect.getmodule(plugin) for _, plugin in plugins)
    packages = frozenset(module.__name__.partition(".")[0] for module in modules if module)
    return f"{_source_digest(packages)} {' '.join(name for name, _ in plugins)}"


def _sources(package: str) -> Iterable[Path]:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a script, or a module made in memory
        spec = None
    if spec and spec.submodule_search_locations:
        return sorted(path for folder in spec.submodule_search_locations for path in Path(folder).rglob("*.py"))
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []


@cache
def _source_digest(packages: frozenset[str]) -> str:
    named = {module.name for module in pkgutil.iter_modules() if module.name.startswith("gemmforge")}
    paths = (path for package in sorted({"gemmforge", *packages, *named}) for path in _sources(package))
    return digest(b"\0".join(path.read_bytes() for path in paths))


def _path(key: str) -> Path:
    return directory() / f"{digest(key.encode())}.entry"


def read(key: str) -> Any:
    """The stored value, or None."""
    try:
        checksum, _, body = _path(key).read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(body) if checksum == digest(key.encode() + body).encode() else None


def write(key: str, value: Any) -> None:
    body = json.dumps(value).encode()
    try:
        replace(_path(key), digest(key.encode() + body).encode() + b"\n" + body)
    except OSError as error:
        message = f"gemmforge cannot write its cache in {directory()} ({error.strerror}); set GEMMFORGE_CACHE_DIR"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def remove(key: str) -> None:
    with contextlib.suppress(OSError):
        _path(key).unlink()


def replace(path: Path, data: bytes) -> None:
    """Writes a file so that readers find the old one or the new one, whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
