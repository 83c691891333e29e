from typing import Literal

from pydantic import PositiveInt

from tunewright import Options


class MlxOptions(Options):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The base model's precision. By default as stored, but float32 on a CPU. Adapters stay float32."""
    fast: bool = True
    """Compute a shared prefix once where that is exact. False computes every sequence whole."""
    max_batch: PositiveInt = 64
    """The most replies that are sampled at once. Unless you set it, a GPU takes as many as fit, up to 512."""
    activation_checkpointing: bool | None = None
    """Recompute activations to save memory. By default only when a pass would not fit otherwise."""
    load_in_4bit: bool = False
    """Quantise the base model as it loads."""
    full_precision_base: str | None = None
    """The model that a quantised base was made from, if its card does not say."""
