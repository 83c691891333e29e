"""mlx-lm's files: other names, both matrices transposed, and the scale written out."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat, PositiveInt

from tunewright.adapters.adapter import Adapter, lora_keys
from tunewright.adapters.models import find_model
from tunewright.adapters.tensors import Unusable, check_rank, read_pairs
from tunewright.base.arrays import Floats
from tunewright.base.errors import InputError

WEIGHTS = "adapters.safetensors"
IN_BLOCK = re.compile(r".*?\.(\d+)\.(.+)")


def transformers_path(path: str, model_type: str) -> str:
    """The name in transformers of the module that mlx-lm calls `path`."""
    return _swap(path, [(mlx, other) for other, mlx in _prefixes(model_type)])


def mlx_path(path: str, model_type: str) -> str:
    return _swap(path, _prefixes(model_type))


def _prefixes(model_type: str) -> list[tuple[str, str]]:
    """Where the libraries name a model's blocks differently: (transformers, mlx-lm)."""
    # As a causal model, transformers loads only the text part of Qwen3.5.
    text_only = (
        [("model.layers.", "language_model.model.layers.")] if model_type.startswith("qwen3_5") else []
    )
    gpt2 = [("transformer.h.", "model.h.")] if model_type == "gpt2" else []
    return [*text_only, *gpt2, ("model.language_model.", "language_model.model.")]


def _swap(path: str, prefixes: list[tuple[str, str]]) -> str:
    return next((new + path.removeprefix(old) for old, new in prefixes if path.startswith(old)), path)


def _model_type(model: str | None) -> str:
    # Without the base's config most names still hold, and one that does not is refused when it is used.
    with suppress(InputError):
        return str(find_model(model).config.get("model_type", "")) if model else ""
    return ""


class LoraParameters(BaseModel):
    rank: PositiveInt
    scale: FiniteFloat
    keys: list[str] | None = None


class MlxConfig(BaseModel):
    num_layers: int
    lora_parameters: LoraParameters
    model: str | None = None

    def targets(self, modules: list[str]) -> list[str]:
        """Return the modules that the adapter covers.

        A key is a whole path, or a path within each of the last `num_layers` blocks (0 and -1: all).
        """
        keys, model_type = self.lora_parameters.keys, _model_type(self.model)
        # Vision towers have blocks too, which mlx-lm does not load.
        text = [module for module in modules if "language_model" in module] or modules
        blocks = {module: match for module in text if (match := IN_BLOCK.fullmatch(module))}
        count = 1 + max((int(match[1]) for match in blocks.values()), default=0)
        first = count - self.num_layers if self.num_layers > 0 else 0
        within = {
            m for m, found in blocks.items() if int(found[1]) >= first and (not keys or found[2] in keys)
        }
        return [
            module for module in modules if module in within or mlx_path(module, model_type) in (keys or ())
        ]


def read(folder: Path, values: Mapping[str, Any]) -> Adapter:
    if (kind := values.get("fine_tune_type", "lora")) != "lora":
        raise Unusable(
            f"has fine_tune_type={kind!r}, which has no counterpart in plain LoRA. "
            "Fuse it into its base with mlx_lm.fuse, and pass that as a model."
        )
    config = MlxConfig.model_validate(values)
    rank, scale, model_type = (
        config.lora_parameters.rank,
        config.lora_parameters.scale,
        _model_type(config.model),
    )
    if not scale:
        raise Unusable("has the scale 0, so it changes nothing. Restore the scale it was trained with.")
    pairs = read_pairs(folder / WEIGHTS, r"(.+)\.lora_([ab])")
    weights: dict[str, Floats] = {}
    for path, (a, b) in pairs.items():
        check_rank(path, a.T, b.T, rank)
        a_key, b_key = lora_keys(transformers_path(path, model_type))
        weights[a_key], weights[b_key] = np.ascontiguousarray(a.T), np.ascontiguousarray(b.T)
    adapter = Adapter(weights, rank, round(scale * rank, 13), config.model, promised=config.targets)
    for module in sorted(set(adapter.modules) - set(config.targets(adapter.modules))):
        raise Unusable(f"has weights for '{module}', which its config leaves out. Use its own config.")
    for key in config.lora_parameters.keys or ():
        if IN_BLOCK.fullmatch(key) and not any(path == key or path.endswith(f".{key}") for path in pairs):
            raise Unusable(f"lacks the weights of '{key}', which its config names. Save it again.")
    return adapter


def files(adapter: Adapter) -> tuple[dict[str, Any], Mapping[str, Floats]]:
    """The config and the tensors to save. Whole paths as keys can express any choice of layers."""
    model_type = _model_type(adapter.base_model)
    paths = {module: mlx_path(module, model_type) for module in adapter.modules}
    tensors = {
        f"{path}.lora_{letter}": adapter.weights[key].T
        for module, path in paths.items()
        for letter, key in zip("ab", lora_keys(module), strict=True)
    }
    parameters = {"rank": adapter.rank, "scale": adapter.scale, "dropout": 0.0, "keys": list(paths.values())}
    config = {"fine_tune_type": "lora", "model": adapter.base_model, "num_layers": -1}
    return config | {"lora_parameters": parameters}, tensors
