"""GRPO's options for choosing among actions: a floor under each option, and credit for each turn."""

import json

import numpy as np
import pytest

from tunewright import (
    TRAINABLE,
    Choices,
    Context,
    Episode,
    Example,
    InputError,
    Plugin,
    Row,
    Score,
    Settings,
    Task,
    load,
    per_episode,
    train_adapter,
)
from tunewright.adapters.adapter import new_adapter
from tunewright.base.episodes import Turn
from tunewright.compute.masks import FORCED, mask_of
from tunewright.compute.policy import Adam, State
from tunewright.train.grpo import (
    exploration_weight,
    weighted_groups,
    with_constraint_rows,
    with_options,
    without_favour,
)
from tunewright.train.losses import PolicyGradient
from tunewright.train.microbatch import micro_batches
from tunewright.train.options import GrpoOptions


class Doors(Task):
    """Two turns, of which the first wants "a" and the second "b". The episode's reward tells nothing."""

    max_tokens = 2

    def examples(self, split):
        return [Example(str(n), [{"role": "user", "content": "1"}]) for n in range(2)]

    def constraint(self, example):
        return Choices(["a", "b", "c"])

    async def play(self, example, chat):
        for right in "ab":
            chat.reward_turn(await chat.reply() == right, state=right)
            chat.user("2")

    def rewards(self):
        def replies(episode):
            said = [message["content"] for message in episode.messages if message["role"] == "assistant"]
            return Score(0.0, {"both": said == ["a", "b"]})

        return [per_episode(replies)]


def episode(value, *turns):
    return Episode(Example("1"), [], turns=list(turns), score=Score(value))


def turn(token, reward, state=None, prompt=(1, 2)):
    return Turn(list(prompt), [token], [0.0], "", reward=reward, state=state)


def test_a_turn_is_compared_with_the_turns_in_its_state_in_every_group():
    played = [
        [episode(1, turn(3, 1, "x"), turn(4, 5, "y")), episode(0, turn(5, 0, "x"))],
        [episode(0, turn(6, -1, "x"), turn(7, 2)), episode(0, turn(8, 0), turn(9, 7, prompt=[1]))],
    ]

    def advantages(share):
        groups = weighted_groups(played, GrpoOptions(turn_credit=share, scale_rewards=False), 8)
        return {row.tokens[-1]: row.advantage for group in groups for row in group}

    assert advantages(1) == {3: 1, 6: -1, 7: 1, 8: -1}
    assert advantages(0.5) == {3: 0.75, 4: 0.25, 5: -0.25, 6: -0.5, 7: 0.5, 8: -0.5}


def test_a_reward_temperature_weighs_a_rare_success_as_much_as_a_common_one():
    def advantages(*rewards):
        played = [[episode(reward, Turn([1], [n], [0.0], "")) for n, reward in enumerate(rewards)]]
        [rows] = weighted_groups(played, GrpoOptions(reward_temperature=0.01), 8)
        return [row.advantage for row in rows]

    assert advantages(100, 99, 99, 98) == pytest.approx([3, -1, -1, -1])
    assert advantages(1, 1, 0, 0) == pytest.approx([1, 1, -1, -1])


def test_turn_credit_learns_what_the_episodes_reward_does_not_tell(tiny_model, registry, tmp_path):
    registry.add("task", Plugin("doors", lambda options, context: Doors()))
    settings = {"task": "doors", "model": tiny_model, "method": "grpo", "registry": registry}
    run = train_adapter(
        tmp_path, steps=30, lr=5e-3, patience=5, turn_credit=1, exploration=0.05, overwrite=True, **settings
    )
    lines = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert lines[0]["both"] < 0.4 and lines[-1]["both"] > 0.7
    assert run.record["stages"][0]["status"] == "done"


@pytest.mark.parametrize("backend", ["torch", "mlx"])
def test_the_floor_revives_an_option_that_is_never_sampled(tiny_model, backend):
    pytest.importorskip({"mlx": "mlx_lm"}.get(backend, backend))
    policy = Context(Settings(backend=backend)).backend().load(tiny_model)
    policy.set_state(State(new_adapter(policy.linear_shapes(), 4, 8, seed=0)))
    rows = [Row([9, 8, token], [2], masks=[mask_of([10, 11, 12])]) for token in (10, 11, 12)]

    def train(groups):
        for _ in range(25):
            policy.forward_backward(groups, PolicyGradient())
            policy.optim_step(Adam(1e-2, betas=(0.5, 0.9)))
        return np.exp(policy.logprobs([rows], TRAINABLE)).ravel()

    assert train([[Row([9, 8, 10], [2], advantage=1, masks=rows[0].masks)]])[0] > 0.6
    assert train(with_options([rows[:1]], 0.2)) == pytest.approx([1 / 3] * 3, abs=0.1)


def test_learning_a_constraint_has_the_same_gradient_whichever_allowed_token_was_sampled(tiny_model):
    policy = Context(Settings(backend="torch")).backend().load(tiny_model)
    policy.set_state(State(new_adapter(policy.linear_shapes(), 4, 8, seed=0)))

    def gradient(token):
        played = [[episode(1, Turn([9], [8, token], [0.0, 0.0], "", [FORCED, mask_of([10, 11])]))]]
        policy.zero_grad()
        policy.forward_backward(with_constraint_rows([[]], played, in_tied=True), PolicyGradient())
        return np.concatenate([tensor.grad.flatten() for tensor in policy.parameters.values()])

    first = gradient(10)
    assert abs(first).max() > 1e-3 and gradient(11) == pytest.approx(first, abs=1e-5)


def test_learning_a_constraint_raises_all_its_options_alike():
    shares, mask = np.array([0.07, 0.03, 0.9]), mask_of([0, 1])

    def distribution(row):
        return np.array([0.7, 0.3, 0]) if row.masks else shares

    def logprobs(groups):
        return [np.log([distribution(row)[row.tokens[-1]]]) for group in groups for row in group]

    played = [[episode(1, Turn([9], [token], [0.0], "", [mask])) for token in (0, 0, 1)]]
    [rows] = without_favour(with_constraint_rows([[]], played, in_tied=True), logprobs)
    ascent = sum(r.weight * r.advantage * (np.eye(3)[r.tokens[-1]] - distribution(r)) for r in rows)
    assert ascent == pytest.approx([0.45, 0.45, -0.9])


@pytest.mark.parametrize("learns", [True, False])
def test_an_adapter_from_reward_alone_works_without_its_constraint(tiny_model, registry, tmp_path, learns):
    class Words(Doors):
        max_tokens, play = 8, Task.play

        def constraint(self, example):
            return Choices(["yes", "no"])

        def rewards(self):
            return [per_episode(lambda completion: completion == "yes")]

    registry.add("task", Plugin("words", lambda options, context: Words()))
    settings = {"task": "words", "model": tiny_model, "method": "grpo", "registry": registry}
    options = {} if learns else {"learn_constraint": False}
    run = train_adapter(tmp_path / "run", steps=30, lr=1e-2, safeguard=False, **settings, **options)
    with load(run, constraint="none", registry=registry) as model:
        assert (model.predict(["1"])[0].value == "yes") is learns


def test_options_cost_a_token_each_and_the_pull_fades():
    row = Row([*range(100), 1, *range(100), 2], [100, 201], masks=[mask_of([1, 2, 3])] * 2)
    [group] = with_options([[row, row]], 0.3)
    assert sum(row.weight * row.advantage for row in group) == pytest.approx(4 * 0.3)
    assert len(list(micro_batches([group], 210, shares_prefix=True))) == 1
    assert [exploration_weight(0.2, step, 100) for step in (0, 50, 75)] == [0.2, 0.2, 0.1]


@pytest.mark.parametrize(
    ("option", "remedy"), [("exploration", "--constraint choices"), ("turn_credit", "chat.reward_turn")]
)
def test_an_option_that_could_do_nothing_is_refused(tiny_model, registry, tmp_path, option, remedy):
    settings = {"task": "echo", "model": tiny_model, "registry": registry, option: 0.5}
    with pytest.raises(InputError, match=remedy):
        train_adapter(tmp_path / "run", method="grpo", steps=1, **settings)
