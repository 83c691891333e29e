"""Kernels in C++ for a CPU, where small torch operations would take a third of a step.

Each has a twin in torch, which a CPU without g++ uses, and a Mac's GPU.
"""

from tunewright_backends.torch.fast.compiled.attention import CompiledAttention
from tunewright_backends.torch.fast.compiled.library import Kernels, kernels_for
from tunewright_backends.torch.fast.compiled.steps import CompiledGate, CompiledNorm, StepKernels

__all__ = ["CompiledAttention", "CompiledGate", "CompiledNorm", "Kernels", "StepKernels", "kernels_for"]
