import json
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from tunewright import load_adapter, train_adapter
from tunewright.base.errors import OutOfMemory
from tunewright.train.sft import Sft
from tunewright_backends.torch.policy import TorchPolicy


def lines(path):
    return [json.loads(line) for line in path.open()]


@pytest.fixture
def train(tiny_model, registry, tmp_path):
    def run(name, **values):
        return train_adapter(
            tmp_path / name, task="echo", model=tiny_model, registry=registry, **values
        ).folder

    return run


def limit_memory(monkeypatch, most_rows):
    """A pass that is too large fails late, when it has added to the gradient already."""

    def limited(original):
        def run(self, groups, *arguments):
            result = original(self, groups, *arguments)
            if sum(map(len, groups)) > most_rows:
                raise OutOfMemory("The model ran out of memory.")
            return result

        return run

    for name in ("forward_backward", "logprobs"):
        monkeypatch.setattr(TorchPolicy, name, limited(getattr(TorchPolicy, name)))


@pytest.mark.parametrize("values", [{"method": "sft"}, {"method": "grpo", "group_size": 3, "beta": 0.1}])
def test_passes_shrink_when_memory_runs_out_and_the_gradient_stays(train, monkeypatch, caplog, values):
    roomy = train("roomy", steps=1, **values)
    limit_memory(monkeypatch, 2)
    tight = train("tight", steps=1, **values)

    # After one step, Adam's first moments are a multiple of the gradient.
    ours, theirs = (load_file(next(f.glob("checkpoints/*/optimizer.safetensors"))) for f in (tight, roomy))
    assert "Out of memory" in caplog.text and any(moment.any() for moment in ours.values())
    for key in ours:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-6)


def test_a_row_that_never_fits_is_an_error(train, monkeypatch):
    limit_memory(monkeypatch, 0)
    with pytest.raises(OutOfMemory):
        train("run", steps=1)


def test_the_best_checkpoint_is_kept_through_pruning_and_a_stop(train, monkeypatch, tmp_path):
    losses = [5.0, 3.0, 1.0, 2.0, None, 2.5, 4.0]

    def scripted(self):
        if (loss := losses.pop(0)) is None:
            signal.raise_signal(signal.SIGTERM)
        return {"loss": loss}

    values = {"steps": 9, "validate_every": 2, "checkpoint_every": 1}
    fourth = load_adapter(
        train("plain", steps=9, checkpoint_every=1, keep_checkpoints=9) / "checkpoints/sft-step-000004"
    )
    monkeypatch.setattr(Sft, "validate", scripted)
    with pytest.raises(KeyboardInterrupt):
        train("run", **values)
    out = train("run", resume=True, **values)

    validated = [(line["step"], line["loss"]) for line in lines(out / "validation.jsonl")]
    assert validated == [(0, 5), (2, 3), (4, 1), (6, 2), (8, 2.5), (9, 4)]
    assert load_adapter(out).digest() == fourth.digest()
    assert json.loads((out / "run.json").read_text())["stages"][0]["best_step"] == 4


@pytest.mark.parametrize(("method", "key"), [("sft", "loss"), ("grpo", "reward")])
def test_validating_changes_nothing_in_training(train, method, key):
    values = {"method": method, "steps": 3, "batch_size": 2}
    plain, validated = (
        train("plain", safeguard=False, **values),
        train("validated", validate_every=1, **values),
    )
    assert (
        load_adapter(validated / f"checkpoints/{method}-step-000003").digest() == load_adapter(plain).digest()
    )
    figures = [line[key] for line in lines(validated / "validation.jsonl")]
    assert len(figures) == 4 and all(figure > 0 for figure in figures)
