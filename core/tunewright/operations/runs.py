"""`run`, `train`, `eval` and `optimize-prompt`. The last three are short recipes."""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tunewright.base.errors import InputError
from tunewright.base.options import parse_options
from tunewright.base.settings import Settings
from tunewright.host.registry import Registry
from tunewright.operations.keywords import Sources, name_sources, read_keywords
from tunewright.run.execute import advising_resume, execute, trains
from tunewright.run.folder import read_record
from tunewright.run.recipe import Recipe, load_recipe
from tunewright.run.run import RunResult


def run_recipe(
    recipe: Recipe | str | Path,
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    skip: Collection[str] = (),
    resume: bool = False,
    registry: Registry | None = None,
) -> RunResult:
    """Run a recipe file, a built-in recipe or a run folder's recipe. By default in a new folder of `runs/`.

    `resume` finishes the run in `out`: by default the run folder that was named, or the recipe's newest.
    """
    registry = registry or Registry.discover()
    name = "run" if isinstance(recipe, Recipe) else Path(recipe).stem
    if not isinstance(recipe, Recipe):
        if resume and (Path(recipe) / "run.json").is_file():
            out = out or recipe
        recipe = load_recipe(recipe, overrides, registry)
    folder = Path(out) if out else _default_folder(name, resume)
    with advising_resume(folder):
        return execute(recipe, folder, skip, registry, resume)


def train_adapter(
    out: str | Path,
    *,
    method: str | None = None,
    start: str | Path | None = None,
    resume: bool = False,
    registry: Registry | None = None,
    **values: Any,
) -> RunResult:
    """Train one adapter. Keywords are the fields of `Settings` and of the method's options.

    The method is "sft" unless named. `resume` with no other keyword goes on as the run in `out` began.
    """
    if resume and not (any(read_keywords(values)) or method or start) and read_record(Path(out)):
        return run_recipe(out, resume=True, registry=registry)
    registry, adapter = registry or Registry.discover(), None if str(start) == "base" else start
    settings, stage = read_keywords(values, registry, adapter, judge_grades=method == "grpo")
    stage |= {"from": str(start)} if start else {}
    if method and not trains(registry.get("stage", method)):
        raise InputError(f"The stage '{method}' trains no adapter. Use a method such as sft, grpo or dpo.")
    recipe = parse_options(Recipe, {**settings, "stages": [{"kind": method or "sft", **stage}]}, "train")
    return run_recipe(recipe, out, resume=resume, registry=registry)


def evaluate_models(
    adapters: Sources = (),
    *,
    candidates: Sources = (),
    out: str | Path | None = None,
    resume: bool = False,
    registry: Registry | None = None,
    **values: Any,
) -> dict[str, Any]:
    """Compare adapters and full models with the base model, and return what eval.json holds.

    Keywords are the fields of `Settings` and `EvalOptions`; here `data` is evaluated whole. What is not
    given comes from the last adapter's record.
    """
    registry = registry or Registry.discover()
    if resume and out is None:
        raise InputError("--resume needs the --out folder of the unfinished evaluation.")
    if values.get("data"):
        values["test_data"] = values.pop("data")
    named = name_sources(adapters)
    last = next(reversed(named.values()), None)
    settings, stage = read_keywords(values, registry, last, keep_prompt=False, judge_grades=True)
    stage["predictions"] = name_sources(stage.get("predictions", ()))
    if "train_data" in stage:
        stage["train_data"] = Settings().locate(stage["train_data"])
    stage |= {"kind": "eval", "adapters": named, "candidates": name_sources(candidates)}
    recipe = parse_options(Recipe, {**settings, "stages": [stage]}, "eval")
    if out is None:
        with tempfile.TemporaryDirectory() as scratch:
            result = execute(recipe, Path(scratch), registry=registry)
    else:
        result = run_recipe(recipe, out, resume=resume, registry=registry)
    assert result.evaluation is not None
    return result.evaluation


def optimize_prompt(
    out: str | Path,
    *,
    limit: int | None = None,
    resume: bool = False,
    registry: Registry | None = None,
    **values: Any,
) -> RunResult:
    """Search for a better system prompt, then test it against the original on `limit` held-out examples.

    Keywords are `judge`, the other fields of `Settings`, and the options of the stage `optimize-prompt`.
    The folder gets prompt.txt and prompt-history.json besides the evaluation.
    """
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


def _default_folder(name: str, resume: bool) -> Path:
    folders = [Path("runs") / name]
    while folders[-1].exists():
        folders.append(Path("runs") / f"{name}-{len(folders) + 1}")
    return folders[-2] if resume and folders[1:] else folders[-1]
