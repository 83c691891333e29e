import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tunewright import Episode, Example, InputError, RunError, Score, Task
from tunewright.evaluate import check_bar, check_requirement, conclusion_sentence, display
from tunewright.evaluate.results import summarize_evaluation


class Labelled(Task):
    metric = "accuracy"

    def examples(self, split):
        return []

    def classify(self, episode):
        return episode.example.target, episode.completion


def episodes(said, due=None):
    due = due or ["a"] * len(said)
    return [
        Episode(
            Example(str(n), [{"role": "user", "content": str(n)}], target),
            [{"role": "assistant", "content": reply}],
            score=Score(reply == target, {"accuracy": reply == target}),
        )
        for n, (reply, target) in enumerate(zip(said, due, strict=True))
    ]


def right(count, of=100):
    return episodes(["a"] * count + ["b"] * (of - count))


def summary(tuned, base=10, of=100, failed=None, **rivals):
    played = {"base": right(base, of), "tuned": right(tuned, of)}
    others = {name: right(count, of) for name, count in rivals.items()}
    return summarize_evaluation("job", Labelled(), played, rivals=others, failed_rivals=failed)


@pytest.mark.parametrize(
    ("rival", "verdict", "sentence"),
    [
        (60, "better", "tuned is better than tfidf, its strongest rival: accuracy 0.800 against 0.600."),
        (
            78,
            "unclear",
            "tuned cannot be told apart from tfidf, its strongest rival: accuracy 0.800 against 0.780.",
        ),
        (95, "worse", "tuned is worse than tfidf, its strongest rival: accuracy 0.800 against 0.950."),
    ],
)
def test_the_conclusion_is_against_the_strongest_rival(rival, verdict, sentence):
    result = summary(80, tfidf=rival, prompted=40)
    found = result["conclusion"]
    assert (found["candidate"], found["rival"], found["verdict"]) == ("tuned", "tfidf", verdict)
    assert found["ci95"][0] < found["delta"] == pytest.approx(0.8 - rival / 100)
    assert conclusion_sentence(result) == sentence
    assert ("tfidf is ahead" in (display.advice(result) or "")) == (rival > 80)


def test_a_rival_that_failed_keeps_the_verdict_from_better():
    result = summary(80, failed={"tfidf": "It broke"}, prompted=40)
    assert result["conclusion"]["verdict"] == "unclear" and "tfidf did not run" in conclusion_sentence(result)
    for require in ("better", "not-worse"):
        with pytest.raises(RunError):
            check_requirement(result, require)
    check_requirement(result, "better", against="prompted")


def test_not_worse_needs_the_whole_interval_above_the_margin():
    check_requirement(summary(800, of=1000, tfidf=802), "not-worse")
    tiny = summary(8, base=1, of=10, tfidf=8)
    with pytest.raises(RunError, match="may be behind by"):
        check_requirement(tiny, "not-worse")
    assert any("too small to decide" in note for note in display.cautions(tiny))
    with pytest.raises(InputError, match="Did you mean 'tfidf'"):
        check_requirement(tiny, "better", against="tfdif")


def test_macro_f1_as_the_headline_has_its_own_paired_test():
    """Both are right on 90 of 100, but only one ever finds the rare label."""
    due = ["a"] * 90 + ["b"] * 10
    played = {"base": episodes(["a"] * 100, due), "tuned": episodes(["b"] * 10 + due[10:], due)}
    by_accuracy, by_f1 = (
        summarize_evaluation("job", Labelled(), played, metric=m) for m in (None, "macro_f1")
    )
    assert by_accuracy["conclusion"]["verdict"] == "unclear" and by_f1["conclusion"]["verdict"] == "better"
    assert by_f1["conclusion"]["delta"] == pytest.approx((160 / 170 + 20 / 30 - 180 / 190) / 2)
    assert (
        by_f1["models"][1]["ci95"][0]
        < by_f1["models"][1]["metrics"]["macro_f1"]
        < by_f1["models"][1]["ci95"][1]
    )
    with pytest.raises(InputError, match="Did you mean 'macro_f1'"):
        summarize_evaluation("job", Labelled(), played, metric="macro-f")


def wrongly_better(trials, metric=None):
    """The share of trials that say `better` of an adapter that only equals its strongest rival."""
    draw, wrong = random.Random(0), 0
    for _ in range(trials):
        due = draw.choices("abc", [6, 3, 1], k=draw.choice([30, 100]))
        hardness = np.array([draw.uniform(-0.2, 0.2) for _ in due])

        def answer(skill, due=due, hardness=hardness):
            said = [
                t if draw.random() < skill + h else draw.choice("abc")
                for t, h in zip(due, hardness, strict=True)
            ]
            return episodes(said, due)

        played = {"base": answer(0.0), "tuned": answer(0.75)}
        result = summarize_evaluation(
            "job", Labelled(), played, rivals={"tfidf": answer(0.75)}, metric=metric
        )
        wrong += result["conclusion"]["verdict"] == "better"
    return wrong / trials


def test_the_conclusion_is_wrongly_better_at_most_one_time_in_twenty():
    assert 0 < wrongly_better(300) <= 0.05


@pytest.mark.manual
def test_so_is_that_on_macro_f1():
    assert 0 < wrongly_better(400, "macro_f1") <= 0.05


def test_agreement_on_ten_rows_leaves_an_interval_for_macro_f1():
    played = {"base": right(10, 10), "tuned": right(10, 10)}
    with pytest.raises(RunError, match="may be behind by"):
        check_requirement(summarize_evaluation("job", Labelled(), played, metric="macro_f1"), "not-worse")


def test_another_model_is_a_rival_unless_it_is_an_earlier_stage():
    played = {"base": right(10), "live": right(87), "new": right(60)}
    result = summarize_evaluation("job", Labelled(), played)
    assert conclusion_sentence(result).startswith("new is worse than live, its strongest rival")
    for require in ("better", "not-worse"):
        pytest.raises(RunError, check_requirement, result, require).match("against 'live'")
    check_requirement(summarize_evaluation("job", Labelled(), played, earlier_stages=["live"]), "better")


def test_not_worse_must_hold_against_every_rival():
    played = {"base": right(100, 1000), "tuned": right(800, 1000)}
    noisy = episodes(["b"] * 201 + ["a"] * 799)
    result = summarize_evaluation(
        "job", Labelled(), played, rivals={"twin": right(801, 1000), "noisy": noisy}
    )
    assert result["conclusion"]["rival"] == "twin"
    pytest.raises(RunError, check_requirement, result, "not-worse").match("against 'noisy'")


@pytest.mark.parametrize("metric", [None, "macro_f1"])
def test_ungraded_episodes_never_help(metric):
    """It is right wherever it is graded, and ungraded on ten rows that the base model gets right."""
    due = ["a", "c"] * 50
    base, tuned = episodes(due[:90] + ["b"] * 10, due), episodes(due, due)
    summarize = partial(
        summarize_evaluation, "job", Labelled(), {"base": base, "tuned": tuned}, metric=metric
    )
    assert summarize()["conclusion"]["verdict"] == "better"
    for episode in tuned[:10]:
        episode.score = Score(error="the reward raised")
    result = summarize()
    assert result["conclusion"]["verdict"] == "unclear" and result["conclusion"]["delta"] > 0
    pytest.raises(RunError, check_requirement, result, "not-worse")
    check_bar(result, at_least=0.9)
    pytest.raises(RunError, check_bar, result, at_least=0.96).match("ungraded episodes as failures")


def test_an_unfair_comparison_has_no_verdict_and_passes_no_gate():
    result = summarize_evaluation(
        "job", Labelled(), {"base": right(0), "tuned": right(100)}, withheld=["why"]
    )
    assert {result["conclusion"]["verdict"], result["comparisons"][0]["verdict"]} == {"unclear"}
    assert "has no verdict" in conclusion_sentence(result) and "as why" in display.cautions(result)[0]
    pytest.raises(RunError, check_requirement, result, "not-worse", 1, "base").match("as why")
    pytest.raises(RunError, check_bar, result, 0.5).match("as why")


def test_where_lower_is_better_every_judgement_turns_round():
    class Scored(Labelled):
        metric, lower_is_better = "mae", ["mae"]

    def erring(error):
        scores = [Score(-error, {"mae": error + n / 1000}) for n in range(100)]
        return [replace(episode, score=score) for episode, score in zip(right(0), scores, strict=True)]

    played, rivals = {"base": erring(3), "tuned": erring(1)}, {"mean": erring(2)}
    result = summarize_evaluation("job", Scored(), played, rivals=rivals)
    found = result["conclusion"]
    assert (found["verdict"], found["rival"], found["delta"]) == ("better", "mean", pytest.approx(-1))
    assert display.advice(result) is None
    check_bar(result, at_most=1.1)
    pytest.raises(RunError, check_bar, result, at_most=1).match("its mae is 1.0")
    pytest.raises(InputError, check_bar, result, at_least=1).match("--at-most")
    behind = summarize_evaluation("job", Scored(), played, rivals={"svm": erring(0.5)})
    assert behind["conclusion"]["verdict"] == "worse"
    pytest.raises(RunError, check_requirement, behind, "not-worse").match("may be behind")


def test_a_tasks_own_headline_need_be_no_mean():
    class ByF1(Labelled):
        metric = "macro_f1"

    result = summarize_evaluation("job", ByF1(), {"base": right(20), "tuned": right(80)})
    low, high = result["conclusion"]["ci95"]
    assert result["metric"] == "macro_f1" and low < 160 / 180 - 40 / 120 < high < 0.8
