"""Discovery of plugins through the `tunewright` entry-point group, and lookup by name."""

import inspect
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, get_type_hints

import pluggy

from tunewright.base.errors import InputError, install_command, suggest
from tunewright.base.options import Options
from tunewright.base.user_code import load_from_file
from tunewright.host.plugin import Hooks, Plugin
from tunewright.play.task import Task

log = logging.getLogger(__name__)

HOOKS = {
    hook.removeprefix("register_").removesuffix("es" if hook.endswith("xes") else "s"): hook
    for hook in vars(Hooks)
    if hook.startswith("register_")
}


@dataclass(frozen=True)
class Entry:
    kind: str
    plugin: Plugin
    distribution: str


class Registry:
    """The available plugins, by kind and name. `Registry.discover()` finds the installed ones."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.broken: dict[str, str] = {}
        # Rewards that a program passed as functions, by the FILE.py:NAME under which their source is stored.
        self.functions: dict[str, Callable[..., Any]] = {}

    @classmethod
    def discover(cls) -> "Registry":
        """Return a registry of all installed plugins. A broken one is named in a warning and left out."""
        registry = cls()
        for point in entry_points(group="tunewright"):
            distribution = point.dist.name if point.dist else point.module
            try:
                registry.register(point.load(), distribution)
            except (Exception, SystemExit) as error:
                cause = f"{type(error).__name__}: {error}"
                registry.broken[f"{point.name} ({distribution})"] = cause
                log.warning(
                    f"Plugin '{point.name}' from {distribution} is broken and was left out ({cause}). "
                    f"Upgrade or uninstall {distribution}."
                )
        return registry

    def register(self, hooks: object, distribution: str) -> None:
        """Add all that a module or object with `@hookimpl` functions offers, or nothing if it fails."""
        manager = pluggy.PluginManager("tunewright")
        manager.add_hookspecs(Hooks)
        manager.register(hooks)
        manager.check_pending()
        found = [
            Entry(kind, plugin, distribution)
            for kind, hook in HOOKS.items()
            for plugins in getattr(manager.hook, hook)()
            for plugin in plugins
        ]
        for entry in found:
            if not isinstance(entry.plugin, Plugin):
                raise TypeError(f"{HOOKS[entry.kind]} returned {entry.plugin!r}, which is not a Plugin")
        self.entries += found

    def add(self, kind: str, plugin: Plugin, distribution: str = "this program") -> None:
        """Add one plugin that is not installed as a package."""
        if kind not in HOOKS:
            raise InputError(f"Unknown kind of plugin '{kind}'. {suggest(kind, HOOKS)}")
        self.entries.append(Entry(kind, plugin, distribution))

    def names(self, kind: str) -> list[str]:
        """Return the sorted names of the plugins of one kind."""
        return sorted({entry.plugin.name for entry in self.entries if entry.kind == kind})

    def find(self, kind: str, name: str) -> Entry:
        """The one entry of that name, whether or not the libraries that it needs are installed."""
        matches = [entry for entry in self.entries if (entry.kind, entry.plugin.name) == (kind, name)]
        if not matches:
            raise InputError(f"Unknown {kind} '{name}'. {suggest(name, self.names(kind))}")
        if len(matches) > 1:
            packages = " and ".join(entry.distribution for entry in matches)
            raise InputError(f"The {kind} '{name}' is registered by both {packages}. Uninstall one of them.")
        return matches[0]

    def check_environment(self, kind: str, name: str | None) -> None:
        """Refuse a plugin whose environment variables are not set. An unknown name is left to `get`."""
        plugins = [entry.plugin for entry in self.entries if (entry.kind, entry.plugin.name) == (kind, name)]
        for variable in (variable for plugin in plugins for variable in plugin.environment):
            if not os.environ.get(variable, "").strip():
                raise InputError(
                    f"The {kind} '{name}' needs the environment variable {variable}, which is unset or "
                    f"empty. Set it: export {variable}=..."
                )

    def get(self, kind: str, name: str) -> Plugin:
        """The plugin of that name, ready to load."""
        entry = self.find(kind, name)
        plugin = entry.plugin
        self.check_environment(kind, name)
        if missing := plugin.missing():
            remedy = install_command(plugin.extra) if plugin.extra else f"pip install {' '.join(missing)}"
            raise InputError(f"The {kind} '{name}' needs {', '.join(missing)}. Install it: {remedy}")
        try:
            plugin.load()
            plugin.options_model()
        except Exception as error:
            raise InputError(
                f"The {kind} '{name}' from {entry.distribution} is broken ({type(error).__name__}: {error}). "
                f"Upgrade or reinstall {entry.distribution}."
            ) from error
        return plugin


def task_from_file(spec: str) -> Plugin:
    """The class takes no argument, or `options` and `context` as the factory of a plugin does."""
    file, _, name = spec.rpartition(":")
    kind = load_from_file(Path(file), name, "task", "class")
    if not (isinstance(kind, type) and issubclass(kind, Task)) or inspect.isabstract(kind):
        raise InputError(f"'{name}' in {file} must extend tunewright.Task, and have an `examples` method.")
    if len(inspect.signature(kind).parameters) == 2:
        return Plugin(spec, kind, get_type_hints(kind.__init__).get("options", Options))

    def make(*_: object) -> Task:
        return kind()

    make.uses_judge = kind.uses_judge  # type: ignore[attr-defined]
    return Plugin(spec, make)
