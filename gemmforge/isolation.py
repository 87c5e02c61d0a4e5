"""A child process for work on a device, so that a hang or a fault there costs one call and leaves the caller sound."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from gemmforge.errors import Error

PATIENCE = 900.0  # seconds, for a step that has no limit of its own
_STARTUP = "import sys; sys.path[:] = sys.argv[2:]; from gemmforge.isolation import serve; serve(int(sys.argv[1]))"
_LAST_WORDS = 600  # bytes of what a process printed before it ended
_parent: Connection | None = None


class Stopped(Error):
    """The child ran past its time limit, or ended."""


def step(what: Any, seconds: float | None = PATIENCE) -> None:
    """In a child: tells the parent what is being done now, and how long that may take. Elsewhere it does nothing."""
    if _parent:
        _parent.send(("step", (what, seconds)))


def follow(parent: int) -> None:
    """Ends this process when its parent is gone, however that was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def serve(descriptor: int) -> None:
    global _parent
    _parent = Connection(descriptor)
    follow(os.getppid())
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = _parent.recv()
            try:
                _parent.send(("result", function(*arguments)))
            except Error as error:
                _parent.send(("error", error))
    os._exit(0)  # a driver's own clean-up may hang too


class Child(contextlib.AbstractContextManager["Child"]):
    """Starts at the first call, and again at the first after it was stopped. `doing` is the call's last `step`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.doing: Any = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a module-level function there. Raises Stopped, or the function's own `gemmforge.Error`."""
        process, seconds, self.doing = self._process or self._start(), PATIENCE, None
        try:
            self._pipe.send((function, arguments))
            while self._pipe.poll(seconds):
                kind, value = self._pipe.recv()
                if kind == "result":
                    return value
                if kind == "error":
                    raise value
                self.doing, seconds = value
            reason = f"it hung: no answer within {seconds:g} s"
        except (EOFError, OSError):
            status = process.wait()
            reason = f"its process ended with {signal.strsignal(-status) if status < 0 else f'status {status}'}"
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _LAST_WORDS, 0))
        printed = self._output.read().decode(errors="replace").strip()
        self.stop()
        raise Stopped(reason + f", after printing:\n{printed}" * bool(printed))

    def _start(self) -> "subprocess.Popen[bytes]":
        self._pipe, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _STARTUP, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )
        return self._process

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold a killed process for ever
                process.wait(10)
            self._pipe.close()
            self._output.close()

    def __exit__(self, *_: object) -> None:
        self.stop()


class InProcess(Child):
    """For plugins that no entry point names, which another process would not have. Nothing has a time limit."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)
