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
        """Factories of `Task`."""

    @hookspec
    def register_rewards(self) -> Iterable[Plugin]:
        """Factories of `Reward`."""

    @hookspec
    def register_judges(self) -> Iterable[Plugin]:
        """Factories of `Judge`, named by provider."""

    @hookspec
    def register_rivals(self) -> Iterable[Plugin]:
        """Factories of `tunewright.evaluate.Rival`."""

    @hookspec
    def register_metrics(self) -> Iterable[Plugin]:
        """Factories of `tunewright.evaluate.Metric`."""

    @hookspec
    def register_backends(self) -> Iterable[Plugin]:
        """Factories of `Backend`."""

    @hookspec
    def register_sandboxes(self) -> Iterable[Plugin]:
        """Factories of `Sandbox`."""

    @hookspec
    def register_trackers(self) -> Iterable[Plugin]:
        """Factories of `Tracker`."""

    @hookspec
    def register_publishers(self) -> Iterable[Plugin]:
        """Factories of `Publisher`."""

    @hookspec
    def register_stages(self) -> Iterable[Plugin]:
        """Factories of `Stage`, named by a recipe's `kind`."""

    @hookspec
    def register_recipes(self) -> Iterable[Plugin]:
        """Recipes that `run` knows by name. The target is the path of a TOML file."""

    @hookspec
    def register_commands(self) -> Iterable[Plugin]:
        """Commands. The target is a click command; a name of two words makes a subcommand."""
