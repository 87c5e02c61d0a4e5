"""One line of the wide benchmark's table, and the table."""

import math
from collections.abc import Iterable
from typing import NamedTuple


class Row(NamedTuple):
    what: str
    ours: float
    theirs: float = math.nan
    peer: str = ""  # none, for a figure that stands alone
    unit: str = ""
    more_is_better: bool = False
    wanted: float = 0  # the least ratio that the project promises

    @property
    def ratio(self) -> float:
        """Above 1 where gemmforge is the better."""
        top, bottom = (self.ours, self.theirs) if self.more_is_better else (self.theirs, self.ours)
        return top / bottom if bottom else math.inf if top else 1

    @property
    def missed(self) -> bool:
        return self.ratio < self.wanted

    def __str__(self) -> str:
        ours, theirs = (f"{x:.{0 if x >= 100 else 3}{'f' if x >= 100 else 'g'}} {self.unit}".strip() for x in self[1:3])
        promise = f" ({'MISSES' if self.missed else 'wanted:'} {self.wanted:.3g})" * bool(self.wanted)
        beside = f"{theirs}, {self.peer} | {self.ratio:.2f}{promise}" if self.peer else "|"
        return f"| {self.what} | {ours} | {beside} |"


def show(rows: Iterable[Row]) -> list[Row]:
    """Prints each row as soon as it is measured."""
    print("| what | gemmforge | peer | ratio |\n|---|---|---|---|")
    shown = []
    for row in rows:
        print(row, flush=True)
        shown.append(row)
    return shown
