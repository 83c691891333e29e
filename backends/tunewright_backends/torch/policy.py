"""The Policy protocol over either engine: requests, gradients, the optimiser and portable state."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from tunewright import TRAINABLE, Group, Row
from tunewright.adapters.adapter import Adapter
from tunewright.adapters.checks import check_fit
from tunewright.base.arrays import Floats
from tunewright.base.errors import OutOfMemory
from tunewright.compute import LossScale, RequestTable, total_loss
from tunewright.compute.policy import Adam, Event, Loss, Metrics, Request, State
from tunewright_backends.torch.distributed import TorchWorld
from tunewright_backends.torch.engine import Engine
from tunewright_backends.torch.hardware import current_device, free_memory, memory_errors
from tunewright_backends.torch.options import TorchOptions

log = logging.getLogger(__name__)


class TorchOps:
    exp = staticmethod(torch.exp)
    minimum = staticmethod(torch.minimum)
    log_sigmoid = staticmethod(torch.nn.functional.logsigmoid)
    stop_gradient = staticmethod(torch.Tensor.detach)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def clip(self, x: torch.Tensor, low: float, high: float) -> torch.Tensor:
        return x.clamp(low, high)

    def asarray(self, values: Floats) -> torch.Tensor:
        return torch.tensor(values, device=self.device)


class TorchPolicy:
    obeys_constraints = True

    def __init__(
        self, engine: Engine, options: TorchOptions, world: TorchWorld, scales_loss: bool = False
    ) -> None:
        self.engine = engine
        self.options = options
        self.world = world
        self.shares_prefix = engine.shares_prefix
        self._loss_scale = LossScale() if scales_loss else None
        self.parameters: dict[str, torch.Tensor] = {}
        self._adapters: dict[str, Adapter] = {}
        self._requests = RequestTable(self._adapters)
        self._most_replies: int | None = None  # that have fitted in memory together

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        return self.engine.shapes

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        self._put(name, adapter)

    def submit(self, request: Request) -> int:
        if not self._requests.running:  # one long request must not slow a server for good
            self._most_replies = None
        return self._requests.submit(request)

    def step(self) -> list[Event]:
        if not (running := list(self._requests.running.values())):
            return []
        running = running[: self._most_replies]
        try:
            with torch.no_grad(), self._computing("Shorten the prompts, or lower --max-tokens"):
                return self._requests.retire(self.engine.step(running))
        except OutOfMemory:
            if (count := min(len(running), self.options.max_batch)) == 1:
                raise
        # The engine has dropped its cache, and reads the replies so far anew.
        self._most_replies = count // 2
        log.warning(f"Out of memory: going on with {self._most_replies} replies at a time.")
        return []

    def cancel(self, request: int) -> None:
        self._requests.cancel(request)

    def logprobs(
        self, groups: Sequence[Group], adapter: str | None, temperature: float = 1.0
    ) -> list[Floats]:
        self._requests.check_adapter(adapter)
        rows = [row for group in groups for row in group]
        if not rows:
            return []
        with torch.no_grad(), self._computing("Lower train.token_budget"):
            values = self.engine.target_logprobs(rows, adapter, temperature).cpu()
        return [part.numpy() for part in values.split([len(row.targets) for row in rows])]

    def forward_backward(self, groups: Sequence[Group], loss: Loss) -> Metrics:
        self._requests.check_adapter(TRAINABLE)
        rows = [row for group in groups for row in group]
        self.engine.checkpointing = self._needs_checkpointing(rows)

        def objective() -> dict[str, torch.Tensor]:
            values = self.engine.target_logprobs(rows, TRAINABLE, loss.temperature)
            return total_loss(loss, TorchOps(values.device), groups, values)

        with self._computing("Lower --max-tokens, or set backend.activation_checkpointing=true"):
            if self._loss_scale:
                totals = self._scaled_backward(objective, self._loss_scale)
            else:
                (totals := objective())["loss"].backward()
        return {name: torch.as_tensor(value).item() for name, value in totals.items()}

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def optim_step(self, params: Adam) -> Metrics:
        tensors = list(self.parameters.values())
        for tensor in tensors:
            if tensor.grad is None:
                tensor.grad = torch.zeros_like(tensor)
        self.world.sum_gradients([tensor.grad for tensor in tensors if tensor.grad is not None])
        norm = float(torch.nn.utils.clip_grad_norm_(tensors, params.max_grad_norm or math.inf, foreach=None))
        if math.isfinite(norm):
            settings = {"lr": params.lr, "betas": params.betas, "eps": params.eps}
            self._optimizer.param_groups[0].update(settings, weight_decay=params.weight_decay)
            self._optimizer.step()
            with self._computing("Lower --rank"):
                self.engine.adapter_changed(TRAINABLE)
        self.zero_grad()
        return {"grad_norm": norm}

    def get_state(self) -> State:
        self._requests.check_adapter(TRAINABLE)
        moments = {key: self._optimizer.state.get(tensor) for key, tensor in self.parameters.items()}
        kept = {key: state for key, state in moments.items() if state}
        return State(
            replace(self._adapters[TRAINABLE], weights={k: _array(t) for k, t in self.parameters.items()}),
            {key: _array(state["exp_avg"]) for key, state in kept.items()},
            {key: _array(state["exp_avg_sq"]) for key, state in kept.items()},
            max((int(state["step"]) for state in kept.values()), default=0),
        )

    def set_state(self, state: State) -> None:
        self.parameters = dict(sorted(self._put(TRAINABLE, state.adapter).items()))
        self._optimizer = torch.optim.AdamW(self.parameters.values(), fused=True)
        for key, first in state.first_moments.items():
            values = {
                "step": np.float32(state.step),
                "exp_avg": first,
                "exp_avg_sq": state.second_moments[key],
            }
            self._optimizer.state[self.parameters[key]] = {
                name: torch.tensor(value, device=self.engine.device) for name, value in values.items()
            }

    def describe(self) -> str:
        return self.engine.describe()

    @contextmanager
    def _computing(self, remedy: str) -> Iterator[None]:
        try:
            with memory_errors(remedy), current_device(self.engine.device):
                yield
        except OutOfMemory:
            self.engine.release_memory()
            raise

    def _scaled_backward(
        self, objective: Callable[[], dict[str, torch.Tensor]], loss_scale: LossScale
    ) -> dict[str, torch.Tensor]:
        tensors = list(self.parameters.values())
        for scale in loss_scale.attempts():
            totals = objective()
            gradients = torch.autograd.grad(totals["loss"] * scale, tensors, materialize_grads=True)
            if torch.nn.utils.get_total_norm(gradients).isfinite():
                break
        for tensor, gradient in zip(tensors, gradients, strict=True):
            unscaled = gradient.contiguous() / scale
            tensor.grad = unscaled if tensor.grad is None else tensor.grad.add_(unscaled)
        return totals

    def _put(self, name: str, adapter: Adapter) -> dict[str, torch.Tensor]:
        check_fit(adapter, self.engine.shapes, f"'{name}'")
        self._adapters[name] = replace(adapter, weights={})
        return self.engine.put_adapter(name, adapter, trainable=name == TRAINABLE)

    def _needs_checkpointing(self, rows: Sequence[Row]) -> bool:
        if self.options.activation_checkpointing is not None:
            return self.options.activation_checkpointing
        return self.engine.activation_bytes(rows) > 0.7 * free_memory(self.engine.device)


def _array(tensor: torch.Tensor) -> Floats:
    return np.array(tensor.detach().cpu().numpy(), order="C")
