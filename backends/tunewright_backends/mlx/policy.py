"""The Policy protocol on MLX.

MLX cannot finish on one thread what another left unevaluated, so no method leaves anything so.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import LRUPromptCache

from tunewright import TRAINABLE, Array, Group
from tunewright.adapters.adapter import Adapter
from tunewright.adapters.checks import check_fit
from tunewright.base.arrays import Floats
from tunewright.compute import LossScale, RequestTable, target_masks
from tunewright.compute.losses import by_row, total_loss
from tunewright.compute.policy import Adam, Event, Loss, Metrics, Request, State
from tunewright_backends.mlx.decoder import Decoder
from tunewright_backends.mlx.hardware import free_memory, memory_errors
from tunewright_backends.mlx.network import NO_LORA, Lora, Network, Weights
from tunewright_backends.mlx.optimizer import FlatAdam
from tunewright_backends.mlx.options import MlxOptions
from tunewright_backends.mlx.scoring import can_share, target_logprobs
from tunewright_backends.mlx.segments import Segment, plan_passes

MOST_PROMPT_BYTES = 2**31


class MlxOps:
    asarray = staticmethod(mx.array)
    exp = staticmethod(mx.exp)
    minimum = staticmethod(mx.minimum)
    clip = staticmethod(mx.clip)
    log_sigmoid = staticmethod(nn.log_sigmoid)
    stop_gradient = staticmethod(mx.stop_gradient)


class MlxPolicy:
    obeys_constraints = True

    def __init__(self, network: Network, options: MlxOptions) -> None:
        self.network = network
        self.options = options
        self.shares_prefix = options.fast and can_share(network.config)
        room = min(MOST_PROMPT_BYTES, free_memory() // 8)
        self._prompts = LRUPromptCache(4 * options.max_batch, room) if options.fast else None
        self._loras: dict[str | None, Lora] = {None: NO_LORA}
        self._decoders: dict[str | None, Decoder] = {}
        self._requests = RequestTable(self._loras)
        self._ids = itertools.count()
        dtypes = {values.dtype for _, values in tree_flatten(network.model.parameters())}
        self._loss_scale = LossScale() if mx.float16 in dtypes else None

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        return self.network.shapes

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        check_fit(adapter, self.network.shapes, f"'{name}'")
        self._put(name, self.network.attach(adapter))

    def submit(self, request: Request) -> int:
        return self._requests.submit(request)

    def step(self) -> list[Event]:
        replies = list(itertools.islice(self._requests.running.values(), self.options.max_batch))
        for name in {reply.request.adapter for reply in replies} - self._decoders.keys():
            self._decoders[name] = Decoder(self.network, self._loras[name], self._prompts, next(self._ids))
        events = []
        with memory_errors("Lower backend.max_batch or --max-tokens"):
            for name, decoder in self._decoders.items():
                events += decoder.step([reply for reply in replies if reply.request.adapter == name])
        return self._requests.retire(events)

    def cancel(self, request: int) -> None:
        self._requests.cancel(request)

    def logprobs(
        self, groups: Sequence[Group], adapter: str | None, temperature: float = 1.0
    ) -> list[Floats]:
        lora, rows = self._lora(adapter), [row for group in groups for row in group]
        with memory_errors("Lower train.token_budget"):
            passes = plan_passes(rows, self.shares_prefix)
            values = target_logprobs(self.network, passes, lora, temperature, target_masks(rows))
            mx.eval(values)
        return by_row(np.array(values), rows)

    def forward_backward(self, groups: Sequence[Group], loss: Loss) -> Metrics:
        lora, rows = self._lora(TRAINABLE), [row for group in groups for row in group]
        passes, masks = plan_passes(rows, self.shares_prefix), target_masks(rows)

        def objective(weights: Weights, scale: float) -> tuple[Array, dict[str, Array]]:
            values = target_logprobs(self.network, passes, Lora(weights, lora.scale), loss.temperature, masks)
            flat = total_loss(loss, MlxOps(), groups, values)
            totals = {name: mx.array(0.0) + value for name, value in flat.items()}  # a metric may be a float
            return totals["loss"] * scale, totals

        with memory_errors("Lower --max-tokens, set backend.activation_checkpointing=true"):
            for scale in self._loss_scale.attempts() if self._loss_scale else [1.0]:
                with self.network.training(self._needs_checkpointing(passes)):
                    (_, totals), gradients = mx.value_and_grad(objective)(lora.weights, scale)
                if self._optimizer.add_gradient(gradients, scale, totals):
                    break
        return {name: float(value.item()) for name, value in totals.items()}

    def zero_grad(self) -> None:
        self._optimizer.gradient = None

    def optim_step(self, params: Adam) -> Metrics:
        scale = self._lora(TRAINABLE).scale
        norm = self._optimizer.step(params)
        self._put(TRAINABLE, Lora(self._optimizer.tensors(self._optimizer.weights), scale))
        return {"grad_norm": norm}

    def get_state(self) -> State:
        self._lora(TRAINABLE)
        adam = self._optimizer
        adapter = replace(self._trainable, weights=adam.arrays(adam.weights))
        if not adam.steps:
            return State(adapter)
        return State(adapter, adam.arrays(adam.first), adam.arrays(adam.second), adam.steps)

    def set_state(self, state: State) -> None:
        self.add_adapter(TRAINABLE, state.adapter)
        self._trainable = replace(state.adapter, weights={})
        self._optimizer = FlatAdam(state)

    def _put(self, name: str, lora: Lora) -> None:
        self._loras[name] = lora
        # What the old weights computed goes with their decoder. Unfinished replies are read again.
        if self._decoders.pop(name, None) and self._prompts is not None:
            self._prompts.trim_to(n_sequences=0)

    def _lora(self, name: str | None) -> Lora:
        self._requests.check_adapter(name)
        return self._loras[name]

    def _needs_checkpointing(self, passes: Sequence[Sequence[Segment]]) -> bool:
        if self.options.activation_checkpointing is not None:
            return self.options.activation_checkpointing
        config = self.network.config.get("text_config", self.network.config)
        linear = sum(inputs + outputs for inputs, outputs in self.network.shapes.values())
        # In training, attention keeps a score for each pair of tokens.
        heads = config.get("num_attention_heads", 0) * len(self.network.model.layers)
        lengths = [(len(segment.tokens), segment.start) for batch in passes for segment in batch]
        needed = 8 * sum(length * (linear + heads * (start + length)) for length, start in lengths)
        return bool(needed > 0.7 * free_memory())
