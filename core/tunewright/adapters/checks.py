"""An adapter either applies whole to the model that it was trained on, or is refused."""

import logging
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tunewright.adapters.adapter import Adapter, lora_keys
from tunewright.adapters.models import ModelInfo, find_model, full_precision_base
from tunewright.base.errors import InputError
from tunewright.records.adapter import AdapterRecord

log = logging.getLogger(__name__)


def check_base(adapter: Adapter, model: str, source: str) -> None:
    """Raise InputError if the adapter was made for another base model.

    The same model in another precision is allowed. No weights are loaded.
    """
    if not adapter.base_model:
        return
    info = find_model(model)
    revision, recorded = adapter.record.base_revision, adapter.record.base_fingerprint
    if _same(adapter.base_model, info.name):
        # One that was trained on a folder and published under a Hub id may meet its base in other files.
        if info.may_be(revision, recorded) or (info.revision and not revision):
            return
        raise InputError(
            f"The weights of '{info.name}' are not those that the adapter {source} was trained on. "
            "Give the original model with --model, or train the adapter again."
        )
    if recorded is not None and (info.weights_hash() or "").startswith(recorded):
        return
    original = full_precision_base(info) or info.name
    if _same(adapter.full_precision_base, original) or _same(_original(adapter.base_model), original):
        log.warning(
            f"The adapter {source} was trained on '{adapter.base_model}' and runs on '{model}', another "
            "precision of the same model. Its results may differ."
        )
        return
    raise InputError(
        f"The adapter {source} was trained on '{adapter.base_model}', not on '{model}'. "
        "Leave out --model to use the adapter's own base or, if that has only moved, correct its name in "
        "adapter_config.json."
    )


def refuse_encoder(record: AdapterRecord, use: str) -> None:
    """Raise InputError if the adapter is an encoder's."""
    if record.head:
        raise InputError(
            f"This adapter is an encoder's, and {use} takes only a language model's. "
            "Train it again with --student decoder."
        )


def check_fit(adapter: Adapter, shapes: Mapping[str, tuple[int, int]], source: str) -> None:
    """Raise InputError unless the adapter fits a model whose linear layers have these shapes.

    Every tensor must be used, and every layer that the adapter's config names must have its tensors.
    """
    for module in adapter.modules:
        if module not in shapes:
            raise InputError(
                f"The adapter {source} has weights for '{module}', a layer that the model does not have or "
                "cannot adapt. Use the base model that it was trained on."
            )
        a, b = (adapter.weights[key] for key in lora_keys(module))
        if (a.shape[1], b.shape[0]) != shapes[module]:
            raise InputError(
                f"The adapter {source} gives '{module}' the shape {(a.shape[1], b.shape[0])}, and the model "
                f"{shapes[module]}. Use the base model that it was trained on."
            )
    _check_promise(adapter, list(shapes), source)


def check_complete(adapter: Adapter, source: str) -> None:
    """Look for layers that lack weights, going by the names in the base's files. Loads no weights."""
    if adapter.promised is None:
        return
    try:
        names = _weight_names(find_model(adapter.base_model)) if adapter.base_model else []
    except (InputError, OSError, ValueError, SafetensorError):
        names = []
    layers = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
    if not set(adapter.modules) <= set(layers):
        log.warning(f"The adapter {source} could not be checked against its base model for missing layers.")
        return
    # Names alone do not tell a linear layer from a norm, so only the kinds that the adapter has count.
    kinds = {module.rpartition(".")[2] for module in adapter.modules}
    _check_promise(adapter, [layer for layer in layers if layer.rpartition(".")[2] in kinds], source)


def _check_promise(adapter: Adapter, layers: list[str], source: str) -> None:
    if adapter.promised and (lacking := sorted(set(adapter.promised(layers)) - set(adapter.modules))):
        raise InputError(
            f"The adapter {source} lacks the weights of '{lacking[0]}', which its config promises "
            f"(layers without weights: {len(lacking)}). Save it again."
        )


def _weight_names(model: ModelInfo) -> list[str]:
    names: list[str] = []
    for path in model.folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            names += file.keys()
    if names or model.revision is None:
        return names
    from huggingface_hub import get_safetensors_metadata
    from huggingface_hub.errors import NotASafetensorsRepoError, SafetensorsParsingError

    try:
        return list(get_safetensors_metadata(model.name, revision=model.revision).weight_map)
    except (NotASafetensorsRepoError, SafetensorsParsingError):
        return []


def _original(model: str) -> str | None:
    try:
        return full_precision_base(find_model(model))
    except InputError:
        return None


def _same(first: str | None, second: str) -> bool:
    def canonical(name: str) -> str:
        path = Path(name).expanduser()
        return str(path.resolve()) if path.exists() else name.lower()

    return first is not None and canonical(first) == canonical(second)
