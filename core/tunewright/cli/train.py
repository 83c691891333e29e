from pathlib import Path
from typing import Any

import click

from tunewright.cli.flags import json_flag, resume_flag, settings_flags
from tunewright.cli.launch import processes_flag
from tunewright.cli.tables import print_run
from tunewright.host.registry import Registry
from tunewright.operations.runs import train_adapter


@click.command()
@settings_flags
@click.option(
    "--method", metavar="NAME", help="The training method: sft (the default), grpo, dpo or one from a plugin."
)
@click.option("--out", type=Path, required=True, metavar="DIR", help="The run folder.")
@click.option(
    "--from", "start", metavar="ADAPTER", help="Start from this adapter, with its model, task and data."
)
@click.option("--steps", type=int, help="The number of training steps, in place of --epochs.")
@click.option(
    "--epochs",
    type=float,
    help="The number of passes over the examples. By default SFT fits it to the data, and other "
    "methods make one.",
)
@click.option("--limit", type=int, help="Train on a seeded sample of this many rows.")
@click.option(
    "--batch-size", type=int, help="The number of examples in a step. Default 8, or 16 for a long SFT run."
)
@click.option("--group-size", type=int, help="GRPO: times that each example is played. Default 8.")
@click.option("--lr", type=float, help="The peak learning rate.")
@click.option("--rank", type=int, help="The LoRA rank. Default 16, or 32 for a long SFT run.")
@click.option("--max-tokens", type=int, help="GRPO: the longest reply. SFT and DPO: the longest row.")
@click.option("--temperature", type=float, help="GRPO: the sampling temperature. Default 1.")
@click.option(
    "--checkpoint-every",
    type=int,
    metavar="STEPS",
    help="Save a checkpoint at this interval. By default one is saved every two minutes.",
)
@click.option(
    "--validate-every",
    type=int,
    metavar="STEPS",
    help="Validate at this interval, and keep the best checkpoint.",
)
@click.option(
    "--tracker",
    "trackers",
    multiple=True,
    metavar="NAME",
    help="Also log the metrics to this tracker: trackio, wandb or tensorboard.",
)
@resume_flag
@processes_flag
@json_flag
@click.pass_obj
def command(registry: Registry, /, as_json: bool, **values: Any) -> None:
    """Train one LoRA adapter. A part of --data is held out, and `eval --adapter DIR` uses it."""
    print_run(train_adapter(registry=registry, **values), as_json)
