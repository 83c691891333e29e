"""The base class of compute backends."""

from abc import ABC, abstractmethod
from typing import Any

from tunewright.chat.model import ChatModel
from tunewright.compute.policy import Policy
from tunewright.compute.world import World


class Backend(ABC):
    """Where models run: a library on this machine, or a server."""

    local: bool = True  # False where models and adapters are names on a server, not files
    obeys_constraints: bool = False  # whether its models sample and score under token masks

    @abstractmethod
    def default_model(self) -> str:
        """The base model for users who name none."""

    @abstractmethod
    def load(self, model: str) -> Policy | ChatModel:
        """Load the weights. A ChatModel can be evaluated but not trained."""

    def describe(self) -> dict[str, Any]:
        """Device, precision and the like, for run.json and `doctor`."""
        return {}

    def world(self) -> World:
        return World()
