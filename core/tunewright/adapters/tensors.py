"""Reading an adapter's tensors as float32 pairs. A tensor that is left over or lacking is an error."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize

from tunewright.base.arrays import Floats

Pairs = dict[str, tuple[Floats, Floats]]  # each module's A and B
DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


class Unusable(Exception):
    """Why an adapter is refused and what to do, worded to follow "The adapter X"."""


def read_pairs(path: Path, key_pattern: str) -> Pairs:
    """Read each module's A and B matrices.

    `key_pattern` has two groups: the module, and the letter of the matrix.
    """
    try:
        tensors = dict(deserialize(path.read_bytes()))
    except (OSError, SafetensorError) as error:
        raise Unusable(f"has no readable {path.name} ({error}). Copy or download it again.") from error
    found: dict[str, dict[str, Floats]] = defaultdict(dict)
    for key, tensor in sorted(tensors.items()):
        match = re.fullmatch(key_pattern, key)
        if (
            not match
            or len(tensor["shape"]) != 2
            or re.search(r"_orig_mod|(embed_tokens|lm_head)$", match[1])
        ):
            raise Unusable(
                f"holds the tensor '{key}', which would go unused: only LoRA on the blocks' linear layers "
                "is supported. Save it from the unwrapped model, or merge it into its base and pass "
                "that as a model."
            )
        found[match[1]][match[2].upper()] = _floats(key, tensor)
    if not found:
        raise Unusable(f"has no tensors in {path.name}. Save it again.")
    for module, matrices in found.items():
        for letter in {"A", "B"} - set(matrices):
            raise Unusable(f"lacks the {letter} matrix of '{module}'. Save it again.")
    return {module: (matrices["A"], matrices["B"]) for module, matrices in found.items()}


def check_rank(module: str, a: Floats, b: Floats, rank: int) -> None:
    if (len(a), b.shape[1]) != (rank, rank):
        raise Unusable(
            f"gives '{module}' the rank {rank} in its config, but {len(a)} and {b.shape[1]} in its tensors. "
            "Use the config that was saved with those tensors."
        )


def tensor_samples(path: Path, size: int) -> Iterator[tuple[str, dict[str, Any], bytes]]:
    """Each tensor's name, header and first bytes. safetensors gives NumPy no slices of bfloat16."""
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
        for name, tensor in json.loads(file.read(length)).items():
            if name != "__metadata__":
                start, end = tensor["data_offsets"]
                file.seek(8 + length + start)
                yield name, tensor, file.read(min(end - start, size))


def as_floats(data: bytes, dtype: str) -> Floats:
    """The numbers in the bytes of a safetensors tensor."""
    if dtype == "BF16":
        # NumPy has no bfloat16, which is the upper half of a float32.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, DTYPES[dtype]).astype(np.float32)


def _floats(key: str, tensor: dict[str, Any]) -> Floats:
    if tensor["dtype"] not in ("BF16", *DTYPES):
        raise Unusable(f"stores '{key}' as {tensor['dtype']}. Save it as float32, float16 or bfloat16.")
    values = as_floats(tensor["data"], tensor["dtype"])
    if not np.isfinite(values).all():
        raise Unusable(f"has NaN or infinite values in '{key}'. Train it again, with a lower rate.")
    return values.reshape(tensor["shape"])
