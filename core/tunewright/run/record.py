"""What run.json holds."""

from typing import Any, Literal, TypedDict

Status = Literal["pending", "running", "done", "no_signal", "skipped", "interrupted", "failed"]


class RunRecord(TypedDict):
    """A run's record. It is a plain dict, so that it is saved and read as it is."""

    format_version: int
    id: str
    status: Status
    config: dict[str, Any]  # the recipe, with every default filled in
    relative_to: str  # the folder that the recipe's relative paths start from
    folders: list[str]  # where the run has worked, from which a moved run tells where its files went
    started: str  # in ISO 8601, UTC
    seed: int
    versions: dict[str, str]
    backend: dict[str, Any]
    processes: int
    backend_family: str  # backends of one family read each other's checkpoints
    base_model: str
    base_revision: str | None
    base_fingerprint: str | None
    data_hashes: dict[str, str]
    adapter_hashes: dict[str, str]
    stages: list[dict[str, Any]]  # name, kind, status and seconds, and whatever the stage reports
