"""Kernels in C++ for a CPU, where small torch operations would take a third of a step.

Each has a twin in torch, which every other device uses, and a CPU without g++.
"""

from tunewright_backends.torch.fast.compiled.attention import CompiledAttention
from tunewright_backends.torch.fast.compiled.library import Kernels, kernels_for
from tunewright_backends.torch.fast.compiled.steps import CompiledGate, CompiledNorm

__all__ = ["CompiledAttention", "CompiledGate", "CompiledNorm", "Kernels", "kernels_for"]
