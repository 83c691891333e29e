import random

from tunewright import Example, Plugin, Score, Task, hookimpl, per_episode

PAIRS = random.Random(0).sample([(a, b) for a in range(100) for b in range(100)], 1150)
SPLITS = {"train": PAIRS[:1000], "validation": PAIRS[1000:1050], "test": PAIRS[1050:]}


class Sums(Task):
    metric = "accuracy"
    max_tokens = 8

    def examples(self, split):
        return [
            Example(f"{a}+{b}", [{"role": "user", "content": f"{a} + {b} = ?"}], target=str(a + b))
            for a, b in SPLITS[split]
        ]

    def rewards(self):
        return ["sums"]


def right_sum(completion, target):
    said = completion.strip()
    return Score((said == target) + 0.1 * said.isdigit(), {"accuracy": said == target})


@hookimpl
def register_tasks():
    return [Plugin("sums", lambda options, context: Sums(), summary="Add two numbers.")]


@hookimpl
def register_rewards():
    return [Plugin("sums", lambda options, context: per_episode(right_sum), summary="The right sum.")]
