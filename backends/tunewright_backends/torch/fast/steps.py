"""The steps between matrix multiplications, with their backward passes."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu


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
    """RMS norm, in float32. It divides by the length, which takes fewer operations than the mean square."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        root = len(weight) ** 0.5
        self.weight = weight.float() * root
        self.least_length = self.weight.new_tensor(epsilon**0.5 * root)

    def __call__(self, x: Tensor) -> Tensor:
        return (x / self._length(x)).mul_(self.weight)

    def backward(self, x: Tensor, grad: Tensor) -> Tensor:
        length, grad = self._length(x), grad.float().mul_(self.weight)
        along = torch.linalg.vecdot(grad, x)[..., None] / length.square()
        return grad.addcmul_(x, along, value=-1).div_(length)

    def _length(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return torch.hypot(length, self.least_length)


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
