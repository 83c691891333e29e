"""Tiny random models in real architectures, which train in seconds."""

import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 16},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    },
    "granitemoehybrid": {
        "num_local_experts": 0,
        "shared_intermediate_size": 96,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
    },
    "gpt_oss": {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 128},
}


def make_tiny_model(
    folder: Path,
    architecture: str = "llama",
    *,
    chat_template: str = CHATML,
    seed: int = 0,
    special_tokens: Sequence[str] = (),
    **config: Any,
) -> str:
    """Save a two-layer model with a byte-level tokenizer, and return its path."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, set_seed

    symbols = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    more = [token for token in special_tokens if token not in symbols]
    bytes_only = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    bytes_only.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytes_only.decoder = decoders.ByteLevel()
    bytes_only.add_special_tokens([*SPECIAL_TOKENS, *more])
    end = SPECIAL_TOKENS[0]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bytes_only, eos_token=end, pad_token=end, bos_token="<s>"
    )
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    sizes = {
        "vocab_size": len(symbols) + len(more),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        # Wide enough that an adapter can make the frozen output head confident.
        "initializer_range": 0.15,
        "tie_word_embeddings": architecture in ("gemma3_text", "lfm2"),
        "eos_token_id": 0,
        "pad_token_id": 0,
        "bos_token_id": 3,
    }
    set_seed(seed)
    settings = AutoConfig.for_model(architecture, **(sizes | ARCHITECTURES.get(architecture, {}) | config))
    AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    return str(folder)


def make_tiny_encoder(folder: Path, architecture: str = "bert", **config: Any) -> str:
    """Save a two-layer encoder with a token for each letter and digit, and return its path."""
    from transformers import AutoConfig, AutoModel, BertTokenizer, set_seed

    letters = string.ascii_lowercase + string.digits
    symbols = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    BertTokenizer({symbol: index for index, symbol in enumerate(symbols)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(symbols), "pad_token_id": 1, "max_position_embeddings": 64}
    set_seed(0)
    settings = AutoConfig.for_model(architecture, **(sizes | config), initializer_range=0.1)
    AutoModel.from_config(settings).save_pretrained(folder)
    return str(folder)
