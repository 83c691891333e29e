"""A B2B sales call against a scripted prospect."""

from pathlib import Path

from tunewright import Plugin, hookimpl


@hookimpl
def register_tasks() -> list[Plugin]:
    summary = "Run a sales call by the rules, over several turns."
    return [Plugin("sales", f"{__name__}.task:SalesTask", f"{__name__}.task:SalesOptions", summary)]


@hookimpl
def register_recipes() -> list[Plugin]:
    warm = "A short SFT warm start on the sales call, then GRPO played in it."
    cold = "GRPO learns the sales call from reward alone."
    return [
        Plugin("sales", Path(__file__).with_name("recipe.toml"), summary=warm),
        Plugin("sales-rl", Path(__file__).with_name("reward_alone.toml"), summary=cold),
    ]
