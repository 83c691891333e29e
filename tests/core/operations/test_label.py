import pytest

from tunewright import Context, Job, Settings


@pytest.fixture
def label(cli, jsonl, tmp_path):
    def label(rows, *flags, judge="scripted:m"):
        source, out = jsonl("in.jsonl", rows), tmp_path / "out.jsonl"
        return cli("data", "label", source, "--judge", judge, "--out", out, *flags)

    return label


def test_rows_are_marked_model_labelled_and_given_labels_stay(label, judge, jsonl):
    judge.script = lambda question: {"label": "SPAM" if "win" in question else "ham", "reasoning": "Why."}
    rows = [{"id": 1, "text": "win now"}, {"id": 2, "text": "win", "label": "ham"}, {"id": 3, "text": "hi"}]
    assert label(rows, "--labels", "spam,ham", "--json").json["labels"] == {"spam": 1, "ham": 1}
    first, given, last = jsonl("out.jsonl")
    assert given == rows[1] and last["label"] == "ham"
    assert first.pop("judged_by")["judge"] == "scripted:m"
    assert first == {**rows[0], "label": "spam", "label_source": "model-labelled", "label_reasoning": "Why."}
    assert label(rows, "--labels", "spam,ham").code == 0 and len(judge.questions) == 2


def test_an_unknown_label_is_no_label(label, judge, jsonl):
    judge.script = lambda question: {"label": "eggs" if "odd" in question else "ham"}
    outcome = label([{"text": "odd"}, {"text": "hi"}], "--labels", "spam,ham")
    assert outcome.code == 1 and "not an allowed one" in outcome.err
    assert [row["text"] for row in jsonl("out.jsonl")] == ["hi"]


def test_a_chat_log_becomes_rows_that_the_task_reads(label, judge, jsonl, registry, tmp_path):
    judge.script = lambda question: {"label": "RESPOND" if "help" in question else "IGNORE"}
    log = [
        {"roomId": "a", "author": {"name": "Kim"}, "content": {"text": "morning"}},
        {"roomId": "b", "author": {"name": "Lee"}, "content": {"text": "other room"}},
        {"roomId": "a", "author": {"name": "Sam"}, "content": {"text": "Ada, help"}},
    ]
    assert label(log, "--task", "should-respond", "--agent", "Ada").code == 0
    assert [entry["speaker"] for entry in jsonl("out.jsonl")[2]["history"]] == ["Kim", "Sam"]
    with Context(Settings(task="should-respond", test_data=str(tmp_path / "out.jsonl")), registry) as context:
        assert [example.target for example in Job(context).task.examples("test")] == [
            "IGNORE",
            "IGNORE",
            "RESPOND",
        ]


def test_a_chat_log_needs_the_agents_name(label, judge):
    outcome = label([{"speaker": "Kim", "text": "hi"}], "--task", "should-respond")
    assert outcome.code == 2 and "--agent" in outcome.err


def test_a_local_judge_always_picks_an_allowed_label(label, jsonl, tiny_model):
    rows = [{"text": f"message {n}"} for n in range(4)]
    assert label(rows, "--labels", "card,card lost,other", judge=f"local:{tiny_model}").code == 0
    labels = [row["label"] for row in jsonl("out.jsonl")]
    assert len(labels) == 4 and set(labels) <= {"card", "card lost", "other"}
