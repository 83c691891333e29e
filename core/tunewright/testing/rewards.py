"""What every reward must do."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from tunewright.base.episodes import Episode, Example, Score
from tunewright.host.context import Context
from tunewright.host.registry import Registry
from tunewright.operations.keywords import open_context
from tunewright.play.rewards import PairwiseReward, Reward

# An untrained model writes all of these. Each is a poor reply, and none is an outage.
POOR_REPLIES = ("", " \n", "nan", "-1e999", '{"a": [', "</response> %s {0} \\", "\ufffd\x00🙂", "la " * 2000)


def check_reward(
    reward: Reward | str,
    example: Example,
    *,
    good: str,
    bad: str,
    registry: Registry | None = None,
    **settings: Any,
) -> None:
    """Raise AssertionError unless the reward, an object or a name, is sound and prefers `good` to `bad`.

    Keywords are the fields of `Settings`, such as `options` or `judge`.
    """
    with open_context(settings, "The settings", registry) as context:
        made = context.reward(reward).reward if isinstance(reward, str) else reward
        better, worse = _values(made, example, [good, bad], context)
        assert better > worse, f"The good reply scored {better}, and the bad one {worse}."
        assert all(map(math.isclose, _values(made, example, [bad, good], context), [worse, better])), (
            "The scores changed with the order of the group. Return them in the episodes' order."
        )
        for reply in POOR_REPLIES:
            best, poor = _values(made, example, [good, reply], context)
            assert poor < best, f"The reply {reply[:40]!r} scored as well as the good one."
        if not isinstance(made, PairwiseReward):
            first, second = _values(made, example, [good, good], context)
            assert math.isclose(first, second), "Two equal episodes got different scores."
            # Evaluation grades each episode alone, so its score must mean something alone.
            [alone], [alone_bad] = (_values(made, example, [reply], context) for reply in (good, bad))
            assert alone > alone_bad, "Graded alone, the good reply is no better. Add a `compare` method."


def _values(reward: Reward, example: Example, replies: Sequence[str], context: Context) -> list[float]:
    group = [
        Episode(example, [*example.messages, {"role": "assistant", "content": reply}], sample)
        for sample, reply in enumerate(replies)
    ]
    given = copy.deepcopy(group)
    scores = context.wait(reward(given))
    assert given == group, "The reward changed the episodes, which other rewards read too."
    assert len(scores) == len(group), f"The reward gave {len(scores)} scores for {len(group)} episodes."
    values = []
    for reply, score in zip(replies, scores, strict=True):
        assert isinstance(score, Score), f"The reward gave {score!r}, which is not a Score."
        assert score.value is not None, (
            f"The reply {reply[:40]!r} was left ungraded ({score.error}). Give a poor reply a low score."
        )
        values.append(score.value)
    return values
