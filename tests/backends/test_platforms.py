"""Containers, damaged caches and Metal's defaults."""

import importlib
import os
import shutil
import sys

import pytest
import torch

import tunewright_backends.mlx
from tunewright.base import process
from tunewright_backends.torch.fast.compiled import library
from tunewright_backends.torch.hardware import free_memory

needs_compiler = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++")


@pytest.mark.parametrize(("limit", "used", "idle"), process.CGROUP_MEMORY)
def test_free_memory_is_the_containers(limit, used, idle, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "CGROUP", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / used).write_text("7000\n")
    (tmp_path / used).with_name("memory.stat").write_text(f"anon 5000\n{idle} 500\n")
    (tmp_path / limit).write_text("max\n")
    assert free_memory(torch.device("cpu")) > 10**6
    (tmp_path / limit).write_text("9000\n")
    assert free_memory(torch.device("cpu")) == 2500


def test_metal_gets_safe_defaults_that_the_user_can_override(monkeypatch):
    monkeypatch.delenv("AGX_RELAX_CDM_CTXSTORE_TIMEOUT")
    monkeypatch.delenv("MLX_ENABLE_TF32")
    importlib.reload(tunewright_backends.mlx)
    assert (os.environ["AGX_RELAX_CDM_CTXSTORE_TIMEOUT"], os.environ["MLX_ENABLE_TF32"]) == ("1", "0")
    monkeypatch.setenv("MLX_ENABLE_TF32", "1")
    importlib.reload(tunewright_backends.mlx)
    assert os.environ["MLX_ENABLE_TF32"] == "1"


@pytest.fixture
def gate_only(tmp_path, monkeypatch):
    """Builds only the small kernels, into a cache of this test's own, and returns that cache."""
    sources = shutil.copytree(library.FOLDER, tmp_path / "sources", ignore=lambda *_: ["attention.cpp"])
    monkeypatch.setattr(library, "FOLDER", sources)
    monkeypatch.setattr(library, "COMPILER", library.COMPILER.replace("-O3", "-O0"))
    monkeypatch.setenv("TUNEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def assert_kernels_work():
    x, result = torch.randn(3, 32), torch.empty(3, 16)
    library.Kernels(torch.float32)("swiglu", x, result, 3, 16)
    torch.testing.assert_close(result, torch.nn.functional.silu(x[:, :16]) * x[:, 16:])


@needs_compiler
def test_a_damaged_library_is_built_again(gate_only, monkeypatch):
    assert_kernels_work()
    [built] = gate_only.rglob("*.so")
    damaged = gate_only.with_name("other") / "kernels" / built.name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(built.read_bytes()[:5000])
    monkeypatch.setenv("TUNEWRIGHT_CACHE", str(gate_only.with_name("other")))
    assert_kernels_work()
    assert damaged.stat().st_size > 5000


@needs_compiler
def test_kernels_work_when_the_cache_cannot_be_written(gate_only):
    gate_only.write_text("a file where the folder should be")
    assert_kernels_work()


@needs_compiler
def test_kernels_build_without_a_vector_exponential(gate_only):
    header = library.FOLDER / "numbers.h"
    header.write_text(header.read_text().replace("#if defined(__GLIBC__)", "#if 0"))
    assert_kernels_work()


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_adapters_kernel_takes_any_sizes(dtype):
    for rows, inputs, width in [(1, 64, 64), (3, 5, 7), (6, 50, 77), (8, 48, 96)]:
        x, down, up, out = (
            torch.randn(n).to(dtype) for n in [(rows, inputs), (3, inputs), (3, width), (rows, width)]
        )
        expected = out.float() + x.float() @ down.float().T @ up.float()
        library._kernels(dtype)("add_lora", x, down, up, out, rows, inputs, 3, width)
        torch.testing.assert_close(
            out, expected.to(dtype), rtol=1e-2 if dtype.itemsize == 2 else 1e-4, atol=1e-4
        )
