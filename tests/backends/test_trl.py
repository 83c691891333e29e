"""The trl backend must train what the torch backend trains, or say why it cannot."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from tests.backends.runs import METHODS, Talk, assert_same_training, column, talk_registry, train
from tunewright import InputError, RunError, Ungraded, evaluate_models
from tunewright.compute.policy import Request
from tunewright.testing import make_tiny_model
from tunewright.testing.tiny import CHATML
from tunewright.train.options import SftOptions

pytest.importorskip("trl")

from tunewright_backends.trl.config import make_config
from tunewright_backends.trl.options import TrlOptions
from tunewright_backends.trl.progress import Progress
from tunewright_backends.trl.sampler import VllmSampler


@pytest.mark.parametrize("method", METHODS)
def test_trl_trains_the_weights_of_torch_and_eval_reads_them(method, tiny_model, torch_run, tmp_path, capsys):
    expected = torch_run(method)
    run = train(tmp_path, tiny_model, method, "trl", options={"backend.micro_batch": 2})
    assert_same_training(run, expected)
    assert not capsys.readouterr().out
    assert {path.relative_to(run) for path in run.rglob("*")} == {
        path.relative_to(expected) for path in expected.rglob("*")
    }
    result = evaluate_models([run], limit=2, backend="trl", registry=talk_registry())
    assert [model["graded"] for model in result["models"]] == [2, 2]


def test_a_stopped_stage_goes_on_with_its_moments_and_its_reference(
    tiny_model, torch_run, tmp_path, monkeypatch
):
    def stop_at_the_second_step(self, *arguments, **keywords):
        if self.training.history:
            raise KeyboardInterrupt
        begin(self, *arguments, **keywords)

    begin, values = (
        Progress.on_step_begin,
        {"start": torch_run("sft"), "iterations": 2, "checkpoint_every": 1},
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "on_step_begin", stop_at_the_second_step)
        train(tmp_path / "trl", tiny_model, "grpo", "trl", **values)
    resumed = train(tmp_path / "trl", tiny_model, "grpo", "trl", resume=True, **values)
    assert_same_training(resumed, train(tmp_path / "torch", tiny_model, "grpo", **values))


def test_trl_validates_on_the_way_as_torch_does(tiny_model, tmp_path):
    values = {"steps": 4, "validate_every": 2}
    runs = [train(tmp_path / name, tiny_model, "dpo", name, **values) for name in ("trl", "torch")]
    assert_same_training(*runs)
    ours, theirs = ([json.loads(line)["loss"] for line in (run / "validation.jsonl").open()] for run in runs)
    assert len(ours) == 3 and ours == pytest.approx(theirs, abs=1e-3)


def test_trl_goes_back_after_a_divergence_and_admits_harm(echo_run, tiny_model, tmp_path, caplog):
    with pytest.raises(RunError, match="did only harm"):
        train(tmp_path, tiny_model, "sft", "trl", task="echo", start=echo_run, lr=0.1, steps=4)
    assert "Going back to step 0, with lr 0.02" in caplog.text


def test_ungraded_episodes_are_left_out(tiny_model, tmp_path, monkeypatch, caplog):
    async def play(self, example, chat):
        await chat.reply()
        if chat.episode.sample == 1:
            raise Ungraded("the sandbox is down")

    monkeypatch.setattr(Talk, "play", play)
    values = {"steps": 1, "max_ungraded": 0.5}
    runs = [train(tmp_path / name, tiny_model, "grpo", name, **values) for name in ("trl", "torch")]
    assert column(runs[0], "ungraded") == [pytest.approx(1 / 3)]
    assert_same_training(*runs)
    assert "returned None" not in caplog.text


def test_a_task_that_never_asks_the_model_is_refused(tiny_model, tmp_path, monkeypatch):
    async def play(self, example, chat):
        return

    monkeypatch.setattr(Talk, "play", play)
    with pytest.raises(InputError, match="no reply of the model's own"):
        train(tmp_path, tiny_model, "grpo", "trl")


def test_a_template_that_rewrites_history_is_refused(tmp_path):
    forgetful = CHATML.replace(
        "m.content", "('(said)' if m.role == 'assistant' and not loop.last else m.content)"
    )
    model = make_tiny_model(tmp_path / "model", chat_template=forgetful)
    with pytest.raises(InputError, match="rewrites earlier turns.*--backend torch"):
        train(tmp_path / "run", model, "grpo", "trl")


def test_settings_reach_the_trainer_and_telemetry_is_off_unless_asked_for(tiny_model, tmp_path, monkeypatch):
    import huggingface_hub.constants as hub
    from huggingface_hub.utils import _telemetry

    sent, configs = [], []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(hub, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(_telemetry, "_start_telemetry_thread", lambda: None)
    monkeypatch.setattr(_telemetry, "_TELEMETRY_QUEUE", SimpleNamespace(put=sent.append))
    monkeypatch.setattr(Progress, "on_train_begin", lambda self, args, *_, **__: configs.append(args))
    config = '{"adam_beta2": 0.95, "vllm_mode": "server"}'
    train(tmp_path / "off", tiny_model, "sft", "trl", steps=1, options={"backend.config": config})
    assert configs[0].adam_beta2 == 0.95 and not sent
    train(tmp_path / "on", tiny_model, "sft", "trl", steps=1, options={"backend.telemetry": True})
    assert len(sent) == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_vlm": True}, "Did you mean 'use_vllm'"),
        ({"learning_rate": 1}, "stage's own options"),
        ({"packing": True}, "builds the rows"),
        ({"top_p": 0.5}, "only with use_vllm"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(config, message, open_backend):
    with pytest.raises(InputError, match=message):
        open_backend("trl", config=config)


def test_replies_from_vllm_end_where_their_requests_say():
    def generate(prompts, images, num_generations):
        replies = [[5, 2], [5, 6, 7], [5, 6]]
        return prompts, replies, [[[-token] for token in reply] for reply in replies], None, None

    sampler = VllmSampler(SimpleNamespace(generate=generate))
    for limit in (9, 2, 9):
        sampler.submit(Request([1], limit, frozenset([2])))
    ends = [(event.request, event.token, event.logprob, event.finish) for event in sampler.step()][1::2]
    assert ends == [(0, 2, -2, "stop"), (1, 6, -6, "length"), (2, 6, -6, "length")]


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_a_4_bit_base_on_a_gpu_keeps_its_adapter_in_float32(load_in_4bit):
    """TRL rounds the adapter of a quantised base to bfloat16 whenever `bf16` is set."""
    import torch

    @dataclass(init=False)
    class Config(SimpleNamespace):
        n_gpu = 1

    training = SimpleNamespace(options=SftOptions(), world=SimpleNamespace(size=1), seed=0)
    method = SimpleNamespace(training=training, items_per_step=8, updates=1, settings=dict, config=Config)
    options = TrlOptions(load_in_4bit=load_in_4bit)
    backend = SimpleNamespace(options=options, device=torch.device("cuda"), dtype=torch.bfloat16)
    assert make_config(method, backend, 1, "unused").bf16 is not load_in_4bit
