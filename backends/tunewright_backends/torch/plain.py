"""The plain path: transformers and peft as they are. Right for every architecture."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from tunewright import Row
from tunewright.adapters.adapter import Adapter, lora_keys
from tunewright.compute import MOST_LOGITS, Event, Generation, target_masks
from tunewright_backends.torch.options import TorchOptions
from tunewright_backends.torch.sampling import masked, sample

BATCH_TOKENS = 16384  # the most prompt tokens, padding included, that are read at once


@dataclass
class StaticBatch:
    """Replies that started together, padded on the left. Others wait until all have finished."""

    replies: list[Generation]
    mask: torch.Tensor
    cache: Any = None


def linear_shapes(network: Any) -> dict[str, tuple[int, int]]:
    head, shapes = network.get_output_embeddings(), {}
    for path, module in network.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not head:
            shapes[path] = (module.in_features, module.out_features)
        elif isinstance(module, Conv1D):
            shapes[path] = (module.nx, module.nf)
    return shapes


class PlainEngine:
    shares_prefix = False

    def __init__(self, network: Any, options: TorchOptions) -> None:
        self.network = network
        self.max_batch = options.max_batch
        self.device: torch.device = network.device
        self.checkpointing = False
        self.shapes = linear_shapes(network)
        self._slots: dict[str, str] = {}  # peft allows only identifiers as names
        self._layers: list[Any] = []
        self._active: str | None = None
        self._batch: StaticBatch | None = None

    def put_adapter(self, name: str, adapter: Adapter, trainable: bool) -> dict[str, torch.Tensor]:
        slot = self._slots.setdefault(name, f"slot{len(self._slots)}")
        config = LoraConfig(r=adapter.rank, lora_alpha=adapter.alpha, target_modules=adapter.modules)
        with warnings.catch_warnings(action="ignore"):  # about holding several adapters, as intended
            for layer in self._layers:
                layer.delete_adapter(slot)
            inject_adapter_in_model(config, self.network, slot)
        self._layers = [module for module in self.network.modules() if isinstance(module, LoraLayer)]
        tensors: dict[str, torch.Tensor] = {}
        for path in adapter.modules:
            layer = self.network.get_submodule(path)
            for key, linear in zip(lora_keys(path), (layer.lora_A[slot], layer.lora_B[slot]), strict=True):
                values = torch.tensor(adapter.weights[key], dtype=torch.float32, device=self.device)
                tensors[key] = linear.weight = torch.nn.Parameter(values, requires_grad=trainable)
        self._active = name
        self._activate(None)
        return tensors

    def adapter_changed(self, name: str) -> None:
        return

    def release_memory(self) -> None:
        self._batch = None

    def describe(self) -> str:
        return "the plain path: transformers and peft as they are"

    def activation_bytes(self, rows: Sequence[Row]) -> int:
        tokens = len(rows) * max(len(row.tokens) for row in rows)
        return 8 * tokens * sum(inputs + outputs for inputs, outputs in self.shapes.values())

    def target_logprobs(self, rows: Sequence[Row], adapter: str | None, temperature: float) -> torch.Tensor:
        self._activate(adapter)
        self._set_checkpointing(self.checkpointing and torch.is_grad_enabled())
        # Padding on the right needs no mask: no real token can see it.
        width = max(len(row.tokens) for row in rows)
        tokens = self._tensor([[*row.tokens, *[0] * (width - len(row.tokens))] for row in rows])
        batch = self._tensor([index for index, row in enumerate(rows) for _ in row.targets])
        positions = self._tensor([position for row in rows for position in row.targets])
        head, backbone = self.network.get_output_embeddings(), self.network.base_model
        masks = target_masks(rows)

        def logprobs(part: slice) -> torch.Tensor:
            # The head sees only these targets' positions; whatever the model does after it still runs.
            picked = batch[part], positions[part] - 1
            with head.register_forward_pre_hook(lambda _, inputs: (inputs[0][picked][None],)):
                logits = self.network(input_ids=tokens, use_cache=False).logits[0].float() / temperature
            wanted = tokens[batch[part], positions[part]]
            return -cross_entropy(masked(logits, masks and masks[part]), wanted, reduction="none")

        size = max(1, MOST_LOGITS // len(head.weight))
        if len(positions) <= size:
            return logprobs(slice(None))
        output = backbone(input_ids=tokens, use_cache=False)

        def from_output(part: slice) -> torch.Tensor:
            with patch.object(backbone, "forward", lambda *_, **__: output):
                return logprobs(part)

        parts = (slice(start, start + size) for start in range(0, len(positions), size))
        return torch.cat([checkpoint(from_output, part, use_reentrant=False) for part in parts])

    def step(self, replies: Sequence[Generation]) -> list[Event]:
        unfinished = set(replies)
        batch = self._batch
        if batch is None or unfinished.isdisjoint(batch.replies):
            batch, tokens = self._start_batch(replies)
        else:
            tokens = self._tensor([reply.tokens[-1:] for reply in batch.replies])
            batch.mask = torch.nn.functional.pad(batch.mask, (0, 1), value=1)
        self._activate(batch.replies[0].request.adapter)
        self._set_checkpointing(False)
        self._batch = None  # a pass that fails leaves the cache half written
        output = self.network(
            input_ids=tokens,
            attention_mask=batch.mask,
            position_ids=(batch.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
            cache=batch.cache,
            use_cache=True,
            logits_to_keep=1,
        )
        batch.cache, self._batch = output.cache, batch
        live = [row for row, reply in enumerate(batch.replies) if reply in unfinished]
        return sample([batch.replies[row] for row in live], output.logits[live, -1])

    def _start_batch(self, replies: Sequence[Generation]) -> tuple[StaticBatch, torch.Tensor]:
        alike = [reply for reply in replies if reply.request.adapter == replies[0].request.adapter]
        longest = max(len(reply.request.prompt) for reply in alike[: self.max_batch])
        chosen = alike[: min(self.max_batch, max(1, BATCH_TOKENS // longest))]
        prompts = [[*reply.request.prompt, *reply.tokens] for reply in chosen]
        width = max(map(len, prompts))
        mask = self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        return StaticBatch(chosen, mask), self._tensor(
            [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        )

    def _activate(self, adapter: str | None) -> None:
        if adapter != self._active:
            for layer in self._layers:
                layer.set_adapter([] if adapter is None else [self._slots[adapter]])
            self._active = adapter

    def _set_checkpointing(self, wanted: bool) -> None:
        if wanted == self.network.is_activation_checkpointing:
            return
        if wanted:
            self.network.activation_checkpointing_enable()
        else:
            self.network.activation_checkpointing_disable()
        # Blocks checkpoint only in training mode. Their dropout layers stay off.
        for module in self.network.modules():
            if hasattr(module, "gradient_checkpointing"):
                module.training = wanted

    def _tensor(self, values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)
