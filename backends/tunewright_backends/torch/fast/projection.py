"""Linear layers that read one input, fused with each other, with their LoRA and with the step before them.

The backward pass is written out so that it keeps only that step's input, which halves a pass's memory.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunewright.adapters.adapter import lora_keys
from tunewright_backends.torch.fast.compiled import Kernels
from tunewright_backends.torch.fast.matrix import frozen
from tunewright_backends.torch.fast.steps import Step

# For so few rows, starting two small matrix multiplications takes longer than computing them.
MOST_KERNEL_ROWS = 24


@dataclass(frozen=True)
class Lora:
    """The adapters of one projection's layers, as one pair of matrices."""

    parameters: list[Tensor]  # A, B, A, B...
    outputs: list[slice]  # the output columns of each pair
    scale: float
    down: Tensor  # the As, one below the other
    up: Tensor  # the scaled Bs, along the diagonal

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the parameters into `down` and `up`, which stay where a CUDA graph finds them."""
        self.down.copy_(torch.cat(self.parameters[::2]))
        blocks = self.up.chunk(len(self.outputs), 1)
        for block, rows, b in zip(blocks, self.outputs, self.parameters[1::2], strict=True):
            torch.mul(b, self.scale, out=block[rows])


class Projection:
    def __init__(self, before: Step, layers: Mapping[str, Any], kernels: Kernels | None) -> None:
        self.before, self.kernels = before, kernels
        self.shapes = {path: (layer.in_features, layer.out_features) for path, layer in layers.items()}
        biases = [layer.bias for layer in layers.values() if layer.bias is not None]
        weight = torch.cat([layer.weight for layer in layers.values()])
        self.matrix = frozen(weight, torch.cat(biases) if biases else None)

    def fuse(self, tensors: Mapping[str, Tensor], scale: float) -> Lora | None:
        parameters, outputs, width = [], [], 0
        for path, (_, size) in self.shapes.items():
            if lora_keys(path)[0] in tensors:
                parameters += [tensors[key] for key in lora_keys(path)]
                outputs.append(slice(width, width + size))
            width += size
        if not parameters:
            return None
        rank = len(outputs) * len(parameters[0])
        down = parameters[0].new_empty(rank, parameters[0].shape[1], dtype=self.matrix.dtype)
        up = down.new_zeros(rank, width).T  # in the order that the kernel reads
        (lora := Lora(parameters, outputs, scale, down, up)).refresh()
        return lora

    def __call__(self, x: Tensor, lora: Lora | None) -> Tensor:
        if torch.is_grad_enabled():
            result: Tensor = _Differentiable.apply(x, self, lora, *(lora.parameters if lora else ()))
            return result
        if not (lora and self.kernels and x.shape[0] <= MOST_KERNEL_ROWS):
            return self.project(x, lora)[0]
        inputs = self.before(x).to(self.matrix.dtype).contiguous()
        result = self.matrix(inputs)
        self.kernels("add_lora", inputs, lora.down, lora.up, result, *inputs.shape, *lora.up.shape[::-1])
        return result

    def project(self, x: Tensor, lora: Lora | None) -> tuple[Tensor, Tensor | None]:
        """The output, and the adapter's low-rank activations."""
        inputs = self.before(x).to(self.matrix.dtype)
        if lora is None:
            return self.matrix(inputs), None
        low = inputs.mm(lora.down.T)
        return self.matrix(inputs).addmm_(low, lora.up.T), low


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, lora: Lora | None, *_: Tensor) -> Tensor:
        output, low = projection.project(x, lora)
        ctx.projection, ctx.lora = projection, lora
        ctx.save_for_backward(x, low)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, low), projection, lora = ctx.saved_tensors, ctx.projection, ctx.lora
        grad = grad.contiguous()
        of_parameters = []
        if lora:
            of_low, pairs = grad @ lora.up, len(lora.outputs)
            of_down = (of_low.T @ projection.before(x).to(grad.dtype)).float()
            parts = zip(of_down.chunk(pairs), low.chunk(pairs, 1), lora.outputs, strict=True)
            for of_a, activations, columns in parts:
                of_parameters += [of_a, (grad[:, columns].T @ activations).float().mul_(lora.scale)]
        of_x = None
        if ctx.needs_input_grad[0]:
            of_inputs = projection.matrix.transposed(grad)
            of_x = projection.before.backward(x, of_inputs.addmm_(of_low, lora.down) if lora else of_inputs)
        return of_x, None, None, *of_parameters
