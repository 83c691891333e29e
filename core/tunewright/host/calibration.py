"""An adapter's calibration: its confidence threshold, and the conditions under which that holds."""

import json
import logging
import shlex

from pydantic import BaseModel, ValidationError

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.models import find_model
from tunewright.base.errors import InputError
from tunewright.base.text import short_hash
from tunewright.host.context import Context, default_backend
from tunewright.host.interface import recorded_interface

log = logging.getLogger(__name__)


class Calibration(BaseModel):
    """What `calibrate` found. It is stored under `calibration` in the adapter's record."""

    threshold: float
    """A reply is accepted if its confidence is at least this."""
    max_error: float
    """The bound on the share of accepted replies that are wrong."""
    coverage: float
    """The share of the calibration rows that were accepted."""
    error: float
    """The share of the accepted calibration rows that were wrong."""
    rows: int
    """The number of calibration rows."""
    out_of_scope: int = 0
    """How many of those rows fit no label."""
    curve: list[tuple[float, float, float]] = []
    """The threshold, the coverage and the error at several thresholds, from strict to loose."""
    fingerprint: str
    """A hash of the weights, the system prompt and the constraint that it was measured with."""
    backend: str
    """The backend that it was measured on."""
    precision: str
    """The base model's precision when it was measured."""


def calibration_fingerprint(adapter: Adapter) -> str:
    """A hash of all that decides an adapter's confidences and is stored with it."""
    prompt, constraint = recorded_interface(adapter).system_prompt, adapter.record.get("constraint", "auto")
    return short_hash(json.dumps([adapter.digest(), prompt, constraint]))


def read_calibration(adapter: Adapter) -> Calibration | None:
    """The adapter's calibration, or None if it has none or if that was made for other weights."""
    if (stored := adapter.record.get("calibration")) is None:
        return None
    try:
        calibration = Calibration.model_validate(stored)
    except ValidationError as error:
        raise InputError(
            f"The calibration in the adapter's tunewright.json is damaged ({error.errors()[0]['msg']}). "
            "Remove it there, and run `tunewright calibrate` again."
        ) from None
    return calibration if calibration.fingerprint == calibration_fingerprint(adapter) else None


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
    backend, precision = arithmetic(context) if "calibration" in adapter.record else ("", "")
    chosen = context.settings.section("backend")
    options = [word for key, value in chosen.items() for word in ("-o", f"backend.{key}={value}")]
    again = ["tunewright", "calibrate", source, "--backend", backend, *options]
    if calibration is None:
        if "calibration" in adapter.record:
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
