"""The section `hopper` of the wide benchmark: the kinds of `hopper_work.py`, and then those of `hopper_features.py`."""

import contextlib
import functools
import itertools
import json
import multiprocessing
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import hopper
from failures import Failed, attempted
from hopper_features import FEATURES
from hopper_work import KINDS, Maker, fresh, listed
from rows import Row

from gemmforge.bench import timing

OURS = "gemmforge"
SECONDS = 0.03  # for each contender
MOST_SETS = 128


def tabulated(cases, output, folder):
    """`hopper.py`'s table of the cases that succeeded, and a row for each other one. A hang leaves no timing at all."""
    found, good = hopper.results(output), Path(folder, "good.jsonl")
    lines = []
    for case in cases:
        faults = [f"{name}: {each['fault']}" for name, each in found.get(case, {}).items() if each["fault"]]
        if faults or case not in found:
            yield Failed.of(str(case), "; ".join(faults) or "its process hung or crashed")
        else:
            lines.append(json.dumps(case._asdict() | {"times": found[case]}))
    good.write_text("\n".join(lines))
    yield from hopper.tabulated(good)


def products(seed, names, output):
    with tempfile.TemporaryDirectory() as folder:
        output = output or Path(folder, "times.jsonl")
        output.write_text("")
        command = [sys.executable, hopper.__file__, *names, "--fresh", str(seed), "--output", output]
        subprocess.run(command, stdout=subprocess.DEVNULL)  # whatever it leaves out is shown as failed
        yield from tabulated(fresh(listed(*names), seed), output, folder)


def warm(cases, place="cuda"):
    """Builds our kernels, and loads torch's. What fails here fails again when it is timed."""
    signal.alarm(3 * hopper.PATIENCE)
    for case in cases:
        feature = FEATURES[case.kind].work(case, Maker(place, filled=True))
        operands = feature.draw()
        for call in (feature.ours, *feature.peers.values()):
            with contextlib.suppress(Exception):
                feature.check(call(*operands), *operands[:2])
    timing.settle()
    signal.alarm(0)


def timed(case, place="cuda"):
    """Ours beside its fastest peer, and a row for each contender that fails. Each allocates its own results."""
    feature = FEATURES[case.kind].work(case, Maker(place, filled=True))
    sets = [feature.draw()]
    read = sum(each.data.nbytes for each in sets[0][:2] if each is not None)
    sets += [feature.draw() for _ in range(min(timing.set_count(read, 0, place), MOST_SETS) - 1)]
    inputs, calls, results = timing.Inputs(sets, len(sets)), {OURS: feature.ours, **feature.peers}, {}

    def keep(name, *operands):
        results[name, id(operands[0])] = calls[name](*operands)

    contenders = {name: timing.Contender(functools.partial(keep, name), inputs, checked=False) for name in calls}
    times, failed = {}, []
    for name, each in timing.measure(contenders, inputs, SECONDS).items():
        try:
            assert not each.fault, each.fault
            feature.check(results[name, id(sets[-1][0])], *sets[-1][:2])
            times[name] = each.microseconds
        except AssertionError as fault:
            failed.append(Failed.of(f"{case}, {name}", str(fault)[:300]))
    if OURS not in times:
        return failed
    ours = times.pop(OURS)
    best = min(((time, name) for name, time in times.items()), default=(float("nan"), ""))
    return [Row(str(case), ours, *best, "µs", wanted=0.9), *failed]


def in_time(case):
    signal.alarm(hopper.PATIENCE)
    try:
        return timed(case)
    finally:
        signal.alarm(0)


def features(cases):
    """Each kind has a process, whose fault spoils no other's context. They build side by side, and then take turns."""
    context = multiprocessing.get_context("forkserver")  # this process may have used CUDA
    context.set_forkserver_preload(["torch", "torch.testing", "gemmforge.torch"])
    kinds = [list(own) for _, own in itertools.groupby(cases, lambda case: case.kind)]
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in kinds]
        wait([pool.submit(warm, own) for pool, own in zip(pools, kinds, strict=True)])
        for pool, own in zip(pools, kinds, strict=True):
            for case in own:
                yield from attempted(str(case), lambda pool, case: pool.submit(in_time, case).result(), pool, case)


def rows(seed, kinds=(), output=None):
    """`kinds` may also name a class of shapes, or `features` for all of those."""
    known = {*KINDS, *FEATURES, *(case.label for case in listed() if case.label), "features"}
    if unknown := set(kinds) - known:
        raise ValueError(f"there is no kind {unknown.pop()}; there are {', '.join(sorted(known))}")
    if not kinds or listed(*kinds):
        yield from attempted("hopper.py", products, seed, kinds, output)
    cases = fresh(listed(kinds=FEATURES), seed, FEATURES)
    yield from features([case for case in cases if not kinds or {case.kind, "features"} & set(kinds)])
