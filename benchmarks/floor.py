"""What this hardware allows: the fastest product with frozen weights, and the rate of reading them."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any
from unittest import mock

from benchmarks.measure import Result, Setup, peak_gb
from tunewright.train.training import Training

# Each step's products, by operations and bytes. A contender has its process, and so this list, to itself.
_products: list[Counter[tuple[int, int]]] = [Counter()]


def rates(setup: Setup) -> Result:
    import torch

    from tunewright_backends.torch.fast.matrix import frozen

    def best_seconds(work: Callable[[], Any]) -> float:
        seconds = []
        for _ in range(5):
            started = time.perf_counter()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
        return min(seconds)

    def random(*shape: int) -> Any:
        return torch.randn(shape, device=setup.device).to(getattr(torch, setup.dtype))

    # Far more weights than any cache holds.
    matrices = [frozen(random(2048, 1024)) for _ in range(64)]
    weights, many, one = 64 * 2048 * 1024, random(512, 1024), random(1, 1024)
    compute = best_seconds(lambda: [matrix(many).shape for matrix in matrices])
    reading = best_seconds(lambda: [matrix(one).shape for matrix in matrices])
    return {
        "gflops": 2 * 512 * weights / compute / 1e9,
        "gb_per_second": weights * one.itemsize / reading / 1e9,
    }


def end_step() -> None:
    """Later products count towards the next step. Training marks its own."""
    _products.append(Counter())


def beside_floor(contender: Callable[..., Result], setup: Setup, *arguments: Any) -> Result:
    """Adds `floor_s`: what a step's products with frozen weights would take at those rates.

    Like the time, it is the median over the steps after the first. Work without steps counts whole.
    """
    from tunewright_backends.torch.fast.matrix import Halved, Matrix, Packed

    def counted(kind: type[Matrix]) -> Any:
        multiply = kind.__call__

        def call(matrix: Matrix, x: Any) -> Any:
            product = multiply(matrix, x)
            weights = x.shape[1] * product.shape[1]
            _products[-1][2 * len(x) * weights, weights * (2 if kind is Halved else x.itemsize)] += 1
            return product

        return mock.patch.object(kind, "__call__", call)

    def log_and_mark(training: Training, metrics: Any, log: Any = Training.log) -> None:
        log(training, metrics)
        end_step()

    with ExitStack() as patches:
        for kind in (Matrix, Packed, Halved):
            patches.enter_context(counted(kind))
        patches.enter_context(mock.patch.object(Training, "log", log_and_mark))
        result = contender(setup, *arguments) | {"peak_gb": peak_gb()}
    best = rates(setup)
    floors = [_least_seconds(step, best) for step in _products]
    return result | {"floor_s": median(floors[1:-1] or floors[:1])} | best


def _least_seconds(products: Counter[tuple[int, int]], best: Result) -> float:
    nanoseconds = sum(
        count * max(operations / best["gflops"], size / best["gb_per_second"])
        for (operations, size), count in products.items()
    )
    return nanoseconds / 1e9
