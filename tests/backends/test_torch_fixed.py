"""Steps of fixed shape against transformers and peft as they are.

Without a GPU, a capture is imitated: the step's operations are recorded, and replayed on the same tensors.
"""

import logging
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.backends.runs import train
from tests.backends.test_torch_fast import (
    GRANITE,
    assert_same_samples,
    assert_same_training,
    load,
    mixed_requests,
    sample,
    tokens,
    tree_of_rows,
)
from tunewright import TRAINABLE, InputError, load_adapter
from tunewright.compute.masks import mask_of
from tunewright.compute.policy import Adam, Request
from tunewright.testing import BACKEND_CHECKS
from tunewright.train.losses import PolicyGradient
from tunewright.train.training import Training
from tunewright_backends.torch.fast.fixed import decoding
from tunewright_backends.torch.fast.fixed.graphs import Graphs, fixed_size

ON_GPU = torch.cuda.is_available()
HAS_KERNELS = ON_GPU or os.environ.get("TRITON_INTERPRET") == "1"
FAMILIES = {
    "llama": {"num_key_value_heads": 1, "num_attention_heads": 6, "head_dim": 24, "hidden_size": 48},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {},
    "granite": GRANITE,
    "granitemoehybrid": GRANITE,
    "gemma3_text": {},
}
HOST_READS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "lift_fresh")


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(name in str(operation) for name in HOST_READS):
            raise RuntimeError(f"{operation} passes values to or from the host")
        self.calls.append((operation, args, kwargs or {}, result := operation(*args, **kwargs or {})))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.calls:
            # Through `data`, since autograd sees nothing of a real replay either.
            args, kwargs = tree_map_only(torch.Tensor, lambda t: t if t.is_mkldnn else t.data, (args, kwargs))
            for old, new in zip(tensors_in(result), tensors_in(operation(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)

    def summary(self, inputs):
        """Each operation with its shapes, and the addresses of the tensors from outside the step."""
        made = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        lines = []
        for operation, args, kwargs, result in self.calls:
            read = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_mkldnn]
            outside = [t.data_ptr() for t in read if t.untyped_storage().data_ptr() not in made]
            numbers = [value for value in tree_leaves((args, kwargs)) if isinstance(value, int | float)]
            lines.append((operation, [tensor.shape for tensor in read], outside, numbers))
            made |= {tensor.untyped_storage().data_ptr() for tensor in tensors_in(result)}
        return lines


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


@pytest.fixture
def captures(monkeypatch):
    """The purpose of each capture that is made."""
    made, capture = [], Graphs._capture

    def imitate(graphs, step):
        with Trace() as trace:
            output = step()
        return output, trace.replay

    def counted(graphs, step):
        made.append(graphs.purpose)
        return (capture if ON_GPU else imitate)(graphs, step)

    monkeypatch.setattr(Graphs, "DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(Graphs, "_capture", counted)
    return made


def load_fixed(model, **options):
    return load(model, **{"fixed_shape": True, "kernels": ON_GPU, "dtype": "float32"} | options)


def load_plain(model):
    return load(model, fast=False, device="cpu", dtype="float32")


class Odd:
    def mask(self):
        return mask_of(range(5, 200, 2))

    def advance(self, token):
        return True


def varied_requests():
    requests = mixed_requests()
    requests[1] = replace(requests[1], top_p=0.8, top_logprobs=3)
    return [*requests, replace(requests[2], guide=Odd()), replace(requests[3], guide=Odd())]


def assert_same_run(fixed, plain):
    """Padding rows, a batch that grows, constraints, two adapters, and an update between."""
    for join_every in (2, 0):
        assert_same_samples(sample(fixed, varied_requests(), join_every), sample(plain, varied_requests()))
        assert_same_training(fixed, plain)
        for policy in (fixed, plain):
            policy.optim_step(Adam(0.01, eps=1e-1))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_equal_the_plain_path(family, tiny_models, captures):
    model = tiny_models(family, **FAMILIES[family])
    fixed = load_fixed(model)
    assert_same_run(fixed, load_plain(model))
    assert fixed.describe().endswith("replayed as CUDA graphs")
    assert {"Sampling", "Training"} < set(captures)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the other tests have run the kernels")
def test_the_kernels_pass_in_tritons_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "with_kernels"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout


@pytest.mark.skipif(not HAS_KERNELS, reason="needs a GPU, or TRITON_INTERPRET=1")
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_steps_with_kernels_equal_the_plain_path(family, tiny_models):
    model = tiny_models(family, **FAMILIES[family], **({"num_hidden_layers": 1} if family == "llama" else {}))
    fixed, plain = load_fixed(model, kernels=True), load_plain(model)
    requests = [
        Request(tokens(70, 0) + tokens(n, n), 2, temperature=1, seed=n, adapter=TRAINABLE) for n in (0, 9)
    ]
    assert_same_samples(sample(fixed, requests), sample(plain, requests))
    rows = [tree_of_rows()[index] for index in (0, 6, 7)]
    for policy in (fixed, plain):
        policy.forward_backward([rows], PolicyGradient())
    for key, expected in plain.parameters.items():
        np.testing.assert_allclose(fixed.parameters[key].grad.cpu(), expected.grad, atol=1e-4, err_msg=key)


@pytest.mark.skipif(not HAS_KERNELS, reason="needs a GPU, or TRITON_INTERPRET=1")
def test_a_run_with_kernels_that_are_wrong_goes_on_without_them(tiny_model, monkeypatch, caplog):
    from tunewright_backends.torch.fast.fixed import kernels

    monkeypatch.setattr(kernels._Attention, "rotate", lambda self, x, direction=1: x.clone())
    policy = load_fixed(tiny_model, kernels=None, fixed_shape=None if ON_GPU else True)
    assert "their results differ" in caplog.text and "without its kernels" in policy.describe()
    assert_same_run(policy, load_plain(tiny_model))
    with pytest.raises(InputError, match="their results differ"):
        load_fixed(tiny_model, kernels=True)


def test_without_triton_a_run_goes_on_and_says_why(tiny_model, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tunewright_backends.torch.fast.fixed.kernels", None)
    assert "without its kernels" in load_fixed(tiny_model, kernels=None).describe()
    assert "Triton did not run them" in caplog.text


def test_fixed_steps_conform(tiny_model, captures):
    policy = load_fixed(tiny_model)
    for check in BACKEND_CHECKS:
        check(policy)


def test_a_training_step_needs_no_new_capture(tiny_model, captures):
    policy, made = load_fixed(tiny_model), []
    for _ in range(4):
        sample(policy, [Request(tokens(30, 0), 4, adapter=TRAINABLE)] * 3)
        policy.forward_backward([tree_of_rows()], PolicyGradient())
        policy.optim_step(Adam(0.01))
        made.append(len(captures))
    assert made[0] == made[-1] > 0


@pytest.mark.skipif(ON_GPU, reason="a trace does not see Triton's kernels")
def test_each_step_has_the_same_operations_shapes_and_addresses(tiny_model, monkeypatch):
    traces = {}

    def traced(graphs, key, step, *inputs):
        with Trace() as trace:
            output = step(*inputs)
        traces.setdefault((graphs.purpose, key), []).append(trace.summary(inputs))
        return output

    monkeypatch.setattr(Graphs, "__call__", traced)
    policy = load_fixed(tiny_model)
    for count in (3, 5):
        requests = [
            Request(tokens(9 + n, n), 4, temperature=1, adapter=TRAINABLE, guide=Odd()) for n in range(count)
        ]
        sample(policy, requests)
        policy.forward_backward([tree_of_rows()], PolicyGradient())
        policy.optim_step(Adam(0.01))
    assert len(traces["Sampling", (TRAINABLE, (4, 8))]) == 6
    for first, *later in traces.values():
        assert all(trace == first for trace in later)


@contextmanager
def wrong_replay(monkeypatch):
    capture = Graphs._capture

    def spoiled(graphs, step):
        output, replay = capture(graphs, step)
        return output, lambda: (replay(), output.data.add_(1))

    monkeypatch.setattr(Graphs, "_capture", spoiled)
    yield "differs from the plain one"


@contextmanager
def host_read(monkeypatch):
    capture = Graphs._capture
    monkeypatch.setattr(Graphs, "_capture", lambda graphs, step: capture(graphs, lambda: step().sum().item()))
    yield "a capture failed"


@pytest.mark.parametrize("fault", [wrong_replay, host_read])
def test_a_faulty_graph_is_given_up_with_right_results(fault, tiny_model, captures, monkeypatch, caplog):
    policy = load_fixed(tiny_model)
    with fault(monkeypatch) as cause, caplog.at_level(logging.WARNING):
        assert_same_run(policy, load_plain(tiny_model))
    assert cause in caplog.text and cause in policy.describe()
    assert len(captures) == len(set(captures))
    if ON_GPU:  # a failed capture must not leave the allocator or the generator in its mode
        torch.cuda.empty_cache()
        assert torch.rand(1, device="cuda").item() < 1


def test_a_small_cache_a_narrow_table_and_short_steps_change_nothing(tiny_model, captures, monkeypatch):
    monkeypatch.setattr(decoding, "STEP_TOKENS", 23)
    monkeypatch.setattr(decoding, "FIRST_WIDTH", 4)
    monkeypatch.setattr("tunewright_backends.torch.fast.cache.MOST_KEPT_SLOTS", 1)
    fixed, expected = load_fixed(tiny_model, max_batch=3), sample(load_plain(tiny_model), mixed_requests())
    for join_every in (0, 4):
        assert_same_samples(sample(fixed, mixed_requests(), join_every), expected)
    size = fixed.engine.cache.slots
    for seed in range(20):
        sample(fixed, [Request(tokens(40, 100 + seed), 3)] * 2)
    assert fixed.engine.cache.slots == size


def test_a_prompt_is_read_once_for_a_group_and_for_its_next_turn(tiny_model, monkeypatch):
    read, original = [], decoding.FixedDecoding._read_prompts

    def counted(*arguments):
        parts = original(*arguments)
        read.extend(part.shape[1] for part in parts)
        return parts

    monkeypatch.setattr(decoding.FixedDecoding, "_read_prompts", counted)
    policy, prompt = load_fixed(tiny_model), tokens(100, 0)
    replies = sample(policy, [Request(prompt, 3)] * 4)
    turn = [Request([*prompt, *(token for token, _ in replies[0]), 5, 6], 2)]
    assert_same_samples(sample(policy, turn), sample(load_plain(tiny_model), turn))
    assert read == [99, 0, 0, 0, 2]


def test_sizes_are_few_and_pad_little():
    sizes = {count: fixed_size(count) for count in range(1, 4097)}
    assert len(set(sizes.values())) < 25
    assert all(count <= size <= max(count + 63, 1.25 * count) for count, size in sizes.items())


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_resumed_run_ends_as_an_unbroken_one(tiny_model, captures, tmp_path, monkeypatch, method):
    def adam(training, step):
        if step == 2:
            raise KeyboardInterrupt
        return schedule(training, step)

    def run(name):
        options = {"backend.fixed_shape": True, "backend.dtype": "float32"}
        return train(tmp_path / name, tiny_model, method, options=options, resume=True)

    unbroken, schedule = run("unbroken"), Training.adam
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Training, "adam", adam)
        run("broken")
    assert captures and load_adapter(run("broken")).digest() == load_adapter(unbroken).digest()
