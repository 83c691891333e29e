"""Adapters and Adam's moments, into and out of a trainer, in the form that every backend keeps them."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor, distribute_tensor

from tunewright import InputError
from tunewright.adapters.adapter import Adapter
from tunewright.base.arrays import Floats
from tunewright.compute.policy import State
from tunewright.train.training import Training
from tunewright_backends.torch.plain import linear_shapes

log = logging.getLogger(__name__)


def with_adapter(network: Any, training: Training) -> tuple[Any, Adapter]:
    """The PEFT model that training starts from, and its adapter."""
    adapter = training.first_adapter(linear_shapes(network))
    config = LoraConfig(
        task_type="CAUSAL_LM", r=adapter.rank, lora_alpha=adapter.alpha, target_modules=adapter.modules
    )
    model = get_peft_model(network, config)
    _load(model, adapter)
    return model, adapter


class TrainerState:
    """The adapter and optimiser state inside a TRL trainer.

    All processes must call these methods together, as the tensors may be sharded.
    """

    def __init__(self, trainer: Any, first: Adapter, resumed: State | None) -> None:
        self.trainer = trainer
        self.first = first
        self.resumed = resumed
        self.has_moments = not trainer.is_deepspeed_enabled
        asked = trainer.args.fsdp or trainer.args.deepspeed
        if asked and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            raise InputError(
                "Accelerate shards a model only over several GPUs. Add --processes on such a machine, "
                "or take fsdp and deepspeed out of backend.config."
            )
        if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise InputError("The trl backend needs FSDP2. Set the version in the FSDP config to 2.")
        if not self.has_moments:
            log.warning("DeepSpeed keeps its optimiser to itself, so this stage saves no checkpoints.")
            if resumed:
                raise InputError("DeepSpeed cannot go on from a checkpoint. Resume without it.")
        # Only now, as the trainer has copied the first adapter for its reference.
        if resumed:
            _load(trainer.model, resumed.adapter)

    def restore_moments(self) -> None:
        """Load the saved Adam moments. Call this once the trainer has made its optimiser."""
        state = self.resumed
        if state is None or not state.first_moments:
            return
        for key, tensor in _parameters(self.trainer.model).items():
            self.trainer.optimizer.state[tensor] = {
                "step": torch.tensor(float(state.step), device=tensor.device),
                "exp_avg": _like(tensor, state.first_moments[key]),
                "exp_avg_sq": _like(tensor, state.second_moments[key]),
            }

    def adapter(self) -> Adapter:
        tensors = _parameters(self.trainer.model)
        if self.trainer.is_deepspeed_enabled:
            from deepspeed.utils import safe_get_full_fp32_param

            tensors = {key: safe_get_full_fp32_param(tensor) for key, tensor in tensors.items()}
        return replace(self.first, weights={key: _array(tensors[key]) for key in sorted(self.first.weights)})

    def read(self) -> State:
        kept = self.trainer.optimizer.state
        moments = {
            key: kept[tensor] for key, tensor in _parameters(self.trainer.model).items() if kept.get(tensor)
        }
        return State(
            self.adapter(),
            {key: _array(entry["exp_avg"]) for key, entry in moments.items()},
            {key: _array(entry["exp_avg_sq"]) for key, entry in moments.items()},
            max((int(entry["step"]) for entry in moments.values()), default=0),
        )


def _parameters(model: Any) -> dict[str, torch.Tensor]:
    """The adapter in training, by its keys in a PEFT file."""
    return {
        name.replace(".default.", ".")
        .replace("._checkpoint_wrapped_module", "")
        .replace("_orig_mod.", ""): tensor
        for name, tensor in model.named_parameters()
        if ".lora_" in name and ".default." in name
    }


def _load(model: Any, adapter: Adapter) -> None:
    with torch.no_grad():
        for key, tensor in _parameters(model).items():
            tensor.copy_(_like(tensor, adapter.weights[key]))


def _like(tensor: torch.Tensor, values: Floats) -> torch.Tensor:
    whole = torch.tensor(values, dtype=tensor.dtype, device=tensor.device)
    if isinstance(tensor, DTensor):
        return distribute_tensor(whole, tensor.device_mesh, tensor.placements)
    return whole


def _array(tensor: torch.Tensor) -> Floats:
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return np.array(whole.detach().float().cpu().numpy(), order="C")
