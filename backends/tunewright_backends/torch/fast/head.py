"""The output head. Logits exist for a few positions at a time, and are computed once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from tunewright.compute import Mask
from tunewright_backends.torch.fast.matrix import Matrix, frozen
from tunewright_backends.torch.sampling import masked

CPU_LOGITS, ACCELERATOR_LOGITS = 1 << 22, 1 << 26  # held at once
Masks = Sequence[Mask | None] | None


class Head:
    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        # A packed head is a second copy of the largest matrix. In 16 bits, only training is worth that.
        self.matrix = Matrix(weight) if weight.itemsize == 2 else frozen(weight)

    def pack(self) -> None:
        if type(self.matrix) is Matrix:
            self.matrix = frozen(self.weight)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.matrix(hidden.to(self.weight.dtype)).float()

    def logprobs(
        self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperature: float, masks: Masks = None
    ) -> Tensor:
        """The log-probability of each of `tokens` after its row of `hidden`, under its mask."""
        if masks:  # targets that share a state need not share a mask
            hidden, rows = embedding(rows, hidden), torch.arange(len(rows), device=rows.device)
        result: Tensor = _Logprobs.apply(hidden / temperature, rows, tokens, self, masks)
        return result


class _Logprobs(torch.autograd.Function):
    """Target log-probabilities as an autograd function.

    The gradient is the token's output weights less their expectation, known after the forward pass.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, rows: Tensor, tokens: Tensor, head: Head, masks: Masks) -> Tensor:
        size = max(1, (CPU_LOGITS if hidden.is_cpu else ACCELERATOR_LOGITS) // len(head.weight))
        result = hidden.new_empty(len(tokens))
        gradients = hidden.new_empty(len(tokens), hidden.shape[1])
        for start in range(0, len(hidden), size):
            here = ((rows >= start) & (rows < start + size)).nonzero()[:, 0]
            row, token = rows[here] - start, tokens[here]
            logits = head.logits(hidden[start : start + size])
            logprobs = masked(logits, masks and masks[start : start + size]).log_softmax(-1)
            result[here] = logprobs[row, token]
            if ctx.needs_input_grad[0]:
                gradients[here] = _gradients(logprobs.exp_(), row, token, head)
        ctx.save_for_backward(gradients, rows)
        ctx.states = len(hidden)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, rows = ctx.saved_tensors
        # Unlike `index_add_` on a GPU, this adds in a fixed order, so that a run can be repeated exactly.
        summed = torch.ops.aten.embedding_dense_backward(
            gradients * grad[:, None], rows, ctx.states, -1, False
        )
        return summed, None, None, None, None


def _gradients(probabilities: Tensor, rows: Tensor, tokens: Tensor, head: Head) -> Tensor:
    # The likeliest token is summed apart, in float32: for a confident model the difference is all rounding.
    peak, likeliest = probabilities.max(-1, keepdim=True)
    others = head.matrix.transposed(probabilities.scatter_(1, likeliest, 0).to(head.weight.dtype))
    expected = others + peak * head.weight[likeliest[:, 0]]
    return head.weight[tokens] - expected[rows]
