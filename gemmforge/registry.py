"""Finds the installed plugins and asks them for targets, backends and devices.

A plugin that fails to load, or whose hook raises, is reported by name and left out; the others keep working.
"""

import difflib
import warnings
from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from gemmforge import hookspecs
from gemmforge.core.kernel import Backend
from gemmforge.core.target import Target
from gemmforge.device import Device, DeviceFamily
from gemmforge.errors import Error, RequestError, Unavailable

_broken: dict[str, str] = {}


def _report(plugin: str, error: Exception) -> None:
    if plugin not in _broken:
        _broken[plugin] = f"{type(error).__name__}: {error}"
        warnings.warn(f"gemmforge plugin {plugin!r} is broken: {_broken[plugin]}", RuntimeWarning, stacklevel=2)


def _precedence(point: EntryPoint) -> tuple[bool, str]:
    """Pluggy asks the last registered first, so other distributions' plugins come after the bundled ones."""
    return getattr(point.dist, "name", None) != "gemmforge", point.name


@cache
def manager() -> pluggy.PluginManager:
    plugins = pluggy.PluginManager("gemmforge")
    plugins.add_hookspecs(hookspecs)
    for point in sorted(entry_points(group="gemmforge"), key=_precedence):
        try:
            plugins.register(point.load(), point.name)
            plugins.check_pending()
        except Exception as error:
            plugins.unregister(name=point.name)
            _report(point.name, error)
    return plugins


def register(plugin: object, name: str) -> None:
    """Adds a plugin that no entry point names."""
    manager().register(plugin, name)
    _forget()


def unregister(name: str) -> None:
    manager().unregister(name=name)
    _broken.pop(name, None)
    _forget()


def _forget() -> None:
    for function in (targets, backend, _backend, _families, _open):
        function.cache_clear()


def broken() -> dict[str, str]:
    """What went wrong, by plugin."""
    manager()
    return dict(_broken)


def _ask(hook: str, **arguments: Any) -> Any:
    """The first answer of a `firstresult` hook; for the others, the items of every answer."""
    plugins = manager()

    def call(caller: pluggy.HookCaller) -> Any:
        answer = caller(**arguments)
        assert caller.spec
        return answer if caller.spec.opts["firstresult"] else [item for items in answer for item in items]

    try:
        return call(getattr(plugins.hook, hook))
    except Error:
        raise
    except Exception:
        culprits = []
        for name, plugin in plugins.list_name_plugin():
            try:
                call(plugins.subset_hook_caller(hook, plugins.get_plugins() - {plugin}))
            except Exception as error:
                culprits.append(plugin)
                _report(name, error)
        return call(plugins.subset_hook_caller(hook, culprits))


def _because_broken() -> str:
    return "".join(f"; plugin {name!r} is broken ({reason})" for name, reason in _broken.items())


def _unknown(kind: str, name: str, known: Iterable[str], spellings: Iterable[str] = ()) -> str:
    close = difflib.get_close_matches(name, [*known, *spellings], n=1)
    guess = f" (did you mean {close[0]}?)" if close else ""
    return f"unknown {kind} {name!r}{guess}; there are: {', '.join(known) or 'none'}{_because_broken()}"


@cache
def targets() -> tuple[Target, ...]:
    by_name = {each.name: each for each in reversed(_ask("gemmforge_targets"))}
    return tuple(by_name[name] for name in sorted(by_name))


def target(arch: str) -> Target:
    """The target with this name or product name. Features after a colon, as in `gfx942:xnack-`, are ignored."""
    spellings = {alias.lower(): each for each in targets() for alias in each.aliases}
    spellings |= {each.name.lower(): each for each in targets()}
    name, *features = str(arch).strip().lower().split(":")
    if name not in spellings or not all(feature.endswith(("+", "-")) for feature in features):
        raise RequestError(_unknown("architecture", arch, [each.name for each in targets()], spellings))
    return spellings[name]


@cache
def backend(arch: str) -> Backend:
    """The hooks' answers for a target, under any of its names."""
    return _backend(target(arch))


@cache
def _backend(chip: Target) -> Backend:
    def part(name: str) -> Any:
        if (found := _ask(f"gemmforge_{name}", target=chip)) is None:
            raise Unavailable(f"no plugin has {chip.name}'s {name.replace('_', ' ')}{_because_broken()}")
        return found

    return Backend(
        chip,
        lambda problem, facts, wishes: _ask(
            "gemmforge_strategies", target=chip, problem=problem, facts=facts, wishes=wishes
        ),
        part("instruction_selector"),
        part("register_allocator"),
        tuple(_ask("gemmforge_edge_strategies", target=chip)),
        part("assembler"),
    )


@cache
def _families() -> tuple[DeviceFamily, ...]:
    return tuple(sorted(_ask("gemmforge_devices"), key=lambda family: family.prefix))


def _names(family: DeviceFamily) -> list[str]:
    try:
        names = list(family.names())
    except Exception as error:  # whatever one driver does, the other devices stay usable
        raise Unavailable(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}") from error
    if not names:
        raise Unavailable("its driver finds no device")
    return names


def devices() -> tuple[list[str], dict[str, str]]:
    """The names of the available devices, and by prefix why the rest is not. This loads every driver."""
    available, missing = [], {}
    for family in _families():
        try:
            available += _names(family)
        except Unavailable as error:
            missing[family.prefix] = str(error)
    return sorted(set(available)), missing


def device(name: str | Device | None) -> Device:
    """Opens a device, once, loading no other family's driver. None is the first chip; it is never an emulator."""
    return name if isinstance(name, Device) else _open(name if name is None else str(name).strip())


@cache
def _open(name: str | None) -> Device:
    if name is None:
        available = devices()[0]
        if chip := next((each for each in map(_open, available) if not each.emulated), None):
            return chip
        raise Unavailable(f"no GPU was found; to emulate one, name a device: {', '.join(available)}")
    prefix, _, suffix = name.lower().partition(":")
    spelled = f"{prefix}:{target(suffix).name if prefix == 'emulator' and suffix else suffix or 0}"
    reasons, siblings = [], []
    for family in _families():
        if family.prefix == prefix:
            try:
                names = _names(family)
            except Unavailable as error:
                reasons.append(str(error))
                continue
            if spelled in names:
                return family.open(name) if name == spelled else _open(spelled)
            siblings += names
    if reasons and not siblings:
        raise Unavailable(f"device {name} is not available: {'; '.join(reasons)}")
    raise Unavailable(_unknown("device", name, siblings or devices()[0]))
