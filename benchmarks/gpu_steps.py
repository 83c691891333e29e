"""One contender's steps on a GPU, as lines of JSON. gpu_check.py starts it."""

import gc
import json
import random
import sys
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks import grpo_step, peer
from benchmarks.measure import Result, Setup, logged_steps, peak_gb, run_folder, step_times
from tunewright import TRAINABLE, Context, Example, Plugin, Registry, Settings, Task, train_adapter
from tunewright.adapters.adapter import new_adapter
from tunewright.compute import Request, State

GROUP = 8


@dataclass(frozen=True)
class Work:
    examples: int  # in a step
    prompt: int  # words, of one token each
    reply: int
    steps: int

    def rows(self) -> list[tuple[list[dict[str, str]], str]]:
        """Prompts and replies. Each starts with a number, so that they share little but the chat template."""

        def text(seed: int, words: int) -> str:
            return " ".join([str(seed), *random.Random(seed).choices(grpo_step.WORDS, k=words)])

        return [
            ([{"role": "user", "content": text(index, self.prompt)}], text(-index, self.reply))
            for index in range(self.examples * self.steps)
        ]


WORK = {
    "decoding": Work(8, 170, 256, 3),
    "sft-short": Work(16, 20, 5, 20),
    "sft-long": Work(16, 240, 240, 8),
    "grpo": Work(8, 170, 256, 3),
}


class Rows(Task):
    def __init__(self, work: Work) -> None:
        self.work = work

    def examples(self, split: str) -> list[Example]:
        rows = self.work.rows() if split == "train" else []
        return [Example(str(index), *row) for index, row in enumerate(rows)]


def ours(setup: Setup, name: str, work: Work) -> Result:
    settings = {"model": setup.model, "backend": "torch", "options": setup.backend_options()}
    if name == "decoding":
        return decoding(Settings(**settings), work)
    if name == "grpo":
        prompts = [prompt for prompt, _ in work.rows()]
        return grpo_step.time_steps(prompts, work.reply, GROUP, work.examples, rank=16, **settings)
    registry = Registry.discover()
    registry.add("task", Plugin("rows", lambda *_: Rows(work)))
    with run_folder() as folder:
        sizes = {"batch_size": work.examples, "rank": 16, "steps": work.steps, "safeguard": False}
        train_adapter(folder, task="rows", registry=registry, **sizes, **settings)
        return step_times([line["seconds"] for line in logged_steps(folder)])


def decoding(settings: Settings, work: Work) -> Result:
    """The mean time of a step, over whole replies, with an adapter."""
    policy = Context(settings).backend().load(settings.model)
    policy.set_state(State(new_adapter(policy.linear_shapes(), 16, 32, seed=0)))
    seconds = []
    for turn in range(work.steps):
        for index in range(work.examples * GROUP):
            prompt = random.Random(turn * 1000 + index // GROUP).choices(range(10, 200), k=work.prompt)
            policy.submit(Request(prompt, work.reply, temperature=1, seed=index, adapter=TRAINABLE))
        started, left = time.perf_counter(), work.examples * GROUP * work.reply
        while left:
            left -= len(policy.step())
        seconds.append((time.perf_counter() - started) / work.reply)
    return step_times(seconds) | {"path": policy.describe()}


def trainer(contender: str, setup: Setup, name: str, work: Work) -> Result:
    """TRL's trainers: as they come, with Liger's kernels, with continuous batching, or under Unsloth."""
    import trl
    from datasets import Dataset

    with run_folder() as folder:
        arguments = peer.trl_arguments(setup, str(folder)) | {"max_steps": work.steps}
        parts: dict[str, Any] = {"model": setup.model, "peft_config": peer.lora()}
        if contender == "Unsloth":
            parts = unsloth_model(setup)
            del arguments["model_init_kwargs"], arguments["activation_checkpointing"]
            arguments["gradient_checkpointing"] = False
        arguments |= {"per_device_train_batch_size": 16, "use_liger_kernel": contender == "TRL, Liger"}
        if name != "grpo":
            rows = [
                {"prompt": p, "completion": [{"role": "assistant", "content": r}]} for p, r in work.rows()
            ]
            config = trl.SFTConfig(**arguments)
            return peer.time_trainer(
                trl.SFTTrainer(args=config, train_dataset=Dataset.from_list(rows), **parts)
            )
        if contender == "TRL, continuous batching":
            batching = {"use_cuda_graph": True, "max_memory_percent": 0.1}
            arguments["use_transformers_continuous_batching"] = True
            arguments["transformers_continuous_batching_config"] = batching
        config = trl.GRPOConfig(
            **arguments,
            gradient_accumulation_steps=GROUP * work.examples // 16,
            num_generations=GROUP,
            max_completion_length=work.reply,
        )
        prompts = Dataset.from_dict({"prompt": [prompt for prompt, _ in work.rows()]})
        return peer.time_trainer(
            trl.GRPOTrainer(reward_funcs=noise, args=config, train_dataset=prompts, **parts)
        )


def noise(completions: list[Any], **_: Any) -> list[float]:
    return [grpo_step.noise(messages[-1]["content"]) for messages in completions]


def unsloth_model(setup: Setup) -> dict[str, Any]:
    from unsloth import FastLanguageModel

    plain = {"use_gradient_checkpointing": False}
    network, tokenizer = FastLanguageModel.from_pretrained(setup.model, 1024, load_in_4bit=False, **plain)
    network = FastLanguageModel.get_peft_model(network, r=16, lora_alpha=32, **plain)
    return {"model": network, "processing_class": tokenizer}


def main(contender: str, model: str, dtype: str, results: str, *names: str) -> None:
    if contender == "Unsloth":
        import unsloth  # noqa: F401  It patches the libraries that are imported after it.
    import torch
    from transformers import Trainer  # noqa: F401  Contenders import side by side, and then take turns.

    setup = Setup(model, "cuda" if torch.cuda.is_available() else "cpu", dtype, steps=0)
    with FileLock(f"{results}.lock"):
        for name in names:
            work = WORK[name] if setup.device == "cuda" else replace(WORK[name], prompt=4, reply=4, steps=2)
            try:
                result = (
                    ours(setup, name, work)
                    if contender == "Tunewright"
                    else trainer(contender, setup, name, work)
                )
                result["peak_gb"] = round(peak_gb(), 1)
            except Exception as error:
                traceback.print_exc()
                result = {"error": repr(error)[:300]}
            with Path(results).open("a") as file:
                print(json.dumps({"work": name, "contender": contender, **result}), file=file)
            gc.collect()
            if setup.device == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main(*sys.argv[1:])
