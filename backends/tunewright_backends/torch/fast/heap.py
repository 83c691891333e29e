"""glibc's allocator, which holds a CPU's tensors. Elsewhere these do nothing."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """Tell the allocator to keep freed memory.

    By default each step hands its activations back to the system, and the next faults them in again.
    """
    if LIBC:
        LIBC.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        LIBC.mallopt(M_MMAP_THRESHOLD, 2**25)


def release_freed_memory() -> None:
    if LIBC:
        LIBC.malloc_trim(0)
