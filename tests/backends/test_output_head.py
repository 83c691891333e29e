"""The output head in chunks, on the paths that run a library's own model."""

import numpy as np
import pytest

from tunewright.testing.backends import assert_close, example_groups, gradient
from tunewright.train.losses import PolicyGradient


@pytest.mark.parametrize(("backend", "module"), [("torch", "torch.plain"), ("mlx", "mlx.scoring")])
def test_chunks_change_nothing(backend, module, tiny_models, load_policy, monkeypatch):
    # Granite scales its logits after the head.
    policy = load_policy(backend, tiny_models("granite", logits_scaling=0.5), fast=False)
    whole, slope = gradient(policy, [example_groups()], PolicyGradient(temperature=0.7))
    monkeypatch.setattr(f"tunewright_backends.{module}.MOST_LOGITS", 3 * 260)
    in_chunks, chunked_slope = gradient(policy, [example_groups()], PolicyGradient(temperature=0.7))
    np.testing.assert_allclose(in_chunks, whole, atol=1e-4)
    assert_close(chunked_slope, slope, "the gradient")
