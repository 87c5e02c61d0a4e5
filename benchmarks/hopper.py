"""Times every kind of product on an H100 beside its peer, and checks what was timed.

    python benchmarks/hopper.py [KIND...] [--fresh SEED] [--candidates N] [--output times.jsonl]
    python benchmarks/hopper.py --from gemms.log --draw 100 --candidates 12

The kinds are those of `hopper_work.py`, and the method is that of `gemmforge bench`. With --candidates, the planner's
next choices are timed beside its first. Processes compile side by side, and take turns on the GPU.
"""

import collections
import contextlib
import functools
import json
import math
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import statistics
import tempfile
import traceback
from pathlib import Path
from typing import Annotated

import attrs
import torch
import typer
from filelock import FileLock
from hopper_work import AIMS, KINDS, Case, Maker, listed, values
from hopper_work import fresh as freshened
from rows import Row

import gemmforge
from gemmforge import registry, workloads
from gemmforge.bench import timing
from gemmforge.core import planner
from gemmforge.core.problem import Shape
from gemmforge.runtime import ahead, work
from gemmforge.torch import arrays
from gemmforge.workloads.record import Workload

PATIENCE = 20  # seconds on the GPU, after which a kernel is taken to hang
SHARE = 32  # strategies that one process compiles and times together


@attrs.frozen(slots=False, eq=False)
class Inputs(timing.Inputs):
    """Of any kind of work. Results are handed round as floats, so that integers are poisoned too."""

    expected: object = None
    whole: bool = False
    errors: list = attrs.Factory(list)  # root mean squares, as shares of the result's

    @classmethod
    def of(cls, task, seconds):
        sets = [task.draw()]
        read = sum((x.data if isinstance(x, gemmforge.Quantized) else x).nbytes for x in sets[0][:2])
        sets += [task.draw() for _ in range(min(timing.set_count(read, sets[0][2].nbytes, "cuda"), 128) - 1)]
        calls = len(sets) * min(math.ceil(1e-3 / seconds / len(sets)), 128 // len(sets))
        whole = not sets[0][2].is_floating_point()
        sets = [(a, b, out.view(torch.float32) if whole else out) for a, b, out in sets]
        return cls(sets, calls, "dtype" in task.keywords, task.expected, whole)

    @functools.cached_property
    def _reference(self):
        a, b, out = self.sets[-1]
        wide = torch.float64 if out.itemsize > 2 else torch.float32
        wanted = self.expected(values(a, wide), values(b, wide))
        epsilon = 2.0**-9 if self.tf32 else torch.finfo(out.dtype).eps * (a.shape[-1] ** 0.5 if out.itemsize > 2 else 1)
        # Scales make rows and columns of very different sizes.
        rows, columns = (wanted.square().mean(axis, keepdim=True).sqrt() for axis in (-1, -2))
        typical = (rows * columns / rows.square().mean().sqrt()).clamp_(min=rows.mean())
        return wanted, (wanted.abs() + 4 * typical) * epsilon * (not self.whole)

    def fault(self, results, slack=1):
        if self.whole:
            results = [each.view(torch.int32).double() for each in results]
        elif not self._reference[0][..., 0, 1:].any():  # a triangle leaves the poison above it
            results = [each.tril() for each in results]
        self.errors.append(float((results[-1] - self._reference[0]).norm() / self._reference[0].norm()))
        return super().fault(results, slack)

    def contender(self, multiply, slack=1):
        def on_floats(a, b, out):
            result = multiply(a, b, out.view(torch.int32) if self.whole else out)
            return result.view(torch.float32) if self.whole else result

        return timing.Contender(on_floats, self, slack=slack)


def planned(case, place="cuda", **more):
    """The case's problem and facts, and the strategy that a call gets."""
    task = KINDS[case.kind].work(case, Maker(place, filled=False))
    a, b, out = task.draw()
    job = work.plan(ahead.Phantoms(arrays(a, more.get("device"))), a, b, out=out, **task.keywords, **more).job
    count = job.call.get("groups") or math.prod(job.call.get(f"batch{each}", 1) for each in range(3))
    problem = attrs.evolve(job.kernel.problem, shape=Shape(*(job.call[each] for each in "mnk")), count=count)
    return problem, job.entry.facts, job.entry.strategy


def candidates(problem, facts, count):
    """A quarter are the best in the model, and the rest the best of each other kind."""
    ranked = [each.strategy for each in planner.rank(registry.backend("sm90"), problem, facts)]
    kinds = {}
    for each in ranked:
        kind = each.tile, each.swap, each.cluster, each.split, each.stream, each.edges, each.resident
        kinds.setdefault(kind, each)
    best = ranked[: count // 4]
    return best + [each for each in kinds.values() if each not in best][: count - len(best)]


def compiled(case, share, count, place="cuda", **more):
    """By name, the keywords and the modelled seconds of one share of a case's contenders. The default is in each."""
    problem, facts, default = planned(case, place, **more)
    others = [*case.strategies, *(str(each) for each in candidates(problem, facts, count + 1) if each != default)]
    found, refusals = {}, {}
    for name in ["default", *others[: len(case.strategies) + count][share * SHARE :][:SHARE]]:
        keywords = {} if name == "default" else {"strategy": name}
        try:
            strategy = planned(case, place, **keywords, **more)[2]
        except gemmforge.Error as refusal:
            refusals[name] = {"fault": str(refusal)}
            continue
        wishes = attrs.asdict(strategy, recurse=False)
        modelled = next(iter(planner.rank(registry.backend("sm90"), problem, facts, wishes)), (0, 1e-4))[1]
        found[name] = keywords, {"strategy": str(strategy), "modelled": modelled * 1e6}
    return found, refusals


def timed(case, found, seconds, place="cuda"):
    task = KINDS[case.kind].work(case, Maker(place, filled=True))
    estimate = found["default"][1]["modelled"] / 1e6
    inputs = Inputs.of(task, estimate)
    rival = inputs
    if task.rival and task.rival.draw is task.draw:
        rival = attrs.evolve(inputs, expected=task.rival.expected, errors=[])
    elif task.rival:
        rival = Inputs.of(task.rival, estimate)

    def ours(keywords, a, b, out):
        return gemmforge.matmul(a, b, out=out, **task.keywords, **keywords)

    contenders = {"peer": rival.contender(task.peer, slack=8)}  # torch lets cuBLAS round the parts of a split K
    contenders |= {name: inputs.contender(functools.partial(ours, each[0])) for name, each in found.items()}
    rows = {}
    for name, each in timing.measure(contenders, inputs, seconds).items():
        errors = contenders[name].inputs.errors
        error = {} if math.isnan(each.microseconds) else {"error": errors.pop(0)}
        rows[name] = attrs.asdict(each) | error | found.get(name, ({}, {}))[1]
    return rows


def worker(tasks, taken, count, seconds, lock, output):
    """Ends with a status of 1 after a failure, which may have spoiled its context."""
    timed(Case("bf16", (2048, 64, 2048)), {"default": ({}, {"modelled": 1e3})}, 0)  # loads what timing needs
    while True:
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= len(tasks):
            return
        (case, share), row = tasks[index], {}
        try:
            found, refusals = compiled(case, share, count)
            task = KINDS[case.kind].work(case, Maker("cuda", filled=False))
            with contextlib.suppress(RuntimeError):  # the peer loads its library now, and fails again when it is timed
                task.peer(*(task.rival or task).draw())
            timing.settle()
            with lock:
                signal.alarm(PATIENCE)
                row["times"] = timed(case, found, seconds) | refusals
                timing.settle()
                signal.alarm(0)
        except Exception:
            row["failure"] = traceback.format_exc()
        with output.open("a") as file:
            file.write(json.dumps(case._asdict() | row) + "\n")
        if "failure" in row:
            os._exit(1)


def run(cases, output, count=0, seconds=0.05, workers=None, lock=None):
    """Appends a line of JSON to `output` for each share of each case. Nothing may have used CUDA in this process."""
    tasks = [(x, share) for x in cases for share in range(max(math.ceil((len(x.strategies) + count) / SHARE), 1))]
    context, lock = multiprocessing.get_context("fork"), lock or Path(tempfile.gettempdir(), "gemmforge-gpu.lock")
    taken, running = context.Value("i", 0), {}

    def start():
        process = context.Process(target=lambda: worker(tasks, taken, count, seconds, FileLock(lock), Path(output)))
        process.start()
        running[process.sentinel] = process

    for _ in range(min(workers or os.cpu_count(), len(tasks))):
        start()
    restarts = len(tasks)
    while running:
        for sentinel in multiprocessing.connection.wait(running):
            (process := running.pop(sentinel)).join()
            if process.exitcode and taken.value < len(tasks) and (restarts := restarts - 1) > 0:
                start()


def results(output):
    """Each case's peer and contenders. Shares are timed apart, so each is scaled to the first one's default."""
    found = {}
    for row in map(json.loads, Path(output).read_text().splitlines()):
        case = Case(row["kind"], tuple(row["shape"]), row["layout"], row["count"], row["label"])
        times = found.setdefault(case, {})
        own = row.get("times") or {"default": {"fault": row["failure"]}}
        scale = 1
        if not (times.get("default", own["default"])["fault"] or own["default"]["fault"]):
            scale = times.get("default", own["default"])["microseconds"] / own["default"]["microseconds"]
        for name, each in own.items():
            times.setdefault(name, each if each["fault"] else each | {"microseconds": each["microseconds"] * scale})
    return found


def report(output, verbose=False):
    ratios = collections.defaultdict(list)
    for case, times in results(output).items():
        faults = {name: each["fault"] for name, each in times.items() if each["fault"]}
        good = {name: each["microseconds"] for name, each in times.items() if name not in faults}
        if {"peer", "default"} <= good.keys():
            own, peer, best = good["default"], good["peer"], min(good[name] for name in good if name != "peer")
            ratios[case.label or case.kind].append((peer / own, best / own))
            print(f"{case}: {own:.1f} µs, peer {peer:.1f}, {peer / own:.2f}×" + f", best {best:.1f}" * (best < own))
        for name in sorted(good, key=good.get) if verbose else ():
            each = times[name]
            notes = f"model {each.get('modelled', 0):8.1f} error {each['error']:.1e}"
            print(f"  {good[name]:8.1f} {notes} {name * (name in ('peer', 'default'))} {each.get('strategy', '')}")
        for name, fault in faults.items():
            print(f"FAULT {case}, {name}: {fault[-400:]}")
    print("\n| class | shapes | over the peer | worst | of the best candidate |\n|---|---|---|---|---|")
    for label, pairs in ratios.items():
        speeds, shares = zip(*pairs, strict=True)
        means = [statistics.geometric_mean(each) for each in (speeds, shares)]
        print(f"| {label} | {len(pairs)} | {means[0]:.2f} | {min(speeds):.2f} | {means[1]:.3f} |")


def tabulated(output):
    """A row of geometric means for each class, and one for each shape that is under 0.9 of its peer."""
    classes = collections.defaultdict(dict)
    for case, times in results(output).items():
        for name in ("default", "peer"):
            if times[name]["fault"]:
                raise RuntimeError(f"{case}, {name}: {times[name]['fault']}")
        classes[case.label or case.kind][case] = times["default"]["microseconds"], times["peer"]["microseconds"]
    for label, times in classes.items():
        peer, means = (
            KINDS[next(iter(times)).kind].peer,
            map(statistics.geometric_mean, zip(*times.values(), strict=True)),
        )
        yield Row(f"{label}, {len(times)} shapes", *means, peer, "µs", wanted=AIMS.get(label, 0))
        shapes = (Row(str(case), *pair, peer, "µs", wanted=0.9) for case, pair in times.items())
        yield from (row for row in shapes if row.missed)


def drawn(files, count, seed):
    """Distinct products from users' files, as bf16."""
    calls = {call for file in files for call in workloads.read(file, Workload()).calls}
    kinds = {Case("batch" if x.batch > 1 else "bf16", x[:3], x.layout or "rcr", x.batch, "real") for x in calls}
    return random.Random(seed).sample(sorted(kinds), min(count, len(kinds)))


def main(
    kinds: Annotated[list[str] | None, typer.Argument()] = None,
    fresh: Annotated[list[int] | None, typer.Option(help="Shapes near the listed ones instead. Repeatable.")] = None,
    files: Annotated[list[Path] | None, typer.Option("--from", help="Draw the shapes from these files.")] = None,
    draw: int = 100,
    count: Annotated[int, typer.Option("--candidates")] = 0,
    seconds: float = 0.05,
    workers: int | None = None,
    output: Path | None = None,
    verbose: bool = False,
):
    cases = drawn(files, draw, (fresh or [0])[0]) if files else listed(*kinds or ())
    if fresh and not files:
        cases = [case for seed in fresh for case in freshened(cases, seed)]
    with tempfile.TemporaryDirectory() as folder:
        output = output or Path(folder, "times.jsonl")
        output.write_text("")
        run(cases, output, count, seconds, workers)
        report(output, verbose)


if __name__ == "__main__":
    typer.run(main)
