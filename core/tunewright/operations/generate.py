"""One prompt, answered by the base model and by each adapter."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import InputError
from tunewright.base.options import Options
from tunewright.chat.chat import Chat
from tunewright.chat.model import Sampling
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import Sources, name_sources
from tunewright.operations.predict import adapter_context
from tunewright.play.task import Task
from tunewright.tuned.interface import obeyed, settled
from tunewright.tuned.model import TunedModel


class GenerateOptions(Options):
    max_tokens: PositiveInt | None = None
    """The longest reply, in tokens."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature."""
    raw: bool = False
    """Send the prompt as it is, without the task's wording or the adapter's system prompt and constraint."""


def generate_replies(
    prompt: str | None = None, adapters: Sources = (), *, registry: Registry | None = None, **values: Any
) -> dict[str, Any]:
    """The messages that the models saw, and each one's reply. Without a prompt, a test example is used.

    Keywords are `max_tokens`, `temperature`, `raw` and the fields of `Settings`. What is not given comes
    from the last adapter's record, so the prompt is posed as it was in training.
    """
    named = name_sources(adapters)
    if "base" in named:
        raise InputError("The name 'base' is taken by the base model. Name the adapter apart, as NAME=PATH.")
    last = next(reversed(named.values()), None)
    context, options = adapter_context(last, values, GenerateOptions, "generate", registry)
    with context:
        models = {name: TunedModel.open(source, context) for name, source in named.items()}
        plain = TunedModel.open(None, context)
        example, task = _pose(prompt, context, options.raw)
        final = next(reversed(models.values()), plain)
        # The base model is asked as the last adapter is.
        asked = [("base", plain, final), *((name, tuned, tuned) for name, tuned in models.items())]
        replies = [
            {"name": name} | _reply(name, tuned, plain if options.raw else like, example, task, options)
            for name, tuned, like in asked
        ]
    messages = (plain if options.raw else final).messages(example)
    return {"messages": messages, "target": example.target, "replies": replies}


def _reply(
    name: str,
    tuned: TunedModel,
    like: TunedModel,
    example: Example,
    task: Task | None,
    options: GenerateOptions,
) -> dict[str, Any]:
    """The reply of `tuned`, under the system prompt and the constraint of `like`."""
    context, episode = tuned.context, Episode(example, like.messages(example))
    constraint = settled(like.constraint, task, [example]) if task else like.constraint
    limit = options.max_tokens or like.record.max_tokens or (task or Sampling).max_tokens
    sampling = Sampling(limit, options.temperature, constraint=obeyed(constraint, context))
    model = tuned.load(name)
    context.wait(Chat(episode, model, sampling, context.settings.seed, tuned.slot).reply())
    confidence, accepted = tuned.verdict(episode, sampling)
    said = {"message": episode.messages[-1], "text": episode.completion, "truncated": episode.truncated}
    return said | {"confidence": confidence, "accepted": None if options.raw else accepted}


def _pose(prompt: str | None, context: Context, raw: bool) -> tuple[Example, Task | None]:
    """The example, and the task that posed it."""
    settings = context.settings
    if prompt is not None and not prompt.strip():
        raise InputError("The prompt is empty. Give some text, or leave it out to try a test example.")
    if raw and prompt is None:
        raise InputError("--raw needs a prompt. Give some text, or - to read it from stdin.")
    if (settings.task or settings.data) and not raw:
        job = Job(context)
        example = job.examples("test", 1)[0] if prompt is None else job.task.ask(prompt)
        if not example.messages:
            raise InputError(
                f"The task '{job.name}' opens its own episodes. Try it with `tunewright rollout`."
            )
        return example, job.task
    if prompt is None:
        raise InputError("There is nothing to answer. Give a prompt, or a task to take an example from.")
    return Example("typed", [{"role": "user", "content": prompt}]), None
