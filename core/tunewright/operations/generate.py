"""One prompt, answered by the base model and by each adapter."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from tunewright.adapters.store import load_adapter
from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import InputError
from tunewright.base.options import Options
from tunewright.chat.chat import Chat, with_system_prompt
from tunewright.chat.model import Sampling
from tunewright.host.context import Context
from tunewright.host.interface import apply_interface, obeyed, settled
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import Sources, name_sources, parse_keywords
from tunewright.play.task import Task


class GenerateOptions(Options):
    max_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat = 0.0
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
    settings, options = parse_keywords(values, GenerateOptions, "generate", registry, last)
    with Context(settings, registry) as context:
        example, task = _pose(prompt, context, options.raw)
        for source in named.values():
            context.check_adapter(source)
        loaded = {name: load_adapter(source) for name, source in named.items() if context.backend().local}
        typed = settings.model_copy(update={"system_prompt": values.get("system_prompt")})
        interfaces = {
            name: apply_interface(
                None if options.raw else loaded.get(name), typed, [example], loaded.values(), f"'{name}'"
            )
            for name in named
        }
        shared = next(reversed(interfaces.values()), apply_interface(None, typed))
        model, replies = context.load_model(), []
        for name, source in named.items():
            model.add_adapter(name, source)
        for adapter in [None, *named]:
            interface = interfaces[adapter] if adapter else shared
            constraint = settled(interface.constraint, task, [example]) if task else interface.constraint
            limit = options.max_tokens or (task or Sampling).max_tokens
            sampling = Sampling(limit, options.temperature, constraint=obeyed(constraint, context))
            episode = Episode(example, with_system_prompt(example.messages, interface.system_prompt))
            context.wait(Chat(episode, model, sampling, settings.seed, adapter).reply())
            said = {"name": adapter or "base", "message": episode.messages[-1]}
            replies.append(said | {"text": episode.completion, "truncated": episode.truncated})
    messages = with_system_prompt(example.messages, shared.system_prompt)
    return {"messages": messages, "target": example.target, "replies": replies}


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
