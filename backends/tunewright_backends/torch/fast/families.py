"""The model families that the decoder computes, and how they differ from Llama."""

from typing import Any

import torch
from torch import Tensor

from tunewright_backends.torch.fast.attention import Heads

GEMMA, GRANITE_4 = "gemma3_text", "granitemoehybrid"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite", GRANITE_4, GEMMA)
FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with the sequence's length


def is_supported(config: Any) -> bool:
    """Whether the decoder computes exactly what transformers would."""
    if config.model_type not in FAMILIES or getattr(config, "quantization_config", None):
        return False
    if config.model_type == GEMMA:
        return (
            config.hidden_activation == "gelu_pytorch_tanh"
            and all(map(_is_fixed, config.rope_parameters.values()))
            and not (config.attn_logit_softcapping or config.final_logit_softcapping)
            and not config.use_bidirectional_attention
        )
    if config.model_type == GRANITE_4 and (
        config.num_local_experts
        or "linear_attention" in config.layers_block_type
        or config.position_embedding_type != "rope"
    ):
        return False
    window = getattr(config, "sliding_window", None)
    return (
        config.hidden_act == "silu"
        and _is_fixed(config.rope_parameters)
        and (window is None or window >= config.max_position_embeddings)
    )


def _is_fixed(rope: Any) -> bool:
    return bool(rope.get("rope_type") in FIXED_ROPES and rope.get("partial_rotary_factor", 1) == 1)


class Family:
    """What a supported network's layers have in common."""

    def __init__(self, network: Any) -> None:
        self.config = config = network.config
        self.is_gemma: bool = config.model_type == GEMMA
        self.epsilon: float = config.rms_norm_eps
        self.embedding_scale: float = getattr(config, "embedding_multiplier", 1.0)
        self.residual_scale: float = getattr(config, "residual_multiplier", 1.0)
        self.logits_scale: float = 1 / getattr(config, "logits_scaling", 1.0)
        self.gate_up, self.down = ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]
        if config.model_type == GRANITE_4:
            self.gate_up, self.down = ["shared_mlp.input_linear"], ["shared_mlp.output_linear"]
        # A CPU's attention is no faster in bfloat16.
        self._attention_dtype = torch.float32 if network.device.type == "cpu" else network.dtype

    def norm_weight(self, norm: Any) -> Tensor:
        weight: Tensor = norm.weight.detach().float()
        return weight + 1 if self.is_gemma else weight

    def heads(self, attention: Any) -> Heads:
        return Heads(
            self.config.num_attention_heads,
            self.config.num_key_value_heads,
            attention.head_dim,
            attention.scaling,
            self._attention_dtype,
            window=attention.sliding_window if self.is_gemma else None,
            rope=attention.layer_type if self.is_gemma else None,
        )
