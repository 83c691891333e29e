"""The backend, which finds a served model by its name."""

from typing import Any

from tunewright import Backend, Context, InputError
from tunewright.base.errors import suggest
from tunewright_backends.endpoint.model import EndpointModel
from tunewright_backends.endpoint.options import EndpointOptions
from tunewright_backends.endpoint.server import Server


class EndpointBackend(Backend):
    """Evaluates models that another program serves. It cannot train."""

    local = False

    def __init__(self, options: EndpointOptions, context: Context) -> None:
        self.server = Server(options)
        self.settings = context.settings

    def default_model(self) -> str:
        """The first served model that is not an adapter."""
        models = self.server.models
        return min(models, key=lambda name: models[name] is not None)

    def load(self, model: str) -> EndpointModel:
        return EndpointModel(model, self.server, self._find)

    def describe(self) -> dict[str, Any]:
        return {"url": self.server.url}

    async def close(self) -> None:
        await self.server.close()

    def _find(self, name: str) -> str:
        """Look up a model among those that the server lists.

        Some servers answer to any name, with the base model, so only listed names are accepted.
        """
        listed = self.server.models
        # Ollama lists `gate` as `gate:latest`.
        spellings = {served.removesuffix(":latest"): served for served in listed} | {s: s for s in listed}
        for spelling, served in spellings.items():
            # A name that is also a folder arrives as a path.
            if name in (spelling, self.settings.locate(spelling)):
                return served
        raise InputError(
            f"The server at {self.server.url} does not serve '{name}'. {suggest(name, self.server.models)}"
        )
