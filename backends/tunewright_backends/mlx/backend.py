"""Loading a model with mlx-lm."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub import snapshot_download
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, maybe_set_recommended_wired_limit

from tunewright import Backend, Context, InputError
from tunewright.adapters.models import ACCELERATED_MODEL, SMALL_MODEL, find_model
from tunewright.compute import replies_that_fit
from tunewright_backends.mlx.hardware import free_memory, memory_errors, on_gpu
from tunewright_backends.mlx.network import Network
from tunewright_backends.mlx.options import MlxOptions
from tunewright_backends.mlx.policy import MlxPolicy

log = logging.getLogger(__name__)

QUANTISED_MODEL = "mlx-community/Qwen2.5-1.5B-Instruct-4bit"
MEMORY_FOR_FULL_PRECISION = 8e9  # what training the default model in 16 bits takes, with some room
GROUP_SIZE = 64
MOST_CACHED_BYTES = 2**29


class MlxBackend(Backend):
    obeys_constraints = True
    repeatable = True

    def __init__(self, options: MlxOptions, context: Context) -> None:
        self.options = options
        self.dtype = "float32" if options.dtype == "auto" and not on_gpu() else options.dtype
        if not on_gpu():
            mx.disable_compile()  # on a CPU it runs a C++ compiler, for seconds a kernel
        # Decided once, as loading a model changes the free memory.
        self._roomy = free_memory() >= MEMORY_FOR_FULL_PRECISION

    def default_model(self) -> str:
        if not on_gpu():
            return SMALL_MODEL
        return ACCELERATED_MODEL if self._roomy else QUANTISED_MODEL

    def describe(self) -> dict[str, Any]:
        return {
            "device": "gpu" if on_gpu() else "cpu",
            "dtype": self.dtype,
            "free_memory": free_memory(),
            "quantization": "4-bit" if self.options.load_in_4bit else None,
            "full_precision_base": self.options.full_precision_base,
        }

    def peak_memory(self) -> int | None:
        return int(mx.get_peak_memory()) if on_gpu() else None

    def weight_size(self, model: str) -> float:
        return self.load(model).network.weight_size()

    def load(self, model: str) -> MlxPolicy:
        info = find_model(model)
        try:
            folder = info.folder
            if info.revision is not None:
                wanted = ["*.json", "model*.safetensors"]
                folder = Path(snapshot_download(info.name, revision=info.revision, allow_patterns=wanted))
            network, config = load_model(folder, lazy=True, model_config=older_keys(info.config))
        except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"mlx-lm could not load '{model}': {cause} Try --backend torch.") from error
        if self.dtype != "auto":
            network.set_dtype(getattr(mx, self.dtype))
        if self.options.load_in_4bit:
            nn.quantize(network, GROUP_SIZE, 4, class_predicate=_can_quantize)
        elif "quantization" not in config:
            _warn_if_tight(model, sum(values.nbytes for _, values in tree_flatten(network.parameters())))
        maybe_set_recommended_wired_limit()
        # All of it, not only the parameters: another thread cannot finish what this one left unevaluated.
        with memory_errors("Close other programs"):
            mx.eval(network.state)
        # Freed buffers are kept for reuse, but our shapes seldom recur, and Metal reclaims them very late.
        mx.set_cache_limit(min(MOST_CACHED_BYTES, int(free_memory() / 8)))
        options = self.options
        if on_gpu() and "max_batch" not in options.model_fields_set:
            options = options.model_copy(update={"max_batch": replies_that_fit(config, free_memory())})
        return MlxPolicy(Network(network, config), options)


def older_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Add the older names of a model config's keys.

    What transformers 5 writes under new keys, under the old ones too.

    Most of mlx-lm's models read only the old keys, and fall back on a default without a word.
    """
    keys: dict[str, Any] = {}
    if isinstance(text := config.get("text_config"), Mapping):
        keys["text_config"] = {**text, **older_keys(text)}
    rope = config.get("rope_parameters") or {}
    if local := rope.get("sliding_attention"):
        keys["rope_local_base_freq"] = local.get("rope_theta")
    rope = rope.get("full_attention") or rope
    keys["rope_theta"] = rope.get("rope_theta")
    keys["partial_rotary_factor"] = rope.get("partial_rotary_factor")
    if rope.get("rope_type", "default") != "default":
        keys["rope_scaling"] = {"type": rope["rope_type"], **rope}
    if config.get("model_type") == "gemma3_text" and "full_attention" in (config.get("layer_types") or ()):
        keys["sliding_window_pattern"] = config["layer_types"].index("full_attention") + 1
    if config.get("model_type") == "lfm2":
        keys["block_dim"] = config.get("block_dim") or config.get("hidden_size")
    return {key: value for key, value in keys.items() if value is not None}


def _can_quantize(_: str, module: Any) -> bool:
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % GROUP_SIZE == 0


def _warn_if_tight(model: str, size: int) -> None:
    if size > (free := free_memory()) / 2:
        log.warning(
            f"'{model}' takes {size / 1e9:.1f} GB of the {free / 1e9:.1f} GB that are free, which leaves "
            "little to work in. Use a 4-bit base: -o backend.load_in_4bit=true, or one like "
            f"{QUANTISED_MODEL}."
        )
