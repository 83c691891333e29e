"""Reasoning Gym's generators as tasks for Tunewright."""

from tunewright import Plugin, hookimpl


@hookimpl
def register_tasks() -> list[Plugin]:
    task, summary = f"{__name__}.task", "Solve the problems of one of Reasoning Gym's generators."
    return [Plugin("reasoning-gym", f"{task}:Gym", f"{task}:GymOptions", summary)]
