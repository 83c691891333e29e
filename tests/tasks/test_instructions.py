import pytest

from tunewright import Context, Episode, Example, Job, Settings, run_recipe
from tunewright_tasks.instructions.task import SHOTS, obedience, prompt


def score(reply, **checks):
    example = Example("one", [prompt(checks)], row=checks)
    return obedience(Episode(example, [*example.messages, {"role": "assistant", "content": reply}]))


@pytest.mark.parametrize(("checks", "reply"), SHOTS)
def test_the_example_replies_obey_their_own_instructions(checks, reply):
    assert score(reply, **checks).value == 1


@pytest.mark.parametrize("reply", ["A storm rolled in.", '"The storm was loud."', "We watched a big storm!"])
def test_ordinary_sentences_count(reply):
    assert score(reply, use="storm").value == 1


@pytest.mark.parametrize(
    "reply",
    [
        "storm.",
        " the storm was loud.",
        "The storm storm was here.",
        "Storm cloud rain wind thunder.",
        "The of storm was a.",
        "A storm rolled and.",
        "We watched storm today.",
        "Use the word storm.",
        'Write one sentence. Use the word "storm".',
        "The storm was loud. The storm was big.",
    ],
)
def test_word_salad_and_copied_prompts_earn_nothing(reply):
    assert score(reply, use="storm").value == 0


@pytest.mark.parametrize(
    "check",
    [
        {"avoid": "was"},
        {"first": "Today"},
        {"length": ("at most", 4)},
        {"length": ("at least", 6)},
        {"case": "lower"},
        {"ending": "!"},
    ],
)
def test_one_missed_instruction_makes_the_reply_wrong(check):
    result = score("The storm was very loud.", use="storm", **check)
    assert (result.value, result.metrics["accuracy"]) == (0.25, 0)


def test_the_test_prompts_hold_words_and_combinations_that_training_never_saw():
    task = Job(Context(Settings(task="instructions"))).task
    train, test = task.examples("train"), task.examples("test")
    for kind in ("use", "first"):
        trained, tested = ({e.row[kind].lower() for e in split if kind in e.row} for split in (train, test))
        assert tested
        assert not trained & tested
    combinations = {frozenset(example.row) for example in train}
    expected = ["seen" if frozenset(example.row) in combinations else "unseen" for example in test]
    assert [example.slices["combination"] for example in test] == expected
    assert "unseen" in expected


def test_the_recipe_runs(tiny_model, tmp_path):
    short = {"grpo.steps": 1, "grpo.batch_size": 1, "grpo.safeguard": False, "model": tiny_model}
    short |= {"options.test_prompts": 15, "options.validation_prompts": 2}
    base, *_ = run_recipe("instructions", tmp_path / "run", overrides=short).evaluation["models"]
    assert sorted(base["slices"]["combination"]) == ["seen", "unseen"]
    assert base["metrics"]["accuracy"] == 0
