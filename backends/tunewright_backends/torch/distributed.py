"""The processes that share a run, through torch.distributed."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tunewright.compute.world import RENDEZVOUS, WorkerLost, World, launched_as

T = TypeVar("T")


class TorchWorld(World):
    """A group of processes connected by torch.distributed. It connects on first use and stays connected."""

    def __init__(self, device: torch.device, timeout_minutes: float) -> None:
        self.device = device
        self.timeout = timedelta(minutes=timeout_minutes)
        self.rank, self.size = launched_as()
        self._objects: Any = None  # a gloo group: unlike NCCL, it notices at once that a peer is gone

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values = [value] * self.size
        with self._connected():
            dist.all_gather_object(values, value, self._objects)
        return values

    def broadcast(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            with self._connected():
                dist.broadcast_object_list(values, 0, self._objects)
        return values[0]

    def sum_gradients(self, gradients: Sequence[torch.Tensor]) -> None:
        """Replace each gradient with its sum over the processes."""
        if self.size == 1:
            return
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        flat = flat if flat.is_cuda else flat.cpu()
        with self._connected():
            dist.all_reduce(flat)
        for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(total.view_as(gradient))

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            if not dist.is_initialized():
                self._join()
            if self._objects is None:
                self._objects = dist.new_group(backend="gloo", timeout=self.timeout)
            yield
        except RuntimeError as error:
            raise WorkerLost(
                "Another process of this run died or stopped answering. Run the same command with --resume "
                "to go on from the last checkpoint."
            ) from error

    def _join(self) -> None:
        on_cuda = self.device.type == "cuda"
        if on_cuda:
            torch.cuda.set_device(self.device)
        address = os.environ.get(RENDEZVOUS, "env://")
        dist.init_process_group("nccl" if on_cuda else "gloo", address, self.timeout, self.size, self.rank)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
