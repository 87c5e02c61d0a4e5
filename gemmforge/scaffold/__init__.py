"""`gemmforge new-plugin`: writes a plugin's project from one of the two templates beside this file."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from gemmforge import storage
from gemmforge.command import Json
from gemmforge.errors import RequestError

_HERE = Path(__file__).parent


def new_plugin(
    name: Annotated[str, typer.Argument(help="Of the folder, of the target, and of its device NAME:0.")],
    like: Annotated[
        str | None, typer.Option(metavar="ARCH", help="Derive a GPU from this one. By default, target the host CPU.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write an installable, working plugin into ./NAME."""
    paths, target = write(Path(), name, like), name.lower()
    if as_json:
        files = [str(path.absolute()) for path in paths]
        print(json.dumps({"target": target, "device": f"{target}:0", "like": like, "files": files}, indent=2))
    else:
        print(*paths, "", "Next:", f"  pip install -e ./{name}", f"  gemmforge conform --device {target}:0", sep="\n")


def write(where: Path, name: str, like: str | None = None) -> list[Path]:
    """Makes the folder `where / name`, and returns the paths of its files."""
    from importlib.util import find_spec

    from gemmforge import hookspecs, registry

    if not re.fullmatch(r"[A-Za-z]([\w-]{0,38}[A-Za-z0-9])?", name, re.ASCII):
        raise RequestError(f"{name!r} is not a name such as mychip: a letter, then up to 39 letters, digits, - or _")
    folder, target = where / name, name.lower()
    package = f"gemmforge_{target.replace('-', '_')}"
    if folder.exists() and (not folder.is_dir() or any(not each.is_dir() for each in folder.rglob("*"))):
        raise RequestError(f"{folder} is there already; move it, or choose another name")
    if registry.is_taken(target) or find_spec(package):
        raise RequestError(f"an installed plugin, architecture or device has the name {target!r}; choose another")
    words = {"gemmforge_mychip": package, "mychip": target, "API = 0": f"API = {hookspecs.API_VERSION}"}
    words |= {} if like is None else _parent(like)

    files = {folder / "pyproject.toml": _HERE / "pyproject.toml.in", folder / "README.md": _HERE / "README.md.in"}
    for source in sorted((_HERE / ("host-cpu" if like is None else "like-arch")).glob("*.py")):
        files[folder / package / source.name] = source
    texts = (re.sub("|".join(words), lambda word: words[word[0]], each.read_text("utf-8")) for each in files.values())
    storage.write(dict(zip(files, map(str.encode, texts), strict=True)))
    return list(files)


def _parent(arch: str) -> dict[str, str]:
    """The template's words for the architecture that it derives from, and for the plugin that has it."""
    from gemmforge import registry

    name = registry.target(arch).name
    module, device = getattr(registry.owner(name), "__name__", None), registry.device(f"emulator:{name}")
    if module is None or device.arch != name:
        raise RequestError(f"{name} does not come from an importable plugin with an emulator")
    return {"gemmforge_basechip": module, "basechip": name}
