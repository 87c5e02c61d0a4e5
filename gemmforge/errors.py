"""Everything that gemmforge raises on purpose."""


class Error(Exception):
    """The base of gemmforge's errors."""


class RequestError(Error, ValueError):
    """A request that cannot be served; the message gives the cause and the nearest thing that works."""


class Refusal(RequestError):
    """A strategy that cannot be built for this problem; the planner goes on to the next one."""


class Unavailable(RequestError):
    """A toolchain, driver or device that this machine lacks."""


class DeviceError(Error):
    """A driver call that failed."""


class CheckFailed(Error):
    """A wrong result, or a finding of a checker or an emulator."""
