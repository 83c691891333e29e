"""Batch sizes that follow a device's memory."""

import pytest

from tunewright import train_adapter
from tunewright.compute import replies_that_fit
from tunewright.train.estimate import tokens_that_fit
from tunewright_backends.torch.backend import TorchBackend

QWEN_1_5B = {
    **{"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936},
    **{"num_attention_heads": 12, "num_key_value_heads": 2},
}


@pytest.mark.parametrize(
    ("gigabytes", "replies", "tokens"), [(0.1, 8, None), (24, 204, 4096), (80, 512, 16384)]
)
def test_limits_grow_with_a_gpus_memory(gigabytes, replies, tokens):
    free = int(gigabytes * 1e9)
    assert replies_that_fit(QWEN_1_5B, free) == replies
    assert tokens_that_fit(QWEN_1_5B, {"device": "cuda:0", "free_memory": free}, 16) == tokens
    assert tokens_that_fit(QWEN_1_5B, {"device": "cpu", "free_memory": free}, 16) is None


@pytest.mark.parametrize(("given", "used"), [({}, 16384), ({"token_budget": 2048}, 2048)])
def test_a_budget_that_the_user_sets_is_kept(tiny_model, tmp_path, monkeypatch, given, used):
    budgets = []
    monkeypatch.setattr(TorchBackend, "describe", lambda self: {"device": "cuda:0", "free_memory": 80e9})
    monkeypatch.setattr(
        "tunewright.train.stage.report_memory", lambda training: budgets.append(training.options.token_budget)
    )
    rows = [{"text": f"Say {n}", "label": "ab"[n % 2]} for n in range(20)]
    train_adapter(tmp_path / "run", data=rows, model=tiny_model, backend="torch", steps=1, **given)
    assert budgets == [used]
