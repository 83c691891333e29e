"""The fast path against transformers and peft as they are."""

import gc
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tunewright import TRAINABLE, Context, InputError, Row, Settings
from tunewright.adapters.adapter import new_adapter
from tunewright.compute.policy import Request, State
from tunewright.train.losses import PolicyGradient
from tunewright_backends.torch.fast.cache import NO_SLOTS, PrefixCache
from tunewright_backends.torch.fast.decoder import Decoder

PATHS = {"llama": True, "qwen2": True, "qwen3": True, "gemma3_text": True, "lfm2": False}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}


def load(model, keep=lambda path: True, **options):
    settings = Settings(backend="torch", options={f"backend.{key}": value for key, value in options.items()})
    policy = Context(settings).backend().load(model)
    shapes = {path: shape for path, shape in policy.linear_shapes().items() if keep(path)}
    adapter, noise = new_adapter(shapes, 4, 12, seed=0), np.random.default_rng(0)
    weights = {
        k: noise.normal(0, 0.05, v.shape).astype(np.float32) for k, v in sorted(adapter.weights.items())
    }
    policy.set_state(State(replace(adapter, weights=weights)))
    return policy


def tokens(count, seed):
    return random.Random(seed).choices(range(4, 260), k=count)


def tree_of_rows():
    """Branches on branches, a repeat, a row inside another, gaps between targets and a stranger."""
    prompt, turn = tokens(150, 0), tokens(20, 1)
    endings = [turn + tokens(9, 2), turn + tokens(140, 3), turn, turn, tokens(1, 4), tokens(30, 5)]
    rows = [Row(prompt + ending, range(150, 150 + len(ending))) for ending in endings]
    rows += [Row(prompt[:40] + tokens(30, 6), [3, 41, 42, 60]), Row(tokens(12, 7), range(1, 12))]
    return [replace(row, weight=0.01, advantage=index - 2.5) for index, row in enumerate(rows)]


def assert_same_training(fast, plain):
    rows = tree_of_rows()
    groups = [rows[:6], rows[6:]]
    for adapter in (None, TRAINABLE):
        ours, theirs = (np.concatenate(policy.logprobs(groups, adapter, 0.7)) for policy in (fast, plain))
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    for policy in (fast, plain):
        policy.forward_backward(groups, PolicyGradient(temperature=0.7))
    assert fast.parameters.keys() == plain.parameters.keys()
    for key, expected in plain.parameters.items():
        assert expected.grad.abs().max() > 1e-3
        np.testing.assert_allclose(
            fast.parameters[key].grad.cpu(), expected.grad.cpu(), atol=1e-4, err_msg=key
        )


def sample(policy, requests, join_every=0):
    """Each request's tokens and log-probabilities. With `join_every`, they arrive in mid-flight."""
    waiting, results, unfinished, steps = list(requests), {}, 0, 0
    while waiting or unfinished:
        while waiting and (not join_every or steps % join_every == 0):
            results[policy.submit(waiting.pop(0))] = []
            unfinished += 1
            if join_every:
                break
        for event in policy.step():
            results[event.request].append((event.token, event.logprob))
            unfinished -= event.finish is not None
        steps += 1
    return list(results.values())


def assert_same_samples(ours, theirs):
    assert [[token for token, _ in reply] for reply in ours] == [[token for token, _ in r] for r in theirs]
    np.testing.assert_allclose(np.concatenate(ours)[:, 1], np.concatenate(theirs)[:, 1], atol=1e-4)


def mixed_requests():
    shared = tokens(60, 0)
    prompts = [shared] * 4 + [shared + tokens(7, 1), shared[:20], tokens(1, 2), tokens(200, 3), shared]
    return [
        Request(
            prompt, 5 + index, temperature=index % 3 / 2, seed=index, adapter=TRAINABLE if index % 4 else None
        )
        for index, prompt in enumerate(prompts)
    ]


@pytest.fixture(params=[False, True], ids=["torch", "kernels"])
def kernels(request):
    if request.param and (sys.platform != "linux" or not shutil.which("g++")):
        pytest.skip("needs Linux and g++")
    return {"kernels": True, "device": "cpu"} if request.param else {"kernels": False}


@pytest.mark.parametrize(("architecture", "shares"), PATHS.items())
def test_default_path_equals_the_plain_one(tiny_models, architecture, shares, kernels):
    default, plain = (load(tiny_models(architecture), fast=fast, **kernels) for fast in (True, False))
    assert (default.shares_prefix, plain.shares_prefix) == (shares, False)
    assert_same_training(default, plain)
    alone = [sample(plain, [request])[0] for request in mixed_requests()]
    assert_same_samples(sample(default, mixed_requests()), alone)


@pytest.mark.parametrize(
    ("architecture", "config", "shares"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, True),
        ("llama", {"num_key_value_heads": 4, "head_dim": 8}, True),
        ("llama", {"hidden_act": "gelu"}, False),
        ("llama", {"num_key_value_heads": 1, "num_attention_heads": 8, "head_dim": 48}, True),
        ("granite", GRANITE, True),
        ("granitemoehybrid", GRANITE, True),
        ("granitemoehybrid", GRANITE | {"position_embedding_type": "nope"}, False),
        ("gemma3_text", {"final_logit_softcapping": 3.0}, False),
        ("mistral", {"sliding_window": None}, True),
        ("mistral", {"sliding_window": 16}, False),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}, False),
    ],
)
def test_variants_take_the_path_that_is_exact(tiny_models, architecture, config, shares, kernels):
    model = tiny_models(architecture, **config)
    default, plain = (load(model, fast=fast, **kernels) for fast in (True, False))
    assert default.shares_prefix == shares
    assert_same_training(default, plain)


@pytest.mark.parametrize(("kind", "shares"), [("yarn", True), ("linear", True), ("dynamic", False)])
def test_scaled_rope(tmp_path, kind, shares):
    from tunewright.testing import make_tiny_model

    model = make_tiny_model(tmp_path, rope_parameters={"rope_type": kind, "factor": 4.0, "rope_theta": 1e4})
    default, plain = load(model), load(model, fast=False)
    assert default.shares_prefix == shares
    assert_same_training(default, plain)


def test_adapter_on_some_layers(tiny_model):
    def keep(path):
        return path.endswith(
            ("0.self_attn.v_proj", "1.self_attn.q_proj", "1.self_attn.v_proj", "1.mlp.up_proj")
        )

    assert_same_training(load(tiny_model, keep), load(tiny_model, keep, fast=False))


@pytest.mark.parametrize("fast", [True, False])
def test_activation_checkpointing_changes_nothing(tiny_model, fast):
    assert_same_training(
        load(tiny_model, fast=fast, activation_checkpointing=True), load(tiny_model, fast=False)
    )


def test_unpacked_weights_and_accelerator_tiles(tiny_model, monkeypatch):
    monkeypatch.setattr("tunewright_backends.torch.fast.matrix.can_pack", lambda weight: False)
    monkeypatch.setattr("tunewright_backends.torch.fast.attention.CPU_TILE", 1024)
    monkeypatch.setattr("tunewright_backends.torch.fast.attention.CPU_CALL_COST", 10**6)
    monkeypatch.setattr("tunewright_backends.torch.fast.head.CPU_LOGITS", 260 * 7)
    assert_same_training(load(tiny_model), load(tiny_model, fast=False))


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_weights_saved_in_16_bits_are_kept_so_and_change_nothing(tiny_models, tmp_path, architecture):
    from transformers import AutoModelForCausalLM

    from tunewright_backends.torch.fast.matrix import Halved, can_halve

    model = shutil.copytree(tiny_models(architecture), tmp_path / "model")
    network = AutoModelForCausalLM.from_pretrained(tiny_models(architecture))
    for name, weight in network.named_parameters():
        weight.data += 0.1 * name.endswith("bias")
    network.bfloat16().save_pretrained(model)
    if not can_halve(network.lm_head.weight.detach().float()):
        pytest.skip("needs an x86 processor")
    fast, plain = (load(str(model), dtype="float32", fast=fast) for fast in (True, False))
    assert all(isinstance(part.matrix, Halved) for part in fast.engine.decoder.projections)
    assert not isinstance(load(tiny_models(architecture)).engine.decoder.head.matrix, Halved)
    assert_same_training(fast, plain)
    assert_same_samples(sample(fast, mixed_requests()), sample(plain, mixed_requests()))


def test_without_a_compiler_torch_takes_over_unless_kernels_were_asked_for(tiny_models, monkeypatch, caplog):
    from tunewright_backends.torch.fast.compiled import library

    monkeypatch.setattr(library, "_kernels", library.Kernels)
    monkeypatch.setattr(library, "COMPILER", "no-such-compiler")
    model = tiny_models("llama", hidden_size=256)
    with caplog.at_level("INFO", "tunewright_backends"):
        assert load(model, device="cpu", dtype="float32").engine.decoder.kernels is None
    assert "they need g++" in caplog.text
    with pytest.raises(InputError, match=r"they need g\+\+.*no-such-compiler"):
        load(model, device="cpu", dtype="float32", kernels=True)


def test_bfloat16_stays_close(tiny_model, kernels):
    half, full = load(tiny_model, dtype="bfloat16", **kernels), load(tiny_model, fast=False)
    for policy in (half, full):
        policy.forward_backward([tree_of_rows()], PolicyGradient())
    ours, theirs = (np.concatenate([t.grad.ravel() for t in p.parameters.values()]) for p in (half, full))
    assert 0 < np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)


def test_small_cache_short_steps_and_late_joiners_change_nothing(tiny_model, monkeypatch, kernels):
    monkeypatch.setattr("tunewright_backends.torch.fast.engine.CPU_CACHE_BYTES", 1)
    monkeypatch.setattr("tunewright_backends.torch.fast.decoding.CPU_STEP_TOKENS", 23)
    fast = load(tiny_model, max_batch=3, **kernels)
    expected = sample(load(tiny_model, fast=False), mixed_requests())
    for join_every in (0, 1, 4):
        assert_same_samples(sample(fast, mixed_requests(), join_every), expected)
    size = len(fast.engine.cache.tensors[0])
    for seed in range(30):
        sample(fast, [Request(tokens(100, 100 + seed), 1)])
    assert len(fast.engine.cache.tensors[0]) == size


def test_the_cache_stays_near_the_size_that_the_user_gives(tiny_model):
    held = {}
    for size in (1, 8):
        fast = load(tiny_model, cache_mb=size)
        for seed in range(80):
            sample(fast, [Request(tokens(100, seed), 1)])
        held[size] = sum(tensor.nbytes for tensor in fast.engine.cache.tensors) / 2**20
    assert held[1] < 1.5 < held[8]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mapped files")
def test_the_weights_file_is_let_go_after_loading(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    fast = load(str(model))
    gc.collect()
    assert fast.engine.decoder.layers and str(model) not in Path("/proc/self/maps").read_text()


@pytest.fixture
def counts(monkeypatch):
    """The tokens in each pass of the fast decoder."""
    counted, run = [], Decoder.__call__
    monkeypatch.setattr(
        Decoder, "__call__", lambda d, ids, *a, **k: counted.append(len(ids)) or run(d, ids, *a, **k)
    )
    return counted


def test_guessed_tokens_save_passes_and_wrong_ones_change_nothing(tiny_model, counts):
    fast, plain = load(tiny_model), load(tiny_model, fast=False)
    greedy = Request(tokens(30, 0), 12)
    expected = sample(plain, [greedy])
    sample(fast, [greedy] * 30)
    fast.engine.cache.clear()
    counts.clear()
    assert_same_samples(sample(fast, [greedy]), expected)
    assert counts == [30 + 11]

    # These end as that prompt does, so its reply is guessed for them too.
    others = [Request(tokens(9, n) + tokens(30, 0)[-9:], 12, temperature=n / 8, seed=n) for n in range(8)]
    counts.clear()
    assert_same_samples(sample(fast, others, join_every=2), sample(plain, others))
    assert counts[0] > 18 and len(counts) > 8


def test_the_cache_grows_only_for_prompts_that_come_back(tiny_model, monkeypatch, counts):
    monkeypatch.setattr("tunewright_backends.torch.fast.engine.FIRST_CACHE_BYTES", 1)
    fast = load(tiny_model, device="cpu")
    for seed in range(40):
        sample(fast, [Request(tokens(100, seed), 1)])
    assert len(fast.engine.cache.tensors[0]) < 300
    for _ in range(4):
        counts.clear()
        for seed in range(100, 110):
            sample(fast, [Request(tokens(100, seed), 1)])
    assert sum(counts) == 0


def test_a_cache_size_that_did_not_fit_is_not_asked_for_again(monkeypatch):
    def new_empty(tensor, rows, *shape):
        if rows > 2000:
            raise MemoryError
        return torch.empty(rows, *shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    cache = PrefixCache(1, torch.empty(2), 800, 800)
    with pytest.raises(MemoryError):
        cache.add(None, NO_SLOTS, range(5000))
    cache.clear()
    assert len(cache.add(None, NO_SLOTS, range(5))) == 5


def test_each_token_is_computed_once(tiny_model, counts):
    policy, prompt = load(tiny_model), tokens(100, 0)
    replies = sample(policy, [Request(prompt, 3)] * 8)
    assert counts == [100, 1, 1]
    sample(policy, [Request([*prompt, *(token for token, _ in replies[0]), 5, 6], 1)])
    assert counts[3:] == [3]
    policy.forward_backward(
        [[Row([*prompt, first, 9, 9], [100, 101, 102]) for first in (4, 5, 6)]], PolicyGradient()
    )
    assert counts[4:] == [100 + 3 * 2]


def test_an_update_outdates_the_cache(tiny_model):
    from tunewright.compute.policy import Adam

    request, results = Request(tokens(50, 0), 6, adapter=TRAINABLE), []
    for policy in (load(tiny_model), load(tiny_model, fast=False)):
        policy.forward_backward([tree_of_rows()], PolicyGradient())
        before = sample(policy, [request])
        policy.optim_step(Adam(0.01, eps=1e-3))
        results.append(sample(policy, [request]))
        assert results[-1] != before
    assert_same_samples(*results)
