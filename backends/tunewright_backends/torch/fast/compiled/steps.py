"""The norm and the gate, as the kernels of steps.cpp or their twins for a GPU."""

from typing import Any, Protocol

import torch
from torch import Tensor

from tunewright_backends.torch.fast.steps import Norm


class StepKernels(Protocol):
    dtype: torch.dtype

    def __call__(self, name: str, *arguments: Any) -> None:
        """Run a kernel. Its last two arguments are the number of rows and their width."""


class CompiledNorm:
    """Reads float32, and gives the model's precision."""

    def __init__(self, norm: Norm, kernels: StepKernels) -> None:
        self.weight, self.epsilon = norm.weight, norm.epsilon
        self.kernels = kernels

    def __call__(self, x: Tensor) -> Tensor:
        result = torch.empty_like(x, dtype=self.kernels.dtype)
        self.kernels("norm", x, self.weight, self.epsilon, result, *x.shape)
        return result

    def backward(self, x: Tensor, grad: Tensor) -> Tensor:
        result = torch.empty_like(x)
        self.kernels("norm_backward", x, self.weight, self.epsilon, grad, result, *x.shape)
        return result


class CompiledGate:
    def __init__(self, kernels: StepKernels) -> None:
        self.kernels = kernels

    def __call__(self, x: Tensor) -> Tensor:
        result = x.new_empty(x.shape[0], x.shape[1] // 2)
        self.kernels("swiglu", x, result, *result.shape)
        return result

    def backward(self, x: Tensor, grad: Tensor) -> Tensor:
        result = torch.empty_like(x)
        self.kernels("swiglu_backward", x, grad, result, *grad.shape)
        return result
