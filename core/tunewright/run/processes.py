"""A run in several processes. Only the first writes the run folder.

Each of the others works in a scratch copy of it, so stages need not know who they run in, and machines need
no shared disk.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tunewright.base.errors import InputError
from tunewright.compute.world import World, launched_as
from tunewright.host.context import Context
from tunewright.run.folder import LOCK
from tunewright.run.run import Run, StageResult


def connect(context: Context) -> World:
    if (size := launched_as()[1]) == 1:
        return World()
    world = context.backend().world()
    if world.size != size:
        raise InputError(f"This backend runs in one process, not in {size}. Use --backend torch or trl.")
    world.gather(None)
    return world


@contextmanager
def own_folder(world: World, out: Path, resume: bool) -> Iterator[Path]:
    if world.size == 1:
        yield out
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) if world.rank else out
        if resume:
            _mirror(world, folder)
        yield folder


def check_same_inputs(run: Run) -> None:
    """Check that all processes have the same data and model, since each machine reads its own copy."""
    record = run.record
    inputs = {
        "data": sorted(record.data_hashes.values()),
        "adapters": sorted(record.adapter_hashes.values()),
        "base model": record.base_revision or record.base_fingerprint,
        "seed": record.seed,
        "version of Tunewright": record.versions.get("tunewright"),
    }
    first, *others = run.world.gather(inputs)
    for name in (name for other in others for name in first if other[name] != first[name]):
        raise InputError(f"The processes differ in their {name}. Give every machine the same.")


def run_stage(run: Run, name: str) -> StageResult:
    """Run one stage.

    A stage that does not set `shares_work`, such as one that publishes, runs in the first process only.
    """
    stage, world = run.stages[name], run.world
    if world.size == 1 or getattr(stage, "shares_work", False):
        return stage.run(run, name)
    folder, result = world.broadcast((run.folder, StageResult() if world.rank else stage.run(run, name)))
    _mirror(world, run.stage_folder(name))
    if result.adapter is None:
        return result
    _mirror(world, adapter := run.folder / result.adapter.relative_to(folder))
    return replace(result, adapter=adapter)


def _mirror(world: World, folder: Path) -> None:
    """Copy the first process's `folder` into the others'."""
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.name != LOCK]
    for name in world.broadcast(files):
        content = world.broadcast(b"" if world.rank else (folder / name).read_bytes())
        if world.rank:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
