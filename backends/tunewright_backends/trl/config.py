"""A stage's options as a TRL config, together with the fields that the user passes through."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch

from tunewright import InputError
from tunewright.base.errors import suggest

if TYPE_CHECKING:
    from tunewright_backends.trl.backend import TrlBackend
    from tunewright_backends.trl.methods import TrlMethod

# Fields that would be ignored, or would make the run differ from its record; and what to do instead.
RESERVED = {
    "Use the stage's own options.": (
        "learning_rate lr_scheduler_type warmup_steps weight_decay max_grad_norm max_steps num_train_epochs "
        "seed beta epsilon temperature num_generations num_iterations max_completion_length max_length"
    ),
    "Use --batch-size and backend.micro_batch.": (
        "per_device_train_batch_size gradient_accumulation_steps generation_batch_size steps_per_generation "
        "auto_find_batch_size"
    ),
    "Use backend.dtype, backend.device and backend.load_in_4bit.": "bf16 use_cpu model_init_kwargs",
    "Tunewright writes the run folder, with AdamW's state in it.": (
        "output_dir save_strategy save_steps logging_steps logging_strategy eval_strategy push_to_hub optim "
        "resume_from_checkpoint"
    ),
    "Tunewright builds the rows, their masks and their order.": (
        "packing padding_free assistant_only_loss completion_only_loss dataset_kwargs remove_unused_columns "
        "shuffle_dataset train_sampling_strategy chat_template_path chat_template_kwargs "
        "precompute_ref_log_probs reward_weights"
    ),
}
VLLM_ONLY = ("top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs")


def check_config(values: Mapping[str, Any]) -> None:
    from trl import DPOConfig, GRPOConfig, SFTConfig

    known = {field.name for config in (SFTConfig, GRPOConfig, DPOConfig) for field in fields(config)}
    for key in values:
        if key not in known:
            nearest = suggest(key, known).partition("Known:")[0]
            raise InputError(f"backend.config: TRL has no setting '{key}'. {nearest}".strip())
        for remedy, keys in RESERVED.items():
            if key in keys.split():
                raise InputError(f"backend.config may not set '{key}'. {remedy}")
        if key in VLLM_ONLY and not values.get("use_vllm"):
            raise InputError(f"backend.config: '{key}' applies only with use_vllm. Leave it out.")


def make_config(method: "TrlMethod", backend: "TrlBackend", steps: int, scratch: str) -> Any:
    training, options = method.training, backend.options
    stage, on_cuda = training.options, backend.device.type == "cuda"
    per_process = method.items_per_step // training.world.size
    micro_batch = max(size for size in range(1, options.micro_batch + 1) if per_process % size == 0)
    checkpointing = options.activation_checkpointing
    values = {
        "output_dir": scratch,
        "max_steps": steps * method.updates,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": per_process // micro_batch,
        "learning_rate": stage.lr,
        "lr_scheduler_type": "constant",  # `Progress` sets each step's rate
        "weight_decay": stage.weight_decay,
        "max_grad_norm": stage.max_grad_norm,
        "seed": training.seed % 2**32,
        "use_cpu": backend.device.type == "cpu",
        # With bf16 and a 4-bit base, TRL would round the adapter to 16 bits.
        "bf16": on_cuda
        and backend.dtype == torch.bfloat16
        and not (options.config.get("fp16") or options.load_in_4bit),
        "fp16": on_cuda and backend.dtype == torch.float16,
        "activation_checkpointing": on_cuda if checkpointing is None else checkpointing,
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "dataloader_pin_memory": on_cuda,
        "ddp_find_unused_parameters": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **method.settings(),
    }
    # One config serves all stages of a recipe, and each takes the fields that it has.
    values |= {f.name: options.config[f.name] for f in fields(method.config) if f.name in options.config}
    try:
        config = method.config(**values)
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise InputError(f"TRL refused its settings: {error} Check backend.config.") from error
    if config.n_gpu > 1:
        raise InputError(
            f"TRL sees {config.n_gpu} GPUs in one process. Add --processes {config.n_gpu}, "
            "or pick one with CUDA_VISIBLE_DEVICES."
        )
    return config
