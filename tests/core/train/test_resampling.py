"""GRPO samples again where a group is solved, or has settled on a poorer reply."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from tunewright import Episode, Example, Plugin, RunError, Score, load, per_episode, train_adapter
from tunewright.base.episodes import Turn
from tunewright.testing import EchoTask
from tunewright.train.resampling import settled_episode, with_better

# So cold that the start, which echoes `a` and `b`, never samples another reply.
COLD = {"method": "grpo", "task": "graded", "temperature": 0.05, "batch_size": 4, "safeguard": False}
PAID = set("b0123456789")


@pytest.fixture
def graded(registry):
    """The replies that the task `graded`, which pays for `b` or a digit, was given for each example."""
    replies = []

    def not_a(episode):
        replies.append((episode.example, episode.completion))
        return float(episode.completion in PAID)

    class Graded(EchoTask):
        def rewards(self):
            return [per_episode(not_a)]

    registry.add("task", Plugin("graded", lambda options, context: Graded()))
    return replies


def steps(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_reply_that_is_never_sampled_is_found_and_learned(echo_run, registry, graded, tmp_path):
    settings = COLD | {"start": echo_run, "steps": 20, "lr": 1e-2, "registry": registry, "safeguard": True}
    with pytest.raises(RunError, match="No learning signal"):
        train_adapter(tmp_path / "plain", resample=False, **settings)
    train_adapter(tmp_path / "run", **settings)
    first, *_ = steps(tmp_path / "run")
    assert (first["reward"], first["episodes"]) == (0.5, 32) and first[
        "tied"
    ] < 1  # of the replies as sampled
    with load(tmp_path / "run", registry=registry) as adapter:
        assert {each.text for each in adapter.predict(["301 a", "302 a", "303 b"])} <= PAID


def test_a_solved_group_makes_way_and_detours_are_about_as_many_as_the_episodes(
    echo_run, registry, graded, tmp_path
):
    train_adapter(tmp_path / "run", start=echo_run, steps=1, registry=registry, **COLD)
    counts = Counter((example.id, example.target) for example, _ in graded)
    assert len(counts) == 4 + 2  # the batch's two `b` examples were replaced
    assert [target for (_, target), count in counts.items() if count > 9] == ["a", "a"]


def graded_by(registry, reward):
    class Graded(EchoTask):
        def rewards(self):
            return [reward]

    registry.add("task", Plugin("graded", lambda options, context: Graded()))


def test_a_start_that_never_earns_anything_gets_detours(echo_run, registry, tmp_path):
    graded_by(registry, per_episode(lambda completion: float(completion.isdigit())))
    train_adapter(tmp_path / "run", start=echo_run, steps=3, registry=registry, **COLD)
    first, *_ = lines = steps(tmp_path / "run")
    assert (first["reward"], max(line["best_reward"] for line in lines)) == (0, 1) and first["resampled"] > 32


def test_a_reward_that_ranks_a_group_does_not_promote_its_least_bad_detour(echo_run, registry, tmp_path):
    async def against_the_mean(episodes):
        worth = [2 if e.completion == e.example.target else e.completion.isdigit() for e in episodes]
        return [Score(each - sum(worth) / len(worth)) for each in worth]

    graded_by(registry, against_the_mean)
    train_adapter(tmp_path / "run", start=echo_run, steps=3, registry=registry, **COLD)
    assert all(line["tied"] == 1 and line["resampled"] for line in steps(tmp_path / "run"))


def test_a_detour_that_breaks_the_reward_never_joins():
    detours = group(-34, -34)
    detours[0].error = "ValueError"
    assert with_better(group(-35, -35, -35, -35), detours)[:2] == [detours[1], group(-35, -35)[1]]


def group(*rewards, **turn):
    turns = [Turn([1], [2, 3], [0.0, 0.0], "", **turn)]
    return [Episode(Example("1"), [], at, turns, score=Score(reward)) for at, reward in enumerate(rewards)]


@pytest.mark.parametrize(
    ("episodes", "sample"),
    [
        (group(0, 0.5, 0.5, 0.2), 1),
        (group(0, 0, 0, 0), 0),
        (group(0, 0, 0, 0.5), None),  # it is still finding its way
        (group(1, 1, 0, 0), None),
        (group(0.51, 0.52, 0.5, 0.49), None),
        (group(0, 0, masks=[b"\3", b"\3"]), None),
        ([replace(episode, truncated=True) for episode in group(0, 0)], None),
        ([replace(episode, score=None) for episode in group(0, 0)], None),
    ],
)
def test_which_groups_have_settled(episodes, sample):
    assert getattr(settled_episode(episodes, best=1), "sample", None) == sample


def test_only_better_detours_join_and_half_of_the_group_stays():
    def joined(*detours):
        return [episode.value for episode in with_better(group(0.5, 0.5, 0.2, 0.5), group(*detours))]

    assert joined(0, 0.5, 0.5 + 1e-12) == [0.5, 0.5, 0.2, 0.5]
    assert joined(0.7, 0, 1, 0.9) == [1, 0.9, 0.2, 0.5]
