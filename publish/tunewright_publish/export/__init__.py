"""Adapters in other formats, each checked against the adapter before it is kept."""

import tempfile
from pathlib import Path
from typing import Any

from tunewright import InputError, Registry, load_adapter
from tunewright.adapters.checks import check_complete
from tunewright.base.errors import require, suggest
from tunewright.base.files import atomic_folder
from tunewright_publish.privacy import adapter_parts, check_clean, public_base, save_shareable, shareable
from tunewright_publish.release.evidence import run_folder

DTYPES = {"peft": (), "mlx": (), "merged": ("f32", "bf16", "f16"), "gguf": ("f16", "q8_0", "f32")}


def export_adapter(
    adapter: str | Path,
    out: str | Path,
    *,
    format: str,
    dtype: str | None = None,
    model: str | None = None,
    include_values: bool = False,
    allow_personal_data: bool = False,
    registry: Registry | None = None,
) -> dict[str, Any]:
    """Write `adapter` to `out`, which is new. Nothing is left there if the export lost the training.

    For GGUF, `out` is a folder for model.gguf and its Modelfile, or a file that ends in .gguf.
    """
    source, out = str(adapter), Path(out).expanduser().absolute()
    _check_format(format, dtype)
    one_file = format == "gguf" and out.suffix.lower() == ".gguf"
    targets = [out, _modelfile_beside(out)] if one_file else [out]
    for target in targets:
        if target.is_file() or (target.is_dir() and (one_file or any(target.iterdir()))):
            raise InputError(f"{target} exists, and is never overwritten. Pick another --out.")
    trained = load_adapter(source)
    if format in ("peft", "mlx"):
        check_complete(trained, source)
        base = trained.base_model if format == "mlx" else trained.full_precision_base
        shared = shareable(trained, public_base(base), include_values)
        check_clean(adapter_parts(shared), run_folder(source), allow_personal_data)
        with atomic_folder(out) as folder:
            save_shareable(shared, trained.base_model, folder, "mlx" if format == "mlx" else "peft")
        details: dict[str, Any] = {"dtype": "f32", "check": {"kept": 1.0, "identical": True}}
    else:
        prompt = {"system_prompt": trained.record.system_prompt}
        check_clean({"the chat template": prompt}, run_folder(source), allow_personal_data)
        from tunewright_publish.export.merge import Merge

        merge = Merge(trained, source, model, registry)
        if one_file:
            out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export") as scratch:
                written = [Path(scratch, target.name) for target in targets]
                details = merge.write_gguf(written[0], written[1], dtype)
                for path, target in zip(written, targets, strict=True):
                    path.replace(target)
        else:
            with atomic_folder(out) as folder:
                if format == "gguf":
                    details = merge.write_gguf(folder / "model.gguf", folder / "Modelfile", dtype)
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


def _modelfile_beside(gguf: Path) -> Path:
    """Several exports can share a folder: the later ones' Modelfiles are named after their models."""
    plain = gguf.with_name("Modelfile")
    return gguf.with_suffix(".Modelfile") if plain.exists() else plain
