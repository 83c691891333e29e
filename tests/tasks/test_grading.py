"""Files whose answers are easy to misgrade, each graded with the reward that the task picks."""

import json
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunewright import Context, Episode, Example, InputError, Job, Settings, Ungraded, check_data, file_splits
from tunewright.evaluate.results import summarize_evaluation
from tunewright_plugins.rewards.formulas import FormulaChecker

FILES = Path(__file__).with_name("grading_files")


@pytest.fixture(scope="module")
def formulas():
    checker = FormulaChecker()
    yield checker
    checker.close()


@pytest.fixture
def job_of(formulas, tmp_path):
    """The job for a file of FILES, or for a list of targets. All share one process for formulas."""

    def make(source, **values):
        if isinstance(source, list):
            rows = [{"question": f"Question {n}", "answer": target} for n, target in enumerate(source)]
            (source := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        context = stack.enter_context(Context(Settings(test_data=str(FILES / source), **values)))
        context.shared(("formulas",), lambda: formulas)
        return Job(context)

    with ExitStack() as stack:
        yield make


def played(job, reply):
    episodes = []
    for example in job.examples("test"):
        said = {"role": "assistant", "content": reply(example) if callable(reply) else reply}
        episodes.append(Episode(example, [*example.messages, said]))
        job.context.wait(job.rewards.grade(episodes[-1:]))
    return episodes


def scores(job, reply):
    return [episode.value for episode in played(job, reply)]


@pytest.mark.parametrize(
    ("file", "reward"),
    [
        ("num-boxed.jsonl", "final-number"),
        ("math-answers.jsonl", "math"),
        ("math-solutions.jsonl", "math"),
        ("chinese-labels.jsonl", "exact"),
        ("multi-label-order.jsonl", "exact"),
    ],
)
def test_each_reply_gets_its_right_score(job_of, file, reward):
    job = job_of(file, rewards=["exact"] * file.startswith("multi"))
    assert job.task.rewards() == [reward]
    right = [example.row["meta"]["should_score"] for example in job.examples("test")]
    assert scores(job, lambda example: example.row["meta"]["reply"]) == right


def test_numbers_are_read_as_the_targets_write_them(job_of):
    job = job_of("decimal-comma.csv")
    assert scores(job, "0,5") == [0] * 6
    assert scores(job, "Es sind 3,50 €.") == scores(job, "3.5") == [1, 0, 0, 0, 0, 0]
    for rewards in ([], ["final-number"]):
        job = job_of(["3,5", "1,500", "1.500", "1.234,5"], rewards=rewards)
        assert (scores(job, "1,5"), scores(job, "1 500")) == ([0, 1, 0, 0], [0, 0, 1, 0])
        assert scores(job, "1234,50") == [0, 0, 0, 1]
    assert scores(job_of(["3.5", "1,500", "1.500"]), "1500") == [0, 1, 0]


def test_repeated_quantities_are_graded_by_value(job_of):
    assert job_of([str(7 * n) for n in range(30)] * 2).task.rewards() == ["final-number"]
    assert job_of([r"\frac{1}{2}", "2", r"\pi"] * 3).task.rewards() == ["math"]


def test_sentences_without_spaces_are_graded_as_sentences(job_of):
    job = job_of("chinese-sentences.jsonl")
    assert job.task.rewards() == ["f1"]
    assert all(0.85 < score < 1 for score in scores(job, lambda example: example.row["meta"]["reply"]))
    canned = [example.target for example in job.examples("test")] * 3
    assert job_of(canned).task.rewards() == ["f1"]
    assert job_of(["ร้านเปิดทุกวันตั้งแต่เก้าโมงเช้าถึงสองทุ่ม", "จอดรถฟรีสองชั่วโมงแรกหลังจากนั้นคิดเงิน"]).task.metric == "f1"


@pytest.mark.parametrize("labels", [("A", "A*"), ("C", "C++"), ("*", "***"), ("a", "*a*"), ("5'", '5"')])
def test_labels_that_differ_in_a_mark_stay_distinct(job_of, labels):
    job = job_of([*labels] * 4)
    for label in labels:
        episodes = played(job, label)
        assert fmean(episode.value for episode in episodes) == 0.5
        assert {job.task.classify(episode)[1] for episode in episodes} == {label}


def test_emphasis_around_a_starred_label(job_of):
    job = job_of("grades.csv")
    assert (scores(job, "A"), scores(job, "**A***.")) == ([1, 0] * 4, [0, 1] * 4)


def test_a_stray_full_stop_makes_no_label_and_moves_no_row(job_of):
    job = job_of("stray-stop.csv")
    episodes = played(job, lambda example: example.row["label"].rstrip("."))
    [model] = summarize_evaluation("dataset", job.task, {"base": episodes})["models"]
    assert set(model["confusion"]) == {"billing", "bug", "other"} and set(model["metrics"].values()) == {1}
    assert set(check_data(FILES / "stray-stop.csv")["labels"]) == {"billing", "bug", "other"}
    settings = Settings(data=str(FILES / "stray-stop.csv"))
    as_written = file_splits(settings, lambda _: job.examples("test"), lambda example: example.row["label"])
    held_out = Job(Context(settings)).examples("test")
    assert held_out == as_written["test"]


def test_lists_of_labels_are_sets_and_other_lists_are_not(job_of):
    job = job_of(["bug", "billing", "bug; billing", "billing; bug"] * 2)
    assert scores(job, "Billing, bug.") == [2 / 3, 2 / 3, 1, 1] * 2
    assert scores(job, "billing|bug") == [2 / 3, 2 / 3, 1, 1] * 2
    rankings = [["a", "b", "c"], ["b", "a", "c"], ["c", "b", "a"]]
    assert scores(job_of(rankings, rewards=["exact"]), json.dumps(rankings[0])) == [1, 0, 0]
    assert scores(job_of(["Paris, France", "Lyon, France", "Monaco"]), "France, Paris") == [0, 0, 0]
    ordered = job_of("multi-label-order.jsonl", options={"shape": "text", "reward.exact.unordered": "false"})
    assert scores(ordered, '["billing", "bug"]') == [0] * 4


def test_a_target_that_no_reply_can_match_is_a_bad_row(job_of):
    with pytest.raises(
        InputError, match="cannot grade 1 of the 3 targets. The first is rows.jsonl:2: 'four'"
    ):
        job_of(["4", "four", "5"], rewards=["final-number"]).examples("test")
    skipping = job_of(["4", "four", "5"], rewards=["final-number"], skip_bad_rows=True)
    assert [example.target for example in skipping.examples("test")] == ["4", "5"]


def test_a_label_whose_accent_is_saved_apart_is_learned_composed(job_of):
    assert {example.target for example in job_of(["re\u0301gle\u0301", "bug"] * 3).examples("test")} == {
        "réglé",
        "bug",
    }


def test_the_reply_limit_has_room_for_the_longest_target(job_of):
    assert job_of([f"{n} " + "word " * 400 for n in range(5)]).task.max_tokens > 2000


def test_over_2000_labels_are_labels_or_are_asked_about(job_of):
    targets = [f"code-{n % 2100}" for n in range(4200)]
    with pytest.raises(InputError, match="2,100 different answers.*many_labels=true"):
        job_of(targets).examples("test")
    for many, labels in (("true", 2100), ("false", 0)):
        job = job_of(targets, options={"many_labels": many})
        assert len(job.examples("test")) == 4200 and len(job.task.shape.labels) == labels


def test_a_constant_that_would_do_is_warned_of(job_of, caplog):
    job_of([f"Room {n} costs 5" for n in range(9)], rewards=["final-number"]).examples("test")
    assert "always replying 'Room 0 costs 5' scores about 1.00" in caplog.text
    caplog.clear()
    job_of(["no"] * 19 + ["yes"]).examples("test")
    assert "always replying 'no' scores about 0.95" in caplog.text
    caplog.clear()
    for file in FILES.iterdir():
        job_of(file).examples("test")
    assert "With the reward" not in caplog.text


PIECES = [
    "\\boxed{",
    "}",
    "####",
    "$",
    "\\frac{1}{2}",
    "1",
    "000",
    ",",
    ".",
    "-",
    "/",
    " ",
    "\n",
    "^",
    "*",
    '"',
]
PIECES += ["e", "。", "负", "น้ำ", "é", "İ", "[", "]", "{", "```", "</think>", "=", "%", "NaN", "٣", "½"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("exact", {}),
        ("exact", {"strict": 1}),
        ("exact", {"unordered": 1}),
        ("f1", {}),
        ("final-number", {}),
        ("math", {}),
    ],
)
def test_a_target_always_scores_1_against_itself(name, options):
    with Context() as context:
        reward = context.build("reward", name, options)

        @settings(derandomize=True, deadline=None, max_examples=150, database=None)
        @given(TEXTS | st.integers() | st.floats(-1e30, 1e30) | st.lists(TEXTS, max_size=2))
        def check(target):
            said = target if isinstance(target, str) else json.dumps(target, ensure_ascii=False)
            if "</think>" in said and not isinstance(target, str):
                return
            episode = Episode(Example("1", target=target), [{"role": "assistant", "content": said}])
            [score] = context.wait(reward([episode]))
            assert score.value == 1 or (name in ("final-number", "math") and "target holds no" in score.error)

        check()


@pytest.mark.parametrize(
    ("reply", "target", "value"),
    [
        (r"So $x = \sqrt{12}$.", r"2\sqrt{3}", 1),
        ("It is 2√3.", r"$2\sqrt{3}$", 1),
        ("It is 3.", r"2\sqrt{3}", 0),
        (r"\boxed{1+x}", "x + 1", 1),
        (r"\boxed{2x}", "2", 0),
        (r"\boxed{(3, 4)}", r"\left( 3,4 \right)", 1),
        (r"\boxed{(4, 3)}", "(3,4)", 0),
        (r"\boxed{0.5}", r"\dfrac12", 1),
        (r"\boxed{\text{Evelyn}}", "Evelyn", 1),
        ("evelyn.", r"She wins: \boxed{\text{Evelyn}}", 1),
        (r"\boxed{\text{odd}}", "even", 0),
        (r"\boxed{\text{live}}", "evil", 0),
        (r"\boxed{B}", r"\boxed{\textbf{(B)}}", 1),
        (r"\boxed{2.5 \times 10^{-8}}", "2.5e-8", 1),
        (r"\boxed{2.5 \times 10^{-9}}", "2.5e-8", 0),
        (r"\boxed{1} or \boxed{2}", "1", 0),
    ],
)
def test_formulas_are_compared_by_value(job_of, reply, target, value):
    assert scores(job_of([target], rewards=["math"]), reply) == [value]


def test_a_variable_is_no_unit_and_a_base_counts():
    wrong = [("4c", "4d"), ("2", "2t"), ("2t", "2"), ("2x+3", "2x+3m"), (r"\frac{1}{2}", r"\frac{1}{2}g")]
    wrong += [("52_9", "52_8"), ("101_{2}", "101_3"), ("x<2", r"(2,\infty)"), (r"x\ge2", r"(2,\infty)")]
    right = [
        ("t+t", "2t"),
        ("52_{8}", "52_8"),
        ("52", "52_8"),
        ("x>2", r"(2,\infty)"),
        (r"(2,\infty)", "x>2"),
    ]
    right += [
        (rf"\sqrt{{12}}{unit}", r"2\sqrt3") for unit in (r"\text{ cm}^2", r"\,\mathrm{m}", " square units")
    ]
    with Context() as context:
        reward = context.build("reward", "math", {})
        paid = [pair for pair in wrong + right if reward.grade_text(rf"\boxed{{{pair[0]}}}", pair[1]).value]
    assert paid == right


def test_a_reply_is_never_run_as_code(job_of, tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    job = job_of([r"\sqrt{2}"])
    for reply in (code, f"1 + {code}", rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}, 2}}"):
        assert scores(job, reply) == [0]
    assert not (tmp_path / "ran").exists()


def test_an_endless_formula_is_wrong_and_grading_goes_on(job_of):
    job = job_of([r"\sqrt{4}"], options={"reward.math.timeout": 0.5})
    [episode] = played(job, r"\boxed{9^{9^{9^{9}}}}")
    assert episode.value == 0 and "in time" in episode.score.feedback
    assert scores(job, "2") == [1]


def test_a_checker_that_cannot_start_gives_no_score(monkeypatch, tmp_path):
    monkeypatch.setattr("tunewright_plugins.rewards.formulas.WORKER", tmp_path / "missing.py")
    with pytest.raises(Ungraded, match="math-verify"):
        FormulaChecker().equal("1", "2", None, 1)
