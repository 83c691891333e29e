"""elizaOS trajectories, as its benchmark writes them, as its database holds them and as it exports them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunewright.data.cells import nested
from tunewright.data.rows import BadRow, Fields, fold_name


@dataclass(frozen=True)
class Trajectory:
    """The parts of one trajectory, whichever way its row spells them."""

    steps: Sequence[Mapping[str, Any]]
    metadata: Mapping[str, Any]
    metrics: Mapping[str, Any]
    scenario: str | None  # equal for attempts at one problem, or None

    @property
    def episode(self) -> Fields | None:
        """The whole episode, which a trajectory from `rollout` keeps beside its steps."""
        episode = self.metadata.get("episode")
        ours = isinstance(episode, dict) and {"format_version", "example", "messages"} <= episode.keys()
        return Fields(self.metadata["episode"]) if ours else None


def has_steps(row: Mapping[str, Any]) -> bool:
    """Whether the row has a field with steps."""
    return any(name in row for name in _spellings("steps"))


def are_trajectories(columns: Collection[str]) -> bool:
    """Whether a file with these folded column names holds trajectories."""
    plain, *stored = (fold_name(name) in columns for name in _spellings("steps"))
    return any(stored) or (plain and any(n in columns for n in ("trajectoryid", "trajectory_id", "metadata")))


def read_trajectory(row: Mapping[str, Any]) -> Trajectory:
    """Unpack a row. Raises BadRow."""
    field, steps = _unpack(row, "steps")
    if not isinstance(steps, list) or not steps or not all(isinstance(step, dict) for step in steps):
        raise BadRow(field, "it is not a list of one or more steps", "Give each as an object with `action`.")
    metadata, metrics = (_unpack(row, name)[1] for name in ("metadata", "metrics"))
    return Trajectory(
        steps,
        Fields(metadata if isinstance(metadata, dict) else {}),
        metrics if isinstance(metrics, dict) else {},
        scenario_of(row),
    )


def scenario_of(row: Mapping[str, Any]) -> str | None:
    """What is equal for attempts at one problem. Plain rows may have it too."""
    scenarios = (row.get(name) for name in ("scenarioId", "scenario_id"))
    return next((str(value) for value in scenarios if value is not None and str(value).strip()), None)


def _spellings(name: str) -> tuple[str, ...]:
    """The plain field, the database's field with JSON text, and that field's column in an SQL dump."""
    return name, f"{name}Json", f"{name}_json"


def _unpack(row: Mapping[str, Any], name: str) -> tuple[str, Any]:
    field = next((field for field in _spellings(name) if row.get(field) not in (None, "")), name)
    return field, nested(row.get(field), field)
