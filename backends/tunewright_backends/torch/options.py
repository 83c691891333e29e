from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from tunewright import Options


class TorchOptions(Options):
    device: str = "auto"
    """The device to run on: cuda, cuda:N, mps or cpu. By default the fastest one present."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The base model's precision. By default bfloat16 where the hardware has it, and float16 on an older
    NVIDIA GPU. Adapters stay float32."""
    fast: bool = True
    """Share prefixes and fuse layers where that is exact. False runs transformers and peft as they are."""
    kernels: bool | None = None
    """Use the fast path's kernels: C++ on a CPU, compiled once with g++, and Triton on an NVIDIA GPU. By
    default wherever they work, except for tiny models on a CPU."""
    fixed_shape: bool | None = None
    """Run the fast path in steps of a few fixed shapes, which an NVIDIA GPU replays as CUDA graphs. By
    default on an NVIDIA GPU where the kernels work."""
    max_batch: PositiveInt = 64
    """The most replies that are sampled at once. Unless you set it, a GPU takes as many as fit, up to 512."""
    cache_mb: PositiveInt | None = None
    """The memory in which the fast path keeps the keys and values of earlier prompts. By default an eighth of
    the free memory. A CPU starts with 64, and takes up to 512 when forgotten prompts come back. Replies in
    progress take what they need."""
    activation_checkpointing: bool | None = None
    """Recompute activations to save memory. By default only when a pass would not fit otherwise."""
    load_in_4bit: bool = False
    """Quantise the base model with bitsandbytes."""
    timeout_minutes: PositiveFloat = 60
    """How long one of several processes waits for the others."""
