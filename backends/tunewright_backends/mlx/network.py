"""An mlx-lm model with exchangeable LoRA weights, whose output head sees only the positions asked for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from tunewright import Array
from tunewright.adapters.adapter import Adapter, lora_keys
from tunewright.adapters.mlx_format import transformers_path
from tunewright_backends.mlx.prefix import PrefixCache

Weights = Mapping[str, Array]  # by PEFT key


@dataclass(frozen=True)
class Lora:
    weights: Weights
    scale: float


NO_LORA = Lora({}, 0.0)
ATTENTION = mx.fast.scaled_dot_product_attention


class LoraLinear(nn.Module):  # type: ignore[misc]
    def __init__(self, linear: Any, module: str, network: "Network") -> None:
        super().__init__()
        self.linear = linear
        self.a_key, self.b_key = lora_keys(module)
        self.network = network

    def __call__(self, x: Array) -> Array:
        y, lora = self.linear(x), self.network.lora
        if self.a_key not in lora.weights:
            return y
        low = (x @ lora.weights[self.a_key].T) * lora.scale
        return y + (low @ lora.weights[self.b_key].T).astype(y.dtype)


class Network:
    def __init__(self, model: Any, config: Mapping[str, Any]) -> None:
        self.model = model
        self.config = config
        self.lora = NO_LORA
        self.shapes: dict[str, tuple[int, int]] = {}
        self._unwrapped: dict[str, tuple[str, Any]] = {}
        self._before_head: Callable[[Array], Array] | None = None  # for the pass that is being built
        in_blocks = {id(module) for block in model.layers for module in block.modules()}
        for path, module in sorted(model.named_modules(), key=lambda named: named[0]):
            if isinstance(module, nn.Linear | nn.QuantizedLinear) and id(module) in in_blocks:
                outputs, inputs = module.weight.shape
                packing = 32 / module.bits if isinstance(module, nn.QuantizedLinear) else 1
                name = transformers_path(path, config["model_type"])
                self.shapes[name] = (round(inputs * packing), outputs)
                self._unwrapped[name] = (path, module)
            if isinstance(module, nn.Embedding | nn.QuantizedEmbedding):
                module.as_linear = self._picking(module.as_linear)
            if module.get("lm_head") is not None:
                module.lm_head = self._picking(module.lm_head)

    def weight_size(self) -> float:
        """The root mean square of a typical matrix. A layer's answers to unit vectors are its columns."""
        sizes = []
        for name, (inputs, _) in self.shapes.items():
            layer, units = self._unwrapped[name][1], mx.eye(min(32, inputs), inputs)
            sizes.append(float((layer(units) - layer(0 * units)).square().mean().sqrt()))
        return median(sizes)

    def attach(self, adapter: Adapter) -> Lora:
        """Make the model ready for an adapter, and return the adapter as `logits` takes it."""
        for name in self._unwrapped.keys() & adapter.modules:
            path, linear = self._unwrapped.pop(name)
            self.model.update_modules(tree_unflatten([(path, LoraLinear(linear, name, self))]))
        weights = {key: mx.array(values, mx.float32) for key, values in sorted(adapter.weights.items())}
        mx.eval(weights)
        return Lora(weights, adapter.scale)

    def logits(self, tokens: Array, lora: Lora, cache: Any = None, picks: Array | None = None) -> Array:
        """Float32 logits for each of `picks`, which index the flattened tokens; by default, for all."""
        pick = (lambda values: values) if picks is None else partial(_picked, picks)
        return self._through_model(tokens, lora, cache, pick)

    def hidden(
        self, tokens: Array, lora: Lora, cache: Any, picks: Array
    ) -> tuple[Array, Callable[[Array], Array]]:
        """The final state of each of `picks`, and the function that makes logits of some of those states.

        That function runs the model for what it does to its logits, such as scaling them. MLX computes only
        what is used, so the blocks cost nothing there, and the head costs nothing here.
        """
        states = []

        def keep(values: Array) -> Array:
            states.append(_picked(picks, values)[0])
            return states[0][None]

        def head(part: Array) -> Array:
            return self._through_model(tokens[:1, :1], NO_LORA, None, lambda _: part[None])

        self._through_model(tokens, lora, cache, keep)
        return states[0], head

    @contextmanager
    def training(self, checkpointing: bool) -> Iterator[None]:
        """Switch the model to training mode.

        Some layers have a kernel for sampling that has no gradient, and avoid it in training mode.
        """
        blocks = {id(block) for block in self.model.layers} if checkpointing else set()
        # Some models' `layers` is a fresh list each time, so the blocks are replaced where they are stored.
        places = [
            (held, index, block)
            for module in self.model.modules()
            for held in module.values()
            if isinstance(held, list)
            for index, block in enumerate(held)
            if id(block) in blocks
        ]
        self.model.train()
        for held, index, block in places:
            held[index] = Recomputed(block, self)
        try:
            with patch.object(mx.fast, "scaled_dot_product_attention", _attention_in_float32):
                yield
        finally:
            for held, index, block in places:
                held[index] = block
            self.model.eval()
            self.lora = NO_LORA

    def _through_model(
        self, tokens: Array, lora: Lora, cache: Any, before_head: Callable[[Array], Array]
    ) -> Array:
        self.lora, self._before_head = lora, before_head
        # If the model has a head that is not known here, `before_head` gets its logits.
        logits = self._intercept(self.model(tokens, cache=cache))
        return logits.reshape(-1, logits.shape[-1]).astype(mx.float32)

    def _picking(self, head: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda hidden: head(self._intercept(hidden))

    def _intercept(self, values: Array) -> Array:
        before_head, self._before_head = self._before_head, None
        return values if before_head is None else before_head(values)


def _picked(picks: Array, values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])[picks][None]


def _attention_in_float32(queries: Array, keys: Array, values: Array, **options: Any) -> Array:
    """Under a gradient MLX leaves its fused kernel, and would round the scores to the inputs' 16 bits."""
    wide = (part.astype(mx.float32) for part in (queries, keys, values))
    return ATTENTION(*wide, **options).astype(queries.dtype)


class Recomputed:
    """A block whose activations are computed again for the backward pass, rather than kept."""

    def __init__(self, block: Any, network: Network) -> None:
        self.block = block
        self.network = network

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lora = self.network.lora
        layers = [layer for layer in self.block.modules() if isinstance(layer, LoraLinear)]
        own = {key: lora.weights[key] for x in layers for key in (x.a_key, x.b_key) if key in lora.weights}
        given = (value for value in (*args, *kwargs.values()) if isinstance(value, PrefixCache))
        cache = next(given, None) or PrefixCache(None)

        # Gradients flow only through what `run` takes and returns, so the weights and the cache pass there.
        def run(weights: Weights, past: Any, args: Any, kwargs: Any) -> Any:
            self.network.lora, cache.past = Lora(weights, lora.scale), past
            return self.block(*args, **kwargs), cache.present

        output, cache.present = mx.checkpoint(run)(own, cache.past, args, kwargs)
        self.network.lora = lora
        return output
