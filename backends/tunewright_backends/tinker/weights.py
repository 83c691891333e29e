"""Adapters that Tinker stores: downloading one as stock PEFT, and finding it on Tinker again."""

import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
from scipy.linalg import block_diag

from tunewright import InputError, load_adapter
from tunewright.adapters.adapter import Adapter, lora_keys
from tunewright.adapters.checks import check_fit
from tunewright.base.arrays import Floats
from tunewright.records.adapter import AdapterRecord
from tunewright_backends.tinker.service import Service

Pairs = dict[str, tuple[Floats, Floats]]  # each module's A and B

FILES = ("adapter_config.json", "adapter_model.safetensors")
EXPORT_SECONDS = 3600  # the shortest life that Tinker allows


def download(service: Service, trainer: Any, model: str, shapes: Mapping[str, tuple[int, int]]) -> Adapter:
    """A training client's weights, under the names that transformers gives the model's layers."""
    name = new_name()
    export = service.ask("export the adapter", lambda: trainer.save_weights_external(name, EXPORT_SECONDS))
    rest = service.rest
    urls = service.ask("export the adapter", lambda: rest.get_external_weights_urls(export.path)).urls
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        service.call("send the adapter", lambda: _fetch(urls, Path(folder), service.timeout))
        try:
            adapter = to_transformers(load_adapter(folder))
            check_fit(adapter, shapes, "from Tinker")
        except InputError as error:
            raise InputError(
                f"Tinker's adapter of '{model}' would not load in PEFT. Pick another --model, such as "
                f"Qwen/Qwen3-8B. The cause: {str(error).replace(folder, 'from Tinker').partition('. ')[0]}."
            ) from error
    return replace(adapter, base_model=model)


def new_name() -> str:
    """A name for stored weights. Tinker refuses one that is taken."""
    return f"tunewright-{uuid.uuid4().hex[:12]}"


def hosted_at(adapter: Adapter, path: str) -> Adapter:
    """`adapter`, with a record of where Tinker stores it."""
    return replace(adapter, record=AdapterRecord(hosted={"path": path, "adapter": adapter.digest()}))


def hosted_path(adapter: Adapter, source: str) -> str:
    """Where Tinker stores the adapter. One that was trained elsewhere, or changed since, is refused."""
    hosted = adapter.record.hosted or {}
    if "path" not in hosted or hosted.get("adapter") != adapter.digest():
        raise InputError(
            f"Tinker has no copy of the adapter {source}. It has only those that it trained, as they are in "
            "their run folders. Use this one with --backend torch or mlx."
        )
    return str(hosted["path"])


def to_transformers(adapter: Adapter) -> Adapter:
    """Rename the attention of gpt-oss, and join the layers that Tinker splits in Qwen3.5 and later."""
    pairs: Pairs = {}
    for module in adapter.modules:
        a, b = (adapter.weights[key] for key in lora_keys(module))
        pairs[module.replace(".attn.", ".self_attn.")] = a, b
    for stem in [module.removesuffix("q") for module in pairs if module.endswith(".in_proj_q")]:
        downs, ups = zip(*(pairs.pop(stem + part) for part in "qkv"), strict=True)
        pairs[f"{stem}qkv"] = np.concatenate(downs), block_diag(*ups)
    # A joined layer has three times the rank. Zeros bring the others to it.
    rank = max(len(a) for a, _ in pairs.values())
    weights = {}
    for module, (a, b) in pairs.items():
        a_key, b_key = lora_keys(module)
        weights[a_key] = np.pad(a, ((0, rank - len(a)), (0, 0)))
        weights[b_key] = np.pad(b, ((0, 0), (0, rank - len(a))))
    return Adapter(weights, rank, adapter.alpha * rank / adapter.rank)


def _fetch(urls: Mapping[str, str], folder: Path, timeout: float) -> None:
    for name in FILES:
        if name not in urls:
            raise ValueError(f"its export lacks {name}")
        with httpx2.stream("GET", urls[name], timeout=timeout, follow_redirects=True) as response:
            if response.is_error:  # raise_for_status would print the signed address
                raise ValueError(f"its storage answered {response.status_code}")
            with (folder / name).open("wb") as file:
                file.writelines(response.iter_bytes())
