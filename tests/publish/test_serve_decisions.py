"""Probabilities from either student, in predictions and through the server."""

import math
import shutil
from contextlib import contextmanager

import numpy as np
import openai
import pytest
from openai.types import Decision

import tunewright
from tests.judge_server import judge_server
from tests.label_files import LABELS, label_rows, read_jsonl, with_threshold, write_csv
from tests.publish.calls import asking, streamed, whole
from tests.publish.test_serve_cascade import COUNT, LARGE, schema_format
from tunewright import calibrate_adapter, load_adapter, predict_file
from tunewright.records.adapter import ReplacedPrompt
from tunewright.train.confidence import fit_temperature
from tunewright_publish import export_adapter, serve_adapters


@pytest.fixture(params=["label_run", "encoder_run"])
def run(request):
    return request.getfixturevalue(request.param)


@contextmanager
def client_of(adapter, **values):
    with (
        serve_adapters({"sorter": adapter}, port=0, **values) as server,
        openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client,
    ):
        yield client


def choice(*values, **fields):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": v} for v in values], **fields}


def test_a_decision_has_the_probabilities_of_the_prediction(run):
    with tunewright.load(run) as model:
        [expected] = model.predict("501 b")
    assert list(expected.probabilities) == ["second", "first"]
    assert sum(expected.probabilities.values()) == pytest.approx(1)
    questions = [choice(*LABELS, name="a"), choice(*LABELS[::-1]), choice("first", "other", name="c")]
    questions += [choice(*LABELS, "other"), {"type": "predicate", "instructions": "Is it?"}]
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "501 b"}]}]
    with client_of(run) as client:
        for given in ("501 b", parts):
            raw = client.decisions.with_raw_response.create(model="sorter", input=given, questions=questions)
            first, second, *others = Decision.model_validate_json(raw.text).answers
            assert (first.choice, first.name, first.confidence) == (
                "second",
                "a",
                pytest.approx(expected.confidence),
            )
            assert {each.value: each.probability for each in first.probabilities} == pytest.approx(
                expected.probabilities
            )
            assert second.probabilities == first.probabilities[::-1]
            assert [(each.type, each.name) for each in others] == [("refusal", "c"), *[("refusal", None)] * 2]
            assert raw.parse().usage.input_tokens > 0
        with pytest.raises(openai.NotFoundError):
            client.decisions.create(model="other", input="501 b", questions=questions)
        with pytest.raises(openai.BadRequestError):
            image = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
            client.decisions.create(model="sorter", input=image, questions=questions)


def test_an_unsure_decision_is_deferred(run, tmp_path):
    with judge_server() as large:
        large.answers("First.")
        with client_of(
            with_threshold(run, tmp_path / "a", 1.1), fallback=LARGE, fallback_url=large.url
        ) as client:
            [answer] = client.decisions.create(
                model="sorter", input="501 b", questions=[choice(*LABELS)]
            ).answers
    assert (answer.choice, answer.answered_by, answer.accepted) == ("first", LARGE, False)
    assert [each.probability for each in answer.probabilities] == [1, 0]


def test_true_and_false_may_be_asked_as_booleans(label_run, tmp_path):
    adapter = with_threshold(label_run, tmp_path / "a", 0.1, constraint={"choices": ["True", "False"]})
    with client_of(adapter) as client:
        [answer] = client.decisions.create(model="sorter", input="1", questions=[choice(False, True)]).answers
    assert [each.value for each in answer.probabilities] == [False, True] and isinstance(answer.choice, bool)


@pytest.mark.parametrize("ask", [whole, streamed])
def test_an_encoder_answers_chats(encoder_run, tmp_path, ask):
    with client_of(with_threshold(encoder_run, tmp_path / "a", 0.01)) as client:
        reply = ask(client, asking("501 b", "sorter", temperature=1, logprobs=True, top_logprobs=2))
        assert (reply.choices[0].message.content, reply.choices[0].accepted) == ("second", True)
        tops = reply.choices[0].logprobs.content[0].top_logprobs
        assert sum(math.exp(top.logprob) for top in tops) == pytest.approx(1)
        assert ask(client, asking("501 b", "base")).choices[0].message.content in LABELS
        pytest.raises(openai.BadRequestError, ask, client, asking("501 b", "sorter", **schema_format(COUNT)))


def test_a_decoder_gives_each_of_many_labels_its_probability(label_run, tmp_path):
    labels = ["second one", "second two", "first one", "first of all", "fine", "x"]
    adapter = with_threshold(label_run, tmp_path / "a", 0.1, constraint={"choices": labels}, temperature=1)
    with tunewright.load(adapter) as model:
        [found] = model.predict("501 b")
    assert sorted(found.probabilities) == sorted(labels)
    assert found.probabilities[found.text] == pytest.approx(found.confidence, rel=1e-3)


def test_a_file_of_json_lines_gets_the_probabilities(run, tmp_path):
    rows = write_csv(tmp_path / "new.csv", label_rows([500]))
    predict_file(run, rows, tmp_path / "out.jsonl")
    assert list(read_jsonl((tmp_path / "out.jsonl").read_text())[0]["probabilities"]) == list(LABELS)


@pytest.mark.parametrize("temperature", [0.5, 2.5])
def test_the_temperature_undoes_too_much_or_too_little_confidence(temperature):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(2000, 5))
    right = np.eye(5)[(logits + random.gumbel(size=logits.shape)).argmax(1)]
    assert fit_temperature(logits * temperature, right) == pytest.approx(temperature, rel=0.1)


def test_a_threshold_goes_with_the_confidence_that_it_was_measured_on(encoder_run, tmp_path):
    run = shutil.copytree(encoder_run, tmp_path / "run")
    strange = "zzzzzz qqqqqq, what?!"
    with tunewright.load(run) as model:
        texts = [f"{strange} {number}" for number in range(20)]
        far = [{"text": text, "label": model.predict(text)[0].text} for text in texts]
    stored = calibrate_adapter(run, data=write_csv(tmp_path / "new.csv", label_rows(range(400, 600)) + far))
    for name, include in [("bare", False), ("whole", True)]:
        export_adapter(run, tmp_path / name, format="peft", include_vectors=include)
        assert any((tmp_path / name).glob("*vectors*")) == include
    found, base = {}, load_adapter(run).base_model
    for name in ("run", "bare", "whole"):
        with tunewright.load(tmp_path / name, model=base) as model:
            found[name] = model.threshold, *model.predict(strange)
    threshold, own = found["run"]
    assert found["whole"] == found["run"] and threshold == stored["threshold"]
    assert own.familiarity < 0.5
    assert own.confidence == pytest.approx(own.familiarity * own.probabilities[own.text])
    threshold, bare = found["bare"]
    assert threshold == stored["without_vectors"]["threshold"] > stored["threshold"]
    assert (bare.familiarity, bare.confidence) == (None, pytest.approx(own.probabilities[own.text]))
    next((run / "adapter").glob("*vectors*")).unlink()
    with tunewright.load(run) as model:
        assert model.threshold == threshold


def test_an_encoder_is_served_where_mlx_is_the_default(encoder_run, monkeypatch):
    monkeypatch.setattr("tunewright.host.context.default_backend", lambda: "mlx")
    with client_of(encoder_run) as client:
        assert whole(client, asking("501 b", "sorter")).choices[0].message.content == "second"


def test_a_question_that_two_adapters_could_answer_is_refused(encoder_run, tmp_path):
    prompts = {name: ReplacedPrompt(system_prompt=f"Is it {name}?") for name in ("spam", "urgent")}
    both = {
        name: with_threshold(encoder_run, tmp_path / name, 0.5, replaces=prompts[name]) for name in prompts
    }
    with serve_adapters(both, port=0) as server, openai.OpenAI(base_url=server.url, api_key="none") as client:
        found = [
            client.decisions.create(model=m, input="1 a", questions=[choice(*LABELS)])
            for m in ("big", "spam")
        ]
    assert [each.answers[0].type for each in found] == ["refusal", "choice"]


def test_several_input_columns_are_accepted_only_in_the_form_that_was_learned(tiny_encoder, tmp_path):
    rows = [{"subject": str(n), "body": "ab"[n % 2], "label": LABELS[n % 2]} for n in range(100, 200)]
    options = {"input": "subject,body", "target": "label"}
    data = write_csv(tmp_path / "rows.csv", rows)
    tunewright.train_adapter(tmp_path / "run", data=data, model=tiny_encoder, steps=2, options=options)
    adapter, row = with_threshold(tmp_path / "run", tmp_path / "sure", 0.0), {"subject": "7", "body": "a"}
    with tunewright.load(adapter) as model:
        whole, bare = model.predict([row, "a"])
    assert (whole.accepted, bare.accepted) == (True, None)
    parts = [{"role": "user", "content": [{"type": "input_json", "data": row}]}]
    with client_of(adapter) as client:
        [answer] = client.decisions.create(model="sorter", input=parts, questions=[choice(*LABELS)]).answers
    assert (answer.confidence, answer.accepted) == (pytest.approx(whole.confidence), True)
