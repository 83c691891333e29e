"""Cross-validation, for an encoder that learned from all of its few rows. Each fold is a run of its own."""

import json
import logging
import math
import shutil
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunewright.base.earlier_split import EarlierSplit, row_keys
from tunewright.base.episodes import Episode, Example, Split
from tunewright.base.errors import InputError
from tunewright.base.journal import Journal
from tunewright.base.related import find_groups
from tunewright.base.seeds import derive_seed
from tunewright.base.terminal import progress_bar, quietly
from tunewright.evaluate.conclusion import conclude, sign_of
from tunewright.evaluate.statistics import holm, verdict
from tunewright.host.job import Job
from tunewright.records.run import Recipe
from tunewright.run.execute import execute
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)

FOLDS = 5
# The folds share most of their training rows, so their errors are correlated (Nadeau and Bengio, 2003).
STRETCH = math.sqrt(1 + FOLDS / (FOLDS - 1))
Played = dict[str, list[Episode]]


def lacks_test_rows(job: Job) -> bool:
    """Whether the job is an encoder's, and all of its file's rows are for training."""
    if not (job.settings.data and job.context.is_encoder()):
        return False
    with suppress(InputError):
        return not job.examples("test")
    return True


def deal_folds(examples: list[Example], seed: int) -> list[list[Example]]:
    """Groups of related rows, dealt in turn, so that each label is spread over the folds."""
    groups = [[examples[at] for at in group] for group in find_groups(examples).members]
    if len(groups) < FOLDS:
        raise InputError(f"Cross-validation needs {FOLDS} unrelated rows or more. Give more rows.")
    groups.sort(key=lambda rows: min((str(e.target), derive_seed(seed, e.prompt_key())) for e in rows))
    return [[example for group in groups[fold::FOLDS] for example in group] for fold in range(FOLDS)]


def play_folds(
    job: Job, tuned: TunedModel, name: str, options: Mapping[str, Any], folder: Path
) -> tuple[Played, Played, dict[str, Any]]:
    """Train anew without each fold, and let every model and rival answer it.

    Returns the models' episodes, the rivals', and the last fold's evaluation with every fold's failed rivals.
    """
    examples = list(filter(tuned.adapter.has_seen if tuned.adapter else None, job.examples("train")))
    # Rows that came later would join each fold's training, and flatter the adapter.
    has_grown = len(examples) < len(job.examples("train")) and not tuned.record.train.get("limit")
    if tuned.record.train.get("from") != "base" or not examples or has_grown:
        raise InputError(f"No rows are held out from '{name}'. Evaluate it on new rows, with --data FILE.")
    log.info(f"No rows were held out, so the training is repeated {FOLDS} times, each without a fifth.")
    stages = [{**tuned.record.train, "kind": "sft", "name": "fold"}, {**options, "kind": "eval"}]
    settings: dict[str, Any] = job.resolved_settings() | {"stages": stages, "trackers": []}
    settings["options"] = {k: v for k, v in settings["options"].items() if not k.endswith("_share")}
    sides: dict[str, Split] = dict.fromkeys(row_keys(job.examples("train")), "train")
    played: dict[str, Played] = {"episodes": defaultdict(list), "rivals": defaultdict(list)}
    failed: dict[str, str] = {}
    with progress_bar("cross-validation", FOLDS) as advance:
        for number, rows in enumerate(deal_folds(examples, job.settings.split_seed)):
            split = EarlierSplit("the fold", sides | dict.fromkeys(row_keys(rows), "test"))
            recipe, out = Recipe(**settings, earlier_split=split), folder / f"fold-{number + 1}"
            with quietly():
                execute(recipe, out, registry=job.context.registry, resume=True)
            shutil.rmtree(out / "checkpoints", ignore_errors=True)
            result = json.loads((out / "eval.json").read_bytes())
            failed |= result["failed_rivals"]
            for file, episodes in played.items():
                for line in Journal(out / f"{file}.jsonl").read():
                    episodes[name if line["model"] == "fold" else line["model"]] += [Episode.from_json(line)]
            advance()
    rivals = {rival: episodes for rival, episodes in played["rivals"].items() if rival not in failed}
    return played["episodes"], rivals, result | {"failed_rivals": failed}


def allow_for_folds(result: dict[str, Any]) -> None:
    """Widen an evaluation's intervals and raise its p-values, as its rows were not independent trials."""
    from scipy.special import ndtr, ndtri

    for entry in [*result["models"], *result["baselines"]]:
        if entry["ci95"]:
            ends = stretched(entry["metrics"][result["metric"]], entry["ci95"])
            entry["ci95"] = [min(max(end, 0), 1) for end in ends] if sign_of(result) > 0 else ends
    for comparisons in (result["comparisons"], result["baseline_comparisons"]):
        p_values = [float(2 * ndtr(ndtri(each["p_value"] / 2) / STRETCH)) for each in comparisons]
        for each, p_value, adjusted in zip(comparisons, p_values, holm(p_values), strict=True):
            gain = None if each["verdict"] == "unclear" else sign_of(result) * each["delta"]
            each |= {"p_value": p_value, "p_adjusted": adjusted, "verdict": verdict(gain, adjusted)}
            each["ci95"] = each["ci95"] and stretched(each["delta"], each["ci95"])
    result |= {"split": "cross-validation", "folds": FOLDS, "conclusion": conclude(result)}


def stretched(estimate: float, interval: Any) -> list[float]:
    return [estimate + STRETCH * (end - estimate) for end in interval]
