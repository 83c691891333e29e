"""Random weights at the sizes of real models, for a machine that cannot download any."""

import json
from pathlib import Path

from benchmarks.grpo_step import WORDS
from benchmarks.measure import Result, Setup
from tunewright.testing import make_tiny_model

KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SIZES = {
    "Qwen2.5-1.5B": dict(zip(KEYS, (151_936, 1536, 8960, 28, 12), strict=True))
    | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "Qwen2.5-7B": dict(zip(KEYS, (152_064, 3584, 18_944, 28, 28), strict=True)) | {"num_key_value_heads": 4},
}


def build(setup: Setup, folder: Path, sizes: Result) -> Result:
    import torch

    torch.set_default_dtype(getattr(torch, setup.dtype))
    with torch.device(setup.device):
        model = make_tiny_model(folder, "qwen2", initializer_range=0.02, **sizes)
    _fill_vocabulary(folder / "tokenizer.json", sizes["vocab_size"])
    return {"model": model}


def _fill_vocabulary(path: Path, size: int) -> None:
    """Give every token a text, so that replies differ, and make each word of the prompts one token."""
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    for word in WORDS:
        for end in range(1, len(word) + 1):
            if (joined := f"Ġ{word[:end]}") not in vocabulary:
                vocabulary[joined] = len(vocabulary)
                tokenizer["model"]["merges"].append([joined[:-1], joined[-1]])
    vocabulary |= {f"Ġ{index}": index for index in range(len(vocabulary), size)}
    path.write_text(json.dumps(tokenizer), encoding="utf-8")
