"""The hooks, which are called once at discovery, and the `Plugin` entries that they return."""

import importlib.util
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pluggy

from tunewright.base.options import Options


@dataclass(frozen=True)
class Plugin:
    """A named task, reward, backend or other extension, as a `register_...` hook returns it.

    For most kinds `target` is a factory, which is called as `target(options, context)`. Both `target` and
    `options` may be given as "module:attribute", which is imported on first use.
    """

    name: str
    target: Any
    options: type[Options] | str = Options
    summary: str = ""
    requires: tuple[str, ...] = ()  # top-level modules that must be installed
    extra: str | None = None  # the Tunewright extra that installs them
    environment: tuple[str, ...] = ()  # variables that must be set and not empty, such as an API key

    def load(self) -> Any:
        """Return the target, importing it if it was given as text."""
        return pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target

    def options_model(self) -> type[Options]:
        """Return the class of the plugin's options, importing it if it was given as text."""
        model: type[Options] = (
            pkgutil.resolve_name(self.options) if isinstance(self.options, str) else self.options
        )
        return model

    def missing(self) -> list[str]:
        """Return the modules in `requires` that are not installed."""
        return [module for module in self.requires if importlib.util.find_spec(module) is None]


hookspec = pluggy.HookspecMarker("tunewright")
hookimpl = pluggy.HookimplMarker("tunewright")
"""The decorator that marks a plugin's `register_...` functions."""


class Hooks(Protocol):
    @hookspec
    def register_tasks(self) -> Iterable[Plugin]:
        """Register tasks. Each target is a factory of `Task`."""

    @hookspec
    def register_layouts(self) -> Iterable[Plugin]:
        """Register layouts of data files. Each target is a subclass of `Layout`."""

    @hookspec
    def register_rewards(self) -> Iterable[Plugin]:
        """Register rewards. Each target is a factory of `Reward`."""

    @hookspec
    def register_shapes(self) -> Iterable[Plugin]:
        """Register shapes of answers, for the task `dataset`. Each target is a subclass of `Shape`."""

    @hookspec
    def register_judges(self) -> Iterable[Plugin]:
        """Register judge providers. Each target is a factory of `Judge`."""

    @hookspec
    def register_rivals(self) -> Iterable[Plugin]:
        """Factories of `tunewright.evaluate.Rival`."""

    @hookspec
    def register_metrics(self) -> Iterable[Plugin]:
        """Factories of `tunewright.evaluate.Metric`."""

    @hookspec
    def register_backends(self) -> Iterable[Plugin]:
        """Register backends. Each target is a factory of `Backend`."""

    @hookspec
    def register_sandboxes(self) -> Iterable[Plugin]:
        """Register sandboxes. Each target is a factory of `Sandbox`."""

    @hookspec
    def register_trackers(self) -> Iterable[Plugin]:
        """Register experiment trackers. Each target is a factory of `Tracker`."""

    @hookspec
    def register_publishers(self) -> Iterable[Plugin]:
        """Register publishers. Each target is a factory of `Publisher`."""

    @hookspec
    def register_stages(self) -> Iterable[Plugin]:
        """Register stages and training methods. Each target is a factory of `Stage`."""

    @hookspec
    def register_recipes(self) -> Iterable[Plugin]:
        """Register recipes that `run` knows by name. Each target is the path of a TOML file."""

    @hookspec
    def register_commands(self) -> Iterable[Plugin]:
        """Register commands. Each target is a click command, and a name of two words makes a subcommand."""


class Publisher(Protocol):
    """Sends a finished bundle of files to a destination, such as the Hugging Face Hub."""

    def check(self, target: str, *, public: bool) -> None:
        """Raise an error if `publish` would refuse this target. A recipe calls this before it trains."""

    def publish(self, bundle: Path, target: str, *, public: bool) -> str:
        """Move all of the folder `bundle` or none of it, and return where it now is."""
