"""The network: transformers' weights, run over a flat list of tokens that form a tree."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tunewright_backends.torch.fast.attention import Attention, Span
from tunewright_backends.torch.fast.head import Head
from tunewright_backends.torch.fast.projection import Gate, Identity, Lora, Norm, Projection

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with the sequence's length

Loras = Mapping[Projection, Lora | None]


def is_supported(config: Any) -> bool:
    """Whether this decoder computes exactly what transformers would."""
    if config.model_type not in FAMILIES or getattr(config, "quantization_config", None):
        return False
    window = getattr(config, "sliding_window", None)
    return (
        config.hidden_act == "silu"
        and config.rope_parameters.get("rope_type") in FIXED_ROPES
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and (window is None or window >= config.max_position_embeddings)
    )


@dataclass(frozen=True)
class Pass:
    """What all layers share in one pass."""

    loras: Loras
    attention: Attention
    slots: Tensor  # where each token's key and value go
    cos: Tensor
    sin: Tensor  # negated in its first half


class Layer:
    def __init__(self, module: Any, path: str, config: Any, attention_dtype: torch.dtype) -> None:
        def linears(*names: str) -> dict[str, Any]:
            return {f"{path}.{name}": module.get_submodule(name) for name in names}

        attention = module.self_attn
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_size: int = attention.head_dim
        self.attention_dtype = attention_dtype
        self.head_norms = (
            [Norm(attention.q_norm), Norm(attention.k_norm)] if config.model_type == "qwen3" else []
        )
        self.qkv = Projection(Norm(module.input_layernorm), linears(*(f"self_attn.{n}_proj" for n in "qkv")))
        self.output = Projection(Identity(), linears("self_attn.o_proj"))
        self.gate_up = Projection(
            Norm(module.post_attention_layernorm), linears("mlp.gate_proj", "mlp.up_proj")
        )
        self.down = Projection(Gate(), linears("mlp.down_proj"))
        self.projections = [self.qkv, self.output, self.gate_up, self.down]

    def __call__(self, x: Tensor, run: Pass, cache: Tensor | None, keep: Tensor | None) -> Tensor:
        heads = self.qkv(x, run.loras.get(self.qkv)).to(self.attention_dtype).view(len(x), -1, self.head_size)
        turned, values = heads.split([self.heads + self.key_heads, self.key_heads], 1)
        if self.head_norms:
            parts = zip(self.head_norms, turned.split([self.heads, self.key_heads], 1), strict=True)
            turned = torch.cat([norm(part) for norm, part in parts], 1).to(self.attention_dtype)
        turned = torch.addcmul(turned * run.cos, turned.roll(self.head_size // 2, -1), run.sin)
        queries, keys = turned.split([self.heads, self.key_heads], 1)
        memory = torch.stack([keys, values], 1)
        attended = run.attention(
            queries, memory if cache is None else cache.index_copy_(0, run.slots, memory)
        )
        if keep is not None:
            x, attended = x[keep], attended[keep]
        x = x + self.output(attended, run.loras.get(self.output))
        return x + self.down(self.gate_up(x, run.loras.get(self.gate_up)), run.loras.get(self.down))


class Decoder:
    def __init__(self, network: Any) -> None:
        """Takes the network apart as it goes, so that no weight is held twice."""
        model, config = network.model, network.config
        self.device: torch.device = network.device
        # A CPU's fused attention is no faster in bfloat16.
        self.attention_dtype = torch.float32 if self.device.type == "cpu" else network.dtype

        def take(index: int) -> Layer:
            module, model.layers[index] = model.layers[index], None
            return Layer(module, f"model.layers.{index}", config, self.attention_dtype)

        with self._packers() as pool:
            head = pool.submit(Head, network.lm_head.weight.detach())
            self.layers = list(pool.map(take, range(len(model.layers))))
        self.projections = [projection for layer in self.layers for projection in layer.projections]
        self.embedding: Tensor = model.embed_tokens.weight.detach()
        self.rotary = model.rotary_emb
        self.norm = Norm(model.norm)
        self.head = head.result()

    def prepare_backward(self) -> None:
        """Transpose the frozen weights ahead of the backward pass.

        Made in mid-pass, the transposed weights would lie among activations and fragment the heap.
        """
        with self._packers() as pool:
            list(pool.map(lambda part: part.matrix.transposed, [self.head, *self.projections]))

    def _packers(self) -> ThreadPoolExecutor:
        """Packing a matrix uses one core."""
        return ThreadPoolExecutor(torch.get_num_threads() if self.device.type == "cpu" else 1)

    def __call__(
        self,
        tokens: Sequence[int],
        spans: Sequence[Span],
        wanted: Sequence[int],
        loras: Loras,
        caches: Sequence[Tensor] | None = None,
        checkpointing: bool = False,
    ) -> Tensor:
        """The final states of the `wanted` tokens. Without caches, a token's slot is its index."""
        first = self.layers[0]
        x = self.embedding[self.indices(tokens)].float()
        positions = self.indices(np.concatenate([np.arange(start, len(path)) for path, start in spans]))
        cos, sin = (part[0, :, None].to(self.attention_dtype) for part in self.rotary(x, positions[None]))
        sin[..., : first.head_size // 2] *= -1
        attention = Attention(spans, first.heads // first.key_heads, self.attention_dtype, self.device)
        slots = self.indices(np.concatenate([path[start:] for path, start in spans]))
        run = Pass(loras, attention, slots, cos, sin)
        for index, layer in enumerate(self.layers):
            keep = self.indices(wanted) if layer is self.layers[-1] else None
            arguments = (x, run, caches[index] if caches else None, keep)
            x = checkpoint(layer, *arguments, use_reentrant=False) if checkpointing else layer(*arguments)
        return self.norm(x)

    def indices(self, values: Any) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(self.device)
