"""The encoder student in torch. Several texts share a line of the batch, so that little of it is padding."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.nn import functional

from tunewright.adapters.adapter import HEAD_BIAS, HEAD_WEIGHT, Adapter, lora_keys
from tunewright.base.arrays import Floats
from tunewright.base.errors import InputError
from tunewright.compute.encoder import LabelledRow
from tunewright.compute.policy import Event, Row
from tunewright.records.adapter import Head
from tunewright_backends.torch.fast.heap import reuse_freed_memory
from tunewright_backends.torch.fast.matrix import Matrix, frozen
from tunewright_backends.torch.policy import TorchPolicy

Tensor = torch.Tensor
Texts = Sequence[Sequence[int]]
LINE_TOKENS = 64  # attention's work grows with the square of a line, and longer ones pack hardly better
MARGIN = 0.1  # in training, the cosine by which the right label must lead
PASS_TOKENS = {"cpu": 1024}  # a CPU is fastest while the activations fit in its cache


class LoraLinear(torch.nn.Module):
    """A frozen linear layer with the update of the adapter in use."""

    def __init__(self, base: torch.nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.update: tuple[Tensor, Tensor, float] | None = None
        self.merged: Matrix | None = None  # both in one, for an adapter that is not being trained

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.flatten(0, -2)
        if self.merged:
            return self.merged(flat.float()).to(flat.dtype).view(*inputs.shape[:-1], -1)
        outputs: Tensor = self.base(flat)
        if self.update:
            a, b, scale = self.update
            outputs.addmm_(flat @ a.T.to(flat.dtype), b.T.to(flat.dtype), alpha=scale)
        return outputs.view(*inputs.shape[:-1], -1)


def pack(lengths: Sequence[int]) -> list[list[int]]:
    """Deal the places of these lengths into lines that are about equally full."""
    count = max(1, sum(lengths) // max(LINE_TOKENS, *lengths))
    lines: list[list[int]] = [[] for _ in range(count)]
    filled = np.zeros(count, int)
    for at in np.argsort(lengths, kind="stable")[::-1].tolist():
        lines[emptiest := int(filled.argmin())].append(at)
        filled[emptiest] += lengths[at]
    return lines


class EncoderEngine:
    shares_prefix = False
    checkpointing = False

    def __init__(self, network: Any, tokenizer: Any, window: int) -> None:
        reuse_freed_memory()
        self.network, self.tokenizer, self.window = network, tokenizer, window
        self.device: torch.device = network.device
        # RoBERTa and its kin count positions from after the padding token.
        self._first_position = getattr(network.embeddings, "padding_idx", -1) + 1
        linear = {p: m for p, m in network.named_modules() if isinstance(m, torch.nn.Linear)}
        self.shapes = {path: (layer.in_features, layer.out_features) for path, layer in linear.items()}
        self._layers = {path: LoraLinear(layer) for path, layer in linear.items()}
        for path, layer in self._layers.items():
            network.set_submodule(path, layer)
        self._adapters: dict[str | None, tuple[dict[str, Tensor], float, Head]] = {}
        self._merged: dict[str | None, dict[str, Matrix]] = {}
        self._in_use: dict[str, Tensor] | None = None

    def put_adapter(self, name: str, adapter: Adapter, trainable: bool) -> dict[str, Tensor]:
        assert adapter.record.head
        tensors = {
            key: torch.tensor(values, device=self.device, requires_grad=trainable)
            for key, values in adapter.weights.items()
        }
        self._adapters[name] = tensors, adapter.scale, adapter.record.head
        self._merged[name] = {}
        # The sum is in float32, since 16 bits would round much of the update away. On a CPU it still pays.
        merges = self.device.type == "cpu" or self.network.dtype == torch.float32
        for path in adapter.modules if merges and not trainable else ():
            base, (a, b) = self._layers[path].base, lora_keys(path)
            bias = None if base.bias is None else base.bias.float()
            self._merged[name][path] = frozen(base.weight + adapter.scale * tensors[b] @ tensors[a], bias)
        return tensors

    def forward(self, texts: Texts, adapter: str | None) -> tuple[Tensor, Tensor]:
        """The head's logits and the vector of each text."""
        tensors, scale, head = self._adapters.get(adapter, ({}, 0.0, None))
        for path, layer in self._layers.items() if tensors is not self._in_use else ():
            a, b = lora_keys(path)
            layer.update = (tensors[a], tensors[b], scale) if a in tensors else None
            layer.merged = self._merged.get(adapter, {}).get(path)
        self._in_use = tensors
        states, owners = self._token_states(texts)
        sums = states.new_zeros(len(texts), states.shape[1]).index_add(0, owners, states)
        vectors = functional.normalize(sums)
        if head is None:
            return vectors[:, :0], vectors
        if head.shape != "labels":
            return head.scale * vectors @ functional.normalize(tensors[HEAD_WEIGHT]).T, vectors
        each = functional.linear(states, tensors[HEAD_WEIGHT], tensors[HEAD_BIAS])
        strongest = each.new_full((len(texts), each.shape[1]), -torch.inf)
        return strongest.scatter_reduce(0, owners[:, None].expand_as(each), each, "amax"), vectors

    def _token_states(self, texts: Texts) -> tuple[Tensor, Tensor]:
        """Every token's last state, and the place of its text. A long text is read in several windows."""
        first, last, room = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id, self.window - 2
        windows = [
            (owner, [first, *text[start : start + room], last])
            for owner, text in enumerate(texts)
            for start in range(0, len(text) or 1, room)
        ]
        lines = pack([len(tokens) for _, tokens in windows])
        width = max(sum(len(windows[at][1]) for at in line) for line in lines)
        table = np.zeros((4, len(lines), width), np.int64)
        table[2:] = -1
        for number, line in enumerate(lines):
            end = 0
            for at in line:
                owner, tokens = windows[at]
                cells = table[:, number, end : (end := end + len(tokens))]
                cells[0], cells[1], cells[2], cells[3] = tokens, np.arange(len(tokens)), at, owner
        ids, positions, window, owners = torch.from_numpy(table).to(self.device)
        apart = (window[:, :, None] != window[:, None, :])[:, None]
        dtype = self.network.dtype
        states = self.network(
            input_ids=ids,
            position_ids=positions + self._first_position,
            token_type_ids=torch.zeros_like(ids),
            attention_mask=apart.to(dtype) * torch.finfo(dtype).min,
        ).last_hidden_state
        return states[owners >= 0].float(), owners[owners >= 0]

    def target_logprobs(self, rows: Sequence[Row], adapter: str | None, temperature: float) -> Tensor:
        logits = self.forward([row.tokens for row in rows], adapter)[0]
        expected = torch.tensor(np.stack([cast(LabelledRow, row).expected for row in rows])).to(logits)
        if (head := self._adapters[adapter][2]).shape == "labels":
            return -functional.binary_cross_entropy_with_logits(logits, expected, reduction="none").sum(1)
        if head.shape == "label" and torch.is_grad_enabled():
            logits = logits - MARGIN * head.scale * expected
        return -functional.cross_entropy(logits, expected, reduction="none")

    def step(self, replies: Sequence[Any]) -> list[Event]:
        raise InputError("An encoder writes no text. Use --student decoder.")

    def activation_bytes(self, rows: Sequence[Row]) -> int:
        return 0

    def adapter_changed(self, name: str) -> None:
        pass

    def release_memory(self) -> None:
        pass

    def describe(self) -> str:
        return "an encoder, with texts packed into lines"


class TorchEncoder(TorchPolicy):
    engine: EncoderEngine

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        encoded = self.engine.tokenizer(list(texts), add_special_tokens=False, verbose=False)
        return cast(list[list[int]], encoded["input_ids"])

    def read(self, texts: Texts, adapter: str | None) -> tuple[Floats, Floats]:
        self._requests.check_adapter(adapter)
        with torch.inference_mode(), self._computing("Shorten the texts"):
            parts = [self.engine.forward(part, adapter) for part in self._passes(texts)]
        logits, vectors = (torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True))
        return logits, vectors

    def _passes(self, texts: Texts) -> Iterator[Texts]:
        start = tokens = 0
        for at, text in enumerate(texts):
            if tokens >= PASS_TOKENS.get(self.engine.device.type, 16384):
                yield texts[start:at]
                start, tokens = at, 0
            tokens += len(text) + 2
        yield texts[start:]
