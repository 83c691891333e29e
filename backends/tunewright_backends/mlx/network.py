"""An mlx-lm model with exchangeable LoRA weights, whose output head sees only the positions asked for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from tunewright import Adapter, Array, lora_keys, transformers_path
from tunewright_backends.mlx.prefix import PrefixCache

Weights = Mapping[str, Array]  # by PEFT key


@dataclass(frozen=True)
class Lora:
    weights: Weights
    scale: float


NO_LORA = Lora({}, 0.0)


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
        self._picks: Array | None = None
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
        self.lora, self._picks = lora, picks
        # If the model has a head that is not known here, the picking happens after it.
        logits = self._pick(self.model(tokens, cache=cache))
        return logits.reshape(-1, logits.shape[-1]).astype(mx.float32)

    @contextmanager
    def training(self, checkpointing: bool) -> Iterator[None]:
        """Switch the model to training mode.

        Some layers have a kernel for sampling that has no gradient, and avoid it in training mode.
        """
        blocks = list(self.model.layers)
        self.model.train()
        if checkpointing:
            self.model.layers[:] = [Recomputed(block, self) for block in blocks]
        try:
            yield
        finally:
            self.model.layers[:] = blocks
            self.model.eval()
            self.lora = NO_LORA

    def _picking(self, head: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda hidden: head(self._pick(hidden))

    def _pick(self, values: Array) -> Array:
        picks, self._picks = self._picks, None
        return values if picks is None else values.reshape(-1, values.shape[-1])[picks][None]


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
