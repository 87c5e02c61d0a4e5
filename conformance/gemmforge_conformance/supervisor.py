"""Runs each check in a child process, which a hang or a device fault costs, and shrinks the product that fails."""

import functools
import shlex
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from gemmforge import isolation, registry
from gemmforge.core.problem import Shape
from gemmforge.errors import CheckFailed, DeviceError, RequestError, Unavailable
from gemmforge_conformance import suite
from gemmforge_conformance.plugin import Selection
from gemmforge_conformance.subjects import Declined, Inapplicable

_SHRINKING_SECONDS = 15.0  # for one failure, and the most that a smaller product may take once one has hung


class Result(NamedTuple):
    case: str
    outcome: str  # passed, failed, refused or skipped; after the verdict, gap in place of refused
    message: str = ""
    seconds: float = 0
    reproducer: str = ""


class Job(NamedTuple):
    selection: Selection
    checks: tuple[str, ...]  # of one kernel
    excused: tuple[str, ...]  # those whose failure is declared
    identity: str  # of the device that the report names
    started: float  # tells this run from others that a lasting worker has served


class _Attempt(NamedTuple):
    outcome: str
    message: str = ""
    sound: bool = True  # the process can go on: after a fault, a driver fails every later call
    product: suite.Product | None = None  # the one that failed


@functools.lru_cache(maxsize=1)
def _checks(selection: Selection, started: float) -> dict[str, suite.Check]:
    return {check.name: check for check in suite.select(selection)}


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
    try:
        _checks(job.selection, job.started)[name].run(focus)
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


def _result(job: Job, name: str) -> Result:
    selection, start = job.selection, time.perf_counter()
    focus = suite.Focus.of(selection)
    first = _supervised(job, name, focus)
    seconds = time.perf_counter() - start
    if first.outcome not in ("failed", "refused"):
        return Result(name, first.outcome, first.message, seconds)
    words = ["gemmforge", "conform", "--device", name.partition("/")[0], "--seed", str(selection.seed)]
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

        keep = focus.number or name in job.excused
        shape = product.shape if keep else shrink(product.shape, fails, _SHRINKING_SECONDS)
        words += ["--product", f"{number}:{shape}"]
        if shape != product.shape:
            message = f"{message.splitlines()[0]}\nShrunk to {attempts[shape].message}"
    return Result(name, first.outcome, message, seconds, shlex.join(words))


def check_kernel(job: Job) -> list[Result]:
    """One worker takes all the cases of a kernel, so that it is generated once."""
    return [_result(job, name) for name in job.checks]
