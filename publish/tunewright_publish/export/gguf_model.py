"""A Llama, Qwen2 or Qwen3 network as a GGUF file."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tunewright import InputError
from tunewright.adapters.models import ModelInfo
from tunewright.base.arrays import Floats
from tunewright_publish.export.gguf_vocabulary import Vocabulary

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
Type = gguf.GGMLQuantizationType
TYPES = {
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def check_architecture(model: ModelInfo) -> None:
    config = model.config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if config.get("model_type") not in ARCHITECTURES:
        obstacle = f"is a {config.get('model_type')} model, not one of {', '.join(ARCHITECTURES)}"
    elif rope_type not in ROPE_TYPES:
        obstacle = f"scales its positions with '{rope_type}'"
    elif config.get("use_sliding_window"):
        obstacle = "uses sliding-window attention"
    elif config.get("hidden_act", "silu") != "silu":
        obstacle = f"uses the activation '{config['hidden_act']}'"
    else:
        return
    raise InputError(
        f"'{model.name}' {obstacle}, so it cannot be written as GGUF here. "
        "Use --format merged, then llama.cpp's convert_hf_to_gguf.py."
    )


def write_gguf(path: Path, network: Any, vocabulary: Vocabulary, dtype: str) -> None:
    config = network.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_name(Path(config.name_or_path).name)
    writer.add_file_type(TYPES[dtype][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, config)
    _add_rope(writer, network)
    vocabulary.write(writer, config.vocab_size)
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    # A tied output head is listed once, as the embedding, and that is how llama.cpp wants it.
    for name, parameter in network.named_parameters():
        values, layer = parameter.detach().numpy(), name.split(".")[-2]
        if config.model_type == "llama" and layer in heads:
            values = _interleave_halves(values, heads[layer])
        stored = _stored_type(values, TYPES[dtype][0])
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(renamed, gguf.quantize(values, stored), raw_dtype=stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _add_sizes(writer: Any, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_rope(writer: Any, network: Any) -> None:
    rope, size = network.config.rope_parameters, _head_size(network.config)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        # llama.cpp divides each plain frequency by its entry here.
        plain = float(rope["rope_theta"]) ** (-np.arange(0, size, 2) / size)
        factors = plain / network.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))


def _interleave_halves(values: Floats, heads: int) -> Floats:
    """Reorder a projection's rows for llama.cpp's rotary embedding.

    transformers rotates a head's row i with row i + half; llama.cpp's Llama rotates neighbours.
    """
    return values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _stored_type(values: Floats, asked: Any) -> Any:
    if values.ndim == 1:
        return Type.F32
    block = gguf.GGML_QUANT_SIZES[asked][0]
    return Type.F16 if values.shape[-1] % block else asked
