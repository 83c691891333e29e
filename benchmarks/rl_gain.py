"""What TRL's GRPOTrainer learns on the instructions task, in the time that our recipe took to train.

Run it with `python -m benchmarks.rl_gain RUN OUT`, where RUN is a finished run of the recipe `instructions`.
TRL gets the same prompts, reward and settings. Its learning rate follows our schedule, by the clock.
"""

import json
import time
from pathlib import Path
from typing import Any

import click

from benchmarks.measure import Setup, default_dtype, logged_steps
from benchmarks.peer import lora, trl_arguments
from tunewright import Context, Episode, Job, Settings, evaluate_models
from tunewright.train.options import GrpoOptions
from tunewright.tuned.settings import trained_settings
from tunewright_tasks.instructions.task import obedience


def train_with_trl(job: Job, options: GrpoOptions, seconds: float, out: Path) -> int:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    examples, model = job.examples("train"), job.context.model_name()

    def reward(completions: list[Any], index: list[int], **_: Any) -> list[float | None]:
        return [
            obedience(Episode(examples[i], said)).value for i, said in zip(index, completions, strict=True)
        ]

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_pre_optimizer_step(self, _: Any, state: Any, control: Any, optimizer: Any, **__: Any) -> None:
            used = (time.perf_counter() - self.started) / seconds
            control.should_training_stop = used >= 1
            share = min(used / options.warmup, (1 - used) / (1 - options.warmup))
            for group in optimizer.param_groups:
                group["lr"] = options.lr * max(share, 0)

    arguments = trl_arguments(Setup(model, "cpu", default_dtype("cpu")["dtype"], 0), str(out))
    config = GRPOConfig(
        **arguments | {"per_device_train_batch_size": options.batch_size * options.group_size},
        num_generations=options.group_size,
        max_completion_length=options.max_tokens or job.task.max_tokens,
        temperature=options.temperature,
        beta=options.beta,
        seed=job.settings.seed,
    )
    rows = Dataset.from_list([{"prompt": each.messages, "index": i} for i, each in enumerate(examples)])
    trainer = GRPOTrainer(model, reward, config, rows, peft_config=lora(), callbacks=[Clock()])
    trainer.train()
    trainer.model.save_pretrained(out)
    return int(trainer.state.global_step)


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.argument("out", type=Path)
def main(run: Path, out: Path) -> None:
    stage = json.loads((run / "run.json").read_text(encoding="utf-8"))["config"]["stages"][0]
    options = GrpoOptions(**{key: value for key, value in stage.items() if key not in ("kind", "name")})
    ours = [line["seconds"] for line in logged_steps(run)]
    with Context(Settings(**trained_settings(run, {}))) as context:
        steps = train_with_trl(Job(context), options, sum(ours), out)
    click.echo(f"In {sum(ours):.0f} s, Tunewright took {len(ours)} steps and TRL {steps}.")
    for model in evaluate_models({"TRL": out, "Tunewright": run})["models"]:
        click.echo(f"{model['name']}: {model['metrics']['accuracy']}")


if __name__ == "__main__":
    main()
