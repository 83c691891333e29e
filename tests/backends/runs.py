"""Small runs that every backend, and any number of processes, must train to the same weights."""

import json
import zlib

import numpy as np
import pytest

from tunewright import Plugin, Preference, Score, load_adapter, train_adapter
from tunewright.testing import EchoTask, echo_registry
from tunewright.testing.backends import flatten
from tunewright.train.training import Training


class Talk(EchoTask):
    """Episodes of one to three turns, and pairs for DPO."""

    async def play(self, example, chat):
        await chat.reply()
        for _ in range(int(example.id) % 3):
            chat.user("More.")
            await chat.reply()

    def preference(self, example):
        chosen, rejected = ([{"role": "assistant", "content": text}] for text in (example.target, "no way"))
        return Preference(example.messages, chosen, rejected)

    def demonstration(self, example):
        shown = super().demonstration(example)
        shown.messages[-1]["content"] *= 1 + int(example.id) % 5  # of uneven length
        return shown


async def ranking(group):
    """An episode's place in its group, in an arbitrary order. A part of a group would give other scores."""
    marks = [zlib.crc32(json.dumps(episode.messages).encode()) for episode in group]
    return [Score(sorted(marks).index(mark) ** 2) for mark in marks]


def talk_registry():
    registry = echo_registry()
    registry.add("task", Plugin("talk", lambda options, context: Talk()))
    registry.add("reward", Plugin("ranking", lambda options, context: ranking))
    return registry


METHODS = {
    "sft": {},
    "dpo": {},
    "grpo": {"group_size": 3, "rewards": ["ranking"], "beta": 0.1, "temperature": 0.8, "limit": 5},
}


def train(out, model, method, backend="torch", **values):
    """In GRPO, the second batch is short, and leaves one of two processes with nothing."""
    common = {"task": "talk", "steps": 3, "batch_size": 4, "lr": 1e-3, "rank": 4, **METHODS[method]}
    common |= {"model": model, "method": method, "backend": backend, "registry": talk_registry()}
    return train_adapter(out, **common | values).folder


def stop_after_one_step(out, model, backend):
    def adam(self, step):
        if step:
            raise KeyboardInterrupt
        return schedule(self, step)

    schedule = Training.adam
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Training, "adam", adam)
        train(out, model, "sft", backend)
    assert (out / "checkpoints" / "sft-step-000001").is_dir()


def column(folder, name):
    return [json.loads(line)[name] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_same_training(actual, expected):
    """Adam magnifies the rounding of a gradient near zero, so the weights are compared as a whole."""
    np.testing.assert_allclose(column(actual, "loss"), column(expected, "loss"), atol=1e-3)
    np.testing.assert_allclose(column(actual, "grad_norm"), column(expected, "grad_norm"), rtol=1e-2)
    # B starts at zero, so it is all the effect of training.
    ours, theirs = (
        flatten({key: values for key, values in load_adapter(run).weights.items() if "lora_B" in key})
        for run in (actual, expected)
    )
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)
