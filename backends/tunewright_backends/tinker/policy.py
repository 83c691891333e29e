"""The Policy protocol over Tinker, so that the usual loops train and evaluate there."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import tinker

from tunewright import TRAINABLE, Group, InputError, Row
from tunewright.adapters.adapter import Adapter
from tunewright.adapters.models import find_model
from tunewright.base.arrays import Floats
from tunewright.base.errors import suggest
from tunewright.chat.model import ContextFull
from tunewright.compute.policy import Adam, Event, Loss, Metrics, Request, State
from tunewright_backends.tinker.billing import billed_tokens
from tunewright_backends.tinker.gradients import datum, differentiate, has_fixed_gradient, positions
from tunewright_backends.tinker.options import TinkerOptions
from tunewright_backends.tinker.sampling import Replies
from tunewright_backends.tinker.service import Service
from tunewright_backends.tinker.weights import download, hosted_at, hosted_path, new_name

SECONDS_A_DAY = 86400
GRAD_NORM = "unclipped_grad_l2:mean"
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class TinkerPolicy:
    """One base model on Tinker and its adapters. Tinker scores tokens at temperature 1 only."""

    shares_prefix = False
    _client: Any  # the SDK's training client, which `set_state` makes

    def __init__(self, model: str, service: Service, options: TinkerOptions, seed: int) -> None:
        self.model = model
        self.service = service
        self.options = options
        self.seed = seed
        self.context_length: int | None = service.model(model).max_context_length
        self._replies = Replies(service)
        self._paths: dict[str, str] = {}
        self._samplers: dict[str | None, Any] = {}
        self._steps = 0
        self._saved: State | None = None

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """The layers that transformers gives the model. No weights are downloaded."""
        return self._shapes

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        """Add or replace a frozen adapter, which must have been trained on Tinker."""
        self._paths[name] = hosted_path(adapter, f"'{name}'")
        self._samplers.pop(name, None)

    def submit(self, request: Request) -> int:
        """Start sampling a reply, within Tinker's context, which may be shorter than the model's."""
        if self.context_length:
            if (room := self.context_length - len(request.prompt)) <= 0:
                raise ContextFull(
                    f"the prompt has {len(request.prompt)} tokens and Tinker reads {self.context_length} "
                    "for this model; shorten it"
                )
            request = replace(request, max_tokens=min(request.max_tokens, room))
        return self._replies.submit(self._sampler(request.adapter), request)

    def step(self) -> list[Event]:
        """The tokens of the replies that have arrived."""
        return self._replies.step()

    def cancel(self, request: int) -> None:
        """Stop waiting for a reply."""
        self._replies.cancel(request)

    def logprobs(
        self, groups: Sequence[Group], adapter: str | None, temperature: float = 1.0
    ) -> list[Floats]:
        """The log-probabilities of each row's targets."""
        rows = [row for group in groups for row in group]
        if adapter == TRAINABLE:
            return self._pass("score the batch", self._client.forward, rows, _zeros(rows))
        return self._frozen_logprobs(rows, adapter)

    def forward_backward(self, groups: Sequence[Group], loss: Loss) -> Metrics:
        """Add to the gradient, in one pass where the loss allows it and otherwise in two."""
        rows = [row for group in groups for row in group]
        point = _zeros(rows) if has_fixed_gradient(loss, rows) else self.logprobs(groups, TRAINABLE)
        weights = [-gradient for gradient in differentiate(loss, groups, point)[1]]
        logprobs = self._pass("train on the batch", self._client.forward_backward, rows, weights)
        return differentiate(loss, groups, logprobs)[0]

    def zero_grad(self) -> None:
        """Tinker has no such call. It is needed only after OutOfMemory, which this policy never raises."""
        raise NotImplementedError("Tinker cannot clear a gradient")

    def optim_step(self, params: Adam) -> Metrics:
        """Apply the gradient. Every setting is sent, as Tinker's defaults are not ours."""
        adam = tinker.AdamParams(
            learning_rate=params.lr,
            beta1=params.betas[0],
            beta2=params.betas[1],
            eps=params.eps,
            weight_decay=params.weight_decay,
            grad_clip_norm=params.max_grad_norm or 0.0,
        )
        self._changed(self._steps + 1)
        metrics = self.service.ask("update the adapter", lambda: self._client.optim_step(adam)).metrics
        return {"grad_norm": metrics[GRAD_NORM]} if GRAD_NORM in (metrics or {}) else {}

    def get_state(self) -> State:
        """Have Tinker store the weights and the moments, and download the weights."""
        if self._saved is None:
            save = partial(self._client.save_state, new_name(), self.options.checkpoint_days * SECONDS_A_DAY)
            path = self.service.ask("save a checkpoint", save).path
            adapter = download(self.service, self._client, self.model, self._shapes)
            self._saved = State(hosted_at(adapter, path), step=self._steps)
        return self._saved

    def set_state(self, state: State) -> None:
        """Go on from weights that Tinker stores or, for an untrained adapter, from new ones of its rank."""
        adapter = state.adapter
        changes = any(values.any() for key, values in adapter.weights.items() if "lora_B" in key)
        if changes or not adapter.record.is_empty:
            self._client = self._load(hosted_path(adapter, "that training starts from"), state.step > 0)
        else:
            self._client = self._create(adapter.rank)
        self._changed(state.step)

    def _changed(self, steps: int) -> None:
        """Forget the copies of the trainable adapter, whose weights are now those after `steps` updates."""
        self._steps, self._saved = steps, None
        self._samplers.pop(TRAINABLE, None)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, int]]:
        # These take seconds to import, and sampling the base model has no need of them.
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        from tunewright_backends.torch.plain import linear_shapes

        try:
            config = AutoConfig.from_pretrained(find_model(self.model).folder, trust_remote_code=False)
            with torch.device("meta"):
                return linear_shapes(AutoModelForCausalLM.from_config(config))
        except ValueError as error:
            raise InputError(
                f"transformers does not know the architecture of '{self.model}', so its adapter would not "
                "load in PEFT. Upgrade transformers, or pick another --model."
            ) from error

    def _create(self, rank: int) -> Any:
        config = find_model(self.model).config
        # Plain LoRA has no place for Tinker's adapters of the experts, nor do our files for the output head.
        has_experts = any(config.get("text_config", config).get(key) for key in EXPERT_COUNTS)
        create = partial(
            self.service.client.create_lora_training_client,
            self.model,
            rank,
            self.seed % 2**31,
            train_mlp=not has_experts,
            train_unembed=False,
        )
        client = self.service.ask("create an adapter", create)
        # An adapter that cannot be brought home is refused before any tokens are spent on it.
        download(self.service, client, self.model, self._shapes)
        return client

    def _load(self, path: str, moments: bool = False) -> Any:
        client = self.service.client
        with_moments = client.create_training_client_from_state_with_optimizer
        load = with_moments if moments else client.create_training_client_from_state
        return self.service.ask(f"load {path}, which may have expired or been deleted", partial(load, path))

    def _sampler(self, adapter: str | None) -> Any:
        if adapter not in self._samplers:
            self.service.model(self.model, "sampleable")
            if adapter is None:
                make = partial(self.service.client.create_sampling_client, base_model=self.model)
            elif adapter == TRAINABLE:
                make = self._client.save_weights_and_get_sampling_client
            elif adapter in self._paths:
                make = self._load(self._paths[adapter]).save_weights_and_get_sampling_client
            else:
                raise InputError(f"No adapter is called '{adapter}'. {suggest(adapter, self._paths)}")
            self._samplers[adapter] = self.service.ask("prepare the model for sampling", make)
        return self._samplers[adapter]

    def _frozen_logprobs(self, rows: Sequence[Row], adapter: str | None) -> list[Floats]:
        sampler = self._sampler(adapter)
        # The SDK scores a text by sampling one token after it.
        self.service.meter.charge(prefill=sum(len(row.tokens) for row in rows), sample=len(rows))
        answers = [sampler.compute_logprobs(tinker.ModelInput.from_ints(list(row.tokens))) for row in rows]
        scores = self.service.call("score the batch", lambda: [answer.result() for answer in answers])
        # Counted from the end, as servers differ on whether the first token, which has no score, is listed.
        return [
            np.array([values[target - len(row.tokens)] for target in row.targets], np.float32)
            for row, values in zip(rows, scores, strict=True)
        ]

    def _pass(self, purpose: str, send: Any, rows: Sequence[Row], weights: Sequence[Floats]) -> list[Floats]:
        self.service.meter.charge(train=billed_tokens(rows))
        data = [datum(row, values) for row, values in zip(rows, weights, strict=True)]
        outputs = self.service.ask(purpose, lambda: send(data, "cross_entropy")).loss_fn_outputs
        return [
            np.asarray(output["logprobs"].to_numpy(), np.float32)[positions(row)]
            for row, output in zip(rows, outputs, strict=True)
        ]


def _zeros(rows: Sequence[Row]) -> list[Floats]:
    return [np.zeros(len(row.targets), np.float32) for row in rows]
