"""What an adapter records of its base model: which one exactly and, if quantised, what it was made from."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunewright.adapters.models import ModelInfo, find_model

log = logging.getLogger(__name__)

CONVERTED_FROM = re.compile(r"converted\s+to\s+MLX\s+format\s+from\s+\[`?([\w.-]+/[\w.-]+)`?\]")
QUANTISED_SUFFIX = re.compile(
    r"([-_.](\d+-?bits?|q\d\w*|int\d|mlx|unsloth|bnb|awq|dwq|gptq|\w*fp\d))+$", re.I
)


def quantization(model: ModelInfo) -> str | None:
    """How the model's files are quantised, such as "4-bit", or None."""
    settings = model.config.get("quantization") or model.config.get("quantization_config")
    if not isinstance(settings, Mapping):
        return None
    bits = settings.get("bits") or (4 if settings.get("load_in_4bit") else None)
    return f"{bits}-bit" if bits else str(settings.get("quant_method", "quantised"))


def full_precision_base(model: ModelInfo) -> str | None:
    """The model that a quantised one was made from, where its card says so."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.repocard import metadata_load
    from yaml import YAMLError

    if quantization(model) is None:
        return None
    on_hub = model.revision is not None
    try:
        card = model.folder / "README.md"
        if on_hub and not card.exists():
            card = Path(hf_hub_download(model.name, "README.md", revision=model.revision))
        if stated := CONVERTED_FROM.search(card.read_text(encoding="utf-8")):
            return stated[1]
        listed = (metadata_load(card) or {}).get("base_model")
    except (OSError, ValueError, YAMLError):
        return None
    base = listed[0] if isinstance(listed, list) and len(listed) == 1 else listed
    if not isinstance(base, str):
        return None
    # A card copied from an instruct model names that model's own base, which is the wrong one.
    stem = QUANTISED_SUFFIX.sub("", model.name.rpartition("/")[2])
    return base if not on_hub or stem.lower() == base.rpartition("/")[2].lower() else None


def base_record(model: str, backend: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the base model for an adapter's record. `backend` is the result of `Backend.describe`."""
    info = find_model(model)
    record: dict[str, Any] = {"base_revision": info.revision, "base_fingerprint": info.fingerprint()}
    if stored := quantization(info):
        original = backend.get("full_precision_base") or full_precision_base(info)
        if original is None:
            log.warning(
                f"'{model}' does not say which model it was quantised from, so the adapter will fit only "
                "it. Name that model as `base_model` in its README.md, or with backend.full_precision_base."
            )
        record |= {"base_quantization": stored, "base_quantized": info.name, "base_full_precision": original}
    elif backend.get("quantization"):
        record |= {"base_quantization": backend["quantization"], "base_full_precision": info.name}
    return record
