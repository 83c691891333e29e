"""`run`, `train`, `eval`, `optimize-prompt` and `learning-curve`. All but the first are short recipes."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tunewright.adapters.store import find_adapter
from tunewright.base.errors import InputError
from tunewright.base.moves import enclosing_run
from tunewright.base.options import parse_options
from tunewright.base.settings import Settings
from tunewright.base.terminal import quietly
from tunewright.evaluate.learning_curve import CURVE
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import Source, Sources, name_sources, passed_on, read_keywords, whole_file
from tunewright.operations.notebook import Rewards, Rows, stored_inputs
from tunewright.records.run import EVALUATIONS, RUN_FILE, Recipe
from tunewright.run.execute import advising_resume, execute, trains
from tunewright.run.folder import overwriting
from tunewright.run.recipe import load_recipe
from tunewright.run.run import RunResult
from tunewright.tuned.settings import in_calibrated_precision

log = logging.getLogger(__name__)


def run_recipe(
    recipe: Recipe | str | Path,
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    skip: Collection[str] = (),
    resume: bool = False,
    overwrite: bool = False,
    registry: Registry | None = None,
) -> RunResult:
    """Run a recipe file, a built-in recipe or a run folder's recipe. By default in a new folder of `runs/`.

    `resume` finishes the run in `out`: by default the run folder that was named, or the recipe's newest.
    `overwrite` replaces the run in `out`, and nothing but a run.
    """
    registry = registry or Registry.discover()
    name = "run" if isinstance(recipe, Recipe) else Path(recipe).stem
    if not isinstance(recipe, Recipe):
        if resume and (Path(recipe) / RUN_FILE).is_file():
            out = out or recipe
        recipe = load_recipe(recipe, overrides, registry)
    folder = Path(out) if out else _default_folder(name, resume)
    with overwriting(folder, overwrite, resume), advising_resume(folder):
        return execute(recipe, folder, skip, registry, resume)


def train_adapter(
    out: str | Path,
    *,
    data: Rows = None,
    task: str | None = None,
    model: str | Path | None = None,
    method: str | None = None,
    start: Source | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    lr: float | None = None,
    rewards: Rewards | None = None,
    seed: int | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    registry: Registry | None = None,
    **more: Any,
) -> RunResult:
    """Train one adapter. `more` holds further fields of `Settings` and of the method's options.

    What is None is chosen, and the method is then "sft". `resume` with no other keyword goes on as the run in
    `out` began, and `overwrite` replaces that run. `data` may be a table or a list of files.
    """
    values = passed_on(locals(), "out", "method", "start", "resume", "overwrite")
    with _run_folder(out, values, registry, resume, overwrite) as (values, registry):
        if resume and not (any(read_keywords(values)) or method or start) and Path(out, RUN_FILE).is_file():
            return run_recipe(out, resume=True, registry=registry)
        adapter = str(start) if start and str(start) != "base" else None
        settings, stage = read_keywords(values, registry, adapter, judge_grades=method == "grpo")
        stage |= {"from": str(start)} if start else {}
        if method and not trains(registry.get("stage", method)):
            raise InputError(
                f"The stage '{method}' trains no adapter. Use a method such as sft, grpo or dpo."
            )
        recipe = parse_options(Recipe, {**settings, "stages": [{"kind": method or "sft", **stage}]}, "train")
        return run_recipe(recipe, out, resume=resume, registry=registry)


def evaluate_models(
    adapters: Sources = (),
    *,
    data: Rows = None,
    task: str | None = None,
    model: str | Path | None = None,
    candidates: Sources = (),
    rivals: Sequence[str] = (),
    predictions: Mapping[str, Rows] | Sequence[str | Path] = (),
    metric: str | None = None,
    limit: int | None = None,
    rewards: Rewards | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    registry: Registry | None = None,
    **more: Any,
) -> dict[str, Any]:
    """Compare adapters and full models with the base model, and return what eval.json holds.

    `data` is evaluated whole, and `more` holds further fields of `Settings` and `EvalOptions`. What is not
    given comes from the last adapter's record. Without `out`, the results are kept in that adapter's run.
    """
    values = passed_on(locals(), "adapters", "candidates", "out", "resume", "overwrite")
    if resume and out is None:
        raise InputError("--resume needs the --out folder of the unfinished evaluation.")
    named = name_sources(adapters)
    last = next(reversed(named.values()), None)
    with ExitStack() as stack:
        folder = Path(out) if out else stack.enter_context(_evaluation_folder(last))
        values, registry = stack.enter_context(_run_folder(folder, values, registry, resume, overwrite))
        if data := whole_file(values, "eval"):
            values["test_data"] = data
        settings, stage = read_keywords(values, registry, last, keep_prompt=False, judge_grades=True)
        stage["predictions"] = name_sources(stage.get("predictions", ()))
        if stage.get("train_data", "none") != "none":
            stage["train_data"] = Settings().locate(stage["train_data"])
        stage |= {"kind": "eval", "adapters": named, "candidates": name_sources(candidates)}
        recipe = parse_options(Recipe, in_calibrated_precision(settings, last) | {"stages": [stage]}, "eval")
        if out:
            stack.enter_context(advising_resume(folder))
        result = execute(recipe, folder, registry=registry, resume=resume)
    assert result.evaluation is not None
    return result.evaluation


def optimize_prompt(
    out: str | Path,
    *,
    limit: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    registry: Registry | None = None,
    **values: Any,
) -> RunResult:
    """Search for a better system prompt, then test it against the original on `limit` held-out examples.

    Keywords are `judge`, the other fields of `Settings`, and the options of the stage `optimize-prompt`.
    The folder gets prompt.txt and prompt-history.json besides the evaluation.
    """
    with _run_folder(out, values, registry, resume, overwrite) as (values, registry):
        settings, given = read_keywords(values)
        shared: dict[str, Any] = {
            key: given[key] for key in ("temperature", "max_tokens", "max_ungraded") if key in given
        }
        stages: list[dict[str, Any]] = [
            {"kind": "optimize-prompt", "name": "prompt", **given},
            {"kind": "eval", "limit": limit, **shared},
        ]
        recipe = parse_options(Recipe, {**settings, "stages": stages}, "optimize-prompt")
        return run_recipe(recipe, out, resume=resume, registry=registry)


def learning_curve(
    out: str | Path,
    *,
    points: int = 4,
    split: str = "test",
    resume: bool = False,
    overwrite: bool = False,
    registry: Registry | None = None,
    **values: Any,
) -> dict[str, Any]:
    """Train on all rows, a half, a quarter and so on, and return what learning-curve.json holds.

    Keywords are the fields of `Settings` and `SftOptions`. The folder's adapter is the one of all rows.
    """
    with _run_folder(out, values, registry, resume, overwrite) as (values, registry):
        settings, given = read_keywords(values)
        with quietly(), Context(parse_options(Settings, settings, "learning-curve"), registry) as context:
            rows = len(Job(context).examples("train", given.pop("limit", None)))
        sizes = [size for halvings in reversed(range(points)) if (size := rows >> halvings) > 1]
        if len(sizes) < 2:
            raise InputError("A learning curve needs two points or more. Give more rows, or raise --points.")
        stages: list[dict[str, Any]] = [
            *(
                {"kind": "sft", "name": f"{size}-rows", "from": "base", "limit": size, **given}
                for size in sizes
            ),
            {"kind": "eval", "split": split},
            {"kind": "learning-curve", "split": split},
        ]
        recipe = parse_options(Recipe, {**settings, "stages": stages}, "learning-curve")
        run = run_recipe(recipe, out, resume=resume, registry=registry)
    curve: dict[str, Any] = json.loads((run.folder / CURVE).read_bytes())
    return curve


@contextmanager
def _run_folder(
    out: str | Path, values: Mapping[str, Any], registry: Registry | None, resume: bool, overwrite: bool
) -> Iterator[tuple[dict[str, Any], Registry]]:
    with overwriting(Path(out), overwrite, resume), stored_inputs(values, out, registry, resume) as stored:
        yield stored


@contextmanager
def _evaluation_folder(adapter: str | None) -> Iterator[Path]:
    """A new folder in the adapter's run, where `publish` looks, or else a temporary one."""
    run = None
    if adapter and Path(adapter).expanduser().exists():
        with suppress(InputError):  # a name on a server may also be that of a folder here
            run = enclosing_run(find_adapter(adapter))
    if run is None or not os.access(run, os.W_OK):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    folder = run / EVALUATIONS / f"{datetime.now(UTC):%Y-%m-%d-%H%M%S-%f}"
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    log.info(f"The report is kept in {folder / 'report.html'}")


def _default_folder(name: str, resume: bool) -> Path:
    folders = [Path("runs") / name]
    while folders[-1].exists():
        folders.append(Path("runs") / f"{name}-{len(folders) + 1}")
    return folders[-2] if resume and folders[1:] else folders[-1]
