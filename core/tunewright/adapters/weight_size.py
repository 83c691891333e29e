"""How large a base model's weights are. Adam's steps are absolute, so small weights need a low rate."""

import json
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import median

import numpy as np

from tunewright.adapters.models import ModelInfo
from tunewright.adapters.tensors import DTYPES, as_floats

WEIGHTS = "model*.safetensors"
SAMPLE_BYTES = 1 << 14  # of each matrix


def weight_size(model: ModelInfo) -> float | None:
    """The root mean square of a typical matrix in the model's blocks. This downloads the weights.

    It is None for weights that are quantised or cannot be read. Loading the model reports what is wrong.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if "quantization" in model.config or "quantization_config" in model.config:
        return None
    with suppress(OSError, ValueError, KeyError):
        if model.revision is not None:
            with disable_progress_bars() if any(model.folder.glob(WEIGHTS)) else nullcontext():
                snapshot_download(model.name, revision=model.revision, allow_patterns=WEIGHTS)
        return median(size for path in model.folder.glob(WEIGHTS) for size in _sizes(path))
    return None


def _sizes(path: Path) -> Iterator[float]:
    # safetensors gives NumPy no bfloat16 slices, so the samples are read by their offsets.
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
        for name, tensor in json.loads(file.read(length)).items():
            in_block = any(part.isdigit() for part in name.split("."))
            if in_block and len(tensor["shape"]) == 2 and tensor["dtype"] in ("BF16", *DTYPES):
                start, end = tensor["data_offsets"]
                file.seek(8 + length + start)
                values = as_floats(file.read(min(end - start, SAMPLE_BYTES)), tensor["dtype"])
                yield float(np.sqrt(np.mean(values**2)))
