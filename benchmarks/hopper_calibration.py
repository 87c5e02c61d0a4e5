"""Fits sm90's cost constants to timings of randomly drawn shapes.

    python benchmarks/hopper_calibration.py measure timings.json --shapes 60 --seed 1    # on an H100, with torch
    python benchmarks/hopper_calibration.py fit timings.json                             # anywhere, with scipy

`fit` prints the constants for the plugin's target.py, and how close the model's first choice comes to the fastest
candidate that was timed.
"""

import functools
import json
import math
import multiprocessing
import random
from pathlib import Path

import attrs
import numpy as np
import typer

import gemmforge
from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.cost import CostModel
from gemmforge.core.edges import choices
from gemmforge.core.problem import Facts, Problem, Shape
from gemmforge.core.strategy import Strategy, parse_wishes
from gemmforge.errors import Refusal
from gemmforge.runtime import dispatch
from gemmforge_nvidia_hopper.target import COSTS, FITTED

app = typer.Typer()
BACKEND = registry.backend("sm90")
FREE = [field.name for field in attrs.fields(type(COSTS)) if field.name not in ("clock", "matrix_units", "cache_bytes")]


def describe(shape, layout):
    problem = Problem(layout=layout, shape=Shape(*shape))
    return problem, Facts.of(problem, problem.dense_call())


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
            return shape, rng.choice(["rcr", "rcr", "rcr", "rrr", "rrr", "crr"])


def builds(shape, layout, strategy):
    try:
        return bool(dispatch.entry_kernel(BACKEND, *describe(shape, layout), strategy))
    except Refusal:
        return False


def multiply(strategy, a, b, out):
    return gemmforge.matmul(a, b, out=out, strategy=strategy)


@app.command()
def measure(output: Path, shapes: int = 60, seed: int = 1, best: int = 5, others: int = 7) -> None:
    """Times the model's best candidates for each shape, and some drawn from further down."""
    rng, plans = random.Random(seed), []
    pool = multiprocessing.get_context("fork").Pool()
    for shape, layout in (draw(rng) for _ in range(shapes)):
        ranked = planner.rank(BACKEND, *describe(shape, layout)).candidates
        near = [each for each in ranked[best:] if each.seconds < 1.3 * ranked[0].seconds]
        chosen = [each.strategy for each in ranked[:best] + rng.sample(near, min(others, len(near)))]
        plans.append((shape, layout, {each: pool.apply_async(builds, (shape, layout, each)) for each in chosen}))

    from gemmforge.bench import timing  # after the fork, as it loads torch

    rows = []
    for shape, layout, built in plans:
        contenders = {str(each): functools.partial(multiply, each) for each, job in built.items() if job.get()}
        for strategy, result in timing.measure(contenders, timing.Inputs.draw(shape, layout), 0.025).items():
            if result.fault:
                print(shape, layout, strategy, result.fault)
            else:
                rows.append({"shape": shape, "layout": layout, "strategy": strategy, "us": result.microseconds})
        timing.settle()
        output.write_text(json.dumps(rows))


@app.command()
def fit(timings: list[Path]) -> None:
    """Least squares on the logarithm of the time, above all on the differences among one shape's candidates."""
    from scipy.optimize import least_squares

    groups = {}
    for path in timings:
        for row in json.loads(path.read_text()):
            problem, facts = describe(row["shape"], row["layout"])
            strategy = Strategy(**parse_wishes(row["strategy"]))
            found = choices(BACKEND.edges, BACKEND.target, problem, facts, strategy)[0]
            groups.setdefault((path, problem), []).append(((strategy, found), math.log(row["us"] / 1e6)))
    start = {name: getattr(COSTS, name) for name in FREE} | FITTED

    def predictions(factors):
        values = dict(zip(start, np.exp(factors) * list(start.values()), strict=True))
        FITTED.update({name: values[name] for name in FITTED})
        target = attrs.evolve(BACKEND.target, costs=attrs.evolve(COSTS, **{name: values[name] for name in FREE}))
        for (_, problem), rows in groups.items():
            candidates, measured = zip(*rows, strict=True)
            yield (
                np.log(CostModel(target, problem, candidates).seconds(problem.shape, target.units)),
                np.array(measured),
            )

    def residuals(factors):
        parts = [0.02 * factors]  # constants that the timings say little about stay near where they were
        for modelled, measured in predictions(factors):
            error, weight = modelled - measured, np.exp(3 * (measured.min() - measured))
            mean = np.average(error, weights=weight)
            parts += [(error - mean) * weight, [0.3 * mean]]
        return np.concatenate(parts)

    def report(label, factors):
        reached = [math.exp(times.min() - times[model.argmin()]) for model, times in predictions(factors)]
        print(f"{label}: {np.exp(np.mean(np.log(reached))):.3f} of the fastest, at worst {min(reached):.3f}")

    report("before", np.zeros(len(start)))
    factors = least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.03, max_nfev=15).x
    report("after", factors)
    print({name: float(f"{value * math.exp(x):.3g}") for (name, value), x in zip(start.items(), factors, strict=True)})


if __name__ == "__main__":
    app()
