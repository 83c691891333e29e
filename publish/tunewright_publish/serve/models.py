"""What is served: one base model, and adapters that share its batch."""

from collections.abc import Mapping, Sequence

from tunewright import (
    Context,
    InputError,
    LocalModel,
    Message,
    Task,
    check_base,
    load_adapter,
    suggest,
    with_system_prompt,
)
from tunewright.chat import Constraint
from tunewright.host import Interface, recorded_interface
from tunewright_publish.serve.errors import Refusal

BASE = "base"


def read_adapters(sources: Mapping[str, str], model: str | None) -> tuple[str | None, dict[str, Interface]]:
    """The adapters' base model and each one's interface. Bad adapters stop here, before weights load."""
    interfaces = {}
    for name, source in sources.items():
        if name in (BASE, ""):
            raise InputError(f"An adapter cannot be called '{name}'. Give it a name, as NAME={source}.")
        adapter = load_adapter(source)
        model = model or adapter.base_model
        if model is None:
            raise InputError(f"The adapter {source} does not name its base model. Give it with --model.")
        check_base(adapter, model, source)
        interfaces[name] = recorded_interface(adapter)
    return model, interfaces


class Models:
    def __init__(
        self,
        context: Context,
        sources: Mapping[str, str],
        interfaces: Mapping[str, Interface],
        tasks: Mapping[str, Task],
    ) -> None:
        settings = context.settings
        for key in settings.options.keys() - {f"backend.{key}" for key in settings.section("backend")}:
            raise InputError(f"Serving takes only `backend.` options, and '{key}' is not one. Leave it out.")
        model = context.load_model() if context.backend().local else None
        if not isinstance(model, LocalModel):
            raise InputError("This backend does not run models here. Serve with --backend torch or mlx.")
        for name, source in sources.items():
            model.add_adapter(name, source)
        model.batcher.threaded = True
        self.local = model
        self.names = [BASE, *sources]
        self.interfaces = {BASE: Interface(), **interfaces}
        self.tasks = tasks

    def as_trained(self, name: str, messages: Sequence[Message]) -> Sequence[Message]:
        """A request's messages in the form that the model `name` learned, with its system prompt."""
        rewritten = self.tasks[name].rewrite_request(messages) if name in self.tasks else None
        if rewritten is None and messages[0]["role"] in ("system", "developer"):
            return messages
        return with_system_prompt(rewritten or messages, self.interfaces[name].system_prompt)

    def constraint(self, name: str) -> Constraint | None:
        """The constraint that the model `name` was trained with, if it recorded one."""
        recorded = self.interfaces[name].constraint
        obeys = getattr(self.local.policy, "obeys_constraints", False)
        return recorded if obeys and recorded != "auto" else None

    def adapter(self, name: str) -> str | None:
        """The adapter that answers to `name`, or None for the base model."""
        if name not in self.names:
            message = f"The model '{name}' is not served here. {suggest(name, self.names)}"
            raise Refusal(404, "model_not_found", message, "model")
        return None if name == BASE else name
