"""The base class of compute backends."""

from abc import ABC, abstractmethod
from typing import Any

from tunewright.base.errors import InputError
from tunewright.chat.model import ChatModel
from tunewright.compute.encoder import EncoderPolicy
from tunewright.compute.policy import Policy
from tunewright.compute.world import World


class Backend(ABC):
    """The base class of backends. A backend runs models, with a local library or on a server."""

    local: bool = True  # False where models and adapters are names on a server, not files
    hosted: bool = False  # True where they are files, but a service does the computing
    obeys_constraints: bool = False  # whether its models sample and score under token masks
    repeatable: bool = False  # whether the same files and seed give the same reply, which `eval` may cache

    @abstractmethod
    def default_model(self) -> str:
        """Return the base model to use when the user names none."""

    @abstractmethod
    def load(self, model: str) -> Policy | ChatModel:
        """Load the weights. A ChatModel can be evaluated but not trained."""

    def load_encoder(self, model: str) -> EncoderPolicy:
        """Load a sentence encoder."""
        raise InputError(f"'{model}' is an encoder, which this backend does not run. Use --backend torch.")

    def describe(self) -> dict[str, Any]:
        """Return the device, the precision and similar facts, for run.json and `doctor`."""
        return {}

    def weight_size(self, model: str) -> float | None:
        """Load a model, and return the root mean square of a typical matrix in its blocks, if that is known.

        It is asked only where the files do not tell, as for quantised weights.
        """
        return None

    def peak_memory(self) -> int | None:
        """Return the most bytes that the device has held, or None if it uses the process's own memory."""
        return None

    def check_run(self, run: Any) -> None:  # noqa: B027 - overriding it is optional
        """Refuse a run that this backend cannot do. This follows the stages' checks, before any work."""

    def world(self) -> World:
        """Return the group of processes that share the run. By default this process is alone."""
        return World()
