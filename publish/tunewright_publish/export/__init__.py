"""Adapters in other formats, each checked against the adapter before it is kept."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunewright import Context, InputError, Registry, Settings, load_adapter
from tunewright.adapters.checks import check_complete, refuse_encoder
from tunewright.adapters.store import read_adapter_record
from tunewright.base.errors import require, suggest
from tunewright.base.files import atomic_folder
from tunewright.base.options import parse_options
from tunewright.tuned.model import TunedModel
from tunewright.tuned.settings import trained_settings
from tunewright_publish.privacy import adapter_parts, check_clean, public_base, save_shareable, shareable
from tunewright_publish.release.evidence import find_evidence, run_folder

log = logging.getLogger(__name__)

DTYPES = {"peft": (), "mlx": (), "onnx": (), "merged": ("f32", "bf16", "f16"), "gguf": ("f16", "q8_0", "f32")}


def export_adapter(
    adapter: str | Path,
    out: str | Path,
    *,
    format: str,
    dtype: str | None = None,
    model: str | None = None,
    data: str | Path | None = None,
    allow_worse: bool = False,
    include_values: bool = False,
    include_vectors: bool = False,
    allow_personal_data: bool = False,
    registry: Registry | None = None,
) -> dict[str, Any]:
    """Write `adapter` to `out`, which is new. Nothing is left there if the export lost the training.

    For GGUF, `out` is a folder for model.gguf and its Modelfile, or a file that ends in .gguf. A merged
    model is scored on the adapter's held-out rows, or on `data`, and must keep up unless `allow_worse`.
    """
    source, out = str(adapter), Path(out).expanduser().absolute()
    _check_format(format, dtype)
    one_file = format == "gguf" and out.suffix.lower() == ".gguf"
    targets = [out, _modelfile_beside(out)] if one_file else [out]
    for target in targets:
        if target.is_file() or (target.is_dir() and (one_file or any(target.iterdir()))):
            raise InputError(f"{target} exists, and is never overwritten. Pick another --out.")
    with _staged_files(targets) if one_file else atomic_folder(out) as folder:
        if format in ("peft", "mlx"):
            trained = load_adapter(source)
            check_complete(trained, source)
            base = trained.base_model if format == "mlx" else trained.full_precision_base
            shared = shareable(trained, public_base(base), include_values, include_vectors)
            check_clean(adapter_parts(shared), run_folder(source), allow_personal_data)
            save_shareable(shared, trained.base_model, folder, "mlx" if format == "mlx" else "peft")
            details: dict[str, Any] = {"dtype": "f32", "check": {"kept": 1.0, "identical": True}}
            if caveat := find_evidence(trained, source, None, False).without_constraint:
                log.warning(caveat)
                details["caveat"] = caveat
        elif format == "onnx":
            from tunewright_publish.export.onnx_file import write_onnx

            head = read_adapter_record(source).model_dump(include={"head"})
            check_clean({"labels.json": head}, run_folder(source), allow_personal_data)
            exact = {"backend.device": "cpu", "backend.dtype": "float32"}
            with _tuned_model(source, model, data, registry, **exact) as tuned:
                details = write_onnx(tuned, folder, needs_rows=data is not None)
        else:
            refuse_encoder(read_adapter_record(source), f"the format {format}")
            prompt = {"system_prompt": read_adapter_record(source).system_prompt}
            check_clean({"the chat template": prompt}, run_folder(source), allow_personal_data)
            from tunewright_publish.export.merge import Merge

            with _tuned_model(source, model, data, registry) as tuned:
                merge = Merge(tuned, model, allow_worse, needs_score=data is not None)
                if format == "gguf":
                    names = [target.name for target in targets] if one_file else ["model.gguf", "Modelfile"]
                    details = merge.write_gguf(folder / names[0], folder / names[1], dtype)
                else:
                    details = merge.write_model(folder, dtype)
    files = targets if one_file else sorted(path for path in out.rglob("*") if path.is_file())
    return {"format": format, "path": str(out), "files": [str(path) for path in files], **details}


def _check_format(format: str, dtype: str | None) -> None:
    if format not in DTYPES:
        raise InputError(f"Unknown format '{format}'. {suggest(format, DTYPES)}")
    if dtype is not None and dtype not in DTYPES[format]:
        remedy = f"Use {' or '.join(DTYPES[format])}." if DTYPES[format] else "Leave out --dtype."
        raise InputError(f"The format {format} cannot be written as {dtype}. {remedy}")
    if format == "gguf":
        require("gguf", "gguf", "A GGUF export")
    for module in ("onnxscript", "onnxruntime") if format == "onnx" else ():
        require(module, "onnx", "An ONNX export")


def _modelfile_beside(gguf: Path) -> Path:
    """Several exports can share a folder: the later ones' Modelfiles are named after their models."""
    plain = gguf.with_name("Modelfile")
    return gguf.with_suffix(".Modelfile") if plain.exists() else plain


@contextmanager
def _staged_files(targets: list[Path]) -> Iterator[Path]:
    """Yield a folder in which to write files of the targets' names. They are kept if the block succeeds."""
    targets[0].parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=targets[0].parent, prefix=".export") as scratch:
        yield Path(scratch)
        for target in targets:
            Path(scratch, target.name).replace(target)


def _tuned_model(
    source: str, model: str | None, data: str | Path | None, registry: Registry | None, **options: str
) -> TunedModel:
    given: dict[str, Any] = {"options": options} | ({"test_data": str(data)} if data else {})
    if model and not read_adapter_record(source).base_quantized:  # else it is scored on its quantised base
        given["model"] = model
    settings = parse_options(Settings, trained_settings(source, given), "export")
    return TunedModel(source, Context(settings, registry))
