"""The steps between matrix multiplications, with their backward passes."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu


class Step(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def backward(self, x: Tensor, grad: Tensor) -> Tensor:
        """The gradient of the input, from that of the output, which it may overwrite."""


class Identity:
    def __call__(self, x: Tensor) -> Tensor:
        return x

    def backward(self, x: Tensor, grad: Tensor) -> Tensor:
        return grad.to(x.dtype)


class Norm:
    """RMS norm, in float32. On a GPU, torch computes it in one operation."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        self.weight = weight.to(torch.float32, copy=True)  # a view would keep the weights file mapped
        self.epsilon = float(epsilon)

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x.float(), [len(self.weight)], self.weight, self.epsilon)

    def backward(self, x: Tensor, grad: Tensor) -> Tensor:
        width, grad = len(self.weight), grad.float().mul_(self.weight)
        mean_square = torch.linalg.vecdot(x, x)[..., None] / width + self.epsilon
        along = torch.linalg.vecdot(grad, x)[..., None] / (width * mean_square)
        return grad.addcmul_(x, along, value=-1).mul_(mean_square.rsqrt())


class Gate:
    """SwiGLU over the two halves of its input."""

    activation: Callable[[Tensor], Tensor] = staticmethod(silu)
    activation_backward = staticmethod(torch.ops.aten.silu_backward.grad_input)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return self.activation(gate).mul_(up)

    def backward(self, x: Tensor, grad: Tensor) -> Tensor:
        (gate, up), result = x.chunk(2, -1), torch.empty_like(x)
        of_gate, of_up = result.chunk(2, -1)
        torch.mul(grad, self.activation(gate), out=of_up)
        self.activation_backward(grad.mul_(up), gate, grad_input=of_gate)
        return result


class GeluGate(Gate):
    """GeGLU, as in Gemma."""

    activation = staticmethod(partial(gelu, approximate="tanh"))
    activation_backward = staticmethod(partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"))
