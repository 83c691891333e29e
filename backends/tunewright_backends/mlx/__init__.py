"""The MLX backend: Apple Silicon, and MLX's CPU build on Linux."""

import os

from tunewright import Plugin, hookimpl

# Metal and MLX read these once, so they are set before MLX loads.
os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")  # or macOS 26 ends a long pass as a hang
os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or an M5 keeps 10 bits in a float32 product


@hookimpl
def register_backends() -> list[Plugin]:
    return [
        Plugin(
            "mlx",
            f"{__name__}.backend:MlxBackend",
            f"{__name__}.options:MlxOptions",
            "Train and sample with MLX, on Apple Silicon.",
            requires=("mlx", "mlx_lm"),
            extra="mlx",
        )
    ]
