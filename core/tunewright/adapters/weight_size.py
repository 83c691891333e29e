"""How large a base model's weights are. Adam's steps are absolute, so small weights need a low rate."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import median

import numpy as np

from tunewright.adapters.models import ModelInfo
from tunewright.adapters.tensors import DTYPES, as_floats, tensor_samples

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
    for name, tensor, sample in tensor_samples(path, SAMPLE_BYTES):
        in_block = any(part.isdigit() for part in name.split("."))
        if in_block and len(tensor["shape"]) == 2 and tensor["dtype"] in ("BF16", *DTYPES):
            yield float(np.sqrt(np.mean(as_floats(sample, tensor["dtype"]) ** 2)))
