"""What comes back from Tinker is a stock PEFT adapter that computes what the server computed."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tunewright import load_adapter
from tunewright.adapters.adapter import Adapter, lora_keys

TOKENS = [1, 40, 55, 61, 78, 2, 99, 120, 7]


def stock_and_server_logprobs(run, model, server):
    """Log-probabilities of the run's adapter in PEFT, of its copy on the server, and of the base model."""
    inputs, targets = torch.tensor([TOKENS[:-1]]), torch.tensor(TOKENS[1:])[:, None]
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), run / "adapter")
    with torch.no_grad():
        ours = stock(inputs).logits[0].log_softmax(-1).gather(1, targets)[:, 0]
        theirs = server.stored[load_adapter(run).record.hosted["path"]].logprobs(TOKENS[:-1], TOKENS[1:])
        with stock.disable_adapter():
            base = stock(inputs).logits[0].log_softmax(-1).gather(1, targets)[:, 0]
    return ours.numpy(), theirs.numpy(), base.numpy()


@pytest.mark.parametrize("experts", [False, True])
def test_the_adapter_gives_the_servers_logprobs_in_peft(experts, train_echo, server, tiny_models, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = tiny_models("qwen3_moe", **sizes) if experts else tiny_models()
    server.offered = [model]
    outcome = train_echo("--model", model, "--rank", 4, "--lr", 0.01)
    assert outcome.code == 0, outcome.err
    ours, theirs, base = stock_and_server_logprobs(tmp_path / "run", model, server)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert abs(ours - base).max() > 0.1
    adapter = load_adapter(tmp_path / "run")
    assert (adapter.base_model, adapter.alpha, adapter.record.method) == (model, 32, "sft")
    assert [model.lora.train_mlp for model in server.models.values()] == [not experts]


def test_layers_that_tinker_names_or_splits_otherwise_compute_the_same():
    from tunewright_backends.tinker.weights import to_transformers

    def update(adapter, module):
        a, b = (adapter.weights[key] for key in lora_keys(module))
        return adapter.scale * b @ a

    split = [f"model.layers.0.linear_attn.in_proj_{part}" for part in "qkv"]
    random, weights = np.random.default_rng(0), {}
    for module, outputs in zip([*split, "model.layers.1.attn.q_proj"], [3, 3, 5, 7], strict=True):
        a, b = lora_keys(module)
        weights |= {a: random.random((2, 6), np.float32), b: random.random((outputs, 2), np.float32)}
    theirs = Adapter(weights, 2, 32)
    ours = to_transformers(theirs)
    joined, renamed = ours.modules
    assert (joined, renamed) == ("model.layers.0.linear_attn.in_proj_qkv", "model.layers.1.self_attn.q_proj")
    np.testing.assert_allclose(update(ours, joined), np.vstack([update(theirs, m) for m in split]), rtol=1e-5)
    np.testing.assert_allclose(update(ours, renamed), update(theirs, "model.layers.1.attn.q_proj"), rtol=1e-5)


@pytest.mark.parametrize("name", [b"mlp.w9_proj", b"mlp.lm_head"])
def test_an_adapter_that_would_not_load_is_refused_before_training(name, train_echo, server, monkeypatch):
    from tests.backends.tinker.engine import Model

    export = Model.export
    monkeypatch.setattr(
        Model, "export", lambda self: {k: v.replace(b"mlp.up_proj", name) for k, v in export(self).items()}
    )
    outcome = train_echo()
    assert outcome.code == 2 and "would not load in PEFT" in outcome.err
    assert not server.tokens
