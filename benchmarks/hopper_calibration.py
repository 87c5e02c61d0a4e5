"""Fits sm90's cost constants to timings.

    python benchmarks/hopper_calibration.py measure times.jsonl --shapes 60 --seed 1    # on an H100
    python benchmarks/hopper_calibration.py fit times.jsonl                             # anywhere, with scipy

`measure` draws plain bf16 products at random; `fit` also reads what `hopper.py --candidates N --output FILE` wrote. It
prints the constants for the plugin's target.py, and how close the model's first choice comes to the fastest candidate
that was timed. Shapes that `--held-out` leaves out of the fit show whether that carries over.
"""

import math
import random
from pathlib import Path

import attrs
import hopper
import numpy as np
import typer
from hopper_work import Case

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.cost import CostModel
from gemmforge.core.edges import choices
from gemmforge.core.strategy import Strategy, parse_wishes
from gemmforge_nvidia_hopper.target import COSTS, FITTED, NARROW

app = typer.Typer()
BACKEND = registry.backend("sm90")
FREE = [field.name for field in attrs.fields(type(COSTS)) if field.name not in ("clock", "matrix_units")]
DOUBT, REGRET = 0.01, 4  # how near a modelled time is as good as the least; and the weight of a choice's lost time


def described(case, times):
    """The product that the kernels' loops do, its candidates, the seconds of their other passes, and the timings."""
    problem, facts, _ = hopper.planned(case, "cpu", device="emulator:sm90")
    rows = [each for each in times.values() if "strategy" in each and not each["fault"]]
    strategies = [Strategy(**parse_wishes(each["strategy"])) for each in rows]
    ways = [planner.way_of(BACKEND.target, problem, each) for each in strategies]
    for way in dict.fromkeys(ways):
        own = [index for index, each in enumerate(ways) if each == way]
        inner, known = way.inner, way.facts(facts)
        found = [(strategies[i], choices(BACKEND.edges, BACKEND.target, inner, known, strategies[i])[0]) for i in own]
        passes = way.seconds(BACKEND.target, problem, BACKEND.target.units)
        yield problem, inner, found, passes, [math.log(rows[i]["microseconds"] / 1e6) for i in own]


def draw(rng):
    """A shape of up to a millisecond. Some are skinny, small or deep, and most have a ragged dimension."""
    while True:
        sizes = [round(2 ** rng.uniform(9.2, 14.5)) for _ in "mnk"]
        kind = rng.choice(["any", "any", "skinny", "small", "deep"])
        if kind == "skinny":
            sizes[0] = round(2 ** rng.uniform(2, 8))
        elif kind != "any":
            depth = (9, 11) if kind == "small" else (12, 17)
            widths = (9.2, 11) if kind == "small" else (5, 10)
            sizes = [round(2 ** rng.uniform(*exponents)) for exponents in (widths, widths, depth)]
        multiples = [rng.choice([64, 64, 8]) if rng.random() < 0.6 else rng.choice([1, 1, 2, 4]) for _ in "mnk"]
        shape = [max(size // each, 1) * each for size, each in zip(sizes, multiples, strict=True)]
        if 1e8 < math.prod(shape) < 2e11:
            return tuple(shape), rng.choice(["rcr", "rcr", "rcr", "rrr", "rrr", "crr"])


@app.command()
def measure(output: Path, shapes: int = 60, seed: int = 1, candidates: int = 8) -> None:
    rng = random.Random(seed)
    hopper.run([Case("bf16", *draw(rng)) for _ in range(shapes)], output, candidates, 0.015)


@app.command()
def fit(timings: list[Path], held_out: float = 0, seed: int = 1) -> None:
    """Least squares on the logarithm of the time, above all on the differences among one shape's candidates.

    The time that the model's choice would lose counts too. To give that a slope, the choice is made a soft one.
    """
    from scipy.optimize import least_squares

    groups = [list(described(*each)) for path in timings for each in hopper.results(path).items()]
    random.Random(seed).shuffle(groups)
    unseen, groups = groups[: round(held_out * len(groups))], groups[round(held_out * len(groups)) :]
    start = {name: getattr(COSTS, name) for name in FREE} | FITTED | NARROW

    def predictions(factors, groups=groups):
        values = dict(zip(start, np.exp(factors) * list(start.values()), strict=True))
        for table in (FITTED, NARROW):
            table.update({name: values[name] for name in table})
        target = attrs.evolve(BACKEND.target, costs=attrs.evolve(COSTS, **{name: values[name] for name in FREE}))
        for ways in groups:
            modelled = [
                CostModel(target, inner, found).seconds(problem.shape, target.units, problem.count) + passes
                for problem, inner, found, passes, _ in ways
            ]
            yield np.log(np.concatenate(modelled)), np.concatenate([each[-1] for each in ways])

    def residuals(factors):
        parts = [0.05 * factors]  # constants that the timings say little about stay near where they were
        for modelled, measured in predictions(factors):
            error, weight = modelled - measured, np.exp(3 * (measured.min() - measured))
            mean = np.average(error, weights=weight)
            chosen = np.exp((modelled.min() - modelled) / DOUBT)
            regret = np.average(measured - measured.min(), weights=chosen)
            parts += [(error - mean) * weight, [0.3 * mean, REGRET * regret]]
        return np.concatenate(parts)

    def report(label, factors):
        for name, own in (("fitted", groups), ("held out", unseen))[: 1 + bool(unseen)]:
            lost = [times.min() - times[model.argmin()] for model, times in predictions(factors, own)]
            print(f"{label}, {name}: {np.exp(np.mean(lost)):.3f} of the fastest, at worst {np.exp(min(lost)):.3f}")

    report("before", np.zeros(len(start)))
    factors = least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.03, max_nfev=10).x
    report("after", factors)
    print({name: float(f"{value * math.exp(x):.3g}") for (name, value), x in zip(start.items(), factors, strict=True)})


if __name__ == "__main__":
    app()
