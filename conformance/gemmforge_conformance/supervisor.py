"""Runs each check in a child process, which a hang or a device fault costs, and shrinks the product that fails."""

import functools
import pickle
import shlex
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gemmforge import isolation, registry
from gemmforge.core.problem import Shape
from gemmforge.errors import CheckFailed, DeviceError, RequestError, Unavailable
from gemmforge.verify import Case
from gemmforge_conformance import suite
from gemmforge_conformance.plugin import Selection
from gemmforge_conformance.subjects import Declined, Inapplicable

_SHRINKING_SECONDS = 15.0  # for one failure, and the most that a smaller product may take once one has hung
_SHRINKING_SHARE = 0.1  # of a run's time, beyond those
_shrunk: defaultdict[float, float] = defaultdict(float)  # the seconds that it has taken in each run


class Result(NamedTuple):
    case: str
    outcome: str  # passed, failed, refused or skipped; after the verdict, gap in place of refused
    message: str = ""
    seconds: float = 0
    reproducer: str = ""
    products: int = 0  # that were right
    refused: int = 0  # draws, before the one that gave its kernel


class Job(NamedTuple):
    selection: Selection
    subject: bytes  # pickled, as listing all of them again would take each process many seconds
    checks: tuple[str, ...]  # of that kernel
    excused: tuple[str, ...]  # those whose failure is declared
    identity: str  # of the device that the report names
    started: float  # tells this run from others that a lasting worker has served


class _Attempt(NamedTuple):
    outcome: str
    message: str = ""
    sound: bool = True  # the process can go on: after a fault, a driver fails every later call
    product: suite.Product | None = None  # the one that failed
    counts: tuple[int, int] = (0, 0)  # the last fields of a Result


@functools.lru_cache(maxsize=1)
def _checks(job: Job) -> dict[str, suite.Check]:
    device = registry.device(job.checks[0].partition("/")[0])
    return {check.name: check for check in suite.checks(device, pickle.loads(job.subject), job.selection)}


def _attempt(job: Job, name: str, focus: suite.Focus) -> _Attempt:
    """This is what runs in the child."""
    try:
        isolation.step(None, max(focus.timeout, suite.CHIP_SECONDS))
        found = registry.device(name.partition("/")[0]).identity
    except (Unavailable, DeviceError) as error:
        return _Attempt("failed", f"the device does not open: {error}", False)
    if found != job.identity:
        raise Unavailable(f"a worker has {found} in place of {job.identity}")
    isolation.step(None)
    check, right = _checks(job)[name], list[Case]()
    attempt = _judged(check, focus, right)
    return attempt._replace(counts=(len(right), check.trial.subject.refused))


def _judged(check: suite.Check, focus: suite.Focus, right: list[Case]) -> _Attempt:
    try:
        check.run(focus, right)
    except Declined as refusal:
        return _Attempt("skipped" if isinstance(refusal, Inapplicable) else "refused", str(refusal))
    except suite.ProductFailed as failure:
        if focus.shape and isinstance(failure.__cause__, RequestError):
            return _Attempt("skipped", str(failure))
        return _Attempt("failed", str(failure), isinstance(failure.__cause__, CheckFailed), failure.product)
    except CheckFailed as failure:
        return _Attempt("failed", str(failure))
    except RequestError as error:
        return _Attempt("failed", str(error))
    except Exception:
        return _Attempt("failed", traceback.format_exc(), False)
    return _Attempt("passed")


@functools.cache
def child() -> isolation.Child:
    """This process's own, which lasts from job to job."""
    return isolation.Child()


def _supervised(job: Job, name: str, focus: suite.Focus) -> _Attempt:
    process = child() if registry.is_installed() else isolation.InProcess()
    try:
        attempt: _Attempt = process.call(_attempt, job, name, focus)
    except isolation.Stopped as error:
        product = process.doing
        return _Attempt("failed", f"{product.text}: {error}" if product else str(error), False, product)
    if not attempt.sound:
        process.stop()
    return attempt


def shrink(shape: Shape, fails: Callable[[Shape], Shape | None], seconds: float) -> Shape:
    """A smaller shape that fails too, by bisecting each size. `fails` gives the shape that it ran, if that failed."""
    deadline = time.monotonic() + seconds
    if all(shape) and (smallest := fails(Shape(1, 1, 1))):
        return smallest
    for axis in (2, 0, 1):
        low, high = 0, shape[axis]
        while high - low > 1 and time.monotonic() < deadline:
            size = max((low + high) // 2, 1) if low else 1
            found = fails(shape._replace(**{"mnk"[axis]: size}))
            if found and found[axis] < shape[axis]:
                shape, high = found, size
            elif found:
                high = size
            else:
                low = size
    return shape


def _allowance(job: Job) -> float:
    """Seconds for the next shrinking. However many checks fail, a worker gives it little of its time."""
    spare = _SHRINKING_SECONDS + _SHRINKING_SHARE * (time.time() - job.started) - _shrunk[job.started]
    return min(spare, _SHRINKING_SECONDS)


def _result(job: Job, name: str) -> Result:
    selection, start = job.selection, time.perf_counter()
    focus = suite.Focus.of(selection)
    first = _supervised(job, name, focus)
    seconds = time.perf_counter() - start
    if first.outcome not in ("failed", "refused"):
        return Result(name, first.outcome, first.message, seconds, "", *first.counts)
    words = ["gemmforge", "conform", "--device", name.partition("/")[0], "--seed", str(selection.seed)]
    words += ["--random", str(selection.random)] * bool(selection.random)
    words += [*["--full"] * selection.full, "--case", name[name.index("/") :]]
    words += ["--timeout", f"{selection.timeout:g}"] * bool(selection.timeout)
    message, product = first.message, first.product
    if product and product.number:
        attempts, number = {product.shape: first}, product.number
        limit = min(selection.timeout or _SHRINKING_SECONDS, _SHRINKING_SECONDS) if "it hung" in message else 0

        def fails(shape: Shape) -> Shape | None:
            again = _supervised(job, name, suite.Focus(number, shape, limit or selection.timeout))
            if again.outcome != "failed" or not again.product:
                return None
            attempts[again.product.shape] = again
            return again.product.shape

        keep, start = focus.number or name in job.excused or _allowance(job) <= 0, time.perf_counter()
        shape = product.shape if keep else shrink(product.shape, fails, _allowance(job))
        _shrunk[job.started] += time.perf_counter() - start
        words += ["--product", f"{number}:{shape}"]
        if shape != product.shape:
            message = f"{message.splitlines()[0]}\nShrunk to {attempts[shape].message}"
    return Result(name, first.outcome, message, seconds, shlex.join(words), *first.counts)


def check_kernel(job: Job) -> list[Result]:
    """One worker takes all the cases of a kernel, so that it is generated once."""
    return [_result(job, name) for name in job.checks]
