import json
from html.parser import HTMLParser

import pytest

from tunewright import Episode, Example, Score, Task
from tunewright.cli.tables import print_evaluation
from tunewright.evaluate.report import write_report
from tunewright.evaluate.results import summarize_evaluation

HOSTILE = '<script>alert(1)</script><img src="x"> {{ 7*7 }} [red]$\\frac$ \x1b[2J'


class Labels(Task):
    metric = "accuracy"

    def examples(self, split):
        return []

    def classify(self, episode):
        return episode.example.target, episode.completion

    def baselines(self, examples):
        return {"always yes": [example.target == "yes" for example in examples]}


def play(answer, text="question"):
    """Forty examples, answered with `answer(number, target)`. None is an outage."""
    episodes = []
    for number in range(40):
        asked, target = {"role": "user", "content": f"{text} {number}"}, ["yes", "no"][number % 2]
        example = Example(str(number), [asked], target, slices={"half": f"{text} {number // 20}"})
        said = answer(number, target)
        score = Score(error="outage") if said is None else Score(said == target, {"accuracy": said == target})
        episodes.append(Episode(example, [asked, {"role": "assistant", "content": said}], score=score))
    return episodes


def test_models_are_compared_on_jointly_graded_examples():
    played = {
        "base": play(lambda n, target: None if n < 2 else "yes"),
        "tuned": play(lambda n, target: None if n > 37 else "yes" if n == 3 else target),
    }
    result = summarize_evaluation("labels", Labels(), played)
    [comparison] = result["comparisons"]
    counts = [comparison[key] for key in ("pairs", "both", "only_candidate", "only_baseline", "neither")]
    assert counts == [36, 18, 17, 0, 1]
    assert (comparison["coverage"], comparison["verdict"]) == (0.9, "better")
    assert comparison["delta"] == pytest.approx(17 / 36)
    base, tuned = result["models"]
    assert (base["n"], base["graded"], base["ungraded_rate"]) == (40, 38, pytest.approx(0.05))
    assert base["metrics"]["accuracy"] == 0.5
    assert base["metrics"]["macro_f1"] == pytest.approx(1 / 3)
    assert tuned["confusion"] == {"no": {"no": 18, "yes": 1}, "yes": {"yes": 19}}
    assert result["baselines"][0]["metrics"] == {"accuracy": 0.5}


def test_every_pair_is_compared_and_verdicts_allow_for_that():
    def gaining(count):
        return play(lambda n, target: target if n < 2 * count else "yes")

    alone = summarize_evaluation("labels", Labels(), {"base": gaining(0), "a": gaining(6)})
    assert alone["comparisons"][0]["verdict"] == "better"
    several = summarize_evaluation("labels", Labels(), {"base": gaining(0), "a": gaining(6), "b": gaining(3)})
    pairs = [(c["baseline"], c["candidate"], c["verdict"]) for c in several["comparisons"]]
    assert pairs == [("base", "a", "unclear"), ("base", "b", "unclear"), ("a", "b", "unclear")]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_text_stays_text(tmp_path, capsys):
    played = {
        "base": play(lambda n, target: target if n == 0 else HOSTILE, HOSTILE),
        HOSTILE: play(lambda n, target: HOSTILE if n == 0 else target, HOSTILE),
    }
    steps = [{"stage": "sft", "step": step, "seconds": 1, "loss": 1 / step} for step in range(1, 9)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    result = summarize_evaluation("labels", Labels(), played)
    write_report(tmp_path, result, played)

    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "script" not in page.tags
    assert [source[:18] for source in page.sources] == ["data:image/svg+xml"]
    for expected in (
        HOSTILE[:-5],
        "Confusion matrix",
        "Accuracy by half",
        "better than base 39",
        "worse than base 1",
    ):
        assert expected in page.text
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")

    print_evaluation(result, None)
    shown = capsys.readouterr().out
    assert "[red]" in shown and "\x1b" not in shown
