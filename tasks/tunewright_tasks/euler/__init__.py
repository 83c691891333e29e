"""Programming problems in the manner of Project Euler, checked in a sandbox."""

from pathlib import Path

from tunewright import Plugin, hookimpl


@hookimpl
def register_tasks() -> list[Plugin]:
    summary = "Solve number puzzles in code, with a tool that runs hidden tests in a sandbox."
    return [Plugin("euler", f"{__name__}.task:EulerTask", f"{__name__}.task:EulerOptions", summary)]


@hookimpl
def register_recipes() -> list[Plugin]:
    summary = "SFT on reference solutions to number puzzles, then GRPO against the sandbox."
    few = "Solve 120 number puzzles for the model, and compare three ways to go on from there."
    return [
        Plugin("euler", Path(__file__).with_name("recipe.toml"), summary=summary),
        Plugin("euler-few", Path(__file__).with_name("few_solutions.toml"), summary=few),
    ]
