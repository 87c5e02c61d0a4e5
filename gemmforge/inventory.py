"""The commands `archs` and `devices`: what the installed plugins offer."""

from typing import Annotated, Any

import typer

import gemmforge
from gemmforge.command import Json, print_json, print_table

_EVIDENCE = {
    "assembled": "the vendor's assembler accepts its kernels",
    "checked": "assembled, and passed by the checkers",
    "emulated": "passes in an emulator; not yet run on a chip",
    "run": "passes on the chip",
}


def _print_atoms(as_json: bool) -> None:
    from gemmforge import registry

    rows = [
        {
            "arch": target.name,
            "name": atom.name,
            "unit": "vector" if atom.vector else "matrix",
            "shape": "x".join(map(str, atom.shape)),
            **dict(zip(("a", "b", "sums"), map(str, atom.types), strict=True)),
            # A complex multiply-add is four real ones.
            "flops_per_clock": round((8 if atom.types[2].complex else 2) * atom.rate * target.costs.matrix_units),
            "evidence": atom.evidence,
        }
        for target in registry.targets()
        for atom in target.atoms
    ]
    if as_json:
        print_json({"atoms": rows, "broken_plugins": registry.broken()})
    else:
        headings = ("arch", "atom", "unit", "shape", "A", "B", "sums", "FLOP/CU/clock", "evidence")
        print_table(headings, (list(row.values()) for row in rows))


def _support(arch: str) -> dict[str, str]:
    from gemmforge import registry
    from gemmforge.core.support import support
    from gemmforge.runtime.surveys import survey

    try:
        return support(registry.backend(arch), survey)
    except gemmforge.Error:  # a plugin that lacks a part multiplies nothing
        return {}


def _by_unit(support: Any) -> tuple[str, str, str]:
    ways = {way: " ".join(name for name, each in support.items() if each == way) for way in support.values()}
    return ways.pop("matrix", ""), ways.pop("vector", ""), "; ".join(f"{names} as {way}" for way, names in ways.items())


def archs(
    atoms: Annotated[bool, typer.Option("--atoms", help="List every multiply instruction instead.")] = False,
    as_json: Json = False,
) -> None:
    """List the architectures, with the evidence that their kernels are right."""
    from gemmforge import registry

    if atoms:
        _print_atoms(as_json)
        return
    rows: list[dict[str, Any]] = [
        {
            "name": target.name,
            "aliases": target.aliases,
            "types": sorted({dtype.name for atom in target.atoms for dtype in atom.types[:2]}),
            "support": _support(target.name),
            "evidence": target.evidence,
        }
        for target in registry.targets()
    ]
    if as_json:
        print_json({"archs": rows, "broken_plugins": registry.broken()})
        return
    evidence = {level: f"{level}: {meaning}" for level, meaning in _EVIDENCE.items()}
    cells = [(x["name"], " ".join(x["aliases"]), *_by_unit(x["support"]), evidence[x["evidence"]]) for x in rows]
    print_table(("arch", "products", "matrix unit", "vector unit", "converted", "evidence"), cells)


def devices(as_json: Json = False) -> None:
    """List the devices that are available, and why the rest is not."""
    from gemmforge import registry

    names, missing = registry.devices()
    rows: list[dict[str, Any]] = []
    for name in names:
        try:
            device = registry.device(name)
        except gemmforge.Error as error:
            missing[name] = str(error)
        else:
            rows.append(
                {"name": name} | {key: getattr(device, key) for key in ("arch", "units", "emulated", "identity")}
            )
    if as_json:
        unavailable = [{"name": name, "reason": reason} for name, reason in missing.items()]
        print_json({"devices": rows, "unavailable": unavailable, "broken_plugins": registry.broken()})
        return
    cells = [(row["name"], row["arch"], "emulated" if row["emulated"] else row["identity"]) for row in rows]
    print_table(
        ("device", "arch", "status"), cells + [(name, "", f"unavailable: {why}") for name, why in missing.items()]
    )
