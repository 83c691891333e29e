"""Products with frozen weights. On x86, pre-packed weights are up to 4 times as fast as torch's default."""

import platform
from functools import cached_property

import torch
from torch import Tensor

# Half of float16's finest step. A weight of 0.5 is rounded as much in float32.
FLOAT16_ROUNDING = 2**-25


class Matrix:
    """A frozen weight matrix that computes `x @ weight.T + bias` outside autograd."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.dtype = weight.dtype
        self.weight = weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    @cached_property
    def transposed(self) -> "Matrix":
        """The transposed matrix, for backward passes.

        If packed it is a second copy, so it is made on demand.
        """
        return Matrix(self.weight.T)


class Packed(Matrix):
    """A matrix that is pre-packed in oneDNN's layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight.contiguous()), bias)

    def __call__(self, x: Tensor) -> Tensor:
        multiply = torch.ops.mkldnn._linear_pointwise.default
        product: Tensor = multiply(x, self.weight, self.bias, "none", [], "")
        return product

    @cached_property
    def transposed(self) -> Matrix:
        return Packed(self.weight.to_dense().T)


class Halved(Matrix):
    """A matrix stored in 16 bits and multiplied in float32 by FBGEMM, so decoding reads half as much."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.dtype = torch.float32
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous(), bias)
        self.weight = weight.half()  # only until `transposed` is made: unpacking is slow

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, self.packed)
        return product

    @cached_property
    def transposed(self) -> Matrix:
        made = Halved(self.weight.T)
        del self.weight, made.weight
        return made


def frozen(weight: Tensor, bias: Tensor | None = None) -> Matrix:
    """Return the fastest kind of `Matrix` that holds these weights exactly."""
    if can_halve(weight):
        return Halved(weight, bias)
    return Packed(weight, bias) if can_pack(weight) else Matrix(weight, bias)


def can_pack(weight: Tensor) -> bool:
    if not (_on_x86(weight) and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


def can_halve(weight: Tensor) -> bool:
    """Whether the weights fit in 16 bits exactly. Most do, since most models are published in 16 bits."""
    return (
        _on_x86(weight)
        and weight.dtype == torch.float32
        and torch.backends.quantized.engine in ("x86", "fbgemm")
        and all(float((part - part.half()).abs_().max()) <= FLOAT16_ROUNDING for part in weight.split(256))
    )


def _on_x86(weight: Tensor) -> bool:
    return weight.is_cpu and platform.machine().lower() in ("x86_64", "amd64")
