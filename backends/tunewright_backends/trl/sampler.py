"""The model that TRL is training, lent to a task for its episodes.

With a sharded model or vLLM, each call involves all processes. Their episodes differ in length, so a process
that has finished keeps making empty calls until all have.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, cast

import torch
from trl.models import unwrap_model_for_generation

from tunewright import Policy
from tunewright.base.episodes import Finish
from tunewright.chat.local import LocalModel
from tunewright.compute.policy import Event, Request
from tunewright.compute.world import World
from tunewright.train.training import Training
from tunewright_backends.torch.distributed import TorchWorld
from tunewright_backends.torch.plain import PlainEngine
from tunewright_backends.torch.policy import TorchPolicy
from tunewright_backends.trl.options import TrlOptions


class Sampler(Protocol):
    """The sampling half of a Policy. Each `step` makes one call to the model."""

    def submit(self, request: Request) -> int: ...
    def step(self) -> list[Event]: ...
    def cancel(self, request: int) -> None: ...


class VllmSampler:
    """A step samples whole replies, with the temperature and the seed of TRL's config."""

    def __init__(self, generation: Any) -> None:
        self.generation = generation
        self._waiting: dict[int, Request] = {}
        self._ids = itertools.count()

    def submit(self, request: Request) -> int:
        self._waiting[number := next(self._ids)] = request
        return number

    def cancel(self, request: int) -> None:
        self._waiting.pop(request, None)

    def step(self) -> list[Event]:
        waiting, self._waiting = self._waiting, {}
        prompts = [list(request.prompt) for request in waiting.values()]
        _, replies, logprobs, *_ = self.generation.generate(prompts=prompts, images=None, num_generations=1)
        events = []
        for (number, request), reply, values in zip(waiting.items(), replies, logprobs, strict=True):
            for count, (token, [logprob, *_]) in enumerate(zip(reply, values, strict=True), 1):
                last = count == min(len(reply), request.max_tokens)
                finish: Finish | None = "stop" if token in request.stop_tokens else "length" if last else None
                events.append(Event(number, token, logprob, finish))
                if finish:
                    break
        return events


class Lockstep:
    def __init__(self, sampler: Sampler, world: World) -> None:
        self.sampler = sampler
        self.world = world
        self.submit, self.cancel = sampler.submit, sampler.cancel

    def step(self) -> list[Event]:
        self.world.gather(True)
        return self.sampler.step()

    def finish(self) -> None:
        while any(self.world.gather(False)):
            self.sampler.submit(Request([0], 1))
            self.sampler.step()


@contextmanager
def lend_model(trainer: Any, training: Training, options: TrlOptions) -> Iterator[LocalModel]:
    """A model whose base, as requests see it, is the network with the adapter in training."""
    context = training.job.context
    with _sampler(trainer, cast(TorchWorld, context.backend().world()), options) as sampler:
        lockstep = Lockstep(sampler, training.world)
        yield LocalModel(context.model_name(), cast(Policy, lockstep), context.template())
        lockstep.finish()


@contextmanager
def _sampler(trainer: Any, world: TorchWorld, options: TrlOptions) -> Iterator[Sampler]:
    if trainer.args.use_vllm:
        yield VllmSampler(trainer.vllm_generation)
        return
    lent = unwrap_model_for_generation(
        trainer.model_wrapped,
        trainer.accelerator,
        gather_deepspeed3_params=trainer.args.ds3_gather_for_generation,
        gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
    )
    with lent as network, torch.no_grad():
        network.eval()
        yield TorchPolicy(PlainEngine(network, options), options, world)
        network.train()
