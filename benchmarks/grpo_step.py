"""A whole GRPO step on one prompt: sampling, rewards, the backward pass and the update."""

import random
import zlib
from collections.abc import Sequence
from typing import Any

import psutil

from benchmarks.measure import Result, Setup, logged_steps, run_folder, step_times
from benchmarks.peer import lora, time_trainer, trl_arguments
from tunewright import Example, Plugin, Registry, Task, per_episode, train_adapter
from tunewright.chat.template import load_template
from tunewright.testing import echo_registry, make_tiny_model

WORDS = ["the", "river", "stone", "market", "small", "green", "house", "morning", "walk", "letter", "old"]


def prompts(model: str, tokens: int, count: int) -> list[list[dict[str, str]]]:
    """Distinct conversations that each render to exactly `tokens` tokens."""
    template, made = load_template(model), []
    for seed in range(count):
        words = random.Random(seed).choices(WORDS, k=tokens)
        for _ in range(8):
            messages = [{"role": "user", "content": " ".join(["Continue:", *words])}]
            extra = len(template.prompt(messages)[0]) - tokens
            if not extra:
                break
            words = words[:-extra] if extra > 0 else words + ["the"] * -extra
        else:
            raise ValueError(f"No prompt of {tokens} tokens could be made for {model}.")
        made.append(messages)
    return made


def noise(completion: str) -> float:
    """A reward that never ties, so that no step is spared its backward pass."""
    return zlib.crc32(completion.encode()) / 2**32


class Continue(Task):
    def __init__(self, conversations: Sequence[Any]) -> None:
        self.conversations = conversations

    def examples(self, split: str) -> list[Example]:
        return [Example(str(index), messages) for index, messages in enumerate(self.conversations)]

    def rewards(self) -> list[Any]:
        return [per_episode(noise)]


def ours(
    setup: Setup, prompt: int, reply: int, group: int = 8, examples: int = 1, fast: bool = True
) -> Result:
    conversations = prompts(setup.model, prompt, examples * (setup.steps + 1))
    options = setup.backend_options(fast=fast)
    return time_steps(
        conversations, reply, group, examples, model=setup.model, backend="torch", options=options
    )


def time_steps(
    conversations: Sequence[Any], reply: int, group: int, examples: int, **settings: Any
) -> Result:
    """One pass of GRPO over `conversations`, with `examples` of them to a step."""

    def task(options: Any, context: Any) -> Task:
        context.template().stop_tokens = frozenset()  # every reply runs to its full length
        return Continue(conversations)

    registry = Registry.discover()
    registry.add("task", Plugin("continue", task))
    with run_folder() as folder:
        train_adapter(
            folder,
            method="grpo",
            task="continue",
            batch_size=examples,
            group_size=group,
            max_tokens=reply,
            safeguard=False,  # there is nothing to validate in a reward of noise
            registry=registry,
            **settings,
        )
        lines = logged_steps(folder)
    assert all(line["tokens"] == examples * group * reply and not line["tied"] for line in lines)
    return step_times([line["seconds"] for line in lines])


def long_run(setup: Setup) -> Result:
    """Memory and step time over 500 steps. A leak shows best beside a tiny model's small needs."""
    resident = []

    def sample_memory(completion: str) -> float:
        resident.append(psutil.Process().memory_info().rss / 1e6)
        return noise(completion)

    registry = echo_registry()
    registry.add("reward", Plugin("noise", lambda *_: per_episode(sample_memory)))
    with run_folder() as folder:
        model = make_tiny_model(folder.with_name("model"))
        settings = {"task": "echo", "model": model, "backend": "torch", "options": setup.backend_options()}
        train_adapter(
            folder,
            method="grpo",
            steps=500,
            batch_size=2,
            rewards=["noise"],
            safeguard=False,
            registry=registry,
            **settings,
        )
        seconds = [line["seconds"] for line in logged_steps(folder)]
    memory = {f"mb_at_{step}": resident[len(resident) * step // 500 - 1] for step in (50, 150, 250, 350, 500)}
    return memory | {"first_50_s": sum(seconds[:50]), "all_500_s": sum(seconds)}


def trl(setup: Setup, prompt: int, reply: int) -> Result:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert [len(ids) for ids in completion_ids] == [reply] * 8
        return [noise(messages[-1]["content"]) for messages in completions]

    with run_folder() as folder:
        config = GRPOConfig(
            **trl_arguments(setup, str(folder)),
            max_steps=setup.steps + 1,
            num_generations=8,
            max_completion_length=reply,
            generation_kwargs={"min_new_tokens": reply},
        )
        rows = Dataset.from_dict({"prompt": prompts(setup.model, prompt, setup.steps + 1)})
        return time_trainer(GRPOTrainer(setup.model, reward, config, rows, peft_config=lora()))
