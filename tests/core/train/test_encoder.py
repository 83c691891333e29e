"""The encoder student, from training to prediction, on a tiny random encoder."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tunewright import Context, Settings, evaluate_models, load
from tunewright.testing.tiny import make_tiny_encoder
from tunewright.tuned.model import TunedModel


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta"])
def test_packed_texts_have_the_vectors_that_transformers_gives_each_alone(architecture, tmp_path):
    path = make_tiny_encoder(tmp_path, architecture)
    texts = ["a", "the cat sat", "", "long words " * 30, *(f"row {n}" * (n % 5 + 1) for n in range(30))]
    with Context(Settings(model=path, backend="torch", options={"backend.device": "cpu"})) as context:
        model = context.load_model()
        found, window = model.vectors(texts), model.policy.engine.window
    network, tokenizer = AutoModel.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    for text, vector in zip(texts, found, strict=True):
        windows = tokenizer(text, max_length=window, truncation=True, return_overflowing_tokens=True)
        states = [network(torch.tensor([ids])).last_hidden_state[0] for ids in windows["input_ids"]]
        mean = torch.cat(states).mean(0).detach().numpy()
        assert vector == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)


def test_an_encoder_learns_labels_and_answers_with_their_probabilities(encoder_run):
    result = evaluate_models(encoder_run)
    assert result["models"][-1]["metrics"]["accuracy"] == 1
    with TunedModel.open(encoder_run) as tuned:
        tuned.load()
        assert tuned.record.student == "encoder"
        predictions = tuned.predict(["777 a", "777 b"])
        reading = tuned.read([tuned.pose("777 a"), tuned.pose("777 b")])
    assert [each.value for each in predictions] == ["first", "second"]
    assert reading.probabilities.diagonal() == pytest.approx([each.confidence for each in predictions])


def test_an_encoder_answers_alike_in_bfloat16(encoder_run):
    def probabilities(dtype):
        with load(encoder_run, options={"backend.device": "cpu", "backend.dtype": dtype}) as tuned:
            return [each.probabilities["first"] for each in tuned.predict(["777 a", "777 b", "a b"])]

    assert probabilities("bfloat16") == pytest.approx(probabilities("float32"), abs=0.05)
