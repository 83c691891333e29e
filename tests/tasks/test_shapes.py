"""Each shape: how it is recognised, what it pays, and that its metrics equal their references."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn import metrics as reference
from sklearn.preprocessing import MultiLabelBinarizer

from tests.label_files import write_csv, write_jsonl
from tunewright import Context, Episode, InputError, Job, Reply, check_data, tool_call
from tunewright.chat.guides import Guides
from tunewright.chat.quotes import for_messages
from tunewright.chat.template import load_template
from tunewright.dataset import Targets
from tunewright.evaluate.results import summarize_evaluation
from tunewright.evaluate.rival import TrainingData, answered, prompt_text, reply_message
from tunewright.host.shapes import find_shape, stored_shape
from tunewright.records import migrate
from tunewright_publish.serve.checks import respelled

EXAMPLES = Path(__file__).parents[2] / "examples"
FILES = {path.stem: path for path in (EXAMPLES / "shapes").iterdir() if path.suffix in (".csv", ".jsonl")}
FILES["label"] = EXAMPLES / "tickets.csv"
often = settings(derandomize=True, deadline=None, max_examples=15, database=None)


@pytest.fixture(scope="module")
def context():
    with Context() as context:
        yield context


@pytest.fixture(scope="module")
def guides(tiny_model):
    return Guides(load_template(tiny_model))


def columns(source):
    return {"input": "review", "target": "rating"} if source == FILES["score"] else {}


def job_of(context, source, options=None):
    return Job(context.with_settings(test_data=str(source), options=columns(source) | (options or {})))


def figures(job, reply):
    """The evaluation of a model whose reply to each example is `reply(example)`."""
    episodes = [Episode(e, [*e.messages, reply_message(reply(e))]) for e in job.examples("test")]
    for episode in episodes:
        job.context.wait(job.rewards.grade([episode]))
    return summarize_evaluation("dataset", job.task, {"model": episodes})["models"][0]


@pytest.mark.parametrize("name", FILES)
def test_each_example_file_has_its_shape(name):
    report = check_data(FILES[name], options=columns(FILES[name]))
    assert (report["shape"], report["bad_rows"]) == (name, 0) and "typos" not in str(report["warnings"])


@pytest.mark.parametrize(
    ("values", "column", "shape"),
    [
        (range(6), "score", "score"),
        ([5, 10, 15, 30, 60], "minutes", "score"),
        (range(6), "completion", "score"),
        (range(6), "label", "label"),
        (range(6), "sentiment", "label"),
        (range(4), "target", "label"),
        (range(6), "answer", "answer"),
        ([0, 1], "output", "label"),
        ([0.2, 3.8, 5.0], "label", "score"),
        (["3,5", "4,0", "1,5"], "note", "score"),
        (["3", "3,5", "4", "4,5", "5"], "note", "score"),
        (["1", "2", "1,2", "2,1", "2,2"], "note", "score"),
        (["a; b", "b", "a", "c; a"], "tags", "labels"),
        (['["a", "b"]', '["a", "c"]', '["b", "c"]', "[]"], "tags", "labels"),
        (['["a", "b", "c"]', '["c", "a", "b"]'], "order", "label"),
        (["hardware, printer", "hardware, laptop", "software, mail"], "path", "label"),
        (["Select a plan from the list", "Update your card"], "action", "label"),
        (["select a from t", "SELECT b FROM t WHERE c = 1"], "output", "sql"),
        ([f"def f(x):\n    return x + {n} if x == 1 else g(x)" for n in range(9)], "output", "code"),
        (['{"city": ["Oslo"]}', "{}"], "output", "entities"),
        (['[{"text": "Oslo", "label": "city"}]', "[]"], "output", "entities"),
        (['{"tags": ["travel"]}'], "output", "json"),
        (['[{"start": 7, "end": 11, "entity": "city", "value": "Oslo"}]', "[]"], "output", "entities"),
        (["[1 6]", "[1]", "[6]", "[ 6 12]", "[12]"], "labels", "labels"),
    ],
)
def test_targets_are_recognised(context, values, column, shape):
    values = [str(value) for value in values] * 4
    assert find_shape(context, Targets(values, ["Fly to Oslo"] * len(values), column)).name == shape


def test_two_plausible_shapes_are_asked_about(context, tmp_path):
    pairs = [f"{a}, {b}" for a in "abcdefg" for b in "abcdefg" if a < b]
    file = write_csv(tmp_path / "a.csv", [{"text": f"row {n}", "label": pairs[n % 21]} for n in range(63)])
    with pytest.raises(InputError, match="(?s)-o shape=labels, as .* 7 labels.*-o shape=label, as .* 21"):
        check_data(file)
    assert len(check_data(file, options={"shape": "labels"})["labels"]) == 7


@pytest.mark.parametrize("column", ["target", "emotion"])
def test_whole_numbers_that_may_be_classes_or_a_scale_are_asked_about(context, column):
    with pytest.raises(InputError, match="(?s)-o shape=score, as .* 0 to 5.*-o shape=label, as"):
        find_shape(context, Targets([str(n % 6) for n in range(24)], column=column))


def test_codes_at_uneven_distances_are_asked_about(context):
    with pytest.raises(InputError, match="(?s)-o shape=score.*-o shape=label"):
        find_shape(context, Targets(["101", "205", "310", "404"] * 6, column="target"))


@pytest.mark.parametrize(
    ("form", "shape"),
    [
        (
            "Here is a way:\n```python\nis_right = number == N\n```\nIt compares the two.",
            "code",
        ),
        ("MATCH (p:Person) WHERE p.age == N RETURN p.name", "code"),
        ("Here is the query:\nSELECT name FROM people WHERE age == N", "sql"),
    ],
)
def test_code_amid_words_is_not_graded_by_its_words(context, form, shape):
    targets = [form.replace(" N", f" {n}") for n in range(20)]
    found = find_shape(context, Targets(targets))
    scores = [
        found.grade_text(reply, targets[0]).value for reply in (targets[0], targets[0].replace("==", "!="))
    ]
    assert (found.name, scores) == (shape, [1, 0])


@pytest.mark.parametrize("form", ["CALL", "[CALL]", "I will look.\n<tool_call>\nCALL\n</tool_call>"])
def test_calls_that_are_written_as_text_are_graded_as_calls(context, tmp_path, form):
    calls = [json.dumps({"name": "find", "arguments": {"n": n, "in": "shop"}}) for n in range(20)]
    rows = [{"input": f"Find {n}.", "output": form.replace("CALL", call)} for n, call in enumerate(calls)]
    job = job_of(context, write_jsonl(tmp_path / "a.jsonl", rows))
    right, wrong = (figures(job, lambda e, to=to: e.target.replace("find", to)) for to in ("find", "drop"))
    assert job.task.shape.name == "calls"
    assert [[each["metrics"][name] for name in ("accuracy", "reward")] for each in (right, wrong)] == [
        [1, 1],
        [0, 0],
    ]


def test_a_few_calls_among_chat_are_asked_about(context):
    chat = [f"Thank you for asking about parcel {n}, which is on its way." for n in range(19)]
    call = [{"name": "f", "arguments": {}}]
    with pytest.raises(InputError, match="(?s)-o shape=calls, as 1 in 20 .*-o shape=text"):
        find_shape(context, Targets([*chat, call]))
    assert find_shape(context, Targets([*chat, call]), ["calls"]).name == "calls"
    assert find_shape(context, Targets(chat + [call] * 10)).name == "calls"


@pytest.mark.parametrize(
    ("values", "column"),
    [
        (["27", "4", "6,22", "4,27"] * 10 + ["4,6,22"], "labels"),
        (["27", "4", "6,22", "4,27"] * 10, "emotions"),
        (["6,22", "4,27"] * 10, "labels"),
    ],
)
def test_class_ids_with_commas_between_are_not_taken_for_decimals(context, values, column):
    targets = Targets(values, ["Fly to Oslo"] * len(values), column)
    with pytest.raises(InputError, match="(?s)-o shape=labels.*-o shape=score"):
        find_shape(context, targets)
    assert find_shape(context, targets, ["labels"]).value("6,22") == ["6", "22"]


WORDS = st.sampled_from(["oslo", "lima", "São Paulo", 'a "b"', "c++", "1.5"])
SETS = st.lists(WORDS, max_size=3, unique=True)
SPANS = st.dictionaries(st.sampled_from(["city", "x.y", "who"]), st.lists(WORDS, max_size=2))
FIELDS = st.dictionaries(st.sampled_from("abc"), WORDS | st.integers(0, 2) | st.none() | SETS)
CALLS = st.lists(
    st.fixed_dictionaries({"name": st.sampled_from("fg"), "arguments": FIELDS}), min_size=1, max_size=2
)
TEXT = 'From oslo or lima to São Paulo, a "b" c++ 1.5'
TOOLS = [{"name": name, "parameters": {"properties": {key: {} for key in "cba"}}} for name in "fg"]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


TARGETS = {
    "label": WORDS,
    "labels": SETS.map(dumps),
    "score": st.integers(-20, 120).map(lambda n: f"{n / 4:g}"),
    "entities": SPANS.map(dumps),
    "json": FIELDS.map(dumps),
    "calls": CALLS | WORDS,
    "sql": st.builds(
        "SELECT a FROM t WHERE b {} {}".format, st.sampled_from(["=", "!=", "<"]), st.integers(0, 2)
    ),
    "answer": st.integers(0, 5).map(str),
    "code": st.builds("f(x) {} {}".format, st.sampled_from(["==", "!="]), st.integers(0, 2)),
    "text": WORDS,
}


def fitted(context, name, values):
    return find_shape(context, Targets(values, [TEXT] * len(values)), [name])


def figure(shape, metric, replies, targets):
    pairs = list(zip(replies, targets, strict=True))
    if tally := shape.tallies().get(metric):
        totals = {}
        for pair in pairs:
            for key, count in tally.count(*pair).items():
                totals[key] = totals.get(key, 0) + count
        return tally.value(totals)
    return fmean(shape.grade_text(*pair).metrics[metric] for pair in pairs)


@pytest.mark.parametrize("name", TARGETS)
def test_the_target_scores_best_no_constant_beats_the_commonest_and_the_constraint_allows_it(
    context, guides, name
):
    @often
    @given(st.lists(TARGETS[name], min_size=2, max_size=8), TARGETS[name])
    def check(values, other):
        shape = fitted(context, name, values)
        taught = [shape.respell(value, TOOLS) for value in values]
        texts, other = list(map(shape.target_text, taught)), shape.target_text(other)
        sign = -1 if shape.metric in shape.lower_is_better else 1

        def headline(replies):
            return sign * figure(shape, shape.metric, replies, texts)

        for value, text in zip(values, texts, strict=True):
            assert shape.grade_text(text, shape.target_text(value)).value == 1 and shape.agree(text, text)
            assert 0 <= shape.grade_text(other, text).value <= 1 and shape.grade_text("", text).value == 0
        commonest = headline([shape.commonest(texts)] * len(texts))
        for constant in ("", other, *texts):
            assert headline([constant] * len(texts)) <= commonest + 1e-9 <= headline(texts) + 2e-9
        user = [{"role": "user", "content": TEXT}]
        if constraint := for_messages(shape.constraint(Targets(taught, [TEXT] * len(taught))), user, TOOLS):
            for text in texts:
                written = guides.template.reply_text([*user, reply_message(text)], TOOLS * (name == "calls"))
                assert guides.allows(
                    constraint, written.removesuffix(guides.template.decode([guides.template.end_of_turn]))
                )

    check()


def pairs_of(strategy):
    return st.lists(st.tuples(strategy, strategy), min_size=3, max_size=9).map(
        lambda rows: list(zip(*rows, strict=True))
    )


def assert_micro_averages(shape, metric, said, due, as_set):
    binarizer = MultiLabelBinarizer().fit([{"unused", "too"}, *map(as_set, said + due)])
    true, predicted = (binarizer.transform(map(as_set, side)) for side in (due, said))
    replies, targets = list(map(dumps, said)), list(map(dumps, due))
    f1 = reference.f1_score(true, predicted, average="micro", zero_division=1)
    assert figure(shape, metric, replies, targets) == pytest.approx(f1)
    for name, score in (("precision", reference.precision_score), ("recall", reference.recall_score)):
        if name in shape.tallies():
            expected = score(true, predicted, average="micro", zero_division=0)
            assert figure(shape, name, replies, targets) == pytest.approx(expected)


def numbered(items):
    return {f"{item} {items[:at].count(item)}" for at, item in enumerate(items)}


@often
@given(pairs_of(SETS), pairs_of(SPANS), pairs_of(CALLS), pairs_of(st.integers(0, 10)))
def test_each_metric_equals_its_reference(context, sets, spans, calls, scores):
    assert_micro_averages(fitted(context, "labels", list(map(dumps, sets[1]))), "micro_f1", *sets, set)
    assert_micro_averages(
        fitted(context, "entities", ["{}"]),
        "entity_f1",
        *spans,
        lambda value: numbered([(kind, words) for kind in value for words in value[kind]]),
    )
    assert_micro_averages(
        fitted(context, "calls", ["a"]),
        "argument_f1",
        *calls,
        lambda value: numbered(
            [(call["name"], *each) for call in value for each in call["arguments"].items()]
        ),
    )
    said, due = (list(map(str, side)) for side in scores)
    shape = fitted(context, "score", due)
    assert figure(shape, "mae", said, due) == pytest.approx(reference.mean_absolute_error(*scores))
    varied = len(set(said)) > 1 and len(set(due)) > 1
    assert figure(shape, "spearman", said, due) == pytest.approx(
        spearmanr(*scores).statistic if varied else 0
    )


def test_an_extractor_that_finds_nothing_scores_nothing(context, tmp_path):
    empty = {"person": [], "place": [], "firm": []}
    rows = [{"text": f"Ask Ann{n}", "output": empty | {"person": [f"Ann{n}"] * (n < 2)}} for n in range(30)]
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    for options, metric in (({}, "entity_f1"), ({"shape": "json"}, "field_f1")):
        model = figures(job := job_of(context, file, options=options), lambda _: dumps(empty))
        assert model["metrics"][metric] == 0 and model["fields"]["person"]["recall"] == 0
        assert job.task.shape.grade_text(dumps(empty), dumps(rows[0]["output"])).value == 0


def test_entities_are_found_as_whole_words_and_each_place_once(context):
    text = "Osloer flights: Oslo to New York, York, Oslo"
    reply = dumps({"city": ["Oslo", "York", "New York", "Oslo", "Rome"]})
    spans = fitted(context, "entities", ["{}"]).value(reply, text)
    assert [(span["start"], span["end"]) for span in spans] == [
        (16, 20),
        (24, 32),
        (34, 38),
        (40, 44),
        (None, None),
    ]


def test_types_that_differ_in_letter_case_are_one(context):
    usual, stray = dumps({"CITY": ["oslo", "lima"]}), dumps({"CITY": ["oslo"], "City": ["lima"]})
    shape = fitted(context, "entities", [stray, usual])
    assert shape.respell(stray) == usual and shape.agree(usual, stray)


def test_calls_are_graded_by_function_and_arguments(context):
    job = job_of(context, FILES["calls"])
    shape, examples = job.task.shape, job.examples("test")
    calling = fmean(isinstance(example.target, list) for example in examples)
    assert 0.5 < calling < 1 and len(answered(job.task, examples)) == len(examples)
    assert figures(job, lambda _: "Any words.")["metrics"]["accuracy"] == pytest.approx(1 - calling)
    swapped = figures(job, lambda e: dumps([{"name": "other", "arguments": {"city": "Oslo"}}]))["metrics"]
    assert swapped["reward"] == swapped["function_accuracy"] == swapped["valid_calls"] == 0
    due = dumps([{"name": "f", "arguments": {"a": 1, "b": 2}}])
    assert shape.grade_text(due.replace('"f"', '"g"'), due).value == 0
    assert shape.grade_text(due.replace("2", "3"), due).value == 0.75
    assert shape.agree(dumps([{"name": "f", "arguments": {"b": 2.0, "a": 1}}]), due)
    example = next(example for example in examples if isinstance(example.target, list))
    spelled = Episode(example, [{"role": "assistant", "content": dumps(example.target)}])
    assert context.wait(shape([spelled]))[0].value == 0


def test_calls_are_taught_in_their_schemas_order_and_one_that_breaks_it_is_a_bad_row(context, tmp_path):
    tools = [{"name": "f", "parameters": {"properties": {"a": {}, "b": {}}, "required": ["a"]}}]

    def job(*calls):
        replies = [{"role": "assistant", "tool_calls": [tool_call("f", arguments)]} for arguments in calls]
        rows = [{"messages": [{"role": "user", "content": str(r)}, r], "tools": tools} for r in replies]
        return job_of(context, write_jsonl(tmp_path / "a.jsonl", rows))

    good = job({"b": 1, "a": 2})
    [call] = good.task.demonstration(good.examples("test")[0]).messages[-1]["tool_calls"]
    assert call["function"]["arguments"] == '{"a": 2, "b": 1}'
    with pytest.raises(InputError, match="a.jsonl:2.*'a' is a required property"):
        job({"a": 1}, {"b": 1}).examples("test")


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "shop ?#.db")) as connection:
        connection.executescript((EXAMPLES / "shapes/shop.sql").read_text())
    return path


def test_sql_and_other_code_with_a_flipped_sign_is_wrong(context, database):
    def flipped(example):
        return example.target.translate(str.maketrans({"=": "!=", "<": ">", ">": "<"}))

    for options in ({}, {"database": database}):
        job = job_of(context, FILES["sql"], options=options)
        assert figures(job, flipped)["metrics"]["accuracy"] == 0
        assert (
            figures(job, lambda e: f"```sql\n{e.target.replace('SELECT', 'select')};\n```")["metrics"][
                "accuracy"
            ]
            == 1
        )
    code = fitted(context, "code", ["a"])
    assert code.agree("if a==1:\n  f( x )", "if a == 1:\n    f(x)") and not code.agree("a != 1", "a == 1")


@pytest.mark.parametrize(
    ("reply", "target", "same"),
    [
        ("select T1.a from T as T1 where (c = 2) and 1 = b", "SELECT a FROM t WHERE b = 1 AND c = 2", True),
        ('SELECT a FROM t WHERE b = "X" ORDER BY a ASC', "SELECT a FROM t WHERE b = 'X' ORDER BY a", True),
        ("SELECT x.a FROM t x INNER JOIN u y ON y.k = x.k", "SELECT t.a FROM t JOIN u ON t.k = u.k", True),
        ("SELECT y.a FROM t x JOIN u y ON y.k = x.k", "SELECT t.a FROM t JOIN u ON t.k = u.k", False),
        ("SELECT a FROM t WHERE b = 'x'", "SELECT a FROM t WHERE b = 'X'", False),
        ('SELECT a FROM t WHERE b = "x"', 'SELECT a FROM t WHERE b = "X"', False),
        ("SELECT a FROM t WHERE a OR b AND c", "SELECT a FROM t WHERE (a OR b) AND c", False),
        ("SELECT a - (b - c) FROM t", "SELECT a - b - c FROM t", False),
        ("SELECT a FROM t ORDER BY a DESC", "SELECT a FROM t ORDER BY a", False),
        ("UPDATE t SET b = a", "UPDATE t SET a = b", False),
        ("UPDATE t SET a = b WHERE 1 = c", "UPDATE t SET a = b WHERE c = 1", True),
        ("SELECT a FROM t; DROP TABLE t", "SELECT a FROM t", False),
        ("select Home team from 1-2 where No. = 3", "SELECT Home team FROM 1-2 WHERE No. = 3", True),
        ("SELECT Home team FROM 1-2 WHERE No. != 3", "SELECT Home team FROM 1-2 WHERE No. = 3", False),
    ],
)
def test_queries_are_compared_by_their_parsed_form(context, reply, target, same):
    assert fitted(context, "sql", [target]).agree(reply, target) == same


def test_queries_run_read_only_and_within_limits(context, database, tmp_path):
    shape = context.build("shape", "sql", {"database": database, "timeout": 0.1, "max_rows": 50})
    before, every = database.read_bytes(), "SELECT id FROM orders"
    assert shape.agree("SELECT id FROM orders WHERE total > 0 ORDER BY id DESC", every)
    assert not shape.agree(f"{every} ORDER BY id DESC", f"{every} ORDER BY id")
    assert not shape.agree("SELECT 1 WHERE 0", f"{every} WHERE total < 0")
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT {} FROM n"
    changes = ["DELETE FROM orders", f"ATTACH '{tmp_path}/new' AS new", f"VACUUM INTO '{tmp_path}/new'"]
    for reply in [*changes, endless.format("x"), endless.format("max(x)"), "SELECT zeroblob(1e9)", "\0"]:
        score = shape.grade_text(reply, every)
        assert score.value == 0 and "failed" in score.feedback
    assert database.read_bytes() == before and list(tmp_path.iterdir()) == [database]
    assert "no such column" in shape.grade_text(every, "SELECT x FROM orders").error
    with pytest.raises(InputError, match="cannot be read"):
        context.build("shape", "sql", {"database": FILES["sql"]})


def test_a_query_that_fails_on_the_database_is_wrong_whatever_its_form(context, database):
    shape = context.build("shape", "sql", {"database": database})
    query = "SELECT orders.id FROM orders {} JOIN sqlite_master"
    assert not shape.agree(query.format("AS o"), query.format(""))


def test_scores_are_graded_by_their_distance(context):
    job = job_of(context, FILES["score"], options={"tolerance": 1})
    metrics = figures(job, lambda example: str(int(example.target) + 1))["metrics"]
    assert (job.task.metric, metrics["mae"], metrics["accuracy"]) == ("mae", 1, 1)
    assert metrics["spearman"] == pytest.approx(1) and job.task.shape.grade_text("?", "2").metrics["mae"] == 3


def test_a_shape_can_be_mixed_with_other_rewards(context):
    job = Job(context.with_settings(test_data=str(FILES["labels"]), rewards=["labels", "length@0.5"]))
    metrics = figures(job, lambda example: example.target)["metrics"]
    assert (job.task.metric, metrics["micro_f1"], metrics["reward"]) == ("micro_f1", 1, 1.5)


def test_label_sets_are_graded_label_by_label(context):
    job = job_of(context, FILES["labels"])
    model = figures(job, lambda example: dumps(json.loads(example.target)[:1]))
    assert job.task.metric == "micro_f1" and len(model["fields"]) == 4 and model["metrics"]["precision"] == 1
    assert model["ci95"][0] < model["metrics"]["micro_f1"] < model["ci95"][1] < 1


@pytest.mark.parametrize(
    ("name", "rival"),
    [("labels", "tfidf"), ("score", "tfidf"), ("entities", "seen-spans"), ("calls", "nearest")],
)
def test_a_rival_beats_the_commonest_answer_on_rows_that_it_has_not_seen(context, name, rival):
    job = job_of(context, FILES[name])
    shape, rows = job.task.shape, answered(job.task, job.examples("test"))
    metric = "function_accuracy" if name == "calls" else shape.metric

    def score(name):
        model = context.build("rival", name, {}).fit(TrainingData(rows[:45], shape=shape))
        replies = [model.predict(prompt_text(example.messages)) for example, _ in rows[45:]]
        return figure(shape, metric, replies, [reply for _, reply in rows[45:]])

    assert (
        rival in shape.rivals and (score(rival) - score("commonest")) * (-1 if name == "score" else 1) > 0.2
    )


@pytest.mark.parametrize(
    ("name", "reward"),
    [("labels", "exact"), ("score", "exact"), ("entities", "json-value"), ("calls", "f1"), ("sql", "f1")],
)
def test_a_run_of_an_earlier_release_resumes_with_its_reward(context, name, reward):
    stored = {"config": {"task": "dataset", "options": {}, "stages": []}, "stages": []}
    options = migrate.run(stored)["pinned"]["options"] | {"strict": True}
    assert job_of(context, FILES[name], options).task.rewards() == [reward]


def test_a_block_in_a_docstring_does_not_stand_for_the_function(context):
    target = 'def add(a, b):\n    """\n    ```python\n    add(1, 2)\n    ```\n    """\n    return a + b'
    assert (
        find_shape(context, Targets([target]), ["code"]).grade_text(target.replace("+", "-"), target).value
        == 0
    )


def test_a_review_that_quotes_code_is_asked_about(context):
    lines = [f"x = {n}" for n in range(20)]
    reviews = [f"The line\n```\n{line}\n```\nis unsafe, as it overwrites the counter." for line in lines]
    with pytest.raises(InputError, match="(?s)-o shape=code.*-o shape=text"):
        find_shape(context, Targets(reviews, lines))


def test_a_stored_shape_reads_numbers_as_the_fitted_one(context):
    fitted = find_shape(context, Targets([f"{n},5" for n in range(20)], column="answer"))
    stored = stored_shape(context, {"name": fitted.name, "learned": fitted.learned}, {})
    assert [stored.agree(reply, "1,500") for reply in ("1,5", "1500")] == [True, False]


def test_a_fallbacks_score_is_respelled_and_never_moved(context):
    shape = find_shape(context, Targets(list("2345") * 5), ["score"], {"tolerance": 1})
    assert [respelled(Reply(text), shape).text for text in ("4.0", "1", "3.5")] == ["4", "1", "3.5"]
