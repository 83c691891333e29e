"""What is served: one base model, and adapters that share its batch."""

import itertools
import shlex
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunewright import Context, InputError, Message, Task, load_adapter
from tunewright.adapters.checks import check_base
from tunewright.base.errors import suggest
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.constraints import Constraint
from tunewright.chat.local import LocalModel
from tunewright.host.interface import recorded_interface
from tunewright.tuned.calibration import read_calibration, valid_threshold
from tunewright_publish.serve.errors import Refusal
from tunewright_publish.serve.rewriting import rewriting_task

BASE = "base"


def check_adapters(sources: Mapping[str, str], model: str | None, need_thresholds: bool) -> str | None:
    """Return the adapters' base model. Bad adapters stop here, before weights load."""
    for name, source in sources.items():
        if name in (BASE, ""):
            raise InputError(f"An adapter cannot be called '{name}'. Give it a name, as NAME={source}.")
        adapter = load_adapter(source)
        model = model or adapter.base_model
        if model is None:
            raise InputError(f"The adapter {source} does not name its base model. Give it with --model.")
        check_base(adapter, model, source)
        if need_thresholds and read_calibration(adapter) is None:
            raise InputError(
                f"{source} has no threshold for these weights, so nothing says when the fallback should "
                f"answer. Run first: tunewright calibrate {shlex.quote(source)} --max-error 0.05"
            )
    return model


@dataclass(frozen=True, eq=False)
class Served:
    """The base model or an adapter. A request keeps the one that it began with, whatever is swapped in."""

    slot: str | None = None  # the name under which the policy holds its weights
    system_prompt: str | None = None
    constraint: Constraint | None = None
    threshold: float | None = None
    task: Task | None = None  # if it rewrites requests

    def as_trained(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A request's messages in the form that the model learned, with its system prompt."""
        rewritten = self.task.rewrite_request(messages) if self.task else None
        if rewritten is None and messages[0]["role"] in ("system", "developer"):
            return messages
        return with_system_prompt(rewritten or messages, self.system_prompt)


class Models:
    """Make it, and call `put`, in the thread that runs the model."""

    def __init__(self, context: Context, sources: Mapping[str, str], need_thresholds: bool) -> None:
        model = context.load_model() if context.backend().local else None
        if not isinstance(model, LocalModel):
            raise InputError("This backend does not run models here. Serve with --backend torch or mlx.")
        self.context, self.local, self.need_thresholds = context, model, need_thresholds
        self._served = {BASE: Served()}
        self._free_slots: list[str] = []
        self._numbers = itertools.count()
        for name, source in sources.items():
            self.put(name, source)

    @property
    def names(self) -> list[str]:
        return list(self._served)

    def get(self, name: str) -> Served:
        if name not in self._served:
            message = f"The model '{name}' is not served here. {suggest(name, self.names)}"
            raise Refusal(404, "model_not_found", message, "model")
        return self._served[name]

    def put(self, name: str, source: str) -> None:
        """Serve the adapter at `source` as `name` from now on. If that fails, nothing changes."""
        check_adapters({name: source}, self.local.name, self.need_thresholds)
        adapter = load_adapter(source)
        interface, obeys = recorded_interface(adapter), getattr(self.local.policy, "obeys_constraints", False)
        constraint = interface.constraint if obeys and interface.constraint != "auto" else None
        slot = self._free_slots.pop() if self._free_slots else f"adapter {next(self._numbers)}"
        self.local.add_adapter(slot, source)
        threshold = valid_threshold(adapter, self.context, source)
        task = rewriting_task(name, source, self.context)
        self._served[name] = served = Served(slot, interface.system_prompt, constraint, threshold, task)
        # Once it has been replaced and its last request has ended, the next adapter takes its memory.
        weakref.finalize(served, self._free_slots.append, slot)
