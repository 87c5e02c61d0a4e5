"""The cost model's estimate for one strategy, taken apart into shares that add up to it."""

import math
from typing import Any, NamedTuple

from gemmforge.core.cost import CostModel
from gemmforge.core.edges import choices
from gemmforge.core.kernel import Backend
from gemmforge.core.planner import way_of
from gemmforge.core.problem import Facts, Problem
from gemmforge.core.strategy import Strategy
from gemmforge.core.target import Target


class Cycles(NamedTuple):
    shares: dict[str, float]
    step: dict[str, float]  # what each resource would take for one step along K, by itself
    counts: dict[str, int]
    operations: int

    @classmethod
    def of(cls, backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> "Cycles":
        target = backend.target
        way = way_of(target, problem, strategy)
        assert way, "a ranked strategy names its way"
        passes = way.seconds(target, problem, target.units) * target.costs.clock
        problem, facts = way.inner, way.facts(facts)
        model = CostModel(target, problem, [(strategy, choices(backend.edges, target, problem, facts, strategy)[0])])
        x = {
            name: float(value[0])
            for name, value in (model.features | model.estimate(problem.shape, target.units, problem.count)).items()
        }
        trips, volume = x["rounds"] * x["steps"], _volume(problem)
        multiplying = trips * x["multiply"]
        tiled = x["tiles"] * x["steps"] * x["multiply"] / target.units
        useful = volume / math.prod(strategy.tile) * x["multiply"] / target.units
        # The model's whole loop runs faster when the chip is not at its power limit.
        stalls, between = trips * (x["step"] - x["multiply"]), x["unthrottled"] - trips * x["step"]
        loop = {
            "multiplying": useful,
            "multiplying padding": tiled - useful,
            "idle compute units": multiplying - tiled,
            "stalls in the main loop": stalls,
            "stores and changes of tile": between,
        }
        shares = {name: cycles * x["loop"] / x["unthrottled"] for name, cycles in loop.items()} | {
            "waiting for device memory": x["total"] - x["loop"] - x["launch"] - x["before"] - x["after"],
            "launch": x["launch"],
            "a pass before the GEMM": x["before"],
            "conversions and scales": passes,
            "summing the parts of K": x["after"],
        }
        step = {"multiply": x["multiply"], "shared memory": x["shared"], "copies": x["copies"], "latency": x["latency"]}
        counts = {name: int(x[name]) for name in ("tiles", "parts", "rounds", "steps")}
        return cls(shares, step | {"together": x["step"]}, counts, (8 if problem.accumulate.complex else 2) * volume)

    @property
    def total(self) -> float:
        return sum(self.shares.values())

    def as_data(self, target: Target) -> dict[str, Any]:
        seconds = self.total / target.costs.clock
        return {
            "total": self.total,
            "modelled_microseconds": seconds * 1e6,
            "modelled_tflops": self.operations / seconds / 1e12,
            "units": target.units,
            **self.counts,
            "shares": {name: cycles for name, cycles in self.shares.items() if cycles >= 0.5},
            "step": {name: cycles for name, cycles in self.step.items() if cycles},
        }


def _volume(problem: Problem) -> int:
    """The multiply-adds that it needs."""
    m, n, k = problem.shape
    rows, columns = (n, m) if problem.triangle == "upper" else (m, n)
    side = min(m, n)
    results = side * (side + 1) // 2 + max(rows - columns, 0) * side if problem.triangle else m * n
    return results * k * (1 + problem.epilogue.gated) * (1 if problem.batching.groups else problem.count)


def difference(loser: Cycles, winner: Cycles) -> str:
    """Where a candidate loses most."""
    if math.isclose(loser.total, winner.total):
        return "a tie, which goes to the one that is offered first"
    name = max(loser.shares, key=lambda each: loser.shares[each] - winner.shares[each])
    return f"{name}: {loser.shares[name]:,.0f} cycles against {max(winner.shares[name], 0):,.0f}"
