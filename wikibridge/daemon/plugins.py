"""Finds plugins: those that are installed, and those that PLUGIN lines name."""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

import structlog

from wikibridge.errors import WikibridgeError

GROUP = "wikibridge.plugins"


def load_plugins(named: Sequence[str], loaded: Mapping[str, object]) -> dict[str, object]:
    """Return the plugins by name. Those in `loaded` are kept, with whatever they remember.

    A named plugin that does not load is an error. One that is only installed is left out.
    """
    installed = {entry.name: entry for entry in entry_points(group=GROUP)}
    # An installed plugin may be named in either way, and is still loaded once.
    aliases = {entry.value: name for name, entry in installed.items()}
    required = [aliases.get(name, name) for name in named]
    plugins: dict[str, object] = {}
    for name in dict.fromkeys([*required, *sorted(installed)]):
        find: Callable[[], object] = (
            installed[name].load if name in installed else partial(_find, name)
        )
        try:
            found = loaded[name] if name in loaded else find()
            plugins[name] = found() if isinstance(found, type) else found
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {error}"
            if name in required:
                raise WikibridgeError(f"PLUGIN {name} does not load: {problem}") from None
            structlog.get_logger().error("plugin not loaded", plugin=name, problem=problem)
    return plugins


def _find(name: str) -> object:
    source, _, attribute = name.rpartition(":")
    if not source.endswith(".py"):
        return pkgutil.resolve_name(name)
    spec = importlib.util.spec_from_file_location(f"wikibridge_plugin_{Path(source).stem}", source)
    assert spec
    assert spec.loader
    module = sys.modules.get(spec.name)
    if module is None or module.__file__ != source:
        # Dataclasses and msgspec look a class's module up by name while it is being defined.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
    return getattr(module, attribute)
