"""A measurement that fails is a row of the table, and the others go on."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator

from rows import Row


class Failed(Row):
    missed = True

    @classmethod
    def of(cls, what: str, reason: str) -> "Failed":
        return cls(f"{what}: {' '.join(reason.replace('|', '/').split())[-300:]}", math.nan)

    def __str__(self) -> str:
        return f"| {self.what} | FAILED | | |"


def attempted(what: str, rows: Callable[..., Iterable[Row]], *arguments: object) -> Iterator[Row]:
    try:
        yield from rows(*arguments)
    except Exception as error:
        traceback.print_exc()
        yield Failed.of(what, f"{type(error).__name__}: {error}"[:300])
