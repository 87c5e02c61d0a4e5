"""Runs independent jobs on every core or on a Dask cluster, shows progress, and resumes after a kill.

A job is a call of a module-level function. Its argument can be pickled, and JSON can hold its result.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any, Self

from gemmforge import isolation, registry
from gemmforge.core.pooling import cores
from gemmforge.errors import Error, RequestError, Unavailable
from gemmforge.runtime import cache

_CONNECT_SECONDS = 10
_BAR = 24  # characters
_one_at_a_time = threading.Lock()  # a Dask worker may have several threads, and jobs share its devices


class WorkerDied(Error):
    """A job ended its process each time that it was tried."""


def _on_cluster(generator: str, function: Callable[[Any], Any], argument: Any) -> Any:
    if cache.generator() != generator:
        raise RequestError("a Dask worker has another gemmforge or other plugins: install the same on every machine")
    with _one_at_a_time:
        return function(argument)


class _Processes:
    """A pool in which each thread drives one process, so that a death is laid to one job alone."""

    def __init__(self, workers: int) -> None:
        self._threads, self._own = futures.ThreadPoolExecutor(workers), threading.local()
        self._processes: list[Any] = []
        self._closed = False

    def submit(self, function: Callable[[Any], Any], argument: Any) -> "futures.Future[Any]":
        return self._threads.submit(self._run, function, argument)

    def _run(self, function: Callable[[Any], Any], argument: Any) -> Any:
        import loky  # type: ignore[import-untyped]

        for _ in range(2):
            if self._closed:
                break
            if not getattr(self._own, "process", None):
                threads = {"OPENBLAS_NUM_THREADS": "1"}  # the workers fill the cores themselves
                self._own.process = loky.ProcessPoolExecutor(
                    1, initializer=isolation.follow, initargs=(os.getpid(),), env=threads
                )
                self._processes.append(self._own.process)
            try:
                return self._own.process.submit(function, argument).result()
            except loky.BrokenProcessPool:
                self._own.process = None
        raise WorkerDied("its worker process died, twice")

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.shutdown(kill_workers=True)


class Progress:
    """On standard error: a bar on a terminal, and in a log a line every few seconds."""

    def __init__(self, title: str, total: int, done: int) -> None:
        self.title, self.total, self.done, self._earlier = title, total, done, done
        self._terminal, self._start, self._shown = sys.stderr.isatty(), time.monotonic(), 0.0
        self._show()

    def step(self) -> None:
        self.done += 1
        if self._terminal or self.done in (self._earlier + 1, self.total) or time.monotonic() - self._shown > 5:
            self._show()

    def _show(self) -> None:
        self._shown = time.monotonic()
        earlier = f", {self._earlier} from an earlier run" * (self._earlier > 0)
        line = f"{self.title}: {self.done} of {self.total}{earlier}, {self._shown - self._start:.0f} s"
        if self._terminal:
            line = f"[{'#' * (_BAR * self.done // max(self.total, 1)):.<{_BAR}}] {line}"
        print(line, end="\r" if self._terminal and self.done < self.total else "\n", file=sys.stderr, flush=True)


class Runner(contextlib.AbstractContextManager["Runner"]):
    """Jobs run in this process if `workers` is 1, or if it has a plugin that no entry point names."""

    def __init__(self, scheduler: str | None = None, workers: int | None = None) -> None:
        self._scheduler, self._workers = scheduler, workers or cores()
        if not registry.is_installed():
            self._workers = 1
        self._pool: Any = None
        self.resumed = 0  # jobs whose results an earlier run had left

    def __enter__(self) -> Self:
        if self._scheduler:
            try:
                from distributed import Client
                from distributed.comm.addressing import get_address_host_port
            except ImportError:
                raise Unavailable("--scheduler needs Dask: pip install 'gemmforge[dask]'") from None
            try:
                get_address_host_port(self._scheduler)  # a Client that is given a malformed address hangs as it closes
                self._pool = Client(self._scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
            except (OSError, ValueError) as error:
                raise Unavailable(f"no Dask scheduler answers at {self._scheduler!r}: {error}") from None
            if not self._pool.nthreads():
                print(f"waiting for a worker to join {self._scheduler}", file=sys.stderr)
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.close()

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """One call on a machine that runs jobs. Nothing is kept."""
        return next(self._finish(function, {"": argument}, alone=True))[1]()

    def run(
        self,
        title: str,
        function: Callable[[Any], Any],
        jobs: Mapping[str, Any],
        *,
        keep: bool = True,
        sound: Callable[[Any], bool] = lambda _: True,
        died: Callable[[Any, WorkerDied], Any] | None = None,
        arrived: Callable[[str, Any], None] = lambda *_: None,
        alone: bool = False,
    ) -> dict[str, Any]:
        """The function's result for each job. `jobs` maps keys to arguments, and a key holds all that decides a result.

        Each `sound` result goes into the cache as it arrives, where a later run finds it. Without `keep` they are
        removed once all are there, so that only an interrupted run is resumed. `died` gives the result of a job that
        kills its workers, which is otherwise an error. `arrived` gets each key and result at once, an earlier run's
        too. Jobs that want to be `alone` run one after another, unless there is a cluster.
        """
        prefix = f"{cache.generator()} {function.__module__}.{function.__name__} "
        results = {key: found[0] for key in jobs if (found := cache.read(prefix + key))}
        self.resumed += len(results)
        progress = Progress(title, len(jobs), len(results))
        for key, result in results.items():
            arrived(key, result)
        for key, fetch in self._finish(function, {key: jobs[key] for key in jobs if key not in results}, alone):
            try:
                results[key] = fetch()
            except WorkerDied as error:
                if not died:
                    raise WorkerDied(f"{title}: {error}, on {key}") from None
                results[key] = died(jobs[key], error)
            if sound(results[key]):
                cache.write(prefix + key, [results[key]])
            arrived(key, results[key])
            progress.step()
        for key in () if keep else jobs:
            cache.remove(prefix + key)
        return {key: results[key] for key in jobs}

    def _finish(
        self, function: Callable[[Any], Any], jobs: dict[str, Any], alone: bool
    ) -> Iterator[tuple[str, Callable[[], Any]]]:
        """Each job as it ends, with a function that returns its result or raises its error."""
        if self._scheduler:
            from distributed import as_completed

            remote = functools.partial(self._pool.submit, _on_cluster, cache.generator(), function, pure=False)
            keys = {remote(argument): key for key, argument in jobs.items()}
            for each in as_completed(keys, loop=self._pool.loop):  # type: ignore[no-untyped-call]
                yield keys.pop(each), functools.partial(self._gather, each)
                each.release()  # or the cluster would compute it again if its worker died
        elif alone or self._workers == 1 or (len(jobs) == 1 and not self._pool):
            yield from ((key, functools.partial(function, argument)) for key, argument in jobs.items())
        else:
            self._pool = self._pool or _Processes(self._workers)
            keys = {self._pool.submit(function, argument): key for key, argument in jobs.items()}
            yield from ((keys[each], each.result) for each in futures.as_completed(keys))

    def _gather(self, future: Any) -> Any:
        from distributed import KilledWorker

        try:
            return future.result()
        except KilledWorker:
            raise WorkerDied("it ended each Dask worker that took it") from None
        except futures.CancelledError:
            raise Unavailable(f"the Dask scheduler at {self._scheduler} is gone; run again to resume") from None
