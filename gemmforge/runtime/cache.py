"""The disk cache: one checksummed file for each key, put in place by a rename.

A kill leaves no partial entry, a damaged entry reads as a miss, and two processes that write one key write equal files.
Past its size, the entries that were used longest ago go.
"""

import contextlib
import hashlib
import importlib.util
import inspect
import json
import os
import pkgutil
import re
import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from gemmforge import registry, storage
from gemmforge.errors import RequestError

SIZE_VARIABLE, DEFAULT_MEBIBYTES = "GEMMFORGE_CACHE_MIB", 4096
_OURS = re.compile(r"[0-9a-f]{64}\.entry|\.[0-9a-f]{32}\.tmp")  # the folder may hold a user's files too
_room: dict[Path, int] = {}  # the bytes that this process may write before it looks at that folder's size again


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gemmforge")
    return storage.path(os.environ.get("GEMMFORGE_CACHE_DIR") or default)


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
        checksum, _, body = storage.read(path := _path(key)).partition(b"\n")
    except RequestError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return json.loads(body) if checksum == digest(key.encode() + body).encode() else None


def write(key: str, value: Any) -> None:
    body, folder = json.dumps(value).encode(), directory()
    if _room.get(folder, 0) < len(body):
        _room[folder] = _evict(folder)
    _room[folder] = _room.get(folder, 0) - len(body)
    try:
        storage.write({_path(key): digest(key.encode() + body).encode() + b"\n" + body}, durable=False)
    except RequestError as error:
        cause = str(error).rpartition(": ")[2]
        message = f"gemmforge cannot write its cache in {folder} ({cause}); set GEMMFORGE_CACHE_DIR"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _evict(folder: Path) -> int:
    """Leaves a sixteenth of the cache's size free, and returns that."""
    text = os.environ.get(SIZE_VARIABLE, "").strip() or str(DEFAULT_MEBIBYTES)
    if not re.fullmatch("[0-9]{1,12}", text):
        raise RequestError(f"{SIZE_VARIABLE} is a whole number of MiB, such as {DEFAULT_MEBIBYTES}, not {text!r}")
    size, found = int(text) << 20, []
    with contextlib.suppress(OSError), os.scandir(folder) as files:
        for file in (each for each in files if _OURS.fullmatch(each.name)):
            with contextlib.suppress(OSError):  # another process may be evicting too
                found.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
    left = size - size // 16
    for _, used, path in sorted(found, reverse=True):
        if (left := left - used) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
    return size // 16


def remove(key: str) -> None:
    with contextlib.suppress(OSError):
        _path(key).unlink()
