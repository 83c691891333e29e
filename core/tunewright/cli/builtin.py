"""The core's own commands and stages, registered as any plugin's are."""

from tunewright.evaluate.learning_curve import CurveOptions, CurveStage
from tunewright.evaluate.metrics import BUILT_IN
from tunewright.evaluate.stage import EvalOptions, EvalStage
from tunewright.host.plugin import Plugin, hookimpl
from tunewright.prompts.search import PromptOptions
from tunewright.prompts.stage import PromptStage
from tunewright.rollout.rank import RankStage, RankStageOptions
from tunewright.rollout.stage import RolloutOptions, RolloutStage
from tunewright.train.dpo import DpoStage
from tunewright.train.encoder import sft_stage
from tunewright.train.grpo import GrpoStage
from tunewright.train.options import DpoOptions, GrpoOptions, SftOptions

COMMANDS = {  # by module
    "distill": {"distill": "Replace a prompt on a large model with a small, certified one."},
    "runs": {
        "run": "Run a recipe: train, evaluate and report.",
        "train": "Train one adapter with SFT, GRPO, DPO or a plugin's method.",
        "init": "Write a recipe that fits a data file and this hardware.",
        "optimize-prompt": "Search for a better system prompt, without training.",
        "runs": "List runs, their conclusions and how they differ.",
    },
    "eval": {
        "eval": "Compare adapters with their base model and with rivals.",
        "learning-curve": "See whether more rows would help.",
    },
    "predict": {
        "generate": "Try one prompt on the base model and adapters, side by side.",
        "predict": "Answer every row of a file with an adapter.",
        "calibrate": "Find the confidence above which an adapter can be relied on.",
    },
    "data": {
        "data check": "Look for faults in a data file.",
        "data convert": "Print a data file as chat JSONL.",
        "data generate": "Write a generated task's rows.",
        "data label": "Have a judge label raw rows.",
    },
    "episodes": {
        "play": "Play a task yourself, in the terminal.",
        "rollout": "Write a model's episodes to JSONL.",
        "rank": "Score trajectories or episodes with a judge.",
    },
    "plugins": {
        "plugins": "List what is installed, or show one plugin's options.",
        "new-plugin": "Create a plugin package.",
        "doctor": "Check the hardware, backends and extras, or try a model.",
    },
}


@hookimpl
def register_commands() -> list[Plugin]:
    return [
        Plugin(name, f"tunewright.cli.{module}:{name.split()[-1].replace('-', '_')}_command", summary=summary)
        for module, commands in COMMANDS.items()
        for name, summary in commands.items()
    ]


@hookimpl
def register_stages() -> list[Plugin]:
    return [
        Plugin("sft", sft_stage, SftOptions, "Learn from demonstrations."),
        Plugin("grpo", GrpoStage, GrpoOptions, "Learn from rewards."),
        Plugin("dpo", DpoStage, DpoOptions, "Learn from preference pairs."),
        Plugin("rollout", RolloutStage, RolloutOptions, "Write a model's episodes to JSONL."),
        Plugin("rank", RankStage, RankStageOptions, "Score episodes with a judge."),
        Plugin("eval", EvalStage, EvalOptions, "Compare models on held-out rows."),
        Plugin("learning-curve", CurveStage, CurveOptions, "Set the run's adapters against their rows."),
        Plugin(
            "optimize-prompt",
            PromptStage,
            PromptOptions,
            "Search for a better system prompt.",
            ("gepa",),
            "gepa",
        ),
    ]


@hookimpl
def register_metrics() -> list[Plugin]:
    summaries = {
        "macro_f1": "The mean over the labels of each one's F1.",
        "balanced_accuracy": "The mean over the labels of each one's recall.",
        "field_f1": "F1 over the fields of structured replies.",
    }
    return [
        Plugin(name, lambda options, context, metric=metric: metric, summary=summaries[name])
        for name, metric in BUILT_IN.items()
    ]
