from collections import Counter

from tunewright import Example
from tunewright.train.training import epoch_order


def test_every_batch_holds_each_label_in_its_share():
    examples = [Example(str(n), target=label) for n, label in enumerate("a" * 40 + "b" * 30 + "c" * 10)]
    order = epoch_order(examples, seed=0)
    assert sorted(order, key=lambda example: int(example.id)) == examples
    for start in range(0, 80, 8):
        assert Counter(example.target for example in order[start : start + 8]) == {"a": 4, "b": 3, "c": 1}


def test_the_order_follows_the_seed_with_or_without_labels():
    for target in (lambda n: "ab"[n % 2], str, lambda n: None, lambda n: [n]):
        examples = [Example(str(n), target=target(n)) for n in range(30)]
        assert epoch_order(examples, 0) == epoch_order(examples, 0) != epoch_order(examples, 1) != examples
