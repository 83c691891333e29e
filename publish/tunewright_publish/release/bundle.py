"""The files that are published."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from tunewright import save_adapter
from tunewright.adapters.adapter import Adapter
from tunewright.adapters.store import TOKENIZER_FILES
from tunewright.base.files import write_atomic, write_json
from tunewright.chat.template import load_template
from tunewright.records.adapter import AdapterRecord
from tunewright.records.run import RunRecord
from tunewright_publish.release.card import PROMPT_TEMPLATE, Card
from tunewright_publish.release.evidence import run_folder
from tunewright_publish.release.privacy import check_clean, scrub

CARD, EVALUATION, CHART = "README.md", "eval.json", "chart.png"
RECIPE, RECORD = "recipe.toml", "tunewright.json"
MLX_FILES = ("mlx/adapter_config.json", "mlx/adapters.safetensors")
ALWAYS = (CARD, "adapter_config.json", "adapter_model.safetensors", *MLX_FILES)
# An earlier release's copies of these must go when the new one has none: they describe other weights.
SOMETIMES = (EVALUATION, CHART, RECIPE, RECORD, PROMPT_TEMPLATE, *TOKENIZER_FILES)


def write_bundle(folder: Path, source: str, card: Card) -> None:
    """Write the release of the card's adapter, which was loaded from `source`."""
    adapter, evidence, base, run = card.adapter, card.evidence, card.base.name, run_folder(source)
    record = AdapterRecord.model_validate(scrub(adapter.record.model_dump(mode="json")))
    if record.settings:
        record.settings["model"] = base
    # The fingerprints of the training rows stay here: they would tell whether a guessed row was used.
    shareable = replace(adapter, base_model=base, record=record, trained_rows=frozenset())
    save_adapter(shareable, folder)
    save_adapter(replace(shareable, record=AdapterRecord(), tokenizer=None), folder / "mlx", "mlx")
    if adapter.base_model and (adapter.record.template_arguments or adapter.tokenizer):
        template = load_template(adapter.base_model).of_adapter(adapter)
        write_atomic(folder / PROMPT_TEMPLATE, template.tokenizer.get_chat_template())
    if evidence.folder is not None:
        write_json(folder / EVALUATION, scrub(evidence.result) | {"base_model": base})
        if (evidence.folder / CHART).is_file():
            shutil.copyfile(evidence.folder / CHART, folder / CHART)
    if recipe := _recipe(adapter, run):
        write_atomic(folder / RECIPE, tomli_w.dumps(_without_blanks(scrub(recipe) | {"model": base})))
    write_atomic(folder / CARD, card.render({path.name for path in folder.iterdir()}))
    check_clean(folder, [run.resolve(), Path.home()])


def _recipe(adapter: Adapter, run: Path) -> dict[str, Any] | None:
    """The run's resolved recipe or, for a bare adapter, its last training stage."""
    record = adapter.record
    if described := RunRecord.find(run):
        settings = described.config.model_dump(mode="json", exclude_unset=True)
        kept = {
            stage.name for stage in described.stages if stage.status != "skipped" and stage.kind != "publish"
        }
        stages = [stage for stage in settings["stages"] if stage["name"] in kept]
    elif record.settings and record.method:
        settings = record.settings
        stages = [{"kind": record.method, **record.train}, {"kind": "eval"}]
    else:
        return None
    options = {k: v for k, v in settings.get("options", {}).items() if not k.startswith("publisher.")}
    return {"format_version": 1, **settings, "options": options, "stages": stages}


def _without_blanks(value: Any) -> Any:
    """Drop the values that are None, since TOML has no null."""
    if isinstance(value, Mapping):
        return {key: _without_blanks(inner) for key, inner in value.items() if inner not in (None, {})}
    return [_without_blanks(inner) for inner in value] if isinstance(value, list) else value
