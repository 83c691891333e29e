"""The MLX backend against the torch one, and on what only it does."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.backends.runs import assert_same_training, column, stop_after_one_step, train
from tunewright import TRAINABLE, InputError, evaluate_models, load_adapter, train_adapter
from tunewright.adapters.models import ACCELERATED_MODEL
from tunewright.compute.policy import Request
from tunewright.host.context import default_backend
from tunewright.testing import make_tiny_model
from tunewright.testing.backends import (
    assert_close,
    example_groups,
    generate,
    gradient,
    random_adapter,
)
from tunewright.train.losses import CrossEntropy, PolicyGradient

mlx_lm = pytest.importorskip("mlx_lm")

import mlx.core as mx  # noqa: E402

from tunewright_backends.mlx import backend as mlx_backend  # noqa: E402
from tunewright_backends.mlx.network import Recomputed  # noqa: E402
from tunewright_backends.mlx.scoring import SHARING_TYPES  # noqa: E402


@pytest.mark.parametrize("architecture", [*SHARING_TYPES, "lfm2"])
def test_every_architecture_matches_transformers(architecture, tiny_models, load_policy):
    model, loss = tiny_models(architecture), PolicyGradient(temperature=0.7)
    ours, theirs = load_policy("mlx", model, fast=True), load_policy("torch", model, fast=False)
    assert ours.shares_prefix == (architecture != "lfm2")
    assert ours.linear_shapes() == theirs.linear_shapes()
    (value, slope), (expected, expected_slope) = (
        gradient(p, [example_groups()], loss) for p in (ours, theirs)
    )
    assert value == pytest.approx(expected, abs=1e-3)
    assert_close(slope, expected_slope, "the gradient")
    requests = [Request(range(5, 5 + n), 4, temperature=1, seed=n, adapter=TRAINABLE) for n in (3, 20, 20)]
    replies = [
        [[event.token for event in reply] for reply in generate(p, requests, 1)] for p in (ours, theirs)
    ]
    assert replies[0] == replies[1]


@pytest.mark.parametrize("rope", [{}, {"rope_type": "linear", "factor": 4.0}])
def test_rotary_settings_saved_by_transformers_are_honoured(rope, tmp_path, open_backend):
    model = make_tiny_model(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 77.0, **rope})
    ours, theirs = (open_backend(n).load(model).logprobs(example_groups(), None) for n in ("mlx", "torch"))
    np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs), atol=1e-3)


def test_activation_checkpointing_changes_nothing(tiny_model, load_policy):
    kept, recomputed = (
        gradient(load_policy("mlx", tiny_model, **options), [example_groups()], CrossEntropy())[1]
        for options in ({"fast": True}, {"activation_checkpointing": True})
    )
    assert_close(recomputed, kept, "the gradient")


@pytest.mark.parametrize("architecture", [*SHARING_TYPES, "lfm2"])
def test_activation_checkpointing_reaches_every_block(architecture, tiny_models, load_policy):
    network = load_policy("mlx", tiny_models(architecture), fast=True).network
    with network.training(checkpointing=True):
        assert [isinstance(block, Recomputed) for block in network.model.layers] == [True, True]
    assert not any(isinstance(block, Recomputed) for block in network.model.layers)


def test_the_cache_of_freed_buffers_is_bounded(tiny_model, open_backend):
    mx.set_cache_limit(2**40)
    open_backend("mlx").load(tiny_model)
    assert mx.set_cache_limit(mlx_backend.MOST_CACHED_BYTES) <= mlx_backend.MOST_CACHED_BYTES


def test_attention_under_a_gradient_is_exact_with_large_keys(tiny_model, load_policy):
    rng = np.random.default_rng(0)
    parts = [mx.array(rng.normal(mean, 1, (1, 1, 8, 16))).astype(mx.bfloat16) for mean in (0, 100, 0)]

    def slope(dtype):
        queries, keys, values = (part.astype(dtype) for part in parts)
        attend = mx.fast.scaled_dot_product_attention
        return np.array(
            mx.grad(lambda q: attend(q, keys, values, scale=0.25).sum())(queries).astype(mx.float32)
        )

    exact = slope(mx.float32)
    with load_policy("mlx", tiny_model, fast=True).network.training(checkpointing=False):
        assert np.linalg.norm(slope(mx.bfloat16) - exact) < 0.02 * np.linalg.norm(exact)


def test_bfloat16_stays_close(tiny_model, load_policy):
    exact, rounded = (
        gradient(load_policy("mlx", tiny_model, **options), [example_groups()], CrossEntropy())[1]
        for options in ({"fast": True}, {"dtype": "bfloat16"})
    )
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_five_steps_give_the_losses_of_torch(method, tiny_model, tmp_path, registry):
    common = {"task": "echo", "model": tiny_model, "method": method, "steps": 5, "batch_size": 2, "lr": 1e-3}
    if method == "grpo":
        # With one update a batch, the loss would not depend on the weights.
        common |= {"group_size": 4, "iterations": 2, "beta": 0.1}
    for backend in ("mlx", "torch"):
        train_adapter(tmp_path / backend, backend=backend, registry=registry, **common)
    ours, theirs = (column(tmp_path / backend, "loss") for backend in ("mlx", "torch"))
    assert len(ours) == 5 and min(map(abs, ours)) > 5e-3
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize(("first", "second"), [("mlx", "torch"), ("torch", "mlx")])
def test_a_checkpoint_resumes_on_the_other_backend(first, second, tiny_model, torch_run, tmp_path):
    stop_after_one_step(tmp_path, tiny_model, first)
    assert_same_training(train(tmp_path, tiny_model, "sft", second, resume=True), torch_run("sft"))


@pytest.fixture(scope="module")
def quantised(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised") / "model"
    mlx_lm.convert(tiny_model, str(folder), quantize=True, dtype="float32")
    return str(folder)


@pytest.mark.parametrize("bits", [None, 4])
def test_grpo_raises_the_reward(bits, tiny_model, quantised, tmp_path, registry):
    model, options = (quantised, {"backend.full_precision_base": tiny_model}) if bits else (tiny_model, {})
    common = {"backend": "mlx", "task": "echo", "method": "grpo", "steps": 10, "batch_size": 2, "lr": 1e-2}
    train_adapter(
        tmp_path, model=model, options=options, group_size=32, max_tokens=1, registry=registry, **common
    )
    rewards = column(tmp_path, "reward")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.4
    if bits:
        adapter = load_adapter(tmp_path)
        assert (adapter.base_model, adapter.full_precision_base) == (quantised, tiny_model)
        assert adapter.record.base_quantization == "4-bit"
        result = evaluate_models([tmp_path], model=tiny_model, backend="torch", limit=4, registry=registry)
        assert not result["models"][1]["same_as_base"]


def test_a_base_can_be_quantised_as_it_loads(tiny_model, quantised, load_policy):
    policies = [load_policy("mlx", tiny_model, load_in_4bit=True), load_policy("mlx", quantised)]
    late, stored = (np.concatenate(policy.logprobs(example_groups(), None)) for policy in policies)
    np.testing.assert_allclose(late, stored, atol=1e-3)


def test_threads_may_take_turns(tiny_model, load_policy):
    """A server steps the policy on whichever thread is free."""
    policy = load_policy("mlx", tiny_model, fast=True)
    policy.add_adapter("served", random_adapter(policy))
    request = Request(range(5, 25), 3, adapter="served")
    policy.submit(request)
    policy.submit(replace(request, max_tokens=1))
    tokens = []
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            tokens.append(pool.submit(policy.step).result()[0].token)
    assert tokens == [event.token for event in generate(policy, [request])[0]]


def test_apple_silicon_gets_mlx_and_a_model_that_fits(open_backend, tiny_model, monkeypatch, caplog):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr(mlx_backend, "on_gpu", lambda: True)
    assert default_backend() == "mlx"
    monkeypatch.setattr(mlx_backend, "free_memory", lambda: 20e9)
    assert open_backend("mlx").default_model() == ACCELERATED_MODEL
    monkeypatch.setattr(mlx_backend, "free_memory", lambda: 1e5)
    assert open_backend("mlx").default_model().endswith("-4bit")
    open_backend("mlx").load(tiny_model)
    assert "Use a 4-bit base" in caplog.text


def test_each_backend_points_to_the_other_for_what_it_cannot_load(quantised, tmp_path, open_backend):
    with pytest.raises(InputError, match="--backend mlx"):
        open_backend("torch").load(quantised)
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(InputError, match="--backend torch"):
        open_backend("mlx").load(str(tmp_path))
