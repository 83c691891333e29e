"""TRL and transformers at their fastest settings for one device: no checkpointing, saving or logging."""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from benchmarks.measure import Result, Setup, step_times
from tunewright.chat.template import Template


def trl_arguments(setup: Setup, folder: str) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "use_cpu": setup.device == "cpu",
        "bf16": setup.dtype == "bfloat16",
        "model_init_kwargs": {"dtype": setup.dtype, "use_kernels": False},  # they come from the Hub
        "activation_checkpointing": False,
        "per_device_train_batch_size": 8,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def lora() -> Any:
    from peft import LoraConfig

    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def time_trainer(trainer: Any) -> Result:
    import torch
    from transformers import TrainerCallback

    marks = []

    def mark(*_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    class Clock(TrainerCallback):
        on_train_begin = on_step_end = mark

    trainer.add_callback(Clock())
    trainer.train()
    return step_times([end - start for start, end in pairwise(marks)])


def load_network(setup: Setup) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        setup.model, dtype=setup.dtype, device_map=setup.device, use_kernels=False
    )


def batched_generate(
    model: Any, template: Template, prompts: Sequence[Sequence[int]], batch_size: int, **options: Any
) -> list[str]:
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # the least padding
    said, stop_tokens = {}, list(template.stop_tokens)
    for first in range(0, len(order), batch_size):
        chosen = order[first : first + batch_size]
        rows = {"input_ids": [prompts[index] for index in chosen]}
        batch = template.tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(model.device)
        tokens = model.generate(**batch, do_sample=False, eos_token_id=stop_tokens, **options)
        for index, reply in zip(chosen, tokens[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
            said[index] = template.decode([token for token in reply if token not in stop_tokens])
    return [said[index] for index in range(len(prompts))]
