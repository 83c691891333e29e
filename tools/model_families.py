"""The model families that the tests try, and from which the reference's table is written."""

from typing import NamedTuple


class Family(NamedTuple):
    name: str
    architecture: str  # the `model_type` of transformers
    template: str | None  # the name of its real chat template among TRL's
    fast: bool = False
    mlx: bool = True
    gguf: bool = False


FAMILIES = [
    Family("Llama 3", "llama", "llama3_2", fast=True, gguf=True),
    Family("Qwen2.5", "qwen2", "qwen2_5", fast=True, gguf=True),
    Family("Qwen3", "qwen3", "qwen3", fast=True, gguf=True),
    Family("DeepSeek-R1 distils", "qwen2", "deepseek_r1_distill", fast=True, gguf=True),
    Family("Qwen3.5, text only", "qwen3_5_text", "qwen3_5_think", mlx=False),
    Family("Gemma 3", "gemma3_text", "gemma3", fast=True),
    Family("Phi", "phi3", "phi4_mini"),
    Family("Mistral", "mistral", "mistral", fast=True),
    Family("Granite", "granite", None, fast=True),
    Family("LFM2", "lfm2", "lfm2"),
    Family("SmolLM3", "smollm3", None),
    Family("gpt-oss", "gpt_oss", "gptoss", mlx=False),
    Family("GPT-2", "gpt2", None, mlx=False),
]
