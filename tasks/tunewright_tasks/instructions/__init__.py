"""Instructions that code can check, to be learned from reward alone."""

from pathlib import Path

from tunewright import Plugin, hookimpl


@hookimpl
def register_tasks() -> list[Plugin]:
    task, options = f"{__name__}.task:Instructions", f"{__name__}.task:InstructionsOptions"
    return [Plugin("instructions", task, options, "Write a sentence that obeys instructions.")]


@hookimpl
def register_recipes() -> list[Plugin]:
    summary = "GRPO from the base model, which learns to obey instructions from reward alone."
    return [Plugin("instructions", Path(__file__).with_name("recipe.toml"), summary=summary)]
