"""Adapters on disk and on the Hub: stock files of PEFT or mlx-lm, with a record of the training."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from tunewright.adapters import mlx_format, peft_format
from tunewright.adapters.adapter import HEAD_BIAS, HEAD_WEIGHT, Adapter
from tunewright.adapters.checks import check_complete, refuse_encoder
from tunewright.adapters.tensors import Unusable
from tunewright.base.errors import InputError
from tunewright.base.files import atomic_folder, write_atomic, write_json
from tunewright.base.moves import enclosing_run, follow_move
from tunewright.records.adapter import ADAPTER_FILE, AdapterRecord, Head
from tunewright.records.run import RUN_FILE, RunRecord

CONFIG, RECORD, TRAINED_ROWS = "adapter_config.json", ADAPTER_FILE, "trained_rows.txt"
TRAINED_KEYS, TRAINED_PROMPTS = "trained_keys.txt", "trained_prompts.txt"  # the second is no longer written
HEAD, VECTORS = "head.safetensors", "trained_vectors.safetensors"
HUB_ID = re.compile(r"(?P<repo>(?P<user>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
TOKENIZER_FILES = (
    *("tokenizer_config.json", "chat_template.jinja", "tokenizer.json", "tokenizer.model", "vocab.json"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json"),
)
"""The files in which an adapter may bring its own tokenizer and chat template."""
HUB_FILES = [
    CONFIG,
    peft_format.WEIGHTS,
    mlx_format.WEIGHTS,
    HEAD,
    VECTORS,
    RECORD,
    TRAINED_ROWS,
    "eval.json",
    *TOKENIZER_FILES,
]

AdapterFormat = Literal["peft", "mlx"]


def find_adapter(source: str | Path) -> Path:
    """Return the folder that holds an adapter's files.

    `source` is a run folder, an adapter folder, or USER/REPO[@REVISION] on the Hub.
    """
    path = Path(source).expanduser()
    hub = HUB_ID.fullmatch(str(source))
    # A mistyped `runs/name` must not fetch a stranger's adapter.
    if hub and not Path(hub["user"]).exists():
        path = _download(hub["repo"], hub["revision"])
    elif path.name in (CONFIG, peft_format.WEIGHTS, mlx_format.WEIGHTS) and path.is_file():
        path = path.parent
    for folder in (path, path / "adapter"):
        if (folder / CONFIG).is_file():
            return folder
    if (path / RUN_FILE).is_file():
        raise InputError(f"The run '{source}' has made no adapter. If it was cut short, finish it: --resume.")
    if (path / "config.json").is_file():
        raise InputError(f"'{source}' is a whole model, not an adapter. Pass it as --model or --candidate.")
    raise InputError(
        f"There is no adapter at '{source}'. Give a run folder, a folder with {CONFIG}, or USER/REPO."
    )


def read_adapter_record(source: str | Path) -> AdapterRecord:
    """Read an adapter's record, with the name of its base model, and leave its weights unread."""
    folder = find_adapter(source)
    try:
        config = _read_object(folder / CONFIG)
    except Unusable as error:
        raise InputError(f"The adapter {source} {error}") from error
    base = config.get("base_model_name_or_path") or config.get("model")  # PEFT's key, and mlx-lm's
    return _read_record(folder, base if isinstance(base, str) else None)


def load_adapter(source: str | Path) -> Adapter:
    """Read a PEFT or mlx-lm adapter. The result has float32 weights in PEFT's layout."""
    folder = find_adapter(source)
    try:
        config = _read_object(folder / CONFIG)
        is_mlx = "lora_parameters" in config or "fine_tune_type" in config
        adapter = mlx_format.read(folder, config) if is_mlx else peft_format.read(folder, config)
    except Unusable as error:
        raise InputError(f"The adapter {source} {error}") from error
    except (ValidationError, re.error) as error:
        raise InputError(
            f"The adapter {source} has a faulty {CONFIG} ({_fault(error)}). Use the one it was saved with."
        ) from error
    rows, keys, prompts = (
        frozenset(path.read_text(errors="replace").split() if path.exists() else ())
        for path in (folder / TRAINED_ROWS, folder / TRAINED_KEYS, folder / TRAINED_PROMPTS)
    )
    keys = keys or rows | prompts
    record = _read_record(folder, adapter.base_model)
    if record.head:
        adapter = replace(adapter, weights={**adapter.weights, **_read_head(folder, record.head)})
        adapter = replace(adapter, vectors=_read_vectors(folder / VECTORS))
    own = folder if any((folder / name).is_file() for name in TOKENIZER_FILES[:2]) else None
    seen: dict[str, Any] = {"trained_rows": rows, "trained_keys": keys}
    return replace(adapter, base_model=record.base_model, record=record, tokenizer=own, **seen)


def save_adapter(adapter: Adapter, folder: Path, format: AdapterFormat = "peft") -> None:
    """Write an adapter as files that PEFT or mlx-lm can load. An existing `folder` is replaced."""
    if format == "mlx":
        refuse_encoder(adapter.record, "mlx-lm")
        (config, tensors), name, framework = mlx_format.files(adapter), mlx_format.WEIGHTS, "mlx"
    else:
        (config, tensors), name, framework = peft_format.files(adapter), peft_format.WEIGHTS, "pt"
    arrays = {key: np.ascontiguousarray(values, np.float32) for key, values in tensors.items()}
    with atomic_folder(folder) as partial:
        write_json(partial / CONFIG, config)
        write_atomic(partial / name, save(arrays, metadata={"format": framework}))
        if head := {key: adapter.weights[key] for key in (HEAD_WEIGHT, HEAD_BIAS) if key in adapter.weights}:
            write_atomic(partial / HEAD, save({key: np.ascontiguousarray(v) for key, v in head.items()}))
        if adapter.vectors is not None:
            write_atomic(partial / VECTORS, save({"vectors": adapter.vectors.astype(np.float16)}))
        if not adapter.record.is_empty:
            adapter.record.write(partial / RECORD)
        for file in TOKENIZER_FILES:
            if adapter.tokenizer and (adapter.tokenizer / file).is_file():
                write_atomic(partial / file, (adapter.tokenizer / file).read_bytes())
        if adapter.trained_rows:
            write_atomic(partial / TRAINED_ROWS, "\n".join(sorted(adapter.trained_rows)) + "\n")
            write_atomic(partial / TRAINED_KEYS, "\n".join(sorted(adapter.trained_keys)) + "\n")


def convert_adapter(source: str | Path, out: str | Path, format: AdapterFormat) -> Adapter:
    """Write the adapter at `source` to a new folder, in PEFT's or mlx-lm's format."""
    folder = Path(out).expanduser().resolve()
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise InputError(f"{out} is not empty, and is never overwritten. Pick another --out.")
    adapter = load_adapter(source)
    check_complete(adapter, str(source))
    save_adapter(adapter, folder, format)
    return adapter


def _download(repo: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=HUB_FILES))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"There is no adapter at '{repo}': it is not a folder, and the Hugging Face Hub has none "
            f"({cause}). Check the name and your connection; a private one needs `hf auth login`."
        ) from error


def _read_head(folder: Path, head: Head) -> dict[str, Any]:
    keys = {HEAD_WEIGHT, HEAD_BIAS} if head.shape == "labels" else {HEAD_WEIGHT}
    with suppress(OSError, SafetensorError):
        tensors = load_file(folder / HEAD)
        if tensors.keys() == keys and all(len(values) == len(head.labels) for values in tensors.values()):
            return tensors
    raise InputError(f"{folder / HEAD} is missing or does not fit its labels. Copy or download it again.")


def _read_vectors(path: Path) -> Any:
    try:
        return load_file(path)["vectors"].astype(np.float32) if path.exists() else None
    except (OSError, SafetensorError, KeyError):
        raise InputError(f"{path} is damaged. Copy it again, or delete it to do without.") from None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Unusable(f"has an unreadable {path.name} ({error}). Copy or download it again.") from error
    if not isinstance(value, dict):
        raise Unusable(f"has no JSON object in {path.name}. Copy or download it again.")
    return value


def _read_record(folder: Path, base: str | None) -> AdapterRecord:
    """The record in `folder`, with its paths as they are now if its run has been moved."""
    record = AdapterRecord.read(folder / RECORD) if (folder / RECORD).exists() else AdapterRecord()
    paths = record.model_dump(include={"settings", "data_hashes", "base_quantized", "base_full_precision"})
    paths |= {"train": record.train, "base_model": record.base_quantized or base}
    if run := enclosing_run(folder):
        with suppress(InputError):  # the adapter works without its run
            paths = follow_move(paths, RunRecord.read(run / RUN_FILE).folders, run)
    return record.model_copy(update=paths)


def _fault(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return f"a pattern is not a regular expression: {error}"
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}"
