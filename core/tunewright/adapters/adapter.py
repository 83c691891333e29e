"""A LoRA adapter in memory, in PEFT's layout whichever backend made it."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tunewright.base.arrays import Floats
from tunewright.base.episodes import Example
from tunewright.base.related import is_related
from tunewright.base.seeds import derive_seed
from tunewright.records.adapter import AdapterRecord

PREFIX = "base_model.model."
HEAD_WEIGHT, HEAD_BIAS = "head.weight", "head.bias"  # among an encoder's weights


def lora_keys(module: str) -> tuple[str, str]:
    """Return the weight names of a module's two matrices: A (rank, inputs) and B (outputs, rank)."""
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter in memory: its weights as NumPy arrays, and the record of its training.

    Each adapted layer adds `scale * B @ A @ x` to its output.
    """

    weights: Mapping[str, Floats]
    rank: int
    alpha: float
    base_model: str | None = None
    record: AdapterRecord = field(default_factory=AdapterRecord)
    trained_rows: frozenset[str] = frozenset()  # fingerprints of the examples that it has seen
    # Given a model's layers, those that the adapter's config file promises weights for.
    promised: Callable[[list[str]], list[str]] | None = None
    trained_keys: frozenset[str] = frozenset()  # the same examples' `related_keys`
    tokenizer: Path | None = None  # the folder of its own tokenizer or chat template, if it has one
    vectors: Floats | None = None  # an encoder's, of its training rows. They tell much of those rows' text.

    @property
    def scale(self) -> float:
        """The factor by which the low-rank update is multiplied: alpha divided by the rank."""
        return self.alpha / self.rank

    @property
    def modules(self) -> list[str]:
        """The sorted paths of the layers that the adapter changes."""
        return sorted({key.removeprefix(PREFIX).rpartition(".lora_")[0] for key in self.weights} - {""})

    @property
    def full_precision_base(self) -> str | None:
        """The base model to name for tools that cannot load a quantised one."""
        return self.record.base_full_precision or self.base_model

    def has_seen(self, example: Example) -> bool:
        """Whether it was trained on that row or a related one. Older adapters know only their own prompts."""
        return is_related(example, self.trained_keys or self.trained_rows)

    def digest(self) -> str:
        """Return a hash of what the adapter computes. An evaluation is valid only for this hash."""
        digest = hashlib.sha256(f"{self.scale:.12g}".encode())
        for key in sorted(self.weights):
            digest.update(key.encode())
            digest.update(np.ascontiguousarray(self.weights[key], dtype=np.float32).tobytes())
        return digest.hexdigest()


def new_adapter(
    shapes: Mapping[str, tuple[int, int]], rank: int, alpha: float, seed: int, base_model: str | None = None
) -> Adapter:
    """Create an untrained adapter, initialised as PEFT does it and in the same way on every backend."""
    weights = {}
    for module, (inputs, outputs) in shapes.items():
        a, b = lora_keys(module)
        bound = 1 / math.sqrt(inputs)
        random = np.random.default_rng(derive_seed(seed, module))
        weights[a] = random.uniform(-bound, bound, (rank, inputs)).astype(np.float32)
        weights[b] = np.zeros((outputs, rank), np.float32)
    return Adapter(weights, rank, alpha, base_model)
