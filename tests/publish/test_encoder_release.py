"""What is published or exported of an encoder answers as the trained model does, without Tunewright."""

import json
import re

import pytest
import torch

from tests.core.train.test_encoder_runs import scored_rows, tagged_rows
from tests.label_files import label_rows, write_jsonl
from tunewright import RunError, train_adapter
from tunewright.tuned.model import TunedModel
from tunewright_publish.export import export_adapter
from tunewright_publish.release import publish_adapter

ROWS = {"label": label_rows(range(100, 200)), "labels": tagged_rows(64), "score": scored_rows(64, 4)}


def trained(shape, encoder, folder):
    data = write_jsonl(folder / "rows.jsonl", ROWS[shape])
    return train_adapter(folder / "run", data=data, model=encoder, steps=5, lr=1e-2)


def read(source, text):
    with TunedModel.open(source) as tuned:
        tuned.load()
        [prediction] = tuned.predict([text])
        return tuned.read([tuned.pose(text)]).probabilities[0], prediction.value


@pytest.mark.parametrize("shape", ROWS)
def test_the_cards_code_gives_the_adapters_answer(shape, tiny_encoder, tmp_path, monkeypatch, capsys):
    run, text = trained(shape, tiny_encoder, tmp_path), "7 xx a zz y " * 20  # several windows
    monkeypatch.chdir(tmp_path)
    card = publish_adapter(run, "release", publisher="folder", allow_unproven=True)["card"]
    (tmp_path / tiny_encoder.rpartition("/")[2]).symlink_to(tiny_encoder)
    [code] = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    capsys.readouterr()
    exec(code.replace("'…'", repr(text)), names := {})
    printed = capsys.readouterr().out.strip()
    probabilities, value = read(run, text)
    assert names["probabilities"].numpy() == pytest.approx(probabilities, abs=1e-4)
    assert float(printed) == value if shape == "score" else printed == str(value)
    assert read(tmp_path / "release", text)[1] == value


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["label", "labels"])
def test_an_onnx_export_gives_the_adapters_probabilities(shape, tiny_encoder, tmp_path, cli):
    import onnxruntime

    run, out = trained(shape, tiny_encoder, tmp_path), tmp_path / "onnx"
    assert "Checked on" in cli("export", run, "--format", "onnx", "--out", out).out
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(str(out / "tokenizer.json")).encode("31 xx b")
    inputs = {"input_ids": [tokens.ids], "attention_mask": [tokens.attention_mask]}
    [[found]] = onnxruntime.InferenceSession(out / "model.onnx").run(None, inputs)
    assert found == pytest.approx(read(run, "31 xx b")[0], abs=1e-4)
    assert len(json.loads((out / "labels.json").read_text())) == len(found)


def test_an_onnx_export_is_checked_in_float32_on_any_machine(encoder_run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tunewright_publish.export.onnx_file.write_onnx",
        lambda tuned, *_, **__: {"asked": tuned.context.backend().options.dtype},
    )
    assert export_adapter(encoder_run, tmp_path / "onnx", format="onnx")["asked"] == "float32"


@pytest.mark.slow
def test_an_onnx_export_that_answers_otherwise_is_not_kept(encoder_run, tmp_path, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.Linear.get_delta_weight", lambda *_: torch.zeros(1))
    with pytest.raises(RunError, match="differ from the adapter's"):
        export_adapter(encoder_run, tmp_path / "onnx", format="onnx")
    assert not (tmp_path / "onnx").exists()
