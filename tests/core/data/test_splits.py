import random
from collections import Counter

from tunewright import Example, Settings, file_splits


def split_examples(examples, seed, label=None):
    return file_splits(Settings(data=__file__, split_seed=seed), lambda _: examples, label)


def example(number, text, label="x"):
    return Example(str(number), [{"role": "user", "content": text}], label)


def ids(splits):
    return {side: {e.id for e in examples} for side, examples in splits.items()}


def test_the_split_is_seeded_stratified_and_blind_to_order():
    sizes = {"common": 700, "usual": 200, "rare": 100, "single": 1}
    examples = [example(f"{label}{n}", f"{label} {n}", label) for label in sizes for n in range(sizes[label])]

    def split(rows, seed):
        return split_examples(rows, seed, lambda e: e.target)

    splits = split(examples, 0)
    assert Counter(e.target for e in splits["test"]) == {"common": 70, "usual": 20, "rare": 10}
    assert sum(map(len, splits.values())) == len(set().union(*ids(splits).values())) == 1001
    assert ids(split(random.Random(1).sample(examples, 1001), 0)) == ids(splits) != ids(split(examples, 1))


def test_duplicates_stay_on_one_side():
    examples = [example(n, f"Row {n % 100}" if n < 150 else f" row  {n % 100}") for n in range(300)]
    prompts = [{int(id) % 100 for id in side} for side in ids(split_examples(examples, 0)).values()]
    assert sum(map(len, prompts)) == 100 and all(prompts)


def test_prompts_of_the_test_file_are_kept_out_of_training(tmp_path, caplog):
    rows = {"a.csv": range(40), "b.csv": range(35, 45)}
    for name in rows:
        (tmp_path / name).touch()
    settings = Settings(data="a.csv", test_data="b.csv", folder=tmp_path)
    splits = ids(file_splits(settings, lambda source: [example(n, str(n)) for n in rows[source[-5:]]]))
    assert splits["train"] | splits["validation"] == set(map(str, range(35))) and len(splits["test"]) == 10
    assert "5 rows of" in caplog.text
