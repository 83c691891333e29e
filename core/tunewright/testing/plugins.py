"""Reaching a plugin from its tests, whether or not it is installed."""

from tunewright.host.registry import Registry


def registry_with(hooks: object) -> Registry:
    """The installed plugins, and those of `hooks`: a module or an object with `@hookimpl` functions."""
    own, registry = Registry(), Registry.discover()
    own.register(hooks, getattr(hooks, "__name__", "this test"))
    names = {(entry.kind, entry.plugin.name) for entry in own.entries}
    registry.entries = [e for e in registry.entries if (e.kind, e.plugin.name) not in names] + own.entries
    return registry
