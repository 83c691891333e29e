"""The adapter in training, whose weights, gradient and Adam moments live on Tinker."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tinker

from tunewright import Group, Row
from tunewright.base.arrays import Floats
from tunewright.compute.policy import Adam, Loss, Metrics, State
from tunewright_backends.tinker.gradients import (
    billed_tokens,
    datum,
    differentiate,
    has_fixed_slope,
    positions,
)
from tunewright_backends.tinker.meter import Meter
from tunewright_backends.tinker.service import Service
from tunewright_backends.tinker.weights import download, hosted_at, new_name

GRAD_NORM = "unclipped_grad_l2:mean"


class Trainer:
    """One of the SDK's training clients, which has made `steps` updates."""

    def __init__(self, service: Service, meter: Meter, client: Any, steps: int) -> None:
        self.service = service
        self.meter = meter
        self.client = client
        self.steps = steps
        self._sampler: Any = None
        self._saved: State | None = None

    def sampler(self) -> Any:
        """A sampling client with the weights as they are now."""
        if self._sampler is None:
            self._sampler = self.service.ask(
                "prepare the adapter for sampling", self.client.save_weights_and_get_sampling_client
            )
        return self._sampler

    def logprobs(self, rows: Sequence[Row]) -> list[Floats]:
        """The log-probabilities of each row's targets."""
        return self._pass("score the batch", self.client.forward, rows, _zeros(rows))

    def forward_backward(self, groups: Sequence[Group], loss: Loss) -> Metrics:
        """Add to the gradient, in one pass where the loss allows it and otherwise in two."""
        rows = [row for group in groups for row in group]
        point = _zeros(rows) if has_fixed_slope(loss, rows) else self.logprobs(rows)
        weights = [-slope for slope in differentiate(loss, groups, point)[1]]
        logprobs = self._pass("train on the batch", self.client.forward_backward, rows, weights)
        return differentiate(loss, groups, logprobs)[0]

    def optim_step(self, adam: Adam) -> Metrics:
        """Apply the gradient. Every setting is sent, as Tinker's defaults are not ours."""
        params = tinker.AdamParams(
            learning_rate=adam.lr,
            beta1=adam.betas[0],
            beta2=adam.betas[1],
            eps=adam.eps,
            weight_decay=adam.weight_decay,
            grad_clip_norm=adam.max_grad_norm or 0.0,
        )
        self._sampler = self._saved = None
        metrics = self.service.ask("update the adapter", lambda: self.client.optim_step(params)).metrics
        self.steps += 1
        return {"grad_norm": metrics[GRAD_NORM]} if GRAD_NORM in (metrics or {}) else {}

    def save(self, model: str, shapes: Mapping[str, tuple[int, int]], seconds: int) -> State:
        """Have Tinker store weights and moments for that long, and download the weights."""
        if self._saved is None:
            stored = self.service.ask(
                "save a checkpoint", lambda: self.client.save_state(new_name(), seconds)
            )
            adapter = download(self.service, self.client, model, shapes)
            self._saved = State(hosted_at(adapter, stored.path), step=self.steps)
        return self._saved

    def _pass(self, purpose: str, send: Any, rows: Sequence[Row], weights: Sequence[Floats]) -> list[Floats]:
        self.meter.charge(train=billed_tokens(rows))
        data = [datum(row, values) for row, values in zip(rows, weights, strict=True)]
        outputs = self.service.ask(purpose, lambda: send(data, "cross_entropy")).loss_fn_outputs
        return [
            np.asarray(output["logprobs"].to_numpy(), np.float32)[positions(row)]
            for row, output in zip(rows, outputs, strict=True)
        ]


def _zeros(rows: Sequence[Row]) -> list[Floats]:
    return [np.zeros(len(row.targets), np.float32) for row in rows]
