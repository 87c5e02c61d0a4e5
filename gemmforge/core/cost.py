"""The cost model: each candidate's time on a shape, from its tile, its edge strategies and the target's constants."""

from collections.abc import Sequence

import numpy as np

from gemmforge.core.edges import Choice
from gemmforge.core.problem import Problem, Shape
from gemmforge.core.strategy import Overlap, Route, Strategy
from gemmforge.core.target import Target
from gemmforge.core.tiling import atom_shape


class CostModel:
    """Holds what does not depend on the shape as arrays over the candidates, so ranking is a few array calls."""

    def __init__(
        self, target: Target, problem: Problem, candidates: Sequence[tuple[Strategy, Sequence[Choice]]]
    ) -> None:
        self.costs, self.problem = target.costs, problem
        rows = [_features(target, problem, strategy, choices) for strategy, choices in candidates]
        self.features = {name: np.array([row[name] for row in rows], float) for name in rows[0]}

    def seconds(self, shape: Shape, units: int) -> np.ndarray:
        costs, problem, f = self.costs, self.problem, self.features
        m, n, k = (max(size, 1) for size in shape)
        tiles = np.ceil(m / f["span_m"]) * np.ceil(n / f["span_n"]) * f["tiles_in_span"]
        steps = np.ceil((k + f["lead"]) / f["depth"])
        rounds = np.ceil(tiles / np.maximum(units // f["members"] * f["members"], f["members"]))
        busy = np.minimum(tiles / rounds / units, 1)

        step = _overlapped(f["multiply"], f["shared"], f["traffic"] / costs.cache * np.maximum(busy, 0.5)) + f["step"]
        loop = rounds * (steps * step + f["tile"]) + (1 + (rounds - 1) * f["exposed"]) * f["store"]
        a, b, d = m * k * problem.a.size, n * k * problem.b.size, m * n * problem.d.size
        passes = f["passes_a"] * a + f["passes_b"] * b
        before = passes / costs.memory + (passes > 0) * costs.launch
        cycles = before + costs.launch + _overlapped(loop, (a + b + d) / costs.memory)
        return np.asarray(cycles / costs.clock)


def _overlapped(*times: np.ndarray | float) -> np.ndarray:
    """The time of things that run side by side: the longest, and somewhat more if another comes close to it."""
    return np.asarray(sum(np.power(time, 6.0) for time in times) ** (1 / 6))


def _features(target: Target, problem: Problem, strategy: Strategy, choices: Sequence[Choice]) -> dict[str, float]:
    atom, costs = target.atom(strategy.atom), target.costs
    m, n, depth = strategy.tile
    atom_m, atom_n, atom_k = atom_shape(atom, strategy)
    waves, overheads = strategy.waves[0] * strategy.waves[1], [choice.overhead for choice in choices]
    steps = [choice.access.step for choice in choices[:2]]
    tile_bytes = (m * depth * problem.a.size, n * depth * problem.b.size)
    # A fragment is read once by each wave that uses it; a tile that the atom reads in place, once for each atom.
    readers = [
        (n // atom_n, m // atom_m)[axis]
        if route == Route.SHARED
        else strategy.waves[1 - axis] * (route != Route.REGISTERS)
        for axis, route in enumerate(strategy.routes)
    ]
    return {
        "span_m": m * steps[0] * strategy.cluster[0],
        "span_n": n * steps[1] * strategy.cluster[1],
        "tiles_in_span": steps[0] * steps[1] * strategy.cluster[0] * strategy.cluster[1],
        "members": strategy.cluster[0] * strategy.cluster[1],
        "depth": depth,
        "lead": max(steps) > 1,
        "multiply": m * n * depth / (atom_m * atom_n * atom_k) * atom.cycles / min(waves, costs.matrix_units),
        "shared": sum(size * count for size, count in zip(tile_bytes, readers, strict=True)) / costs.shared,
        "traffic": sum(tile_bytes[i] * overheads[i].traffic / strategy.cluster[1 - i] for i in (0, 1)),
        "step": costs.step + sum(overhead.step for overhead in overheads),
        "tile": sum(overhead.tile for overhead in overheads),
        "store": m * n * problem.d.size * overheads[2].traffic / costs.store,
        "exposed": 0.25 if strategy.overlap == Overlap.DEFERRED else 1,
        "passes_a": overheads[0].passes,
        "passes_b": overheads[1].passes,
    }
