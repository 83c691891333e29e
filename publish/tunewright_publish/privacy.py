"""What may leave this machine in a release or an export: no row's text, key, path or address."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import get_token

from tunewright import InputError, JsonSchema, RunError, load_adapter, save_adapter
from tunewright.adapters.adapter import Adapter
from tunewright.adapters.store import CONFIG, RECORD, AdapterFormat
from tunewright.base.files import write_json
from tunewright.base.secrets import API_KEY
from tunewright.chat.constraints import read_constraint
from tunewright.records.adapter import AdapterRecord
from tunewright.tuned.calibration import read_calibration

log = logging.getLogger(__name__)

SECRET_NAME = re.compile(
    r"(^|[._-])((api|access|secret|private)_?key|token|secret|password|auth|authorization|headers?)$", re.I
)
ADDRESS_NAME = re.compile(r"(^|[._-])(url|endpoint|host)$", re.I)
SECRET_IN_URL = re.compile(r"://[^\s/:@]+:[^\s/@]+@|://\S+[?&_-](key|token|secret|password)=\w", re.I)
SHORTEST_SECRET = 12
# An optional PROVIDER: and then an absolute path.
PATH = re.compile(r"(?P<prefix>[\w-]{2,}:)?(?P<path>(~?/|[A-Za-z]:[\\/]|\\\\)[^\n]*)")
URL = re.compile(r"\w+://")
SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)[\\/]snapshots[\\/]\w+$")
FROM_ROWS = "x-from-rows"  # marks the parts of a derived schema that list values of the rows
ONE_ROW = "x-one-row"  # and a key that only one row has, which may be its text
PERSONAL_DATA = {
    # Addresses at the domains that are reserved for examples are nobody's.
    "an email address": r"[\w.+-]@(?!example\.(com|org|net)\b)([\w-]+\.)+[a-zA-Z]{2,}\b",
    "a phone number": r"(?<![\w+])\+\d([ .()-]{0,2}\d){8,14}\b|(\(\d{3}\) ?|\b\d{3}[.-])\d{3}[.-]\d{4}\b",
    "a bank account's number": r"\b[A-Z]{2}\d\d( ?[A-Z0-9]{4})( ?\d{4}){2,6}( ?\d{1,3})?\b",
    "a payment card's number": r"(?<![\w.])(4\d{3}|5[1-5]\d\d|3[47]\d\d|6011)([ -]?\d){11,12}\b",
    "a social security number": r"\b\d{3}-\d\d-\d{4}\b",
}


def shareable(adapter: Adapter, base: str | None, include_values: bool, include_vectors: bool) -> Adapter:
    """The adapter as others may have it, with `base` as the name of its base model."""
    record = AdapterRecord.model_validate(scrub(adapter.record.model_dump(mode="json", exclude={"hosted"})))
    if record.settings:
        record.settings["model"] = base
    schema = read_constraint(record.constraint) if isinstance(record.constraint, Mapping) else None
    if isinstance(schema, JsonSchema) and not include_values:
        opened = _without_values(schema, record)
        if opened != schema:
            threshold = ", and so does the threshold that was measured under them" * bool(record.calibration)
            log.info(
                f"The schema's values and rare keys come from your rows, so they stay here{threshold}. "
                "Add --include-values to share them."
            )
            record = record.model_copy(update={"constraint": opened.to_json(), "calibration": None})
    # The hashes of the training rows stay here: they would tell whether a guessed row was used.
    shared = Adapter(adapter.weights, adapter.rank, adapter.alpha, base, record, tokenizer=adapter.tokenizer)
    if include_vectors or adapter.vectors is None:
        return replace(shared, vectors=adapter.vectors)
    record.calibration = read_calibration(shared)
    threshold = "a threshold that was measured without them" if record.calibration else "no threshold"
    log.info(
        f"The vectors of your rows stay here, so the copy is less wary of new kinds of input, and has "
        f"{threshold}. Add --include-vectors to share them."
    )
    return shared


def save_shareable(adapter: Adapter, trained_on: str | None, folder: Path, format: AdapterFormat) -> None:
    """Write a shareable adapter, and check that it reads back the same."""
    # mlx-lm's names of the layers depend on the base model's files, so the public name goes in last.
    save_adapter(replace(adapter, base_model=trained_on), folder, format)
    if load_adapter(folder).digest() != adapter.digest():
        raise RunError(f"The {format} form does not read back as the same adapter, so it was not kept.")
    key = "model" if format == "mlx" else "base_model_name_or_path"
    write_json(folder / CONFIG, json.loads((folder / CONFIG).read_bytes()) | {key: adapter.base_model})


def adapter_parts(adapter: Adapter) -> dict[str, Any]:
    """What `check_clean` must read of an adapter's files."""
    parts = {RECORD: adapter.record.model_dump(mode="json")}
    if adapter.tokenizer and (config := adapter.tokenizer / "tokenizer_config.json").is_file():
        parts[config.name] = json.loads(config.read_bytes())
    return parts


def _without_values(schema: JsonSchema, record: AdapterRecord) -> JsonSchema:
    derived = record.task == "dataset" and record.settings.get("constraint", "auto") == "auto"
    marked = FROM_ROWS in json.dumps(schema.schema)
    # In a derived schema of objects that has no marks, no list is known to be harmless.
    unmarked = derived and schema.schema.get("type") == "object" and not marked

    def opened(node: dict[str, Any]) -> dict[str, Any]:
        for group in node.keys() & {"properties", "patternProperties"}:
            node[group] = {
                name: inner
                for name, inner in node[group].items()
                if inner is True or ONE_ROW not in (inner or ())
            }
        if not (node.pop(FROM_ROWS, False) or (unmarked and "enum" in node)):
            return node
        return {"type": "string"} | {key: rule for key, rule in node.items() if key not in ("enum", "const")}

    return schema.rewritten(opened)


def scrub(value: Any) -> Any:
    """JSON values with paths cut to their last part, and without secrets or servers' addresses."""
    if isinstance(value, Mapping):
        return {
            public_name(key): inner if _is_interface(key, inner) else scrub(inner)
            for key, inner in value.items()
            if not _is_private(key, inner)
        }
    if isinstance(value, list):
        return [scrub(inner) for inner in value if not _is_private("", inner)]
    return public_name(value) if isinstance(value, str) else value


def public_name(text: str) -> str:
    """A path's last part, or its Hub id if it lies in the Hub's cache. Other text stays as it is."""
    if not (match := PATH.fullmatch(text)):
        return text
    cached = SNAPSHOT.search(text)
    name = f"{cached[1]}/{cached[2]}" if cached else PureWindowsPath(match["path"]).name
    return (match["prefix"] or "") + name


def public_base(name: str | None) -> str | None:
    """A base model's Hub id, or the name of its folder."""
    return name and public_name(str(Path(name).resolve()) if Path(name).exists() else name)


def _is_interface(key: str, value: Any) -> bool:
    """An adapter needs its prompt and its constraint whole, even where they look like paths."""
    is_schema = key in ("constraint", "head", "shape") and isinstance(value, Mapping)
    is_tools = key == "tools" and isinstance(value, list)
    return is_schema or is_tools or key in ("system_prompt", "chat_template", "replaces")


def _is_private(key: str, value: Any) -> bool:
    if _is_interface(key, value):
        return False
    if isinstance(value, str) and (URL.search(value) or ADDRESS_NAME.search(key)):
        return True
    return isinstance(value, str | Mapping) and bool(SECRET_NAME.search(key))


def check_clean(parts: Mapping[str, Any], run: Path, allow_personal_data: bool) -> None:
    """Refuse JSON values, by the name of their file, that still hold a key, a path or personal data."""
    secrets = {f"the value of {k}": v for k, v in os.environ.items() if SECRET_NAME.search(k)}
    secrets["your Hugging Face token"] = get_token() or ""
    private = {what: re.escape(value) for what, value in secrets.items() if len(value) >= SHORTEST_SECRET}
    folders = [folder for folder in (run.resolve(), Path.home()) if len(folder.parts) > 2]
    private |= {f"the local path {folder}": re.escape(str(folder)) for folder in folders}
    private["what looks like a key or a password"] = f"{API_KEY.pattern}|(?i:{SECRET_IN_URL.pattern})"
    for file, value in parts.items():
        for place, text in _texts(value, ""):
            # A chat template is the base model's, and may name its authors.
            personal = {} if allow_personal_data or "chat_template" in place else PERSONAL_DATA
            for what, pattern in (private | personal).items():
                if re.search(pattern, text):
                    remedy = ", or add --allow-personal-data if anyone may read it" * (what in personal)
                    raise InputError(
                        f"Nothing was written, because {file} would hold {what}, in `{place}`. "
                        f"Remove it from the rows, the system prompt or the options{remedy}."
                    )


def _texts(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """Each key and text in a JSON value, with the top-level key that it stands under."""
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _texts([key, inner], place or key)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, place)
