"""A run's record, `run.json`: its recipe as given and as resolved, what it read, and how far it has got."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tunewright.base.moves import follow_move
from tunewright.base.settings import Settings
from tunewright.records import migrate
from tunewright.records.record import Record

RUN_FILE = "run.json"
EVALUATIONS = "evaluations"  # in a run folder: later evaluations of its adapters, named after their time
Status = Literal["pending", "running", "done", "no_signal", "worse", "skipped", "interrupted", "failed"]


class StageSpec(BaseModel):
    """A stage's kind and name. Its other keys are options, which its plugin validates."""

    model_config = ConfigDict(extra="allow")

    kind: str
    name: str = Field(pattern=r"^\w[\w+-]*$")

    @model_validator(mode="before")
    @classmethod
    def _name_after_kind(cls, values: Any) -> Any:
        return {"name": values.get("kind", "stage"), **values} if isinstance(values, dict) else values

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra if self.model_extra is not None else {}


class Recipe(Settings):
    """Settings together with a list of stages to run in order, as a TOML recipe holds them."""

    format_version: Literal[1] = Field(default=1, exclude=True)
    """The version of the recipe format."""
    stages: list[StageSpec] = Field(min_length=1)
    """The stages, each with its kind, its name and its options."""

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        names = ["base", *(stage.name for stage in self.stages)]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"the stage name '{name}' is taken; give the stage another `name`")
        return self

    def stage(self, name: str) -> StageSpec:
        """Return the stage of that name."""
        return next(stage for stage in self.stages if stage.name == name)


class StageRecord(BaseModel):
    """A stage's progress. Its further keys, such as `steps`, are the details that the stage reported."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    name: str
    kind: str
    status: Status = "pending"
    seconds: float = 0
    given: dict[str, Any] = {}
    """The options that the user gave. The others have their default, or are chosen by the stage."""
    chosen: dict[str, Any] | None = None
    """What the stage chose in place of defaults, once it has started. A resumed stage keeps these."""
    pinned: dict[str, Any] = {}
    """In a migrated run: the options that hold on resuming, whatever the defaults are by then."""
    adapter: str | None = None
    """The adapter that it made, relative to the run folder."""
    is_outdone: bool = False
    """Whether an earlier stage's adapter validated better, and stayed the run's."""
    system_prompt: str | None = None
    """The prompt that it found for the later stages. It is empty if the original stays."""
    error: str | None = None

    @property
    def details(self) -> dict[str, Any]:
        return self.model_extra if self.model_extra is not None else {}

    @property
    def is_finished(self) -> bool:
        return self.status in ("done", "no_signal", "worse", "skipped")


class RunRecord(Record):
    """What is needed to resume a run, to repeat it, and to tell it from others."""

    remedy: ClassVar[str] = "Restore it, or start a new run with another --out."

    id: str = ""
    status: Status = "running"
    config: Recipe
    """The recipe as resolved: with absolute paths, every default, and the values that its stages chose."""
    pinned: dict[str, Any] = {}
    """In a migrated run: the settings that hold on resuming, whatever the defaults are by then."""
    relative_to: str = "."
    """The folder that the recipe's relative paths start from."""
    folders: list[str] = []
    """Where the run has worked, from which a moved run tells where its files went."""
    started: str = ""
    """In ISO 8601, UTC."""
    seed: int
    versions: dict[str, str]
    backend: dict[str, Any]
    processes: int = 1
    backend_family: str | None = None
    """Backends of one family read each other's checkpoints."""
    student: Literal["encoder", "decoder"] = "decoder"
    student_reason: str | None = None
    """Why that student was chosen, if the user left the choice open."""
    base_model: str
    base_revision: str | None = None
    base_fingerprint: str | None = None
    data_hashes: dict[str, str] = {}
    adapter_hashes: dict[str, str] = {}
    """The hash of each adapter that a stage reads from outside the run."""
    stages: list[StageRecord]

    @classmethod
    def from_version_1(cls, values: dict[str, Any]) -> dict[str, Any]:
        return migrate.run(values)

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """The record of the run in `folder`, if there is one. If the run has been moved, its paths follow."""
        if not (folder / RUN_FILE).is_file():
            return None
        record = cls.read(folder / RUN_FILE)
        values = follow_move(record.model_dump(exclude_unset=True), record.folders, folder)
        return cls.model_validate(values | {"folders": record.folders})

    def stage(self, name: str) -> StageRecord:
        """Return the progress of the stage of that name."""
        return next(stage for stage in self.stages if stage.name == name)

    def given_recipe(self) -> dict[str, Any]:
        """The values of a recipe that repeats the run, and leaves to each stage what the user left to it."""
        stages = [{"kind": stage.kind, "name": stage.name, **stage.given} for stage in self.stages]
        return self.config.model_dump(exclude_unset=True) | {"stages": stages}


def kept_evaluations(folder: Path) -> list[Path]:
    """The files eval.json that a run folder holds, the newest first and the run's own last."""
    return [*sorted(folder.glob(f"{EVALUATIONS}/*/eval.json"), reverse=True), *folder.glob("eval.json")]
