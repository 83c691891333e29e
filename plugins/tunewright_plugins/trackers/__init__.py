"""Trackers. None is loaded, and nothing leaves the machine, unless a run names it."""

from tunewright import Plugin, hookimpl

TRACKERS = {
    "tensorboard": ("TensorBoard", "Event files in the run folder, for TensorBoard."),
    "trackio": ("Trackio", "Trackio, on this machine or in a Hugging Face Space."),
    "wandb": ("Wandb", "Weights & Biases."),
}


@hookimpl
def register_trackers() -> list[Plugin]:
    return [
        Plugin(
            name,
            f"{__name__}.clients:{title}Tracker",
            f"{__name__}.clients:{title}Options",
            summary,
            requires=(name,),
            extra=name,
        )
        for name, (title, summary) in TRACKERS.items()
    ]
