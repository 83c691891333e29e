"""Compiling the kernels for this processor, and calling them."""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunewright import InputError
from tunewright.base.cache import cache_folder
from tunewright.base.files import write_atomic

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
COMPILER = "g++ -std=c++20 -O3 -march=native -fno-math-errno -fno-trapping-math -fopenmp -shared -fPIC"
NARROWEST_MODEL = 256  # a narrower one would not repay the compiler's few seconds


class Kernels:
    """The compiled library for one precision."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        command = [*COMPILER.split(), f"-DDTYPE={str(dtype).removeprefix('torch.')}"]
        sources = sorted(FOLDER.glob("*.cpp"))
        texts = [path.read_text() for path in [*sources, FOLDER / "numbers.h"]]
        # Machines that share a home folder need not have the same processor.
        inputs = repr([command, texts, sorted(torch.cpu.get_capabilities().items())])
        path = cache_folder("kernels") / f"{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.so"
        if _is_whole(path):
            self._library = ctypes.CDLL(str(path))
            return
        log.info("Compiling kernels for this processor.")
        with tempfile.TemporaryDirectory() as scratch:
            built = Path(scratch) / path.name
            subprocess.run([*command, *sources, "-o", built], check=True, capture_output=True)
            code = built.read_bytes()
            with suppress(OSError):  # a read-only cache costs only the time of compiling again
                write_atomic(path, code + hashlib.sha256(code).digest())
            self._library = ctypes.CDLL(str(path if _is_whole(path) else built))

    def __call__(self, name: str, *arguments: Any) -> None:
        """Run a kernel. It takes the layout and the type of each tensor on trust."""
        kernel = getattr(self._library, name)
        if kernel.argtypes is None:  # declared once, since a decoding step makes hundreds of calls
            kernel.argtypes, kernel.restype = [_c_type(value) for value in arguments], None
        kernel(*[value.data_ptr() if type(value) is Tensor else value for value in arguments])


def _is_whole(path: Path) -> bool:
    """Whether a cached library ends with its checksum. Loading a damaged one would kill the process."""
    stored = path.read_bytes() if os.access(path, os.R_OK) else b""
    return hashlib.sha256(stored[:-32]).digest() == stored[-32:]


def _c_type(value: Any) -> Any:
    if isinstance(value, Tensor):
        return ctypes.c_void_p
    if isinstance(value, ctypes.Structure):
        return ctypes.POINTER(type(value))
    return ctypes.c_float if isinstance(value, float) else ctypes.c_int64


_kernels = cache(Kernels)


def kernels_for(network: Any, wanted: bool | None) -> Kernels | None:
    """The kernels, unless they are unwanted or, when nobody insists on them, cannot be had."""
    if not (network.config.hidden_size >= NARROWEST_MODEL if wanted is None else wanted):
        return None
    cause = "they are for float32 and bfloat16 on a CPU"
    if network.device.type == "cpu" and network.dtype in (torch.float32, torch.bfloat16):
        try:
            return _kernels(network.dtype)
        except (OSError, subprocess.CalledProcessError) as error:
            said = getattr(error, "stderr", b"").decode(errors="replace").strip() or str(error)
            cause = f"they need g++ 10 or later and glibc ({said.splitlines()[0]})"
            log.info(f"Running without the CPU kernels, and so more slowly: {cause}.")
    if wanted:
        raise InputError(f"The kernels cannot be used: {cause}. Leave out backend.kernels.")
    return None
