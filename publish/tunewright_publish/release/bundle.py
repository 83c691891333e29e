"""The files that are published."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.store import HEAD, RECORD, TOKENIZER_FILES, VECTORS
from tunewright.base.files import write_atomic, write_json
from tunewright.chat.template import PLAIN_TEMPLATE, load_template
from tunewright.records.adapter import AdapterRecord
from tunewright.records.run import RunRecord
from tunewright_publish.privacy import adapter_parts, check_clean, save_shareable, scrub
from tunewright_publish.release.card import PROMPT_TEMPLATE, Card
from tunewright_publish.release.evidence import run_folder

CARD, EVALUATION, CHART = "README.md", "eval.json", "chart.png"
RECIPE = "recipe.toml"
MLX_FILES = ("mlx/adapter_config.json", "mlx/adapters.safetensors")
ALWAYS = (CARD, "adapter_config.json", "adapter_model.safetensors")
# An earlier release's copies of these must go when the new one has none: they describe other weights.
SOMETIMES = (*MLX_FILES, HEAD, VECTORS, EVALUATION, CHART, RECIPE, RECORD, PROMPT_TEMPLATE, *TOKENIZER_FILES)


def write_bundle(folder: Path, source: str, trained: Adapter, card: Card, allow_personal_data: bool) -> None:
    """Write the release of the adapter `trained`, from `source`. The card has its shareable form."""
    adapter, evidence, base, run = card.adapter, card.evidence, card.base.name, run_folder(source)
    evaluation = scrub(evidence.result) | {"base_model": base}
    recipe = scrub(_recipe(trained, run))
    parts = adapter_parts(adapter) | {EVALUATION: evaluation, RECIPE: recipe}
    parts[CARD] = {"examples": card.examples, "prompt": card.messages}
    check_clean(parts, run, allow_personal_data)
    save_shareable(adapter, trained.base_model, folder, "peft")
    if not adapter.record.head:
        bare = replace(adapter, record=AdapterRecord(), tokenizer=None)
        save_shareable(bare, trained.base_model, folder / "mlx", "mlx")
    is_ours = trained.record.chat_template == PLAIN_TEMPLATE  # the base model has none
    if trained.base_model and (trained.record.template_arguments or trained.tokenizer or is_ours):
        template = load_template(trained.base_model).of_adapter(trained)
        write_atomic(folder / PROMPT_TEMPLATE, template.tokenizer.get_chat_template())
    if evidence.folder is not None:
        write_json(folder / EVALUATION, evaluation)
        if (evidence.folder / CHART).is_file():
            shutil.copyfile(evidence.folder / CHART, folder / CHART)
    if recipe:
        write_atomic(folder / RECIPE, tomli_w.dumps(_without_blanks(recipe | {"model": base})))
    write_atomic(folder / CARD, card.render({path.name for path in folder.iterdir()}))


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
