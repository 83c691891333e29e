"""The device's memory, and running out of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from tunewright.base.errors import OutOfMemory
from tunewright.base.process import available_memory

# MLX has no exception class for these.
MEMORY_MESSAGES = ("malloc", "insufficient memory", "out of memory", "unable to allocate")


def on_gpu() -> bool:
    return bool(mx.default_device() == mx.gpu)


def free_memory() -> int:
    # macOS gives the GPU only a part of the memory, and swaps beyond it.
    if limit := mx.device_info().get("max_recommended_working_set_size"):
        return max(0, int(limit) - int(mx.get_active_memory()))
    return available_memory() + int(mx.get_cache_memory())


@contextmanager
def memory_errors(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(text in str(error).lower() for text in MEMORY_MESSAGES):
            mx.clear_cache()
            raise OutOfMemory(
                f"The model ran out of memory. {remedy}, or use a 4-bit base: -o backend.load_in_4bit=true."
            ) from None
        raise
