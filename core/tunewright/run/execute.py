"""Running a recipe: prerequisites first, then the stages."""

import json
import logging
import shlex
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.models import find_model
from tunewright.base.earlier_split import EarlierSplit
from tunewright.base.errors import DiskFull, InputError, RunError, is_disk_full, suggest
from tunewright.base.files import atomic_folder, file_hash, locked, private_outputs
from tunewright.base.options import parse_options
from tunewright.base.process import sigterm_as_ctrl_c, uninterrupted
from tunewright.base.terminal import duration
from tunewright.compute.world import World
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.host.plugin import Plugin
from tunewright.host.registry import Registry
from tunewright.host.tracker import TrackedRun, Trackers
from tunewright.records import migrate
from tunewright.records.run import RUN_FILE, Recipe, RunRecord, StageRecord, StageSpec
from tunewright.records.split import SPLIT_FILE, read_split
from tunewright.records.trust import mark_as_own
from tunewright.run.folder import LOCK, check_same_run, earlier_run, save_split, split_to_extend
from tunewright.run.processes import check_same_inputs, connect, own_folder, run_stage
from tunewright.run.run import Run, RunResult
from tunewright.run.student import choose_student, with_all_rows
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)

PACKAGES = ("tunewright", "torch", "transformers", "peft", "mlx", "mlx-lm", "trl", "numpy")


@private_outputs()
def execute(
    recipe: Recipe,
    out: Path,
    skip: Collection[str] = (),
    registry: Registry | None = None,
    resume: bool = False,
) -> RunResult:
    registry = registry or Registry.discover()
    registry.check_environment("backend", recipe.backend)
    names = [spec.name for spec in recipe.stages]
    for name in set(skip) - set(names):
        raise InputError(f"There is no stage '{name}' to skip. {suggest(name, names)}")
    with sigterm_as_ctrl_c(), ExitStack() as lock, Context(recipe, registry) as context:
        world = connect(context)
        # A new folder is made only once the checks have passed.
        if used := not world.rank and ((out / LOCK).exists() or (out / RUN_FILE).exists()):
            lock.enter_context(locked(out, out / LOCK))
        earlier = None if world.rank else earlier_run(out, resume)
        earlier = world.broadcast(earlier)
        out = lock.enter_context(own_folder(world, out, bool(earlier)))
        if earlier:
            recipe = context.settings = _with_pinned(recipe, earlier, out)
        recipe = context.settings = _with_split(recipe, out, bool(earlier), context.registry, world)
        run = _plan(recipe, out, context, world, earlier)
        check_same_inputs(run)
        if earlier:
            check_same_run(out, earlier, run.record)
            run.record = _continued(earlier, run.record)
        elif resume:
            log.info(f"{out} holds no run yet, so this one starts from the beginning.")
        if started := world.broadcast(run.record.started):
            context.template_defaults.day = started[:10]
        context.template_defaults.start = _outside_start(run)
        _check_stages(run, skip)
        if not used and not world.rank:
            lock.enter_context(locked(out, out / LOCK))
            earlier_run(out, resume=False)
        if run.record.status == "done":
            log.info(f"The run in {out} is finished already.")
        else:
            _run_stages(run)
        evaluation = json.loads((out / "eval.json").read_bytes()) if (out / "eval.json").exists() else None
        return world.broadcast(RunResult(out, run.record.to_json(), evaluation))


@contextmanager
def advising_resume(out: Path) -> Iterator[None]:
    """Says how to go on after a stop, or after a full disk."""
    advice = f"add --resume to the same command, or use: tunewright run {shlex.quote(str(out))} --resume"
    try:
        yield
    except KeyboardInterrupt:
        if (out / RUN_FILE).exists():
            log.warning(f"The run has stopped. To go on, {advice}")
        raise
    except Exception as error:
        if not (is_disk_full(error) and (out / RUN_FILE).exists()):
            raise
        raise DiskFull(
            f"The disk is full. The work saved so far is kept. Make room, then {advice}"
        ) from error


def trains(stage: Plugin) -> bool:
    """Whether a stage makes an adapter, and so takes the `train.` options."""
    return bool(
        getattr(stage.options_model(), "trains", False) or getattr(stage.load(), "makes_adapter", False)
    )


def _stage_options(recipe: Recipe, spec: StageSpec, registry: Registry) -> dict[str, Any]:
    plugin, shared = registry.get("stage", spec.kind), recipe.section("train")
    if not trains(plugin):
        return spec.options
    if not getattr(model := plugin.options_model(), "trains", False):
        for key in shared.keys() - model.model_fields.keys():
            log.warning(f"The stage '{spec.name}' has no option '{key}', so train.{key} does not reach it.")
            del shared[key]
    return spec.options | shared


def _with_pinned(recipe: Recipe, earlier: RunRecord, out: Path) -> Recipe:
    """A migrated run goes on with the values that it began with, wherever the recipe gives none."""
    for stage in earlier.stages:
        stage.pinned = stage.pinned and migrate.fitted_options(out, stage.name) | stage.pinned
    pinned = {(stage.kind, stage.name): stage.pinned for stage in earlier.stages}
    values = earlier.pinned | {key: getattr(recipe, key) for key in recipe.model_fields_set}
    values["options"] = earlier.pinned.get("options", {}) | recipe.options
    values["stages"] = [pinned.get((s.kind, s.name), {}) | s.model_dump() for s in recipe.stages]
    return parse_options(Recipe, values, "The stored run")


def _with_split(recipe: Recipe, out: Path, resumed: bool, registry: Registry, world: World) -> Recipe:
    """A resumed run keeps to its own split, and a new one that learns to an earlier run's."""
    learns = any(s.kind == "optimize-prompt" or trains(registry.get("stage", s.kind)) for s in recipe.stages)
    split = recipe.earlier_split
    if resumed:
        split = read_split(out) or EarlierSplit(str(out))
    elif learns and not world.rank:
        split = split_to_extend(recipe, out)
    return recipe.model_copy(update={"earlier_split": world.broadcast(split)})


def _plan(recipe: Recipe, out: Path, context: Context, world: World, earlier: RunRecord | None) -> Run:
    """Build everything, cheapest first, and write nothing."""
    given = {s.name: _stage_options(recipe, s, context.registry) for s in recipe.stages}
    options = {s.name: context.options("stage", s.kind, given[s.name]) for s in recipe.stages}
    job = Job(context)
    reason = choose_student(job, given, earlier)
    job = with_all_rows(job, given)
    stages = {s.name: context.build("stage", s.kind, given[s.name]) for s in recipe.stages}
    data_hashes, trackers = job.data_hashes(), Trackers() if world.rank else _trackers(context)
    inputs = (getattr(each, "unlabelled", None) for each in options.values())
    data_hashes |= {str(path): file_hash(path) for path in inputs if path and path.is_file()}
    backend = context.backend()
    specs, entries = [], []
    for spec in recipe.stages:
        dump = partial(options[spec.name].model_dump, mode="json", by_alias=True)
        specs.append({"kind": spec.kind, "name": spec.name, **dump()})
        entries.append(StageRecord(name=spec.name, kind=spec.kind, given=dump(exclude_unset=True)))
    config = Recipe.model_validate(job.resolved_settings() | {"stages": specs})
    record = RunRecord(
        id=uuid.uuid4().hex[:8],
        config=config,
        relative_to=str((recipe.folder or Path()).resolve()),
        folders=[str(out.resolve())],
        started=datetime.now(UTC).isoformat(),
        seed=recipe.seed,
        versions=_versions(),
        backend=backend.describe(),
        processes=world.size,
        backend_family="local" if backend.local and not hasattr(backend, "run_stage") else config.backend,
        student="encoder" if recipe.student == "encoder" else "decoder",
        student_reason=reason,
        base_model=context.model_name(),
        data_hashes=data_hashes,
        stages=entries,
    )
    run = Run(job, out, stages, record, trackers, world)
    record.adapter_hashes = run.outside_adapters()
    if backend.local:
        model = find_model(context.pinned_model())  # those adapters decide the revision
        record.base_revision = model.revision
        record.base_fingerprint = None if model.revision else model.fingerprint()
    return run


def _outside_start(run: Run) -> Adapter | None:
    """The adapter from elsewhere that training begins with. All that the run trains keeps its template."""
    first = next((spec.options["from"] for spec in run.record.config.stages if "from" in spec.options), None)
    if first is None or first in ("base", *run.stages):
        return None
    return TunedModel.open(first, run.job.context).adapter


def _trackers(context: Context) -> Trackers:
    settings = context.settings
    for key in settings.section("tracker"):
        if (name := key.split(".")[0]) not in settings.trackers:
            raise InputError(f"The option 'tracker.{key}' names no tracker in use. Add --tracker {name}.")
    return Trackers(
        {n: context.build("tracker", n, settings.section(f"tracker.{n}")) for n in settings.trackers}
    )


def _continued(earlier: RunRecord, asked: RunRecord) -> RunRecord:
    if earlier.status == "done":
        return earlier
    for index, entry in enumerate(earlier.stages):
        if entry.is_finished:
            asked.config.stages[index] = earlier.config.stages[index]
        else:
            entry.status, entry.error = "pending", None
    asked.id, asked.started = earlier.id or asked.id, earlier.started or asked.started
    asked.folders = list(dict.fromkeys([*earlier.folders, *asked.folders]))
    asked.stages, asked.pinned = earlier.stages, earlier.pinned
    return asked


def _check_stages(run: Run, skip: Collection[str]) -> None:
    for entry in run.record.stages:
        if entry.status == "pending" and entry.name in skip:
            entry.status = "skipped"
    for name, stage in run.stages.items():
        if run.status(name) == "pending" and (not run.world.rank or getattr(stage, "shares_work", False)):
            stage.check(run, name)
    run.job.context.backend().check_run(run)


def _run_stages(run: Run) -> None:
    run.save()
    mark_as_own(run.record.config.model_dump(mode="json"), run.record.data_hashes)
    try:
        save_split(run.job, run.folder)
        run.trackers.start(TrackedRun(run.record.id, run.folder.resolve(), run.record.to_json()["config"]))
        for entry in run.record.stages:
            if entry.status == "pending":
                _run_stage(run, entry)
            log.info(f"{entry.name}: {entry.status} ({duration(entry.seconds)})")
            if entry.error:
                raise RunError(entry.error)
    except BaseException as error:
        run.record.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        for entry in run.record.stages:
            if entry.status == "running":
                entry.status, entry.error = run.record.status, str(error) or type(error).__name__
        with suppress(OSError):  # the first error is the one to report
            run.save()
        raise
    run.record.status = "done"
    run.save()


def _run_stage(run: Run, entry: StageRecord) -> None:
    entry.status = "running"
    run.save()
    started = time.monotonic()
    try:
        result = run_stage(run, entry.name)
    finally:
        entry.seconds = round(entry.seconds + time.monotonic() - started, 3)
    with uninterrupted():
        if result.adapter is not None:
            if (run.folder / SPLIT_FILE).exists():
                shutil.copy(run.folder / SPLIT_FILE, result.adapter)
            if not result.is_outdone:
                with atomic_folder(run.folder / "adapter") as final:
                    shutil.copytree(result.adapter, final, dirs_exist_ok=True)
            entry.adapter = result.adapter.relative_to(run.folder).as_posix()
        entry.details.update(result.details)
        entry.status, entry.system_prompt = result.status, result.system_prompt
        entry.is_outdone, entry.error = result.is_outdone, result.failure
        run.save()


def _versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
