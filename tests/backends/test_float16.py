"""Training a float16 base model, whose small gradients vanish unless the loss is scaled."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tunewright.testing.backends import example_groups, gradient
from tunewright.train.losses import CrossEntropy
from tunewright_backends.torch.hardware import pick_dtype


@pytest.mark.parametrize(("backend", "fast"), [("torch", True), ("torch", False), ("mlx", True)])
@pytest.mark.parametrize("weight", [1e-7, 10], ids=["would vanish", "would overflow"])
def test_the_gradient_is_that_of_float32(backend, fast, weight, tiny_model, load_policy):
    groups = [[replace(row, weight=weight) for row in group] for group in example_groups()]
    exact, rounded = (
        gradient(load_policy(backend, tiny_model, fast=fast, dtype=dtype), [groups], CrossEntropy())[1]
        for dtype in ("float32", "float16")
    )
    assert np.linalg.norm(rounded - exact) < 0.02 * np.linalg.norm(exact)


def test_a_gpu_without_bfloat16_uses_float16_unless_the_model_overflows_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert pick_dtype("auto", torch.device("cuda"), model_type="qwen2") == torch.float16
    assert pick_dtype("auto", torch.device("cuda"), model_type="gemma3_text") == torch.float32
