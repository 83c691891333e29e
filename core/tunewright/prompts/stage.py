"""The prompt search as a stage of a recipe."""

import logging
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tunewright.base.errors import InputError
from tunewright.base.files import write_atomic, write_json
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.prompts.search import ORIGINAL, PromptOptions, Search, Trials
from tunewright.run.run import Run, StageResult

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PROMPT_FILE = "prompt.txt"
HISTORY_FILE = "prompt-history.json"


class PromptStage:
    """The stage that searches for a better system prompt, and hands it to a later evaluation."""

    def __init__(self, options: PromptOptions, context: Context) -> None:
        self.options = options
        self.judge = context.judge()

    def check(self, run: Run, name: str) -> None:
        """Check the examples, the rewards and that the budget allows one rewrite."""
        options, job = self.options, run.job
        batch = min(options.batch_size, len(job.examples("train")))
        validation = len(job.examples("validation", options.validation_limit))
        job.prepare()
        least = validation + Trials(job, options).round_cost(batch, validation)
        if options.budget < least:
            raise InputError(
                f"A budget of {options.budget} episodes is too small for one rewrite, which takes {least}. "
                "Raise the budget, or lower the validation limit."
            )

    def run(self, run: Run, name: str) -> StageResult:
        """Search, and write the best prompt and the history."""
        job, folders = run.job, [run.stage_folder(name), run.folder]
        original, is_shared = _original_prompt(job)
        if not is_shared:
            log.warning(
                "The examples have different system prompts. The commonest is rewritten, "
                "and a rewrite takes the place of them all."
            )
        validation = job.examples("validation", self.options.validation_limit)
        search = Search(
            Trials(job, self.options), self.judge, original, validation, lambda s: _write_history(s, folders)
        )
        try:
            search.run(job.examples("train"))
        finally:
            _write_history(search, folders)
        if ungraded := sum(episode.value is None for episode in search.trials.episodes):
            log.warning(f"{ungraded} of the search's episodes could not be graded, and were left out.")
        best = search.best()
        if text := (best.prompt if best else original if is_shared else None):
            for folder in folders:
                write_atomic(folder / PROMPT_FILE, f"{text}\n")
        details = {"rewrites": len(search.rounds), "episodes": len(search.trials.episodes)}
        details["best_round"] = best.number if best else 0
        if best is None:
            log.warning("No rewrite beat the original prompt on the validation examples, so it stays.")
            return StageResult("no_signal", system_prompt=ORIGINAL, details=details)
        return StageResult(system_prompt=best.prompt, details=details)


def _original_prompt(job: Job) -> tuple[str | None, bool]:
    """The commonest system prompt, and whether every training example has it."""
    if job.settings.system_prompt is not None:
        return job.settings.system_prompt, True
    prompts = Counter(
        next((str(m["content"]) for m in example.messages[:1] if m["role"] == "system"), None)
        for example in job.examples("train")
    )
    return prompts.most_common(1)[0][0], len(prompts) == 1


def _write_history(search: Search, folders: list[Path]) -> None:
    history: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "judge": search.judge.name,
        "metric": search.metric,
        "validation_ids": [example.id for example in search.validation],
        "episodes": len(search.trials.episodes),
        "original": {"prompt": search.original, "validation": search.scores(search.baseline)},
        "best_round": best.number if (best := search.best()) else 0,
        "rounds": [asdict(entry) for entry in search.rounds],
    }
    for folder in folders:
        write_json(folder / HISTORY_FILE, history)
