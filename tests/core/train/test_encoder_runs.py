"""Runs with the encoder student: its shapes, how it is chosen, resuming, few rows, and what it refuses."""

import json
import shutil

import numpy as np
import pytest

from tests.label_files import label_rows, write_csv, write_jsonl
from tunewright import Example, InputError, evaluate_models, load_adapter, train_adapter
from tunewright.adapters import models
from tunewright.run.student import LEAST_SKILL, _are_chats, _skill
from tunewright.train.loop import Loop
from tunewright.train.unlabelled import guess_labels
from tunewright.tuned.model import TunedModel
from tunewright_plugins.rivals.classifiers import Embedded

WORDS = {"red": "xx", "green": "yy", "a/b": "zz"}


def tagged_rows(count):
    sets = ([label for bit, label in enumerate(WORDS) if n >> bit & 1] for n in range(count))
    return [{"text": f"{n} {' '.join(map(WORDS.get, tags))}", "labels": tags} for n, tags in enumerate(sets)]


def scored_rows(count, levels):
    return [
        {"text": f"{n} {'x ' * (n % levels)}{'y ' * (levels - n % levels)}", "target": 1 + n % levels / 2}
        for n in range(count)
    ]


@pytest.fixture
def default_encoder(tiny_encoder, tiny_model, monkeypatch):
    monkeypatch.setenv("TUNEWRIGHT_ENCODER", tiny_encoder)
    monkeypatch.setattr("tunewright_backends.torch.backend.SMALL_MODEL", tiny_model)
    return tiny_encoder


def answers(run, texts):
    with TunedModel.open(run) as tuned:
        tuned.load()
        return [each.value for each in tuned.predict(texts)]


def test_an_encoder_learns_several_labels_or_none(tiny_encoder, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", tagged_rows(160))
    run = train_adapter(tmp_path / "run", data=data, model=tiny_encoder, steps=60, lr=2e-2)
    assert answers(run, ["500 xx zz", "500 yy", "500"]) == [["a/b", "red"], ["green"], []]


@pytest.mark.parametrize("levels", [4, 16])
def test_an_encoder_learns_a_score(levels, tiny_encoder, tmp_path):
    data = write_csv(tmp_path / "rows.csv", scored_rows(160, levels))
    run = train_adapter(tmp_path / "run", data=data, model=tiny_encoder, steps=50, lr=1e-2)
    assert load_adapter(run).record.head.interpolates == (levels > 12)
    rows = scored_rows(320, levels)[-levels:]
    found = answers(run, [row["text"] for row in rows])
    assert found == pytest.approx([row["target"] for row in rows], abs=0.05 * levels)


def test_a_resumed_encoder_ends_as_an_unbroken_one_and_keeps_its_student(
    default_encoder, tmp_path, monkeypatch
):
    data = write_csv(tmp_path / "rows.csv", label_rows(range(100, 200)))
    whole, step = train_adapter(tmp_path / "whole", data=data, steps=6), Loop._step

    def interrupted(loop, number):
        if number == 3:
            raise KeyboardInterrupt
        step(loop, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_step", interrupted)
        train_adapter(tmp_path / "broken", data=data, steps=6)
    monkeypatch.setenv("TUNEWRIGHT_ENCODER", "none")
    resumed = train_adapter(tmp_path / "broken", data=data, steps=6, resume=True)
    assert resumed.record["student"] == "encoder"
    assert load_adapter(resumed).digest() == load_adapter(whole).digest()


def test_an_encoder_that_goes_on_keeps_its_labels_and_gains_new_ones(encoder_run, tmp_path):
    rows = [{"text": f"{n} zzz", "label": "another"} for n in range(300, 340)] + label_rows(range(340, 420))
    data = write_csv(tmp_path / "more.csv", rows)
    run = train_adapter(tmp_path / "run", data=data, start=encoder_run, steps=20, lr=5e-3)
    assert load_adapter(run).record.head.labels == ["first", "second", "another"]
    assert answers(run, ["777 a", "777 b", "777 zzz"]) == ["first", "second", "another"]


@pytest.mark.parametrize("at_hand", [True, False])
def test_an_encoder_that_goes_on_keeps_the_vectors_of_its_earlier_rows(
    at_hand, encoder_run, tmp_path, monkeypatch
):
    if not at_hand:
        monkeypatch.setattr(TunedModel, "examples", lambda *_: [])
    data = write_csv(tmp_path / "more.csv", label_rows(range(400, 460)))
    adapter = load_adapter(train_adapter(tmp_path / "run", data=data, start=encoder_run, steps=1, lr=1e-5))
    assert len(adapter.vectors) == len(adapter.trained_rows) > 170
    assert (load_adapter(encoder_run).vectors @ adapter.vectors.T).max(1).min() > 0.99


CHAT = "ann: hello {n}\nbob: hi\nann: {who}, well?"
CHATS = [
    {"text": CHAT.format(n=n // 2, who=["ab", "ba"][n % 2]), "label": "ab"[n % 4 // 2]} for n in range(120)
]
PROMPTED = [
    {
        "messages": [
            {"role": role, "content": text}
            for role, text in zip(
                ("system", "user", "assistant"), (f"Rule {n % 2}", f"row {n}", "ab"[n % 2]), strict=True
            )
        ]
    }
    for n in range(30)
]
FREE_TEXT = [{"prompt": f"say {n}", "completion": f"I have said the number {n} now"} for n in range(20)]


@pytest.mark.parametrize(
    ("rows", "flags", "student", "reason"),
    [
        (label_rows(range(100, 200)), [], "encoder", "the shape is label"),
        (label_rows(range(100, 200)), ["--max-tokens", "99"], "decoder", "max_tokens"),
        (label_rows(range(100, 200)), ["--student", "decoder"], "decoder", None),
        (CHATS, [], "decoder", "conversations"),
        (PROMPTED, [], "decoder", "system prompts differ"),
        (FREE_TEXT, [], "decoder", "not a label"),
    ],
)
def test_the_data_picks_the_student(rows, flags, student, reason, default_encoder, cli, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    outcome = cli("train", "--data", data, "--steps", 1, "--out", tmp_path / "run", "--json", *flags)
    assert outcome.json["student"] == load_adapter(tmp_path / "run").record.student == student
    assert reason is None or reason in outcome.json["run"]["student_reason"] in outcome.err


def test_a_recipe_that_publishes_still_gets_an_encoder(default_encoder, cli, tmp_path):
    data = write_csv(tmp_path / "rows.csv", label_rows(range(100, 200)))
    publish = f'repo = "{tmp_path}/release", publisher = "folder", allow_unproven = true'
    stages = f'stages = [{{kind = "sft", steps = 1}}, {{kind = "publish", {publish}}}]'
    (tmp_path / "recipe.toml").write_text(f'data = "{data}"\n{stages}')
    outcome = cli("run", tmp_path / "recipe.toml", "--out", tmp_path / "run")
    assert outcome.code == 0, outcome.err
    assert load_adapter(tmp_path / "release").record.student == "encoder"


def test_who_spoke_keeps_should_respond_with_the_decoder(default_encoder, tmp_path):
    run = train_adapter(
        tmp_path / "run",
        task="should-respond",
        steps=1,
        options={"train_rows": 100, "train.safeguard": False},
    )
    assert run.record["student"] == "decoder"
    assert "conversations" in run.record["student_reason"]


def test_texts_that_an_english_vocabulary_splits_get_the_multilingual_encoder(tiny_encoder, monkeypatch):
    monkeypatch.delenv("TUNEWRIGHT_ENCODER")
    monkeypatch.setattr(models, "ENGLISH_ENCODER", tiny_encoder)  # its words are single letters
    assert models.default_encoder(["a b c, 12345!"]) == tiny_encoder
    assert models.default_encoder(["wo ist meine Karte"]) == models.MULTILINGUAL_ENCODER
    assert models.default_encoder(["kubelet evicts the daemonset"]) == tiny_encoder
    assert models.default_encoder(["卡"]) == models.MULTILINGUAL_ENCODER


def test_one_row_with_a_repeated_heading_does_not_make_columns_a_conversation():
    texts = [f"subject: {n}\n\nbody: it fails" for n in range(50)]
    texts[0] += "\nError: timeout\nError: retry failed"
    assert not _are_chats([Example(text, [{"role": "user", "content": text}]) for text in texts])


@pytest.mark.parametrize(("signal", "is_learned"), [(3.0, True), (0.0, False)])
def test_a_rare_label_counts_in_the_trial(signal, is_learned):
    rare = np.arange(500) < 15
    vectors = np.random.default_rng(0).normal(size=(500, 32)) + np.outer(signal * rare, np.eye(32)[0])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert (_skill(vectors, np.eye(2)[rare.astype(int)]) > LEAST_SKILL) == is_learned


def test_the_rival_reads_the_end_of_a_long_text(tiny_encoder):
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(tiny_encoder)
    one, other, short = Embedded(encoder).vectors(["a " * 100 + "b " * 40, "a " * 100 + "c " * 40, " a b."])
    assert one @ other < 0.9999
    np.testing.assert_allclose(short, encoder.encode(" a b.", normalize_embeddings=True), atol=1e-5)


def test_scores_beyond_the_scale_of_the_start_are_refused(tiny_encoder, tmp_path):
    def rows(top):
        scored = [{"input": f"{n} a", "target": 1 + n % top} for n in range(100, 200)]
        return {"data": write_csv(tmp_path / f"{top}.csv", scored), "options": {"shape": "score"}, "steps": 1}

    train_adapter(tmp_path / "first", model=tiny_encoder, **rows(5))
    with pytest.raises(InputError, match="from 1 to 5, and these rows go from 1 to 10"):
        train_adapter(tmp_path / "second", start=tmp_path / "first", **rows(10))


@pytest.mark.parametrize(
    "command",
    [
        ["train", "--method", "grpo", "--from"],
        ["train", "--method", "dpo", "--from"],
        ["export", "--format", "mlx"],
        ["export", "--format", "gguf"],
        ["export", "--format", "merged"],
    ],
)
def test_what_needs_a_language_model_refuses_an_encoder(command, encoder_run, cli, tmp_path):
    outcome = cli(*command, encoder_run, "--out", tmp_path / "out")
    assert (outcome.code, "--student decoder" in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "out").exists()


def test_an_adapter_without_its_head_is_refused(encoder_run, tmp_path):
    shutil.copytree(encoder_run / "adapter", tmp_path / "copy", ignore=shutil.ignore_patterns("head.*"))
    with pytest.raises(InputError, match="head.safetensors is missing"):
        load_adapter(tmp_path / "copy")


def test_embeddings_is_a_default_rival_and_nothing_is_better_without_it(
    encoder_run, default_encoder, monkeypatch
):
    found = {rival["name"]: rival for rival in evaluate_models(encoder_run)["baselines"]}
    assert found["embeddings"]["metrics"]["accuracy"] > 0.8
    monkeypatch.setenv("TUNEWRIGHT_ENCODER", "/no/such/folder")
    result = evaluate_models(encoder_run)
    assert "strongest rival" in result["failed_rivals"]["embeddings"]
    assert result["conclusion"]["verdict"] == "unclear"


def test_few_rows_are_all_trained_on_and_judged_by_cross_validation(tiny_encoder, tiny_model, cli, tmp_path):
    data = write_csv(tmp_path / "rows.csv", label_rows(range(100, 130)))
    run = train_adapter(tmp_path / "run", data=data, model=tiny_encoder, steps=2)
    assert len(load_adapter(run).trained_rows) == 30
    outcome = cli("eval", "--adapter", run, "--out", tmp_path / "eval")
    assert "30 cross-validation examples" in outcome.out, outcome.err
    result = json.loads((tmp_path / "eval/eval.json").read_text())
    assert (result["folds"], result["rival_rows"], result["models"][-1]["graded"]) == (5, 24, 30)
    assert cli("calibrate", run).code == 2
    card = cli(
        "publish",
        run,
        tmp_path / "release",
        "--publisher",
        "folder",
        "--evidence",
        tmp_path / "eval",
        "--allow-unproven",
        "--json",
    )
    assert "These scores come from cross-validation" in card.json["card"]
    write_csv(data, label_rows(range(100, 200)))
    assert "Evaluate it on new rows" in cli("eval", "--adapter", run).err
    write_csv(data, label_rows(range(100, 130)))
    # A later run on the same file holds rows out as usual.
    decoder = train_adapter(tmp_path / "decoder", data=data, model=tiny_model, steps=1)
    assert len(load_adapter(decoder).trained_rows) < 30


def test_few_rows_are_held_out_where_another_adapter_is_compared(encoder_run, tiny_encoder, cli, tmp_path):
    data = write_csv(tmp_path / "rows.csv", label_rows(range(400, 430)))
    compare = f'kind = "eval", adapters = {{old = "{encoder_run}"}}'
    stages = f'stages = [{{kind = "sft", steps = 1}}, {{{compare}}}]'
    (tmp_path / "recipe.toml").write_text(f'data = "{data}"\nmodel = "{tiny_encoder}"\n{stages}')
    outcome = cli("run", tmp_path / "recipe.toml", "--out", tmp_path / "run")
    assert outcome.code == 0, outcome.err
    assert len(load_adapter(tmp_path / "run").trained_rows) < 30


def test_few_rows_are_held_out_where_several_processes_evaluate(tiny_encoder, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tunewright.run.student.launched_as", lambda: (0, 2))
    data = write_csv(tmp_path / "rows.csv", label_rows(range(400, 430)))
    stages = 'stages = [{kind = "sft", steps = 1}, {kind = "eval", rivals = ["none"]}]'
    (tmp_path / "recipe.toml").write_text(f'data = "{data}"\nmodel = "{tiny_encoder}"\n{stages}')
    outcome = cli("run", tmp_path / "recipe.toml", "--out", tmp_path / "run")
    assert outcome.code == 0, outcome.err
    assert len(load_adapter(tmp_path / "run").trained_rows) < 30


def test_unlabelled_rows_are_kept_only_where_they_help():
    random = np.random.default_rng(0)

    def rings(sides):
        """Two circles around one centre, which no line parts."""
        angles = random.uniform(0, 2 * np.pi, len(sides))
        return (1 + 0.3 * sides[:, None]) * np.c_[np.cos(angles), np.sin(angles)]

    labels, sides = np.arange(60) % 2, np.arange(400) % 2
    known, others = rings(labels), rings(sides)
    guesses = guess_labels(np.r_[known, 9 + others, others], labels, 60)
    assert len(guesses) == 279 and min(guesses) >= 400
    assert np.mean([sides[at - 400] == label for at, label in guesses.items()]) > 0.97
    apart = np.r_[known + 9 * labels[:, None], random.normal(size=(200, 2))]
    assert guess_labels(apart, labels, 60) == {}
    # Labelled neighbours alone beat a line too, and that is no merit of the unlabelled rows.
    assert guess_labels(np.r_[known, known[:1]], labels, 60) == {}
    assert guess_labels(np.r_[known, 9 + others], labels, 60) == {}


def test_unlabelled_relatives_of_held_out_rows_are_left_out(tiny_encoder, tmp_path, monkeypatch):
    def all_first(vectors, labels, rows):
        return dict.fromkeys(range(len(vectors) - len(labels)), 0)

    monkeypatch.setattr("tunewright.train.encoder.guess_labels", all_first)
    data = write_csv(tmp_path / "rows.csv", label_rows(range(100, 200)))
    texts = [{"text": f"{row['text'].upper()}!"} for row in label_rows(range(100, 210))]
    more = write_csv(tmp_path / "more.csv", texts)
    run = train_adapter(tmp_path / "run", data=data, model=tiny_encoder, steps=1, unlabelled=more)
    assert evaluate_models(run)["left_out"] == {}
    fresh = write_csv(tmp_path / "fresh.csv", label_rows(range(200, 230)))
    assert evaluate_models(run, data=fresh)["left_out"] == {"trained_on": 10}


@pytest.mark.parametrize("grades", [("1.0", "2.0", "3.0"), ("1", "1.5", "2")])
def test_a_score_and_its_probabilities_are_spelled_as_in_the_rows(grades, tiny_encoder, tmp_path):
    data = write_csv(tmp_path / "rows.csv", [{"text": f"{n}", "output": grades[n % 3]} for n in range(60)])
    run = train_adapter(tmp_path / "run", data=data, model=tiny_encoder, steps=1, options={"shape": "score"})
    with TunedModel.open(run) as tuned:
        tuned.load()
        found = tuned.predict(list(map(str, range(9))))
    assert all(each.text in grades and set(each.probabilities) == set(grades) for each in found)


def test_labels_that_are_addresses_are_stored_whole(tiny_encoder, tmp_path):
    labels = [f"https://help.example.com/article?id={n}" for n in (12, 57)]
    data = write_csv(tmp_path / "rows.csv", [{"text": f"{n}", "label": labels[n % 2]} for n in range(20)])
    run = train_adapter(tmp_path / "run", data=data, model=tiny_encoder, steps=1)
    assert load_adapter(run).record.head.labels == labels


def test_a_row_that_is_too_long_to_read_is_left_out(tiny_encoder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tunewright.train.encoder.MOST_CHARACTERS", 50)
    data = write_csv(tmp_path / "rows.csv", [*label_rows(range(20)), {"text": "a " * 50, "label": "first"}])
    run = train_adapter(tmp_path / "run", data=data, model=tiny_encoder, steps=1)
    assert len(load_adapter(run).trained_rows) == 20 and "1 train rows have over 50" in caplog.text


def test_the_backends_options_reach_an_encoder_where_mlx_is_the_default(
    default_encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr("tunewright.host.context.default_backend", lambda: "mlx")
    data = write_csv(tmp_path / "rows.csv", label_rows(range(20)))
    run = train_adapter(tmp_path / "run", data=data, steps=1, options={"backend.dtype": "bfloat16"})
    assert run.record["backend"]["dtype"] == "bfloat16"
