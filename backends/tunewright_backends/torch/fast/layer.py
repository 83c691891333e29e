"""One transformer layer: attention, then the gated feed-forward network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunewright_backends.torch.fast.attention import Heads
from tunewright_backends.torch.fast.compiled import CompiledGate, CompiledNorm, Kernels, StepKernels
from tunewright_backends.torch.fast.families import Family
from tunewright_backends.torch.fast.projection import Lora, Projection
from tunewright_backends.torch.fast.steps import Gate, GeluGate, Identity, Norm, Step

Loras = Mapping[Projection, Lora | None]
Attend = Callable[[Tensor, Tensor | None, Tensor], Tensor]  # takes projected tokens, a cache and slots


@dataclass(frozen=True)
class Pass:
    """What all layers share in one pass."""

    loras: Loras
    attentions: Mapping[Heads, Attend]
    slots: Tensor  # where each token's key and value go


class Layer:
    def __init__(self, module: Any, path: str, family: Family, kernels: StepKernels | None) -> None:
        def projection(before: Step, names: Sequence[str]) -> Projection:
            layers = {f"{path}.{name}": module.get_submodule(name) for name in names}
            return Projection(before, layers, kernels if isinstance(kernels, Kernels) else None)

        def norm(of: Any) -> Norm:
            return Norm(family.norm_weight(of), family.epsilon)

        def input_norm(of: Any) -> Step:
            return CompiledNorm(norm(of), kernels) if kernels else norm(of)

        attention, second_norm = module.self_attn, module.post_attention_layernorm
        self.heads, self.residual_scale = family.heads(attention), family.residual_scale
        self.head_norms = (
            [norm(attention.q_norm), norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        )
        self.after_attention: Step = Identity()
        self.after_down: Step = Identity()
        gate: Step = CompiledGate(kernels) if kernels else Gate()
        if family.is_gemma:
            self.after_attention, self.after_down = norm(second_norm), norm(module.post_feedforward_layernorm)
            gate, second_norm = GeluGate(), module.pre_feedforward_layernorm
        self.qkv = projection(input_norm(module.input_layernorm), [f"self_attn.{n}_proj" for n in "qkv"])
        self.output = projection(Identity(), ["self_attn.o_proj"])
        self.gate_up = projection(input_norm(second_norm), family.gate_up)
        self.down = projection(gate, family.down)
        self.projections = [self.qkv, self.output, self.gate_up, self.down]

    def __call__(self, x: Tensor, run: Pass, cache: Tensor | None, keep: Tensor | None) -> Tensor:
        def apply(projection: Projection, inputs: Tensor) -> Tensor:
            return projection(inputs, run.loras.get(projection))

        attended = run.attentions[self.heads](self._norm_heads(apply(self.qkv, x)), cache, run.slots)
        if keep is not None:
            x, attended = x[keep], attended[keep]
        x = x.add(self.after_attention(apply(self.output, attended)), alpha=self.residual_scale)
        return x.add(self.after_down(apply(self.down, apply(self.gate_up, x))), alpha=self.residual_scale)

    def _norm_heads(self, projected: Tensor) -> Tensor:
        if not self.head_norms:
            return projected
        heads, (query_norm, key_norm) = self.heads, self.head_norms
        apart = projected.view(len(projected), -1, heads.size)
        queries, keys, values = apart.split([heads.queries, heads.keys, heads.keys], 1)
        return torch.cat([query_norm(queries), key_norm(keys), values], 1).to(projected.dtype).flatten(1)
