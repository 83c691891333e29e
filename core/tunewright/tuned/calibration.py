"""Whether an adapter's threshold holds: on these weights, on this base model and for this request."""

import hashlib
import json
import logging
import shlex
from collections.abc import Mapping, Sequence

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.models import find_model
from tunewright.base.episodes import Example
from tunewright.base.text import short_hash
from tunewright.chat.chat import system_texts
from tunewright.chat.encoder import prompt_text
from tunewright.chat.openai import normalize_tools
from tunewright.host.context import Context, default_backend
from tunewright.records.adapter import USUAL, AdapterRecord, Calibration

log = logging.getLogger(__name__)

MOST_FORMS = 100


def calibration_fingerprint(adapter: Adapter) -> str:
    """A hash of all that decides an adapter's confidences and is stored with it."""
    record = adapter.record
    parts: list[object] = [adapter.digest(), record.system_prompt, record.constraint]
    if record.head:
        vectors = None if adapter.vectors is None else hashlib.sha256(adapter.vectors.tobytes()).hexdigest()
        parts += [record.head.labels, record.head.scale, record.head.usual_distance, vectors]
    return short_hash(json.dumps(parts))


def read_calibration(adapter: Adapter) -> Calibration | None:
    """The adapter's calibration, or None if it has none or if that was made for other confidences."""
    if (stored := adapter.record.calibration) is None:
        return None
    fingerprint = calibration_fingerprint(adapter)
    return next((c for c in (stored, stored.without_vectors) if c and c.fingerprint == fingerprint), None)


def tempered(shares: Mapping[str, float], temperature: float) -> dict[str, float]:
    """The labels' probabilities under a temperature, the likeliest first."""
    powers = {label: share ** (1 / temperature) for label, share in shares.items()}
    total = sum(powers.values())
    return {label: powers[label] / total for label in sorted(powers, key=powers.__getitem__, reverse=True)}


def arithmetic(context: Context) -> tuple[str, str]:
    """The backend's name and the base model's precision. Call it after the model has loaded."""
    described = context.backend().describe()
    stored_quantized = "quantization" in find_model(context.pinned_model()).config
    quantization = described.get("quantization") or ("quantized" if stored_quantized else None)
    precision = " ".join(str(part) for part in (described.get("dtype"), quantization) if part)
    return context.settings.backend or default_backend(), _resolved(precision, context) or "unknown"


def _resolved(precision: str, context: Context) -> str:
    """On a GPU, MLX calls it `auto` when it computes in the type of the stored weights."""
    config = find_model(context.pinned_model()).config
    return precision.replace("auto", config.get("dtype") or config.get("torch_dtype") or "auto")


def valid_threshold(adapter: Adapter, context: Context, source: str) -> float | None:
    """The adapter's threshold, if that was measured on these weights in this precision.

    Call it after the model has loaded.
    """
    if adapter.record.calibration is None:
        return None
    calibration, (backend, precision) = read_calibration(adapter), arithmetic(context)
    chosen, base = context.settings.section("backend"), find_model(context.pinned_model())
    options = [word for key, value in chosen.items() for word in ("-o", f"backend.{key}={value}")]
    options += ["--model", base.name] if adapter.base_model not in (None, base.name) else []
    again = ["tunewright", "calibrate", source, "--backend", backend, *options]
    again += ["--max-error", f"{adapter.record.calibration.max_error:g}"]
    if calibration is None or not base.may_be(calibration.base_revision, calibration.base_fingerprint):
        log.warning(
            f"The threshold of {source} was made for other weights, or another prompt or constraint, "
            f"so it is not used. Make a new one: {shlex.join(again)}"
        )
        return None
    measured = _resolved(calibration.precision, context)
    if precision != measured:  # in one precision, backends differ no more than batches do
        log.warning(
            f"The threshold of {source} was measured in {measured} and not in {precision}, so "
            f"it is not used. Make a new one: {shlex.join(again)}"
        )
        return None
    return calibration.threshold


def request_form(example: Example, record: AdapterRecord) -> dict[str, str]:
    """What a request holds besides its input: a system prompt, tools and earlier turns."""
    system, tools = system_texts(example.messages), normalize_tools(example.tools)
    usual: list[object] = [[], [record.system_prompt], [record.replaces and record.replaces.system_prompt]]
    return {
        "system": USUAL if system in usual else short_hash(json.dumps(system)),
        "tools": short_hash(json.dumps(tools, sort_keys=True)) if tools else USUAL,
        "turns": "several" if len(example.messages) - len(system) > 1 else USUAL,
    }


def calibrated_forms(examples: Sequence[Example], record: AdapterRecord) -> dict[str, list[str]]:
    """The forms among the calibration rows. A part that varies from row to row is input, and is left out."""
    forms = [request_form(example, record) for example in examples]
    seen = {part: {form[part] for form in forms} for part in forms[0]}
    if record.fixed_system_prompt:
        seen["system"].add(USUAL)  # the model read its own, whichever the rows had
    most = min(MOST_FORMS, max(2, len(examples) // 2))
    return {part: sorted(values) for part, values in seen.items() if len(values) <= most}


def has_known_form(example: Example, record: AdapterRecord, any_prompt: bool = False) -> bool:
    """Whether the calibration rows had requests of this form. Without any, only the system prompt counts."""
    if not _names_its_columns(example, record):
        return False
    known = record.calibration.forms if record.calibration else {"system": [USUAL]}
    if any_prompt and known.get("system") == [USUAL]:  # the first format recorded none, so this is a guess
        known = {part: forms for part, forms in known.items() if part != "system"}
    return all(form in known.get(part, [form]) for part, form in request_form(example, record).items())


def _names_its_columns(example: Example, record: AdapterRecord) -> bool:
    """An adapter with several input columns has only ever read them as `name: value`."""
    form = record.inputs or {}
    if len(form.get("inputs", ())) < 2 or form["format"] == "alpaca" or form.get("conversation"):
        return True
    return prompt_text(example.messages[-1:]).startswith(f"{form['inputs'][0]}: ")


def accepts(threshold: float | None, confidence: float | None, whole: bool) -> bool | None:
    """Whether a reply is accepted, or None where no threshold holds. One that was cut off never is."""
    return None if threshold is None else whole and (confidence or 0) >= threshold
