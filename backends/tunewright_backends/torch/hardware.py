"""The device, its precision and its memory."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from tunewright import InputError
from tunewright.base.errors import OutOfMemory
from tunewright.base.process import available_memory

# Below this width, matrix products are too small for bfloat16 to repay its rounding on a CPU.
NARROWEST_BFLOAT16_MODEL = 256
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(asked: str) -> torch.device:
    if asked == "auto":
        asked = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if asked == "cuda":
        index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if 0 < gpus <= index:
            raise InputError(f"Each process needs a GPU, and this machine has {gpus}. Start fewer processes.")
        asked = f"cuda:{index}"
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present += ["mps"] if torch.backends.mps.is_available() else []
    if asked not in present:
        raise InputError(f"There is no device '{asked}' here. Set backend.device to {' or '.join(present)}.")
    return torch.device(asked)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has native bfloat16. Emulated, it is up to a hundred times slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def pick_dtype(
    asked: str, device: torch.device, width: int = NARROWEST_BFLOAT16_MODEL, model_type: str = ""
) -> torch.dtype:
    if asked != "auto":
        return DTYPES[asked]
    if (device.type != "cpu" or width >= NARROWEST_BFLOAT16_MODEL) and has_bfloat16(device):
        return torch.bfloat16
    # Gemma's activations overflow float16.
    return torch.float16 if device.type == "cuda" and not model_type.startswith("gemma") else torch.float32


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton and CUDA graphs use the thread's current GPU, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def peak_memory(device: torch.device) -> int | None:
    return int(torch.cuda.max_memory_allocated(device)) if device.type == "cuda" else None


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    # The processes of one machine share its memory.
    return available_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def memory_errors(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an exception class for this.
        said = str(error).lower()
        if isinstance(error, MemoryError) or "out of memory" in said or "can't allocate memory" in said:
            raise OutOfMemory(f"The model ran out of memory. {remedy}, or pick a smaller model.") from None
        raise
