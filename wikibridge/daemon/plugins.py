"""Finds plugins: those that are installed, and those that PLUGIN lines name."""

import contextlib
import importlib.util
import inspect
import pkgutil
import shlex
import sys
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, get_type_hints

import msgspec
import structlog

from wikibridge.config import ConfigError, Settings
from wikibridge.daemon.secondary_groups import SecondaryGroups
from wikibridge.errors import WikibridgeError
from wikibridge.scheduler import PluginCalls, PluginInterrupted
from wikibridge.scheduler.interfaces import HOOKS

GROUP = "wikibridge.plugins"
_HOOKS = (*HOOKS, "handlers")
_BANK = ("funds", "lien", "debit")
_ALIKE = 0.8
_texts: dict[str, bytes] = {}
"""What each plugin file held when it was run."""


def load_plugins(
    settings: Settings, loaded: Mapping[str, object], calls: PluginCalls | None = None
) -> dict[str, object]:
    """Return the plugins by their lines. Those in `loaded` are kept, with all that they remember.

    A named plugin that does not load is an error. One that is only installed is left out.
    """
    installed = {entry.name: entry for entry in entry_points(group=GROUP)}
    # An installed plugin may be named in either way, and is still loaded once.
    aliases = {entry.value: name for name, entry in installed.items()}
    lines = enumerate(map(shlex.split, settings.server.plugins))
    required = {(aliases.get(name, name), *rest): number for number, (name, *rest) in lines}
    unnamed = [(name,) for name in sorted(installed.keys() - {name for name, *_ in required})]
    plugins: dict[str, object] = {}
    if settings.fairshare.secondary_groups:
        plugins["FSSECONDARYGROUPS"] = SecondaryGroups(settings)
    calls, folder = calls or PluginCalls(), Path(settings.path).absolute().parent
    for words in dict.fromkeys([*required, *unnamed]):
        name, line = words[0], shlex.join(words)
        find = installed[name].load if name in installed else partial(_find, name)
        try:
            calls.current = (name,)
            plugins[line] = loaded[line] if line in loaded else _make(find(), words[1:], folder)
        except (Exception, SystemExit, PluginInterrupted) as error:
            ours = isinstance(error, WikibridgeError)
            problem = str(error) if ours else f"{type(error).__name__}: {error}"
            if words in required:
                where = _where(settings, required[words])
                raise ConfigError(f"{where}: PLUGIN {name} does not load: {problem}") from None
            structlog.get_logger().error("plugin not loaded", plugin=name, problem=problem)
        finally:
            calls.current = None
    return plugins


def _where(settings: Settings, number: int) -> str:
    places = [each.where for each in settings.source.statements if each.name == "PLUGIN"]
    return str(places[number] if len(places) == len(settings.server.plugins) else settings.path)


def plugin_warnings(plugins: Mapping[str, object]) -> list[str]:
    """Methods that look as if they were meant to be hooks, and edits that are not in force."""
    return [
        # An argument may be a password.
        f"PLUGIN {name}: {doubt}"
        for line, plugin in plugins.items()
        for name in shlex.split(line)[:1]
        for doubt in (*_near_misses(plugin), *_edits(name))
    ]


def _edits(name: str) -> list[str]:
    source = name.rpartition(":")[0]
    with contextlib.suppress(OSError):
        if source in _texts and Path(source).read_bytes() != _texts[source]:
            return ["its file has been edited, and the old code runs until the daemon is restarted"]
    return []


def _make(found: object, arguments: Sequence[str], folder: Path) -> object:
    if isinstance(found, type):
        found = found(**_keywords(found, arguments, folder))
    elif arguments:
        raise WikibridgeError("it is no class, so it takes no arguments")
    hooks = [name for name in _HOOKS if hasattr(found, name)]
    if not set(hooks) - set(_BANK) and len(hooks) < len(_BANK):
        hint = next(iter(_near_misses(found)), f"the hooks are {', '.join(_HOOKS)}")
        raise WikibridgeError(f"it has no hook: {hint}")
    is_bank = set(_BANK) <= set(hooks)
    for name in hooks:
        if name in HOOKS and (is_bank or name not in _BANK):
            _check_hook(name, getattr(found, name))
    return found


def _check_hook(name: str, hook: Any) -> None:
    wanted = f"def {name}(self, {', '.join(HOOKS[name])})"
    if not callable(hook) or inspect.iscoroutinefunction(hook):
        raise WikibridgeError(f"its {name} must be a plain method: {wanted}")
    signature = inspect.signature(hook)
    more = {"running": None} if name == "check" and "running" in signature.parameters else {}
    try:
        signature.bind(*HOOKS[name], **more)
    except TypeError:
        raise WikibridgeError(f"its {name} has the wrong arguments: write {wanted}") from None


def _keywords(kind: Any, arguments: Sequence[str], folder: Path) -> dict[str, object]:
    """Values become the types with which the class annotates them, and otherwise stay text."""
    if not arguments:
        return {}
    by_folded = {name.lower(): name for name in inspect.signature(kind).parameters}
    types = get_type_hints(kind) | get_type_hints(kind.__init__)
    keywords = {}
    for argument in arguments:
        typed, _, text = argument.partition("=")
        name = by_folded.get(typed.lower(), typed)
        try:
            keywords[name] = msgspec.convert(
                text, types.get(name, str), strict=False, dec_hook=partial(_path, folder)
            )
        except msgspec.ValidationError as error:
            raise WikibridgeError(f"its argument {name} is wrong: {error}") from None
    return keywords


def _path(folder: Path, kind: type, text: str) -> object:
    return folder / text if kind is Path else kind(text)


def _near_misses(plugin: object) -> list[str]:
    absent = [hook for hook in _HOOKS if not hasattr(plugin, hook)]
    methods = (name for name in dir(plugin) if not name.startswith("_") and name not in _HOOKS)
    misses = [
        f"{name} is never called; the hook is {hook}"
        for name in methods
        for hook in get_close_matches(name.lower(), absent, 1, _ALIKE)
        if hook == "handlers" or callable(inspect.getattr_static(plugin, name, None))
    ]
    if 0 < len(lacking := [hook for hook in _BANK if hook in absent]) < len(_BANK):
        misses.append(f"it is no bank without {' and '.join(lacking)}")
    return misses


def _find(name: str) -> object:
    source, _, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise WikibridgeError(f"name its class too, as in {Path(name).name}:MyPolicy")
    if not source.endswith(".py"):
        return pkgutil.resolve_name(name)
    spec = importlib.util.spec_from_file_location(f"wikibridge_plugin_{Path(source).stem}", source)
    assert spec
    assert spec.loader
    module = sys.modules.get(spec.name)
    if module is None or module.__file__ != source:
        _texts[source] = Path(source).read_bytes()
        # Dataclasses and msgspec look a class's module up by name while it is being defined.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
    elif not hasattr(module, attribute):
        raise WikibridgeError(f"it has no {attribute}; an edited file is read only at a restart")
    return getattr(module, attribute)
