"""Precision, quantisation and memory on the torch backend. The CUDA cases skip without a GPU."""

import itertools
import json

import numpy as np
import pytest
import torch

from tunewright import InputError, evaluate_models, load_adapter, train_adapter
from tunewright.base.errors import OutOfMemory
from tunewright.compute.policy import Request, State
from tunewright.testing import BACKEND_CHECKS
from tunewright.testing.backends import assert_close, example_groups, gradient, random_adapter
from tunewright.train.losses import CrossEntropy
from tunewright_backends.torch import policy as torch_policy
from tunewright_backends.torch.hardware import pick_device, pick_dtype

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
on_each_engine = pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])


def slope(policy):
    return gradient(policy, [example_groups()], CrossEntropy())[1]


@needs_cuda
@on_each_engine
def test_cuda_conforms_and_matches_the_cpu(fast, tiny_model, load_policy):
    policy = load_policy("torch", tiny_model, fast=fast, device="cuda")
    for check in BACKEND_CHECKS:
        check(policy)
    assert_close(slope(policy), slope(load_policy("torch", tiny_model, device="cpu")), "the gradient")


@needs_cuda
@on_each_engine
def test_cuda_uses_fused_attention_and_a_fused_optimiser(fast, tiny_model, load_policy):
    policy = load_policy("torch", tiny_model, fast=fast, device="cuda", dtype="auto")
    with torch.profiler.profile() as profile:
        slope(policy)
    called = " ".join(event.key for event in profile.key_averages())
    assert "fused_adamw" in called
    kernels = ["over_tree"] if fast else ["flash_attention", "efficient_attention", "cudnn_attention"]
    assert any(kernel in called for kernel in kernels)


def test_loading_a_model_asks_for_no_kernel_from_the_hub(tiny_model, load_policy, monkeypatch):
    from transformers import PreTrainedModel

    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, use, *_: asked.append(use))
    load_policy("torch", tiny_model, device="cpu")
    assert asked == [False]


@on_each_device
@on_each_engine
def test_a_bfloat16_base_keeps_float32_adapters(device, fast, tiny_model, load_policy):
    policy = load_policy("torch", tiny_model, fast=fast, device=device, dtype="bfloat16")
    rounded, exact = slope(policy), slope(load_policy("torch", tiny_model, device="cpu"))
    assert {tensor.dtype for tensor in policy.parameters.values()} == {torch.float32}
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)


@on_each_device
@on_each_engine
def test_activations_are_recomputed_only_when_memory_is_short(
    device, fast, tiny_model, load_policy, monkeypatch
):
    policy = load_policy("torch", tiny_model, fast=fast, device=device)
    kept = slope(policy)
    assert not policy.engine.checkpointing
    monkeypatch.setattr(torch_policy, "free_memory", lambda device: 1000)
    assert_close(slope(policy), kept, "the gradient")
    assert policy.engine.checkpointing


@on_each_device
def test_a_4_bit_base_learns_and_is_recorded(device, tiny_model, tmp_path, registry):
    pytest.importorskip("bitsandbytes")
    options = {"backend.load_in_4bit": True, "backend.device": device}
    common = {"task": "echo", "backend": "torch", "options": options, "registry": registry}
    run = train_adapter(tmp_path, model=tiny_model, steps=10, batch_size=2, lr=5e-3, **common)
    losses = [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 2
    adapter = load_adapter(run.folder)
    assert (adapter.record.base_quantization, adapter.full_precision_base) == ("nf4", tiny_model)
    assert not evaluate_models([tmp_path], limit=4, **common)["models"][1]["same_as_base"]


@on_each_device
def test_a_4_bit_base_is_close_to_the_full_one(device, tiny_model, load_policy):
    pytest.importorskip("bitsandbytes")
    rounded = slope(load_policy("torch", tiny_model, device=device, load_in_4bit=True))
    exact = slope(load_policy("torch", tiny_model, device="cpu"))
    assert 0.7 < rounded @ exact / np.linalg.norm(rounded) / np.linalg.norm(exact) < 0.999


def test_running_out_of_memory_names_a_remedy(tiny_model, load_policy, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    policy = load_policy("torch", tiny_model, device="cpu")
    policy.set_state(State(random_adapter(policy)))
    monkeypatch.setattr(policy.engine, "target_logprobs", fail)
    with pytest.raises(OutOfMemory, match="activation_checkpointing"):
        policy.forward_backward(example_groups(), CrossEntropy())


def test_each_process_takes_its_own_gpu_in_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert pick_device("auto") == torch.device("cuda:1")
    assert pick_dtype("auto", pick_device("auto")) == torch.bfloat16
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(InputError, match="this machine has 2"):
        pick_device("auto")


def test_running_out_of_memory_while_loading_names_a_remedy(tiny_model, open_backend, monkeypatch):
    def fail(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", fail)
    with pytest.raises(OutOfMemory, match="load_in_4bit"):
        open_backend("torch").load(tiny_model)


def test_cudnn_attention_is_off_on_cuda(open_backend, monkeypatch):
    monkeypatch.setattr("tunewright_backends.torch.backend.pick_device", lambda _: torch.device("cuda"))
    torch.backends.cuda.enable_cudnn_sdp(True)
    open_backend("torch")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("fixed", [False, True])
def test_sampling_goes_on_with_fewer_replies_when_memory_runs_out(tiny_model, load_policy, fixed):
    def replies(room):
        policy = load_policy("torch", tiny_model, device="cpu", fixed_shape=fixed)
        # A fixed step fails in its launch, after it has given the replies their last tokens.
        owner, name = (policy.engine.decoding, "_launch") if fixed else (policy.engine, "step")
        step, steps, tokens = getattr(owner, name), itertools.count(), {}

        def cramped(running, *more):
            if next(steps) > 2 and len(running) > room:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return step(running, *more)

        setattr(owner, name, cramped)
        for seed in range(4):
            tokens[policy.submit(Request([5, 6, 7], max_tokens=6, temperature=1, seed=seed))] = []
        for _ in range(50):
            for event in policy.step():
                tokens[event.request].append(event.token)
        policy.cancel(policy.submit(Request([5], max_tokens=1)))
        assert policy._most_replies is None and all(len(reply) == 6 for reply in tokens.values())
        return list(tokens.values())

    assert replies(1) == replies(4)
    with pytest.raises(OutOfMemory, match="--max-tokens"):
        replies(0)
