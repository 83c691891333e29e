"""What a hook returns: a name and a lazy way to the thing itself."""

import importlib.util
import pkgutil
from dataclasses import dataclass
from typing import Any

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
