"""Chooses few kernels for many problems, from a table of modelled times."""

import numpy as np

WORST = 1.5  # no problem takes longer than this many times its best, however rarely it is called
_UNSERVED = 1e3  # what a problem without a kernel counts as, in times its best


def cover(seconds: np.ndarray, weights: np.ndarray, tolerance: float) -> list[int]:
    """Columns of a problems × candidates table that bring the weighted time within `tolerance` of the least.

    A time is infinite where the candidate does not serve the problem.

    >>> times = np.array([[1.0, 1.01, 9], [1.4, 1.01, 1.0], [9, 9, 1.0]])
    >>> cover(times, np.array([1, 100, 0]), 0.02)
    [1, 2]
    """
    best = seconds.min(axis=1, initial=np.inf)
    served = np.isfinite(best)
    slowdowns = np.minimum(seconds[served] / best[served, None], _UNSERVED)
    shares = weights[served] * best[served].astype(float)
    shares /= shares.sum() or 1

    def reached(columns: list[int]) -> np.ndarray:
        return np.asarray(slowdowns[:, columns].min(axis=1, initial=_UNSERVED))

    def wasteful(columns: list[int]) -> bool:
        return bool(shares @ (reached(columns) - 1) > tolerance)

    chosen: list[int] = []
    while wasteful(chosen):
        gains = shares @ np.maximum(reached(chosen)[:, None] - slowdowns, 0)
        chosen.append(int(gains.argmax()))
    while len(behind := slowdowns[reached(chosen) > WORST]):
        # The one that helps the most of them, and among those the fastest.
        chosen.append(int(np.where(behind <= WORST, behind, _UNSERVED).sum(axis=0, dtype=float).argmin()))
    for column in list(chosen):  # an early compromise may be of no use any more
        others = [each for each in chosen if each != column]
        if not wasteful(others) and (reached(others) <= WORST).all():
            chosen = others
    return chosen
