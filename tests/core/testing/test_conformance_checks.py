"""The checks pass the built-in plugins, and catch each fault that they are there for."""

import random
import sys
from dataclasses import replace

import pytest

from tests.judge_server import Answer, judge_server
from tests.programs import SANDBOX
from tunewright import Example, Plugin, Reply, Score, Ungraded, per_episode
from tunewright.providers.provider import Choice
from tunewright.testing import EchoTask, check_judge, check_reward, check_sandbox, check_task

EXAMPLE = Example("1", [{"role": "user", "content": "2 + 3?"}], "5")


@pytest.mark.parametrize(
    ("name", "options"),
    [("echo", {}), ("should-respond", {"train_rows": 50}), ("sales", {"train_prospects": 50})],
)
def test_built_in_tasks_conform(registry, name, options):
    check_task(name, registry=registry, options=options)


class Unseeded(EchoTask):
    def examples(self, split):
        return random.sample(super().examples(split), 10)


class Leaky(EchoTask):
    def examples(self, split):
        return super().examples("train")


class Repeating(EchoTask):
    def examples(self, split):
        return super().examples(split) * 2


class Endless(EchoTask):
    async def play(self, example, chat):
        while await chat.reply() != example.target:
            chat.user("Again.")


class Stateful(EchoTask):
    async def play(self, example, chat):
        self.current = example.id
        await chat.reply()
        chat.info["id"] = self.current


class Swallowing(EchoTask):
    async def play(self, example, chat):
        try:
            await chat.reply()
        except Ungraded:
            chat.user("No answer.")


class Unsaveable(EchoTask):
    async def play(self, example, chat):
        chat.info["said"] = {await chat.reply()}


class Brittle(EchoTask):
    def rewards(self):
        return [per_episode(lambda completion: Score(1, {"accuracy": completion[0] == "a"}))]


class Unmeasured(EchoTask):
    metric = "acuracy"


class Misleading(EchoTask):
    def demonstration(self, example):
        return super().demonstration(replace(example, target="!"))


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (Unseeded, "differ between calls"),
        (Leaky, "splits share 64 problems"),
        (Repeating, "repeats the id"),
        (Endless, "never ends"),
        (Stateful, "not on the task"),
        (Swallowing, "outage of the model was scored"),
        (Unsaveable, "must be JSON"),
        (Brittle, "left ungraded"),
        (Unmeasured, "headline metric 'acuracy'"),
        (Misleading, "earn no more"),
    ],
)
def test_a_faulty_task_is_caught(registry, task, words):
    registry.add("task", Plugin("faulty", lambda options, context: task()))
    with pytest.raises(AssertionError, match=words):
        check_task("faulty", registry=registry)


@pytest.mark.parametrize("name", ["exact", "f1", "final-number"])
def test_built_in_rewards_conform(name):
    check_reward(name, EXAMPLE, good="5", bad="6")


async def too_few(group):
    return [Score(1)]


async def sorted_scores(group):
    return [Score(value) for value in sorted((e.completion == "5" for e in group), reverse=True)]


async def meddling(group):
    return [Score(episode.messages.pop()["content"] == "5") for episode in group]


async def relative(group):
    right = [episode.completion == "5" for episode in group]
    return [Score(value - sum(right) / len(right)) for value in right]


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        (too_few, "1 scores for 2"),
        (sorted_scores, "order of the group"),
        (meddling, "changed the episodes"),
        (relative, "Graded alone"),
        (per_episode(lambda: 1), "the bad one 1"),
        (per_episode(lambda completion, target: completion in target), "'' scored as well"),
        (per_episode(lambda completion: int(completion) == 5), "left ungraded"),
    ],
)
def test_a_faulty_reward_is_caught(reward, words):
    with pytest.raises(AssertionError, match=words):
        check_reward(reward, EXAMPLE, good="5", bad="6")


def test_built_in_judges_conform(tiny_model):
    check_judge(f"local:{tiny_model}", options={"judge.max_tokens": 2})
    with judge_server() as server:
        server.answers("yes")
        overload = Answer(status=503)
        check_judge(
            "openai-compatible:m", judge_url=server.url, start_outage=lambda: server.answers(overload)
        )


class Fixed:
    def __init__(self, reply):
        self.reply = reply

    async def complete(self, messages):
        return self.reply


class Unnormalised(Fixed):
    async def choose(self, messages, options):
        return Choice([0.5] * len(options))


@pytest.mark.parametrize(
    ("judge", "words"),
    [
        (Fixed("yes"), "not a Reply"),
        (Fixed(Reply("yes", "end_turn")), "end_turn"),
        (Unnormalised(Reply("yes")), "add up to 1"),
        (Fixed(Reply("0.75")), "Raise JudgeUnavailable"),
    ],
)
def test_a_faulty_judge_is_caught(registry, judge, words):
    registry.add("judge", Plugin("faulty", lambda options, context: judge))
    with pytest.raises(AssertionError, match=words):
        check_judge("faulty:m", registry=registry, start_outage=lambda: None)


@pytest.mark.needs(SANDBOX)
def test_the_built_in_sandbox_conforms_and_the_unsafe_one_does_not_isolate():
    check_sandbox("sandbox-exec" if sys.platform == "darwin" else "bubblewrap")
    with pytest.raises(AssertionError, match="read a file outside"):
        check_sandbox("unsafe")


class Forgiving:
    def __init__(self, options, context):
        self.real = context.sandbox("unsafe")

    async def run(self, program, limits):
        return replace(await self.real.run(program, limits), exit_code=0)


def test_a_sandbox_that_hides_failures_is_caught(registry):
    registry.add("sandbox", Plugin("faulty", Forgiving))
    with pytest.raises(AssertionError, match="exit code 3 was lost"):
        check_sandbox("faulty", registry=registry)
