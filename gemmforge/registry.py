"""Finds the installed plugins and asks them for targets, backends and devices.

A plugin that fails to load, is too new or claims a taken name is reported by name and left out, as is the answer of a
hook that raises. The others keep working.
"""

import contextlib
import difflib
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from gemmforge import hookspecs
from gemmforge.assumption import Assumption
from gemmforge.core import collector
from gemmforge.core.edges import EdgeStrategy
from gemmforge.core.ir import Program
from gemmforge.core.kernel import Backend, SharedRead
from gemmforge.core.strategy import Strategy
from gemmforge.core.target import Target
from gemmforge.device import Device, DeviceFamily
from gemmforge.errors import Error, RequestError, Unavailable

_LISTS: dict[str, type] = {
    "gemmforge_targets": Target,
    "gemmforge_strategies": Strategy,
    "gemmforge_edge_strategies": EdgeStrategy,
    "gemmforge_devices": DeviceFamily,
    "gemmforge_assumptions": Assumption,
}
_broken: dict[str, str] = {}
_bundled: set[str] = set()


class _Rejected(RequestError):
    """A plugin that loads, but cannot be used."""


def _report(plugin: str, error: BaseException) -> None:
    if plugin not in _broken:
        _broken[plugin] = str(error) if isinstance(error, _Rejected) else f"{type(error).__name__}: {error}"
        warnings.warn(f"gemmforge plugin {plugin!r} is broken: {_broken[plugin]}", RuntimeWarning, stacklevel=2)


def _precedence(point: EntryPoint) -> tuple[bool, str]:
    """The bundled plugins are registered first, so they keep their names, and pluggy asks the others before them."""
    return getattr(point.dist, "name", None) != "gemmforge", point.name


@cache
@collector.paused()
def manager() -> pluggy.PluginManager:
    plugins = pluggy.PluginManager("gemmforge")
    plugins.add_hookspecs(hookspecs)
    for point in sorted(entry_points(group="gemmforge"), key=_precedence):
        if not _precedence(point)[0]:
            _bundled.add(point.name)
        name = f"{point.name} ({point.module})" if plugins.has_plugin(point.name) else point.name
        try:
            _admit(plugins, point.load(), point.name)
        except (Exception, SystemExit) as error:
            _report(name, error)
    return plugins


def _admit(plugins: pluggy.PluginManager, plugin: object, name: str) -> None:
    wanted, own = getattr(plugin, "GEMMFORGE_API", 1), hookspecs.API_VERSION
    if not isinstance(wanted, int) or wanted < 1:
        raise _Rejected(f"its GEMMFORGE_API is {wanted!r}, and not a version such as {own}")
    if wanted > own:
        raise _Rejected(f"it needs version {wanted} of the plugin API, and this gemmforge has {own}: upgrade gemmforge")
    if plugins.has_plugin(name) or plugins.is_registered(plugin):
        raise _Rejected(f"there is a plugin {plugins.get_name(plugin) or name!r} already")
    taken = {what: (other, claim) for other, each in plugins.list_name_plugin() for what, claim in _claims(each)}
    for what, claim in _claims(plugin):
        if what in taken and taken[what][1] is not claim:
            raise _Rejected(f"it claims the {what}, which plugin {taken[what][0]!r} has")
    try:
        plugins.register(plugin, name)
        plugins.check_pending()
    except Exception:
        plugins.unregister(name=name)
        raise


def _claims(plugin: object) -> Iterator[tuple[str, object]]:
    """Each name that a plugin claims, and for what. Plugins may share a device family by listing the same object."""
    with contextlib.suppress(Exception):  # `_ask` reports a hook that fails
        for chip in getattr(plugin, "gemmforge_targets", tuple)() or ():
            yield from ((f"architecture name {name.lower()!r}", object()) for name in (chip.name, *chip.aliases))
    with contextlib.suppress(Exception):
        for family in getattr(plugin, "gemmforge_devices", tuple)() or ():
            names = family.names() if family.prefix == "emulator" else [f"{family.prefix}:"]
            yield from ((f"device name {name!r}", family) for name in names)


def register(plugin: object, name: str) -> None:
    """Adds a plugin that no entry point names. Raises RequestError if it is too new or claims a taken name."""
    try:
        _admit(manager(), plugin, name)
    except _Rejected as error:
        raise RequestError(f"plugin {name!r} cannot be registered: {error}") from None
    _forget()


def owner(arch: str) -> object:
    """The plugin that adds an architecture."""
    what = f"architecture name {target(arch).name.lower()!r}"
    return next(plugin for _, plugin in manager().list_name_plugin() if what in dict(_claims(plugin)))


def is_taken(name: str) -> bool:
    """Whether a plugin, an architecture or a family of devices has this name."""
    spellings = {spelling.lower() for each in targets() for spelling in (each.name, *each.aliases)}
    return manager().has_plugin(name) or name in spellings or name in (family.prefix for family in _families())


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


def _answers(hook: str, **arguments: Any) -> Iterator[tuple[str, Any]]:
    """Each plugin's name and answer, in pluggy's order. A hook that lists things gives a list."""
    caller = getattr(manager().hook, hook)
    for each in reversed(caller.get_hookimpls()):
        try:
            answer = each.function(**{name: arguments[name] for name in each.argnames})
            if answer is not None and hook in _LISTS:
                answer = list(answer)
                if strays := [item for item in answer if not isinstance(item, _LISTS[hook])]:
                    raise _Rejected(f"its {hook} lists {strays[0]!r}, which is no {_LISTS[hook].__name__}")
        except Exception as error:
            if arguments and isinstance(error, Error) and not isinstance(error, _Rejected):
                raise  # about this one target or problem
            _report(each.plugin_name, error)
        else:
            if answer is not None:
                yield each.plugin_name, answer


def _ask(hook: str, **arguments: Any) -> Any:
    """The items of every answer, if the hook lists things, and otherwise the first answer."""
    answers = (answer for _, answer in _answers(hook, **arguments))
    return [item for items in answers for item in items] if hook in _LISTS else next(answers, None)


def _edges(chip: Target) -> tuple[EdgeStrategy, ...]:
    """Those of earlier plugins come first, so that they keep their names and win ties."""
    found: dict[str, tuple[str, EdgeStrategy]] = {}
    for plugin, edges in reversed(list(_answers("gemmforge_edge_strategies", target=chip))):
        for edge in edges:
            if (first := found.setdefault(edge.name, (plugin, edge))[0]) != plugin:
                claim = f"it claims the name {edge.name!r} for an edge strategy of {chip.name}"
                _report(plugin, _Rejected(f"{claim}, which plugin {first!r} has"))
    return tuple(edge for _, edge in found.values())


def shared_reads(program: Program) -> list[SharedRead] | None:
    """None if no plugin describes them."""
    reads: list[SharedRead] | None = _ask("gemmforge_shared_reads", program=program)
    return reads


def gaps(chip: Target) -> dict[str, str]:
    return {text: reason for _, answer in _answers("gemmforge_gaps", target=chip) for text, reason in answer.items()}


def assumptions(chip: Target) -> list[Assumption]:
    return list(_ask("gemmforge_assumptions", target=chip))


def is_installed() -> bool:
    """Whether an entry point names every plugin, so that another process has the same ones."""
    return {name for name, _ in manager().list_name_plugin()} <= _installed()


@cache
def _installed() -> set[str]:
    return {point.name for point in entry_points(group="gemmforge")}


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
        _edges(chip),
        part("assembler"),
    )


@cache
def _families() -> tuple[DeviceFamily, ...]:
    """The bundled ones first, so that installing a plugin does not change the default device."""
    found = [(name not in _bundled, family) for name, families in _answers("gemmforge_devices") for family in families]
    return tuple(family for _, family in sorted(found, key=lambda each: (each[0], each[1].prefix)))


def _names(family: DeviceFamily) -> list[str]:
    try:
        names = list(family.names())
    except Exception as error:  # whatever one driver does, the other devices stay usable
        raise Unavailable(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}") from error
    if strays := [name for name in names if not name.startswith(f"{family.prefix}:")]:
        raise Unavailable(f"its device {strays[0]!r} is not named {family.prefix}:...")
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
        for family in _families():  # in turn, so that no later one's driver is loaded
            try:
                names = sorted(_names(family)) if family.prefix != "emulator" else []
            except Unavailable:
                continue
            if chip := next((each for each in map(_open, names) if not each.emulated), None):
                return chip
        raise Unavailable(f"no GPU was found; to emulate one, name a device: {', '.join(devices()[0])}")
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
        raise Unavailable(f"device {name} is not available: {'; '.join(dict.fromkeys(reasons))}")
    raise Unavailable(_unknown("device", name, siblings or devices()[0]))
