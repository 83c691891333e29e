"""AdamW on one flat vector: a few kernels a step, rather than a few for each of hundreds of tensors."""

import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from tunewright import Array
from tunewright.base.arrays import Floats
from tunewright.compute.policy import Adam, State


class FlatAdam:
    def __init__(self, state: State) -> None:
        self.shapes = {key: values.shape for key, values in sorted(state.adapter.weights.items())}
        self.cuts = np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1].tolist()
        self.steps = state.step
        self.weights = self._flatten(state.adapter.weights)
        zeros = mx.zeros_like(self.weights)
        self.first = self._flatten(state.first_moments) if state.first_moments else zeros
        self.second = self._flatten(state.second_moments) if state.second_moments else zeros
        mx.eval(self.weights, self.first, self.second)
        self.gradient: Array | None = None

    def add_gradient(self, gradients: Mapping[str, Array], scale: float, *others: Any) -> bool:
        """Accumulate the gradient of a loss times `scale`, unless that made it overflow.

        `others` come from the same graph, and are evaluated with it.
        """
        flat = self._flatten(gradients) / scale
        total = flat if self.gradient is None else self.gradient + flat
        mx.eval(flat, total, others)
        if fits := scale == 1 or bool(mx.isfinite(flat).all().item()):
            self.gradient = total
        return fits

    def step(self, params: Adam) -> float:
        """Apply the gradient unless it is not finite, clear it, and return its norm."""
        gradient, self.gradient = self.gradient, None
        gradient = mx.zeros_like(self.weights) if gradient is None else gradient
        norm = math.sqrt(mx.square(gradient).sum().item())
        if not math.isfinite(norm):
            return norm
        if params.max_grad_norm:
            gradient = gradient * min(1.0, params.max_grad_norm / (norm + 1e-6))
        self.steps += 1
        beta1, beta2 = params.betas
        self.first = beta1 * self.first + (1 - beta1) * gradient
        self.second = beta2 * self.second + (1 - beta2) * mx.square(gradient)
        spread = mx.sqrt(self.second / (1 - beta2**self.steps)) + params.eps
        change = params.lr / (1 - beta1**self.steps) * self.first / spread
        self.weights = self.weights * (1 - params.lr * params.weight_decay) - change
        mx.eval(self.weights, self.first, self.second)
        return norm

    def tensors(self, flat: Array) -> dict[str, Array]:
        parts = zip(self.shapes.items(), mx.split(flat, self.cuts), strict=True)
        tensors = {key: part.reshape(shape) for (key, shape), part in parts}
        mx.eval(tensors)
        return tensors

    def arrays(self, flat: Array) -> dict[str, Floats]:
        return {key: np.array(tensor) for key, tensor in self.tensors(flat).items()}

    def _flatten(self, tensors: Mapping[str, Any]) -> Array:
        return mx.concatenate([mx.array(tensors[key], mx.float32).reshape(-1) for key in self.shapes])
