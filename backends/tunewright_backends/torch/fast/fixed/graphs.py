"""Capturing a step as a CUDA graph, checking it and replaying it."""

import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

log = logging.getLogger(__name__)


class Graph(NamedTuple):
    inputs: list[Tensor]
    output: Tensor
    replay: Callable[[], None]


def fixed_size(count: int) -> int:
    """The size that `count` rows are padded to: 8, 16, 32, then multiples of 64, four to each doubling."""
    bits = (count - 1).bit_length()
    step = max(8, 1 << bits) if count <= 32 else max(64, 1 << bits - 3)
    return count + -count % step


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy to the device, without waiting for the work that it already has."""
    staged = values.pin_memory() if values.is_cpu and device.type == "cuda" else values
    return staged.to(device, non_blocking=True, copy=True)


class Graphs:
    """Steps by key. They share their memory, so one step's output lasts only until the next step."""

    DEVICES = ("cuda",)

    def __init__(self, device: torch.device, purpose: str) -> None:
        self.device, self.purpose = device, purpose
        self.failure = "" if device.type in self.DEVICES else "it needs an NVIDIA GPU"
        self.captured: dict[Hashable, Graph] = {}
        self.is_capturing = False
        self._pool: Any = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, key: Hashable, step: Callable[..., Tensor], *values: Tensor) -> Tensor:
        """Return `step(*values)`, from the graph of `key` if it has one.

        The step is run twice at first, so doing it again must change nothing.
        """
        inputs = [upload(each, self.device) for each in values]
        if graph := self.captured.get(key):
            for buffer, new in zip(graph.inputs, inputs, strict=True):
                buffer.copy_(new)
            graph.replay()
            return graph.output
        expected = step(*inputs)  # this also compiles its kernels, which a capture may not do
        if self.failure:
            return expected
        self.is_capturing = True
        try:
            output, replay = self._capture(lambda: step(*inputs))
            replay()
            if torch.allclose(output, expected, rtol=0, atol=0, equal_nan=True):
                self.captured[key] = Graph(inputs, output, replay)
                return output
            self.failure = "a replayed step differs from the plain one"
        except torch.OutOfMemoryError:
            raise  # the caller frees memory and tries a smaller step
        except RuntimeError as error:
            self.failure = f"a capture failed ({str(error).strip().splitlines()[0]})"
        finally:
            self.is_capturing = False
        log.warning(f"{self.purpose} goes on without CUDA graphs, and so more slowly: {self.failure}.")
        self.clear()
        return expected

    def clear(self) -> None:
        """Drop all graphs, as is due when a tensor that they read has moved."""
        if self._pool:
            torch.cuda.synchronize(self.device)  # one may still be running
        self.captured.clear()
        self._pool = None

    def _capture(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # the allocator frees nothing during a capture
        with torch.cuda.stream(self._stream):
            # A server's other threads may use the GPU meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = step()
            except BaseException:
                with suppress(RuntimeError):  # the step's own error says more
                    graph.capture_end()
                # A failed capture leaves the generator's state marked as capturing, and a copy is not.
                generator = torch.cuda.default_generators[torch.cuda.current_device()]
                generator.graphsafe_set_state(generator.clone_state())
                raise
            graph.capture_end()
        return output, graph.replay
