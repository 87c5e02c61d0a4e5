"""The shapes to time: listed ones, and fresh ones that nobody has tuned to."""

import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gemmforge.core.problem import VECTOR, Problem, Shape
from gemmforge.errors import RequestError
from gemmforge.runtime.options import parse_shape
from gemmforge.workloads import numbered_lines, table

DEFAULT = Path(__file__).with_name("shapes.csv")
_GRAIN = 64
_SKINNY = 128  # rows or columns, at most


class Case(NamedTuple):
    kind: str  # its class: aligned, ragged, skinny, or any name from a list
    shape: Shape
    layout: str

    def __str__(self) -> str:
        return f"{self.shape} {self.layout}"

    @property
    def leading(self) -> set[str]:
        """The dimensions along which some matrix is contiguous."""
        return {Problem(layout=self.layout).dimensions(matrix)[1] for matrix in "abd"}

    def neighbour(self) -> Shape:
        """The aligned neighbour: leading extents rounded up to 64."""
        sizes = self.shape._asdict()
        return self.shape._replace(**{name: sizes[name] + -sizes[name] % _GRAIN for name in self.leading})


def case(shape: str, layout: str = "", kind: str = "") -> Case:
    """Without a `kind`, it is classed by its sizes, as 16-bit matrices."""
    problem = Problem(layout=layout.lower() or "rcr", shape=parse_shape(shape))
    if not all(problem.shape):
        raise RequestError(f"shape {problem.shape} is empty, so there is nothing to time")
    found = Case(kind.lower(), problem.shape, problem.layout)
    ragged = any(getattr(found.shape, name) * problem.a.size % VECTOR for name in found.leading)
    guess = "ragged" if ragged else "skinny" if min(found.shape[:2]) <= _SKINNY else "aligned"
    return found._replace(kind=found.kind or guess)


def read(path: Path) -> list[Case]:
    """A CSV file with the columns m, n and k, and perhaps layout and class. A bad row is an error."""

    def reject(line: int, cause: object) -> None:
        raise RequestError(f"{path}, line {line}: {cause}") from None

    cases = []
    with numbered_lines(path) as lines:
        if not (first := next(filter(None, (table.header(text) for _, text in lines)), None)):
            raise RequestError(f"{path} needs a header that names the columns m, n and k")
        for line, head, cells in table.rows(first, lines, reject):
            try:
                sizes, row = table.fields(head, cells)
                cases.append(case("x".join(map(str, sizes)), row.get("layout", ""), row.get("class", "")))
            except RequestError as error:
                reject(line, error)
    return cases


def fresh(cases: Iterable[Case], seed: int) -> Iterator[Case]:
    """Each case twice, its sizes scaled by 0.6 to 1.6 with their remainders modulo 64 kept; sizes below 64 stay."""
    rng = random.Random(seed)

    def scale(size: int) -> int:
        rest = size % _GRAIN
        return size if size < _GRAIN else max(1, round((size * rng.uniform(0.6, 1.6) - rest) / _GRAIN)) * _GRAIN + rest

    for each in cases:
        for _ in range(2):
            yield each._replace(shape=Shape(*map(scale, each.shape)))
