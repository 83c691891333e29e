import pytest

from tests.backends.runs import assert_same_training, column, train


def test_every_backend_learns_the_same_from_sales_calls(tiny_models, tmp_path):
    pytest.importorskip("mlx_lm")
    pytest.importorskip("trl")
    # A byte is a token here, so the calls are long, and the model is as small as can be.
    model = tiny_models(hidden_size=16, intermediate_size=16, num_attention_heads=1, num_key_value_heads=1)
    values = {"task": "sales", "steps": 1, "batch_size": 1, "group_size": 2, "max_tokens": 2, "beta": 0}
    values["constraint"] = "none"
    values["options"] = {"train_prospects": 4, "validation_prospects": 1, "test_prospects": 1}
    expected, *others = (train(tmp_path / b, model, "grpo", b, **values) for b in ("torch", "mlx", "trl"))
    assert column(expected, "tokens")[0] > 2 * 2 * 2, "The episodes must have several turns."
    for run in others:
        assert column(run, "tokens") == column(expected, "tokens")
        assert_same_training(run, expected)
