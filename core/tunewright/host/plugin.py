"""What a hook returns: a name and a lazy way to the thing itself."""

import importlib.util
import pkgutil
from dataclasses import dataclass
from typing import Any

from tunewright.base.options import Options


@dataclass(frozen=True)
class Plugin:
    """`target` and `options` may be given as "module:attribute", which is imported on first use.

    For most kinds the target is a factory, called as `target(options, context)`.
    """

    name: str
    target: Any
    options: type[Options] | str = Options
    summary: str = ""
    requires: tuple[str, ...] = ()  # top-level modules that must be installed
    extra: str | None = None  # the Tunewright extra that installs them

    def load(self) -> Any:
        return pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target

    def options_model(self) -> type[Options]:
        model: type[Options] = (
            pkgutil.resolve_name(self.options) if isinstance(self.options, str) else self.options
        )
        return model

    def missing(self) -> list[str]:
        return [module for module in self.requires if importlib.util.find_spec(module) is None]
