"""PEFT's files, which are also Tunewright's own."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, FiniteFloat, PositiveInt

from tunewright.adapters.adapter import PREFIX, Adapter, lora_keys
from tunewright.adapters.tensors import Unusable, check_rank, read_pairs
from tunewright.base.arrays import Floats

WEIGHTS = "adapter_model.safetensors"
# Each of these makes an adapter compute something other than `scale * B @ A @ x`.
VARIANTS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# The others, such as PiSSA, also rewrite the base model's weights.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")

T = TypeVar("T")


class PeftConfig(BaseModel):
    r: PositiveInt
    lora_alpha: FiniteFloat
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    base_model_name_or_path: str | None = None

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _by_pattern(self.rank_pattern, module, self.r)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, modules: list[str]) -> list[str]:
        return [m for m in modules if not _named(self.exclude_modules, m) and self._is_target(m)]

    def _is_target(self, module: str) -> bool:
        names, layers = self.target_modules, self.layers_to_transform
        if names is None or names == "all-linear":
            return True
        if isinstance(names, str) or module in names or layers is None or layers == []:
            return _named(names, module)
        index = re.search(r"\.(\d+)\.", module)
        chosen = [layers] if isinstance(layers, int) else layers
        return _named(names, module) and index is not None and int(index[1]) in chosen


def read(folder: Path, values: Mapping[str, Any]) -> Adapter:
    _check_plain(values)
    config = PeftConfig.model_validate(values)
    if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise Unusable(
            "is a pickle (adapter_model.bin), which can run code and is not read. If you trust it, load it "
            "with PEFT and call save_pretrained, which writes safetensors."
        )
    pairs = read_pairs(folder / WEIGHTS, rf"{re.escape(PREFIX)}(.+)\.lora_([AB])\.weight")
    for module in sorted(set(pairs) - set(config.targets(list(pairs)))):
        raise Unusable(f"has weights for '{module}', which its config leaves out. Use its own config.")
    if isinstance(config.target_modules, list):
        # A name with a layer's number in it can be checked without the model.
        for name in config.target_modules:
            wanted = re.search(r"\b\d+\.", name) and not _named(config.exclude_modules, name)
            if wanted and not any(_named([name], module) for module in pairs):
                raise Unusable(f"lacks the weights of '{name}', which its config names. Save it again.")
    # Where modules differ, zeros bring each to the largest rank and B takes up the difference in scale.
    settings = {module: config.rank_and_scale(module) for module in pairs}
    rank = max(own_rank for own_rank, _ in settings.values())
    scale = max((own_scale for _, own_scale in settings.values()), key=abs)
    if not scale:
        raise Unusable("has lora_alpha 0, so it changes nothing. Restore the alpha it was trained with.")
    weights: dict[str, Floats] = {}
    for module, (a, b) in pairs.items():
        own_rank, own_scale = settings[module]
        check_rank(module, a, b, own_rank)
        a_key, b_key = lora_keys(module)
        weights[a_key] = np.pad(a, ((0, rank - own_rank), (0, 0)))
        weights[b_key] = np.pad(b * np.float32(own_scale / scale), ((0, 0), (0, rank - own_rank)))
    promised = config.targets if config.target_modules is not None else None
    return Adapter(weights, rank, round(scale * rank, 13), config.base_model_name_or_path, promised=promised)


def files(adapter: Adapter) -> tuple[dict[str, Any], Mapping[str, Floats]]:
    """The config and the tensors to save."""
    config = {
        "peft_type": "LORA",
        "task_type": "FEATURE_EXTRACTION" if adapter.record.head else "CAUSAL_LM",
        "base_model_name_or_path": adapter.full_precision_base,
        # PEFT then loads the commit of the base that it was trained on.
        "revision": None if adapter.record.base_quantized else adapter.record.base_revision,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha == int(adapter.alpha) else adapter.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": adapter.modules,
    }
    return config, {key: values for key, values in adapter.weights.items() if key.startswith(PREFIX)}


def _check_plain(values: Mapping[str, Any]) -> None:
    odd = [key for key in VARIANTS if values.get(key)]
    odd += ["peft_type"] if values.get("peft_type", "LORA") != "LORA" else []
    odd += ["init_lora_weights"] if values.get("init_lora_weights", True) not in PLAIN_INITS else []
    if odd:
        raise Unusable(
            f"sets {odd[0]}={values[odd[0]]!r}, which has no counterpart in plain LoRA. "
            "Merge it into its base with PEFT (merge_and_unload), and pass that as a model."
        )


def _named(names: list[str] | str | None, module: str) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(module == name or module.endswith(f".{name}") for name in names or ())


def _by_pattern(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    matches = (value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module))
    return next(matches, default)
