"""The hooks. Each returns `Plugin` entries, and is called once, at discovery."""

from collections.abc import Iterable
from typing import Protocol

import pluggy

from tunewright.host.plugin import Plugin

hookspec = pluggy.HookspecMarker("tunewright")
hookimpl = pluggy.HookimplMarker("tunewright")
"""The decorator that marks a plugin's `register_...` functions."""


class Hooks(Protocol):
    @hookspec
    def register_tasks(self) -> Iterable[Plugin]:
        """Register tasks. Each target is a factory of `Task`."""

    @hookspec
    def register_rewards(self) -> Iterable[Plugin]:
        """Register rewards. Each target is a factory of `Reward`."""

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
