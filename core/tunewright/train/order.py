"""The order in which an epoch takes its examples."""

import random
from collections import defaultdict
from collections.abc import Sequence

from tunewright.base.episodes import Example


def epoch_order(examples: Sequence[Example], seed: int) -> list[Example]:
    """Shuffle the examples, with each label spread evenly. If all targets differ, it is a plain shuffle.

    A batch with too many of one label pulls the model towards that label whatever the prompt, and that noise
    drowns the gradient that tells the labels apart.
    """
    draw, by_label = random.Random(seed), defaultdict(list)
    for example in draw.sample(examples, len(examples)):
        by_label[example.target if isinstance(example.target, str) else None].append(example)
    placed = []
    for alike in by_label.values():
        offset = draw.random()
        placed += [((index + offset) / len(alike), example) for index, example in enumerate(alike)]
    return [example for _, example in sorted(placed, key=lambda pair: pair[0])]
