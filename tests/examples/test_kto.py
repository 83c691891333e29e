"""examples/kto: a training method from an outside package."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest

from tunewright import Plugin, StageResult, load_adapter, train_adapter
from tunewright.testing import registry_with
from tunewright.train.training import Training

CHATS = [
    ("When does the pool open?", "At seven.", True),
    ("When does the pool open?", "No idea.", False),
    ("Can I bring my dog?", "Yes, on a lead.", True),
    ("Is parking free?", "Walk instead.", False),
]
WHOLE = {"test_share": 0, "validation_share": 0}


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/kto/src")
    import tunewright_kto

    return registry_with(tunewright_kto)


def write_chats(path, chats=CHATS):
    rows = [
        {
            "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}],
            "label": good,
        }
        for asked, said, good in chats
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def lines(path):
    return [json.loads(line) for line in path.open()]


@pytest.mark.parametrize("backend", ["torch", "mlx"])
def test_it_takes_train_options_and_resumes_to_the_same_weights(
    cli, tiny_model, tmp_path, monkeypatch, backend
):
    pytest.importorskip(backend)
    data = write_chats(tmp_path / "rated.jsonl", [(f"{n} {a}", s, g) for n in range(3) for a, s, g in CHATS])
    command = ["train", "--method", "kto", "--data", data, "--model", tiny_model, "--backend", backend]
    command += ["--steps", 3, "--batch-size", 3, "--validate-every", 3, "-o", "train.lr=0.007", "--out"]
    assert cli(*command, tmp_path / "whole").code == 0
    assert lines(tmp_path / "whole/metrics.jsonl")[0]["lr"] == 0.007
    assert lines(tmp_path / "whole/validation.jsonl")[0]["loss"] > 0

    def log_then_stop(training, metrics, log=Training.log):
        log(training, metrics)
        if len(training.history) == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "log", log_then_stop)
        assert cli(*command, tmp_path / "cut").code == 130
    assert "going on after step 2" in cli(*command, tmp_path / "cut", "--resume").err
    whole, cut = load_adapter(tmp_path / "whole"), load_adapter(tmp_path / "cut")
    assert whole.digest() == cut.digest() and whole.record.method == "kto"


def test_sft_leaves_the_bad_replies_out_and_kto_takes_them(registry, tiny_model, tmp_path):
    values = {
        "data": write_chats(tmp_path / "rated.jsonl"),
        "model": tiny_model,
        "options": WHOLE,
        "steps": 1,
    }
    for method, count in (("sft", 2), ("kto", 4)):
        run = train_adapter(tmp_path / method, method=method, registry=registry, **values)
        assert run.record["stages"][0]["examples"] == count


def test_a_method_that_is_unknown_or_trains_nothing_is_refused(cli, tmp_path):
    for method, words in (("kot", "Did you mean 'kto'?"), ("eval", "trains no adapter")):
        outcome = cli("train", "--method", method, "--task", "echo", "--out", tmp_path / "run")
        assert outcome.code == 2 and words in outcome.err


def test_a_stage_that_cannot_take_a_train_option_says_so(cli, registry, tiny_model, tmp_path):
    class Merge:
        makes_adapter = True

        def __init__(self, options, context):
            pass

        def check(self, run, name):
            pass

        def run(self, run, name):
            return StageResult()

    registry.add("stage", Plugin("merge", Merge))
    flags = [
        "--task",
        "should-respond",
        "--model",
        tiny_model,
        "-o",
        "train.lr=0.1",
        "--out",
        tmp_path / "run",
    ]
    assert "train.lr does not reach it" in cli("train", "--method", "merge", *flags).err


@pytest.mark.filterwarnings("ignore")
def test_the_loss_and_its_gradient_equal_trls(registry, tiny_models, tmp_path, monkeypatch):
    import torch
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import KTOConfig, KTOTrainer
    from tunewright_kto import Kto

    batches = []

    def prepare(method, rows, original=Kto.prepare):
        batches.append([row for [row] in rows])
        return original(method, rows)

    monkeypatch.setattr(Kto, "prepare", prepare)
    model, out = tiny_models(), tmp_path / "run"
    weights = {"beta": 0.3, "desirable_weight": 1.0, "undesirable_weight": 1.5}
    data = write_chats(tmp_path / "rated.jsonl", [(f"{n}?", "Yes" + "!" * n, n < 3) for n in range(4)])
    values = {"steps": 2, "lr": 1e-3, "checkpoint_every": 1, "token_budget": 50, "options": WHOLE}
    train_adapter(out, method="kto", data=data, model=model, registry=registry, **values, **weights)
    first, second = lines(out / "metrics.jsonl")

    # The second step's loss is that of the first checkpoint, where policy and reference differ.
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    trainer = KTOTrainer(
        PeftModel.from_pretrained(base, out / "checkpoints/kto-step-000001/adapter", is_trainable=True),
        ref_model=AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        args=KTOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[], **weights),
        train_dataset=Dataset.from_list(
            [{"prompt": "a", "completion": "b", "label": n < 2} for n in range(4)]
        ),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    rows = batches[1]
    replies = [row.tokens[row.targets[0] :] for row in rows]
    items = [
        {"prompt_ids": row.tokens[: row.targets[0]], "completion_ids": reply, "KL_completion_ids": other}
        | {"label": row.advantage > 0}
        for row, reply, other in zip(rows, replies, [replies[-1], *replies[:-1]], strict=True)
    ]
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(items))
    loss.backward()
    gradient = np.concatenate([p.grad.flatten() for p in trainer.model.parameters() if p.grad is not None])

    assert first["loss"] == pytest.approx((3 * 0.5 + 1.5 * 0.5) / 4, abs=1e-5) and second["kl"] > 0.01
    assert second["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert second["grad_norm"] == pytest.approx(np.linalg.norm(gradient), rel=1e-3)
