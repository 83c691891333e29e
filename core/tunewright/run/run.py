"""A run in progress, as its stages see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from tunewright.adapters.store import load_adapter
from tunewright.base.errors import InputError
from tunewright.compute.world import World
from tunewright.host.job import Job
from tunewright.host.tracker import Trackers
from tunewright.records.run import RUN_FILE, RunRecord, Status

Outcome = Literal["done", "no_signal", "worse"]


@dataclass(frozen=True)
class StageResult:
    """What a stage returns: its status, and any adapter or system prompt that it made."""

    status: Outcome = "done"
    adapter: Path | None = None  # inside the run folder
    system_prompt: str | None = None  # a prompt for the later stages; "" where the original stays
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON values, kept in run.json
    is_outdone: bool = False  # whether an earlier stage's adapter is better, and stays the run's
    failure: str | None = None  # why the run fails after this stage, if it does


class Stage(Protocol):
    """One step of a recipe, such as training or evaluation.

    A stage that makes an adapter sets `makes_adapter = True`. One that reads adapters lists them in
    `adapter_sources`, so that a run is not resumed after they have changed. One that divides its work among
    the processes of `run.world` sets `shares_work = True`; any other runs in the first process alone.
    """

    def check(self, run: "Run", name: str) -> None:
        """Refuse bad input. Every stage is checked before the first one runs or any weights load."""

    def run(self, run: "Run", name: str) -> StageResult:
        """Do the work. On resuming, an unfinished stage runs again and finds its folder as it left it."""


@dataclass(frozen=True)
class RunResult:
    """A finished run: its folder, the contents of run.json and, if it evaluated, those of eval.json.

    It stands for its folder wherever a path or an adapter is taken.
    """

    folder: Path
    record: dict[str, Any]
    evaluation: dict[str, Any] | None

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__

    @property
    def adapter(self) -> Path | None:
        """The folder of the run's final adapter, or None if it trained none."""
        return self.folder / "adapter" if (self.folder / "adapter").is_dir() else None


@dataclass
class Run:
    """A run's folder and record, and what its finished stages have left there."""

    job: Job
    folder: Path
    stages: dict[str, Stage]
    record: RunRecord
    trackers: Trackers = field(default_factory=Trackers)
    world: World = field(default_factory=World)

    def stage_folder(self, name: str) -> Path:
        """Return the folder for a stage's own files."""
        return self.folder / "stages" / name

    def planned_adapters(self, before: str | None = None) -> list[str]:
        """The names of the stages that yield an adapter."""
        names = list(self.stages)
        earlier = names[: names.index(before)] if before else names
        return [name for name in earlier if getattr(self.stages[name], "makes_adapter", False)]

    def adapters(self) -> dict[str, Path]:
        """The adapters made so far, by stage. The last is the run's own: the newest that is not outdone."""
        stages = sorted(self.record.stages, key=lambda stage: not stage.is_outdone)
        return {stage.name: self.folder / stage.adapter for stage in stages if stage.adapter}

    def status(self, name: str) -> Status:
        """Return a stage's status, such as "pending" or "done"."""
        return self.record.stage(name).status

    def find_adapter(self, name: str | None) -> str | None:
        """Return the location of an adapter, given the name of a stage, a folder or a Hub id.

        Without a name, it is the run's adapter so far. The result None means the base model.
        """
        adapters = self.adapters()
        name = name or next(reversed(adapters), "base")
        if name in self.planned_adapters() and name not in adapters:
            raise InputError(
                f"The stage '{name}' has no adapter: it was skipped, or did harm. Name another, or `base`."
            )
        return None if name == "base" else str(adapters.get(name) or self.job.settings.locate(name))

    def prompts(self) -> dict[str, str]:
        """The system prompts found so far, by stage, the newest last."""
        return {s.name: s.system_prompt for s in self.record.stages if s.system_prompt is not None}

    def system_prompt(self) -> str | None:
        """The prompt to train with: the user's, or None for the task's own."""
        return self.job.settings.system_prompt

    def outside_adapters(self) -> dict[str, str]:
        """The hash of each adapter that a stage reads from outside this run."""
        named = {source for stage in self.stages.values() for source in getattr(stage, "adapter_sources", ())}
        sources = sorted(map(self.job.settings.locate, named - {None, "base", *self.stages}))
        return {s: load_adapter(s).digest() for s in sources} if self.job.context.backend().local else {}

    def save(self) -> None:
        """Write the record to run.json."""
        self.record.write(self.folder / RUN_FILE)
