"""A GRPO step on MLX, on a tiny model: one prompt of 400 tokens, and 8 replies of 32.

The peer is measured where it is installed: `pip install mlx-lm-lora`.
"""

import importlib.util
import random
import string
import time
from dataclasses import replace
from itertools import pairwise
from typing import Any

from benchmarks.floor import beside_floor
from benchmarks.grpo_step import noise, time_steps
from benchmarks.measure import Result, Setup, alone, run_folder, step_times
from tunewright.chat.template import load_template
from tunewright.testing import make_tiny_model

PROMPT, GROUP, REPLY = 400, 8, 32


def compare(setup: Setup) -> dict[str, Result]:
    with run_folder() as folder:
        tiny = replace(setup, model=make_tiny_model(folder), device="cpu", dtype="float32")
        floor = alone(beside_floor, ours, tiny, "torch")["floor_s"]  # the same products, counted in torch
        installed = importlib.util.find_spec("mlx_lm_lora")
        return {
            "tunewright": alone(ours, tiny, "mlx") | {"floor_s": floor},
            "plain": alone(ours, tiny, "mlx", fast=False),
            "mlx-lm-lora": alone(peer, tiny.model, setup.steps + 1) if installed else {"installed": False},
        }


def conversations(model: str, count: int) -> list[list[dict[str, str]]]:
    """Each letter is one of the tiny model's tokens."""
    frame = len(load_template(model).prompt([{"role": "user", "content": ""}])[0])
    texts = (random.Random(seed).choices(string.ascii_letters, k=PROMPT - frame) for seed in range(count))
    return [[{"role": "user", "content": "".join(text)}] for text in texts]


def ours(setup: Setup, backend: str, fast: bool = True) -> Result:
    prompts = conversations(setup.model, setup.steps + 1)
    options = setup.backend_options() if backend == "torch" else {"backend.fast": fast}
    return time_steps(prompts, REPLY, GROUP, 1, model=setup.model, backend=backend, options=options)


def peer(model: str, steps: int) -> Result:
    """With no reference model, no KL term and no sampling filter, which is the least work it can do."""
    from mlx.optimizers import AdamW
    from mlx_lm import load
    from mlx_lm.tuner.callbacks import TrainingCallback
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm_lora.trainer.grpo_trainer import GRPOTrainingArgs, train_grpo

    class Clock(TrainingCallback):
        def on_train_loss_report(self, info: dict[str, Any]) -> None:
            assert info["train_average_generated_tokens"] == REPLY
            ends.append(time.perf_counter())

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [noise(text) for text in completions]

    network, tokenizer = load(model)
    tokenizer.eos_token_ids.clear()
    network.freeze()
    linear_to_lora_layers(network, len(network.layers), {"rank": 16, "scale": 2.0, "dropout": 0.0})
    template = load_template(model)
    rows = [(template.prompt(messages)[0], [], "", "") for messages in conversations(model, steps)]
    with run_folder() as folder:
        folder.mkdir()
        arguments = GRPOTrainingArgs(
            batch_size=1,
            iters=steps,
            steps_per_report=1,
            group_size=GROUP,
            max_completion_length=REPLY,
            beta=0.0,
            temperature=1.0,
            top_p=1.0,
            top_k=0,
            adapter_file=str(folder / "adapters.safetensors"),
        )
        ends = [time.perf_counter()]
        train_grpo(
            network,
            None,
            tokenizer,
            AdamW(1e-4),
            rows,
            reward_funcs=[reward],
            args=arguments,
            training_callback=Clock(),
            end_answer_token="",
        )
    return step_times([end - start for start, end in pairwise(ends)])
