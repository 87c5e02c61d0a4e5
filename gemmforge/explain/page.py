"""The explanation as one page that needs no other file and runs no script."""

from typing import Any

import jinja2

_SIDE, _LEAST = 520, 14  # pixels: of the matrix's longer side, and the least of any region


def render(data: dict[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    axes = data["tiles"]["axes"]
    longer = max(axes["m"]["size"], axes["n"]["size"])
    drawn = {
        name: _pixels(axis, _SIDE / (max(axis["size"], 1) if name == "k" else longer)) for name, axis in axes.items()
    }
    lines = data["assembly"].splitlines()
    depths = [sum(first <= number <= last for first, last in data["loops"]) for number in range(len(lines) + 1)]
    return templates.get_template("page.html").render(
        data, drawn=drawn, lines=lines, depths=depths, multiply_lines=set(data["multiply_lines"])
    )


def _pixels(axis: dict[str, Any], scale: float) -> dict[str, float]:
    """The lengths of the whole tiles and of the remainder, and the distance between grid lines."""
    whole, rest = (
        max(size * scale, _LEAST) if size else 0 for size in (axis["size"] - axis["remainder"], axis["remainder"])
    )
    every = 1  # where tiles are too small to draw, one line stands for several
    while axis["whole"] and whole / axis["whole"] * every < 4:
        every *= 2
    return {"whole": whole, "rest": rest, "every": every, "grid": whole / max(axis["whole"], 1) * every or _SIDE}
