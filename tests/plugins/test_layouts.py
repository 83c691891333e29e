"""Exports of labelling and logging tools, in the forms that each tool's own description gives."""

import json

import pytest

from tests.data_files import FROZE, LOCKED, PAID, SEVERAL, TICKETS, write
from tunewright import Context, InputError, Job, Plugin, Settings, check_data
from tunewright.dataset import Layout, LayoutRow

TRIP, QUIET = "Fly to New York on Monday", "Nothing to see"
SPANS = [[7, 15, "CITY"], [19, 25, "DAY"]]
ENTITIES = [(TRIP, {"CITY": ["New York"], "DAY": ["Monday"]}), (QUIET, {})]


def result(name, kind, **value):
    return {"from_name": name, "to_name": "text", "type": kind, "value": value}


def chose(*labels, **more):
    return {"result": [result("topic", "choices", choices=list(labels))], "was_cancelled": False, **more}


def task(text, *annotations):
    return {"id": len(text), "data": {"text": text}, "annotations": annotations, "predictions": [chose("x")]}


def flat(text, number, **answers):
    about = {"annotator": 1, "annotation_id": number, "created_at": "2026-03-01", "lead_time": 2.5}
    return {"text": text, "id": len(text), **answers, **about}


def prodigy(text, answer="accept", **more):
    return {"text": text, "_input_hash": len(text), "_task_hash": 9, **more, "answer": answer}


def argilla(text, *values, statuses=None):
    statuses = statuses or ["submitted"] * len(values)
    responses = {"label.responses": list(values), "label.responses.users": ["u"] * len(values)}
    responses |= {"label.responses.status": statuses}
    responses = responses if values else dict.fromkeys(responses)
    return {"id": text[2:], "status": "completed", "text": text, **responses, "label.suggestion": "wrong"}


def generation(text, output, **more):
    asked = [{"role": "user", "content": text}]
    return {
        "traceId": text,
        "type": "GENERATION",
        "input": asked,
        "output": output,
        "level": "DEFAULT",
    } | more


def conll(*tags, line="{} {}"):
    sentences = [zip(TRIP.split(), tags, strict=True), ((word, "O") for word in QUIET.split())]
    return "\n\n".join("\n".join(line.format(*pair) for pair in sentence) for sentence in sentences)


def conllu(*words):
    lines = [f"{n}\t{word}\t_\t{kind}\t_\t_\t0\tdep\t_\t{misc}" for n, word, kind, misc in words]
    return "\n".join(["# sent_id = 1", "# text = Oslo, then", *lines, ""])


BIO = ("O", "O", "B-CITY", "I-CITY", "O", "B-DAY")
REGIONS = [{"start": a, "end": b, "text": TRIP[a:b], "labels": [kind]} for a, b, kind in SPANS]
MARKED = [{"start": a, "end": b, "label": kind} for a, b, kind in SPANS]
ASPECTS = [(f"About {a} {b}", f"{a}#{b}") for a in ("FOOD", "DRINKS") for b in ("PRICES", "QUALITY")]
CANCELLED = {"result": [], "was_cancelled": True}
FLAT = {
    "choices": (
        [*(flat(text, n, topic=label) for n, (text, label) in enumerate(TICKETS, 1)), flat("Not yet", None)],
        TICKETS,
    ),
    "several choices": (
        [flat(t, n, topic={"choices": c} if c[1:] else c[0]) for n, (t, c) in enumerate(SEVERAL, 1)],
        SEVERAL,
    ),
    "labels": ([flat(TRIP, 1, label=REGIONS), flat(QUIET, 2)], ENTITIES),
    "ratings": ([flat(PAID, 1, stars=[{"rating": 4}])], [(PAID, "4")]),
    "votes": (
        [flat(PAID, n, topic=label) for n, label in enumerate(["bug", "billing", "billing"], 1)],
        TICKETS[:1],
    ),
}
EXPORTS = {
    "fasttext.txt": ("".join(f"__label__{label} {text}\n" for text, label in TICKETS), TICKETS),
    "fasttext.train": (
        f"__label__billing __label__bug {PAID}\n{FROZE} __label__bug\n\n__label__access\t{LOCKED}\nHm\n",
        SEVERAL,
    ),
    "folders": (
        {"a/1.txt": f"Hello,\n{PAID}\n", "a/test.txt": FROZE, "training/1.txt": LOCKED, ".git/x": "y"},
        [(f"Hello,\n{PAID}", "a"), (FROZE, "a"), (LOCKED, "training")],
    ),
    "folders in splits, without extensions": (
        {"train/a/1": PAID, "train/b/2": FROZE, "train/unsup/3": QUIET, "test/a/4": LOCKED, "README": "Hi"},
        [(PAID, "a"), (FROZE, "b")],
    ),
    "intents.json": (
        json.dumps({"intents": [{"tag": "a", "patterns": [PAID, FROZE], "responses": ["Hm"]}, {"tag": "b"}]}),
        [(PAID, "a"), (FROZE, "a")],
    ),
    "bio.txt": (conll(*BIO), ENTITIES),
    "iob1.tsv": (conll("O", "O", "I-CITY", "I-CITY", "O", "I-DAY", line="{}\t{}"), ENTITIES),
    "bioes.conll": (conll("O", "O", "B-CITY", "E-CITY", "O", "S-DAY"), ENTITIES),
    "bilou.txt": (conll("O", "O", "B-CITY", "L-CITY", "O", "U-DAY"), ENTITIES),
    "io.txt": (conll("O", "O", "CITY", "CITY", "O", "DAY"), ENTITIES),
    "tag first.bio": (conll(*BIO, line="{1}\t{0}"), ENTITIES),
    "2003.txt": ("-DOCSTART- -X- -X- O\n\n" + conll(*BIO, line="{} NNP B-NP {}"), ENTITIES),
    "neighbours.txt": (
        '# O\n" O\nOslo I-CITY\nLima B-CITY\n',
        [('# " Oslo Lima', {"CITY": ["Oslo", "Lima"]})],
    ),
    "chinese.txt": ("去 O\n北 B-LOC\n京 I-LOC\n", [("去北京", {"LOC": ["北京"]})]),
    "entities.conllu": (
        conllu(
            (1, "Oslo", "PROPN", "SpaceAfter=No|NE=B-CITY"), (2, ",", "PUNCT", "_"), (3, "then", "ADV", "_")
        ),
        [("Oslo, then", {"CITY": ["Oslo"]})],
    ),
    "parts of speech.txt": (
        conllu(("1-2", "du", "_", "_"), (1, "de", "ADP", "_"), (2, "le", "DET", "_")),
        [("de le", {"ADP": ["de"], "DET": ["le"]})],
    ),
    "tokens.jsonl": (
        [{"tokens": TRIP.split(), "ner_tags": BIO}, {"tokens": QUIET.split(), "ner_tags": ["O"] * 3}],
        ENTITIES,
    ),
    "doccano labels.jsonl": (
        [{"id": 1, "text": t, "label": [c] if c else [], "Comments": []} for t, c in [(QUIET, ""), *TICKETS]],
        TICKETS,
    ),
    "doccano several.csv": ([{"id": 1, "text": t, "label": "#".join(c)} for t, c in SEVERAL], SEVERAL),
    "no doccano.csv": (
        [{"text": PAID, "label": "C#"}, {"text": FROZE, "label": "C"}],
        [(PAID, "C#"), (FROZE, "C")],
    ),
    "aspects.csv": (
        [{"text": text, "label": label} for text, label in ASPECTS],
        ASPECTS,
    ),
    "doccano spans.jsonl": (
        [{"text": TRIP, "label": SPANS[::-1], "Comments": []}, {"text": QUIET, "label": [], "Comments": []}],
        ENTITIES,
    ),
    "doccano half done.jsonl": (
        [{"data": TRIP, "label": SPANS}, *[{"data": QUIET, "label": [], "Comments": []}] * 10],
        ENTITIES[:1],
    ),
    "doccano relations.jsonl": (
        [
            {
                "text": TRIP,
                "entities": [{"start_offset": a, "end_offset": b, "label": kind} for a, b, kind in SPANS],
                "relations": [],
            }
        ],
        ENTITIES[:1],
    ),
    "doccano seq2seq.jsonl": (
        [{"id": 1, "text": PAID, "label": ["Payé deux fois", "J'ai payé deux fois"], "Comments": []}],
        [(PAID, "Payé deux fois")],
    ),
    "studio choices.json": (
        [*(task(t, CANCELLED, chose(c)) for t, c in TICKETS), task(QUIET, CANCELLED), task(TRIP)],
        TICKETS,
    ),
    "studio several.json": ([task(text, chose(*labels)) for text, labels in SEVERAL], SEVERAL),
    "studio votes.json": (
        [
            task(PAID, chose("bug"), chose("billing"), chose("billing")),
            task(FROZE, chose("access"), chose("access"), chose("bug", ground_truth=True)),
            task(LOCKED, chose("bug"), chose("access")),
        ],
        TICKETS[:2],
    ),
    "studio labels.json": (
        [
            task(
                TRIP, {"result": [*(result("label", "labels", **r) for r in REGIONS), {"type": "relation"}]}
            ),
            task(QUIET, {"result": []}),
        ],
        ENTITIES,
    ),
    "studio ratings.json": (
        [task(PAID, *({"result": [result("stars", "rating", rating=n)]} for n in (5, 1, 4)))],
        [(PAID, "4")],
    ),
    "studio text.json": (
        [task(PAID, {"result": [result("text", "textarea", text=["Sorry"])]})],
        [(PAID, "Sorry")],
    ),
    "studio taxonomy.json": (
        [task(PAID, {"result": [result("kind", "taxonomy", taxonomy=[["money", "twice"]])]})],
        [(PAID, "money > twice")],
    ),
    **{f"studio flat {name}{suffix}": case for name, case in FLAT.items() for suffix in (".json", ".csv")},
    "prodigy choice.jsonl": (
        [
            *(prodigy(text, accept=[label]) for text, label in TICKETS),
            prodigy(TRIP, "reject", accept=["bug"]),
            prodigy(QUIET, "ignore", accept=[]),
        ],
        TICKETS,
    ),
    "prodigy votes.jsonl": (
        [
            prodigy(PAID, "ignore", accept=[]),
            *(prodigy(PAID, accept=[label]) for label in ("bug", "billing", "billing")),
            prodigy(FROZE, accept=["bug"]),
            *(prodigy(LOCKED, accept=[label]) for label in ("bug", "access")),
        ],
        TICKETS[:2],
    ),
    "prodigy binary votes.jsonl": (
        [prodigy(PAID, answer, label="BILLING") for answer in ("reject", "accept", "accept")],
        [(PAID, "accept")],
    ),
    "prodigy numbered.jsonl": (
        [prodigy(PAID, options=[{"id": 0, "text": "billing"}], accept=[0])],
        TICKETS[:1],
    ),
    "prodigy spans.jsonl": (
        [prodigy(TRIP, spans=MARKED), prodigy(QUIET), prodigy(PAID, "reject", spans=[])],
        ENTITIES,
    ),
    "prodigy binary.jsonl": (
        [prodigy(t, a, label="BILLING") for t, a in [(PAID, "accept"), (FROZE, "reject"), (TRIP, "ignore")]],
        [(PAID, "accept"), (FROZE, "reject")],
    ),
    "prodigy highlighted.jsonl": (
        [
            prodigy(TRIP, label="TRAVEL", spans=MARKED, _view_id="classification"),
            prodigy(FROZE, "reject", label="TRAVEL", _view_id="classification"),
        ],
        [(TRIP, "accept"), (FROZE, "reject")],
    ),
    "prodigy respelled.jsonl": (
        [prodigy(PAID, label="BILLING"), prodigy(FROZE, "reject", label="Billing ")],
        [(PAID, "accept"), (FROZE, "reject")],
    ),
    "prodigy two labels.jsonl": (
        [prodigy(PAID, label="BILLING"), prodigy(PAID, "reject", label="BUG")],
        [(f"text: {PAID}\n\nlabel: BILLING", "accept"), (f"text: {PAID}\n\nlabel: BUG", "reject")],
    ),
    "prodigy one span.jsonl": (
        [prodigy(TRIP, "reject", spans=MARKED[:1], _view_id="ner")],
        [(f"text: {TRIP}\n\nspan: New York\n\nlabel: CITY", "reject")],
    ),
    **{
        f"argilla{suffix}": (
            [
                argilla(PAID, "bug", "billing", "billing"),
                argilla(FROZE, "access", "bug", statuses=["draft", "submitted"]),
                argilla(QUIET),
                argilla(TRIP, "bug", statuses=["discarded"]),
            ],
            TICKETS[:2],
        )
        for suffix in (".jsonl", ".csv")
    },
    "argilla several.jsonl": ([argilla(text, labels) for text, labels in SEVERAL], SEVERAL),
    "argilla spans.jsonl": ([argilla(TRIP, MARKED), argilla(QUIET, [])], ENTITIES),
    "argilla nested.json": (
        [
            {"fields": {"text": t}, "responses": {"label": [{"value": c, "user_id": "u"}]}, "suggestions": {}}
            for t, c in TICKETS
        ],
        TICKETS,
    ),
    **{
        f"langfuse{suffix}": (
            [
                generation(PAID, {"role": "assistant", "content": "billing", "tool_calls": None}),
                generation(FROZE, '"bug"', input=FROZE),
                generation(QUIET, "Timeout", level="ERROR"),
                generation(TRIP, {"documents": []}, type="SPAN", input="a search"),
                generation(LOCKED, None),
            ],
            TICKETS[:2],
        )
        for suffix in (".jsonl", ".csv")
    },
    "langfuse traces.jsonl": (
        [
            {
                "timestamp": 1,
                "name": "f",
                "tags": [],
                "input": {"args": [PAID], "kwargs": {}},
                "output": "billing",
            }
        ],
        TICKETS[:1],
    ),
    "langfuse items.jsonl": (
        [
            {"status": "ACTIVE", "input": {"question": PAID}, "expectedOutput": "billing"},
            {"status": "ARCHIVED", "input": {"question": FROZE}, "expectedOutput": "bug"},
        ],
        TICKETS[:1],
    ),
    "langfuse objects.csv": (
        [{"input": {"from": "Ann", "body": PAID}, "expected_output": {"desk": "billing"}}],
        [(f"from: Ann\n\nbody: {PAID}", {"desk": "billing"})],
    ),
    "human.csv": ([{"text": f"### Human: {t}### Assistant: {c}"} for t, c in TICKETS], TICKETS),
    "turns.jsonl": (
        [{"text": "### Human: a### Assistant: b### Human: c### Assistant: d### Human: e"}],
        [("a", "b", "c", "d")],
    ),
    "alpaca.jsonl": (
        [{"text": f"Hi.\n\n### Instruction:\nSort\n\n### Input:\n{PAID}\n\n### Response:\nbug</s>"}],
        [("Hi.", f"Sort\n\n{PAID}", "bug")],
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_teaches_what_its_annotators_said(learned, name):
    content, expected = EXPORTS[name]
    assert learned(name, content) == expected


def test_rows_without_an_answer_are_counted_and_bad_ones_placed(registry, tmp_path):
    rows = [task(PAID, chose("billing")), task(QUIET, CANCELLED), task(FROZE, {"result": [{}]})]
    path = write(tmp_path / "a.jsonl", rows)
    path.write_text(path.read_text() + "{broken\n")
    report = check_data(path, registry=registry)
    assert (report["layout"], report["rows"], report["usable"]) == ("label-studio", 4, 1)
    assert [problem["line"] for problem in report["problems"]] == [3, 4]
    assert report["warnings"] == ["1 row is left out: they are cancelled, or have no annotation."]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.conll", conll(*BIO) + "\n\nOslo B-CITY\nalone\n", "line 12, row 3: .*'alone' does not have"),
        ("a.jsonl", [{"text": PAID, "label": SPANS}], "the span from 7 to 15 marks no words"),
        ("a.json", [task(PAID, {"result": [result("box", "rectangle", x=1)]})], "only annotations of text"),
    ],
)
def test_a_record_that_does_not_fit_is_a_bad_row(learned, name, content, said):
    with pytest.raises(InputError, match=said):
        learned(name, content)


def test_of_two_questions_the_user_chooses(learned):
    rows = [task(PAID, {"result": [*chose("billing")["result"], result("stars", "rating", rating=2)]})]
    with pytest.raises(InputError, match="-o target=topic, or -o target=stars.*-o target=topic,stars"):
        learned("a.json", rows)
    assert learned("a.json", rows, target="stars") == [(PAID, "2")]
    assert learned("a.json", rows, target="topic,stars") == [(PAID, {"topic": "billing", "stars": 2})]


def test_a_path_into_the_tools_own_fields_still_works(learned):
    path = "predictions.0.result.0.value.choices.0"
    assert learned("a.json", [task(PAID, chose("billing"))], input="data.text", target=path) == [(PAID, "x")]
    assert learned("a.jsonl", [argilla(PAID, "billing")], target="label.responses.0") == TICKETS[:1]


def test_naming_one_of_the_tools_own_fields_does_not_drop_the_layout(learned):
    with pytest.raises(InputError, match="no column 'comments'.*read as doccano"):
        learned("a.jsonl", [{"text": TRIP, "label": SPANS, "Comments": []}], unused=["comments"])


def test_a_table_of_expected_outputs_keeps_its_system_prompt_and_ids(learned, registry, tmp_path):
    rows = [
        {"input": text, "expected_output": label, "system_prompt": "Sort it.", "conversation_id": f"c{n}"}
        for n, (text, label) in enumerate(TICKETS)
    ]
    assert learned("a.csv", rows) == [("Sort it.", *ticket) for ticket in TICKETS]
    assert "keeps rows in one split" in str(check_data(tmp_path / "a.csv", registry=registry))


def test_a_column_that_langfuse_does_not_know_is_named(learned, registry, tmp_path):
    rows = [{"input": t, "expected_output": c, "product": "lamp", "createdAt": "today"} for t, c in TICKETS]
    report = check_data(write(tmp_path / "a.jsonl", rows), registry=registry)
    assert "does not see: product. To show" in str(report["warnings"])
    assert "lamp" in learned("a.jsonl", rows, input=["input", "product"], target="expected_output")[0][0]


def test_a_class_beside_spans_is_a_second_question(learned):
    rows = [{"text": TRIP, "label": "travel", "entities": MARKED}]
    with pytest.raises(InputError, match="-o target=label, or -o target=entities"):
        learned("a.jsonl", rows)
    assert learned("a.jsonl", rows, target="label") == [(TRIP, "travel")]
    assert learned("a.jsonl", rows, target="entities") == ENTITIES[:1]


ONE_EACH = [task(f"Row {n}", chose(label)) for n, label in enumerate(["bug", "access"] * 3)]


@pytest.mark.parametrize(
    "training",
    [
        ONE_EACH,
        ONE_EACH[:2],
        [{"text": f"Row {n}", "label": label} for n, label in enumerate(["bug", "access"] * 3)],
        None,
    ],
    ids=["an export", "labels that do not repeat", "plain rows", "an adapter alone"],
)
def test_a_test_row_with_two_labels_makes_no_lists_of_the_others(registry, tmp_path, training):
    test = write(tmp_path / "test.jsonl", [task(text, chose(*labels)) for text, labels in SEVERAL])
    given = (
        {"data": str(write(tmp_path / "train.jsonl", training))} if training else {"trained_shape": "label"}
    )
    with Context(
        Settings(test_data=str(test), options={"validation_share": 0}, **given), registry
    ) as context:
        assert [example.target for example in Job(context).task.examples("test")] == ["bug", "access"]


@pytest.mark.parametrize(
    "first",
    [[task(text, chose(label)) for text, label in TICKETS], [{"text": t, "label": a} for t, a in TICKETS]],
    ids=["an export", "plain rows"],
)
def test_a_further_training_file_keeps_its_rows_with_several_labels(registry, tmp_path, first):
    more = [task("Hello" + "!" * n, chose(*labels)) for n, (_, labels) in enumerate(SEVERAL * 3)]
    files = {
        "data": str(write(tmp_path / "a.jsonl", first)),
        "more_data": [str(write(tmp_path / "b.jsonl", more))],
    }
    with Context(Settings(**files, options={"validation_share": 0, "test_share": 0}), registry) as context:
        job = Job(context)
        learned = [job.task.shape.labels_of(example.target) for example in job.task.examples("train")]
    assert sorted(map(sorted, learned)) == sorted(
        [[a] for _, a in TICKETS] + [sorted(a) for _, a in SEVERAL * 3]
    )


def test_a_layout_can_be_declined_or_named(learned):
    assert learned("a.txt", "__label__a b\n", layout="none") == [("__label__a b",)]
    assert learned("a.txt", "__label__a b\nc\nd\n", layout="fasttext") == [("b", "a")]
    with pytest.raises(InputError, match="Did you mean 'fasttext'"):
        learned("a.txt", "a\n", layout="fastext")


def test_two_layouts_that_fit_are_asked_about(learned, registry):
    class Any(Layout):
        recognises = staticmethod(lambda source: True)

        def read(self, record):
            return LayoutRow(record)

    registry.add("layout", Plugin("any", Any))
    with pytest.raises(InputError, match="-o layout=any or -o layout=fasttext"):
        learned("a.txt", "__label__a b\n")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "It was late\nWe went home\n\nShe said no\nHe said yes\n"),
        ("a.tsv", "text\tlabel\nhello\tO\nthere you are\tB-1\n"),
        ("a.jsonl", [{"text": "### Question: why is it so?"}]),
        ("a.jsonl", [{"text": "Merge it?", "answer": "accept"}]),
        ("languages", {f"{to}/{side}.txt": f"{to} {side}" for to in "ab" for side in ("train", "test")}),
        ("books", {"one/a.txt": "Once", "two/b.txt": "Twice"}),
    ],
)
def test_a_plain_file_has_no_layout(registry, tmp_path, name, content):
    assert check_data(write(tmp_path / name, content), registry=registry)["layout"] is None


def test_predict_answers_every_task_and_keeps_its_fields(cli, label_run, tmp_path):
    tasks = [task("101 a"), task("102 b", CANCELLED)]
    answered = cli("predict", label_run, write(tmp_path / "a.json", tasks)).out.splitlines()
    found = [(row["data"]["text"], row["prediction"]) for row in map(json.loads, answered)]
    assert found == [("101 a", "first"), ("102 b", "second")]


@pytest.mark.parametrize("start", [14, 15], ids=["characters", "UTF-16 units"])
def test_a_span_after_an_emoji_marks_its_word(learned, start):
    text = "Hi 👋 I fly to Oslo today"
    rows = [{"text": text, "label": [[start, start + 4, "CITY"]], "Comments": []}]
    assert learned("a.jsonl", rows) == [(text, {"CITY": ["Oslo"]})]


@pytest.mark.parametrize(
    "row",
    [
        {"sentence": TRIP, "label": SPANS},
        {"text": TRIP, "entities": [{"start": a, "end": b, "type": kind} for a, b, kind in SPANS]},
    ],
)
def test_offsets_are_never_learned(learned, row):
    assert learned("a.jsonl", [row]) == ENTITIES[:1]


def test_an_older_doccano_export_teaches_no_unopened_text(learned):
    rows = [{"id": n, "data": TRIP, "label": SPANS * (n < 2)} for n in range(30)]
    assert learned("a.jsonl", rows) == ENTITIES[:1] * 2


def test_argillas_first_version_gives_its_submitted_values(learned):
    def row(text, *given):
        responses = [{"user_id": "u", "value": value, "status": status} for value, status in given]
        return {"text": text, "label": responses, "label-suggestion": "wrong", "external_id": None}

    rows = [
        *(row(text, (label, "submitted")) for text, label in TICKETS),
        row(QUIET, ("bug", "draft")),
        row(TRIP),
    ]
    assert learned("a.jsonl", rows) == TICKETS


def test_prodigy_never_teaches_only_accept(learned):
    assert learned("a.jsonl", [prodigy(text, label=label) for text, label in TICKETS]) == TICKETS
    typed = [prodigy(text, field_id="topic", topic=label) for text, label in TICKETS]
    assert learned("b.jsonl", typed) == TICKETS


RATED = [{"prompt": f"Why is {n} late?", "response": f"It left on day {n}."} for n in range(6)]


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("a.json", [task("", chose("good")) | {"data": row} for row in RATED], {}),
        ("a.csv", [row | {"quality": n % 2} for n, row in enumerate(RATED)], {"target": "quality"}),
    ],
)
def test_a_reply_that_is_rated_is_not_hidden_unasked(learned, name, rows, options):
    with pytest.raises(InputError, match="should read 'response' too.*-o input=prompt,response"):
        learned(name, rows, **options)
    if name == "a.csv":  # as a stored run reads it
        assert "It left" not in learned(name, rows, layout="none", **options)[0][0]
    assert "It left" in learned(name, rows, input=["prompt", "response"], **options)[0][0]


def test_a_query_beside_its_question_is_suggested_as_the_target(learned):
    rows = [{"query": f"SELECT a FROM t{n}", "question": f"What is in table {n}?"} for n in range(6)]
    with pytest.raises(InputError, match=r"as in -o input=question -o target=query\."):
        learned("a.jsonl", rows)


@pytest.mark.parametrize(
    "row",
    [
        {"utterance": TRIP, "intent": "travel", "entities": MARKED},
        {"tokens": TRIP.split(), "slots": BIO, "intent": "travel"},
    ],
)
def test_an_answer_beside_spans_is_asked_about(learned, row):
    with pytest.raises(InputError, match="answers 2 questions"):
        learned("a.jsonl", [row])
    assert learned("a.jsonl", [row], target="intent") == [(TRIP, "travel")]


def test_a_type_may_have_a_space(learned):
    tags = [tag.replace("CITY", "Big City") for tag in BIO]
    assert learned("a.conll", conll(*tags, line="{}\t{}"))[0][1]["Big City"] == ["New York"]


def test_a_table_with_fasttexts_labels_stays_a_table(learned):
    table = "category,text\n" + "".join(f"__label__{label},{text}\n" for text, label in TICKETS)
    assert learned("a.csv", table) == [(text, f"__label__{label}") for text, label in TICKETS]


def test_a_class_folders_files_may_be_named_after_their_split(learned):
    files = {"a/train_0.txt": PAID, "a/train_1.txt": FROZE, "b/train_0.txt": LOCKED}
    assert learned("folder", files) == [(PAID, "a"), (FROZE, "a"), (LOCKED, "b")]


def test_a_logs_quality_marks_are_asked_about(learned):
    rows = [{"trace_id": n, "input": f"Why {n}?", "output": f"As {n}.", "thumbs_up": n < 2} for n in range(4)]
    with pytest.raises(InputError, match="-o score=thumbs_up"):
        learned("a.jsonl", rows)
    assert len(learned("a.jsonl", rows, score="thumbs_up")) == 2


def test_langchains_tools_and_anthropics_blocks_are_read_as_those(learned):
    tool = {"role": "tool", "content": {"type": "function", "function": {"name": "find"}}}
    row = generation(PAID, [{"type": "text", "text": "billing", "citations": None}])
    assert learned("a.jsonl", [row | {"input": [*row["input"], tool]}]) == TICKETS[:1]
