"""The files that are published."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from tunewright import InputError, save_adapter
from tunewright.adapters.adapter import Adapter
from tunewright.adapters.store import TOKENIZER_FILES
from tunewright.base.files import write_atomic, write_json
from tunewright.chat.template import load_template
from tunewright_publish.release.card import PROMPT_TEMPLATE, Card
from tunewright_publish.release.evidence import Evidence, run_folder
from tunewright_publish.release.privacy import check_clean, scrub

CARD, EVALUATION, CHART, RECIPE, RECORD = (
    "README.md",
    "eval.json",
    "chart.png",
    "recipe.toml",
    "tunewright.json",
)
MLX_FILES = ("mlx/adapter_config.json", "mlx/adapters.safetensors")
ALWAYS = (CARD, "adapter_config.json", "adapter_model.safetensors", *MLX_FILES)
# An earlier release's copies of these must go when the new one has none: they describe other weights.
SOMETIMES = (EVALUATION, CHART, RECIPE, RECORD, PROMPT_TEMPLATE, *TOKENIZER_FILES)


@dataclass(frozen=True)
class Bundle:
    adapter: Adapter
    source: str
    evidence: Evidence
    card: Card

    def write(self, folder: Path) -> None:
        base, evidence, run = self.card.base, self.evidence, run_folder(self.source)
        record = self._with_base(scrub(self.adapter.record))
        # The fingerprints of the training rows stay here: they would tell whether a guessed row was used.
        shareable = replace(self.adapter, base_model=base.name, record=record, trained_rows=frozenset())
        save_adapter(shareable, folder)
        save_adapter(replace(shareable, record={}, tokenizer=None), folder / "mlx", "mlx")
        has_own_template = self.adapter.record.get("template_arguments") or self.adapter.tokenizer
        if has_own_template and self.adapter.base_model:
            template = load_template(self.adapter.base_model).of_adapter(self.adapter)
            write_atomic(folder / PROMPT_TEMPLATE, template.tokenizer.get_chat_template())
        if evidence.folder is not None:
            write_json(folder / EVALUATION, scrub(evidence.result) | {"base_model": base.name})
            if (evidence.folder / CHART).is_file():
                shutil.copyfile(evidence.folder / CHART, folder / CHART)
        if recipe := self._recipe(run):
            write_atomic(
                folder / RECIPE, tomli_w.dumps(_without_blanks(scrub(recipe) | {"model": base.name}))
            )
        write_atomic(folder / CARD, self.card.render({path.name for path in folder.iterdir()}))
        check_clean(folder, [run.resolve(), Path.home()])

    def _with_base(self, record: dict[str, Any]) -> dict[str, Any]:
        if "settings" in record:
            record["settings"]["model"] = self.card.base.name
        return record

    def _recipe(self, run: Path) -> dict[str, Any] | None:
        """The run's resolved recipe or, for a bare adapter, its last training stage."""
        record = self.adapter.record
        if (run / "run.json").is_file():
            try:
                described = json.loads((run / "run.json").read_bytes())
                settings = described["config"]
                left_out = {stage["name"] for stage in described["stages"] if stage["status"] == "skipped"}
                stages = [
                    s for s in settings["stages"] if s["kind"] != "publish" and s["name"] not in left_out
                ]
            except (ValueError, LookupError, TypeError) as error:
                raise InputError(f"{run / 'run.json'} is damaged ({error}). Restore or remove it.") from error
        elif {"settings", "method"} <= record.keys():
            settings = record["settings"]
            stages = [{"kind": record["method"], **record.get("train", {})}, {"kind": "eval"}]
        else:
            return None
        options = {k: v for k, v in settings.get("options", {}).items() if not k.startswith("publisher.")}
        return {"format_version": 1, **settings, "options": options, "stages": stages}


def _without_blanks(value: Any) -> Any:
    """Drop the values that are None, since TOML has no null."""
    if isinstance(value, Mapping):
        return {key: _without_blanks(inner) for key, inner in value.items() if inner not in (None, {})}
    return [_without_blanks(inner) for inner in value] if isinstance(value, list) else value
