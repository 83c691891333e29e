"""An adapter's calibration: its confidence threshold, and the conditions under which that holds."""

import json
import logging
import shlex

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.models import find_model
from tunewright.base.text import short_hash
from tunewright.host.context import Context, default_backend
from tunewright.records.adapter import Calibration

log = logging.getLogger(__name__)


def calibration_fingerprint(adapter: Adapter) -> str:
    """A hash of all that decides an adapter's confidences and is stored with it."""
    prompt, constraint = adapter.record.system_prompt, adapter.record.constraint
    return short_hash(json.dumps([adapter.digest(), prompt, constraint]))


def read_calibration(adapter: Adapter) -> Calibration | None:
    """The adapter's calibration, or None if it has none or if that was made for other weights."""
    stored = adapter.record.calibration
    return stored if stored and stored.fingerprint == calibration_fingerprint(adapter) else None


def arithmetic(context: Context) -> tuple[str, str]:
    """The backend's name and the base model's precision. Call it after the model has loaded."""
    described = context.backend().describe()
    stored_quantized = "quantization" in find_model(context.model_name()).config
    quantization = described.get("quantization") or ("quantized" if stored_quantized else None)
    precision = " ".join(str(part) for part in (described.get("dtype"), quantization) if part)
    return context.settings.backend or default_backend(), precision or "unknown"


def valid_threshold(adapter: Adapter, context: Context, source: str) -> float | None:
    """The confidence from which the adapter's replies are accepted, or None if it has no valid one.

    It holds under the adapter's own system prompt and constraint, for greedy replies. Call this after the
    model has loaded: it warns if the backend or the precision is not the one that was calibrated.
    """
    calibration = read_calibration(adapter)
    backend, precision = arithmetic(context) if adapter.record.calibration else ("", "")
    chosen = context.settings.section("backend")
    options = [word for key, value in chosen.items() for word in ("-o", f"backend.{key}={value}")]
    again = ["tunewright", "calibrate", source, "--backend", backend, *options]
    if calibration is None:
        if adapter.record.calibration:
            log.warning(
                f"The threshold of {source} was made for other weights, or another prompt or constraint, "
                f"so it is not used. Make a new one: {shlex.join(again)}"
            )
        return None
    if (backend, precision) != (calibration.backend, calibration.precision):
        log.warning(
            f"The threshold of {source} was calibrated on {calibration.backend} in {calibration.precision}, "
            f"and this is {backend} in {precision}, where confidences differ a little. Check it again: "
            f"{shlex.join([*again, '--max-error', f'{calibration.max_error:g}'])}"
        )
    return calibration.threshold
