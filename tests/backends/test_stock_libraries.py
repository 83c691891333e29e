"""Converted adapters, as stock PEFT and stock mlx-lm run them."""

import json
import sys

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from tunewright import Row, convert_adapter, load_adapter, train_adapter
from tunewright.adapters.models import SMALL_MODEL

mlx_lm = pytest.importorskip("mlx_lm")
mx = pytest.importorskip("mlx.core")

mx.disable_compile()  # on a CPU it runs a C++ compiler, for minutes

TOKENS = [5, 80, 33, 7, 120, 64]


def base_network(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def peft_logits(model, adapter=None):
    network = base_network(model)
    if adapter:
        network = PeftModel.from_pretrained(network, adapter, strict_adapter_check="error")
    with torch.no_grad():
        return network(torch.tensor([TOKENS])).logits[0].numpy()


def mlx_logits(model, adapter):
    network, _ = mlx_lm.load(model, adapter_path=str(adapter))
    network.set_dtype(mx.float32)
    return np.array(network(mx.array([TOKENS]))[0])


def assert_same_effect(model, peft_folder, mlx_folder):
    expected, actual = peft_logits(model, peft_folder), mlx_logits(model, mlx_folder)
    effect, difference = np.abs(expected - peft_logits(model)).max(), np.abs(actual - expected).max()
    assert effect > 0.1 and difference < 1e-3
    print(f"The adapter moves a logit by {effect:.2g}; the libraries differ by {difference:.2g}.")
    return expected


def save_peft_adapter(model, folder, **config):
    torch.manual_seed(0)
    config = {"r": 3, "lora_alpha": 7, "target_modules": "all-linear", "init_lora_weights": False} | config
    get_peft_model(base_network(model), LoraConfig(**config)).save_pretrained(folder)


def train_with_mlx_lm(model, folder, monkeypatch):
    from mlx_lm import lora

    (folder / "train.jsonl").write_text('{"text": "ab ab"}\n')
    settings = {"lora_parameters": {"rank": 3, "scale": 11.0, "dropout": 0.0}}
    (folder / "lora.yaml").write_text(json.dumps(settings))
    flags = "--train --iters 2 --batch-size 1 --num-layers 1 --learning-rate 2e-3 --max-seq-length 8"
    paths = ["--data", folder, "--adapter-path", folder / "mlx", "--config", folder / "lora.yaml"]
    monkeypatch.setattr(sys, "argv", ["mlx_lm.lora", "--model", model, *flags.split(), *map(str, paths)])
    lora.main()


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_rslora": True},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [0]},
        {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"up_proj": 2}},
    ],
    ids=["rank and alpha", "rsLoRA", "some layers", "patterns"],
)
def test_mlx_lm_runs_a_peft_adapter_at_its_own_strength(config, tiny_model, tmp_path):
    save_peft_adapter(tiny_model, tmp_path / "peft", **config)
    convert_adapter(tmp_path / "peft", tmp_path / "mlx", "mlx")
    source = assert_same_effect(tiny_model, tmp_path / "peft", tmp_path / "mlx")
    convert_adapter(tmp_path / "mlx", tmp_path / "back", "peft")
    np.testing.assert_allclose(peft_logits(tiny_model, tmp_path / "back"), source, atol=1e-3)


def test_peft_runs_an_adapter_that_mlx_lm_trained(tiny_model, tmp_path, monkeypatch, cli):
    train_with_mlx_lm(tiny_model, tmp_path, monkeypatch)
    adapter = convert_adapter(tmp_path / "mlx", tmp_path / "peft", "peft")
    assert (adapter.rank, adapter.alpha, len(adapter.modules)) == (3, 33, 7)
    assert_same_effect(tiny_model, tmp_path / "peft", tmp_path / "mlx")
    result = cli("eval", "--task", "echo", "--adapter", tmp_path / "mlx", "--limit", 4, "--json").json
    assert result["models"][1]["adapter_hash"] == adapter.digest()


def test_both_libraries_run_what_we_trained(tiny_model, tmp_path, registry, load_policy):
    options = {"task": "echo", "steps": 2, "batch_size": 2, "rank": 3, "alpha": 7, "lr": 1e-2}
    run = train_adapter(tmp_path / "run", model=tiny_model, backend="mlx", registry=registry, **options)
    convert_adapter(run.folder, tmp_path / "mlx", "mlx")
    logits = assert_same_effect(tiny_model, run.adapter, tmp_path / "mlx")
    policy = load_policy("mlx", tiny_model, fast=True)
    policy.add_adapter("trained", load_adapter(run.folder))
    [ours] = policy.logprobs([[Row(TOKENS, range(1, len(TOKENS)))]], "trained")
    stock = torch.tensor(logits).log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]
    np.testing.assert_allclose(ours, stock, atol=1e-3)


@pytest.mark.manual
@pytest.mark.real_model
def test_adapters_of_a_real_model_travel_both_ways(tmp_path, monkeypatch):
    save_peft_adapter(SMALL_MODEL, tmp_path / "ours", lora_alpha=0.5, use_rslora=True)
    convert_adapter(tmp_path / "ours", tmp_path / "exported", "mlx")
    assert_same_effect(SMALL_MODEL, tmp_path / "ours", tmp_path / "exported")
    train_with_mlx_lm(SMALL_MODEL, tmp_path, monkeypatch)
    convert_adapter(tmp_path / "mlx", tmp_path / "peft", "peft")
    assert_same_effect(SMALL_MODEL, tmp_path / "peft", tmp_path / "mlx")
