from dataclasses import replace

import pytest

from tunewright import Context, InputError, Settings
from tunewright.adapters.adapter import new_adapter
from tunewright.records.adapter import AdapterRecord
from tunewright.tuned.calibration import calibration_fingerprint, valid_threshold


def adapter(seed=0):
    return replace(
        new_adapter({"layer": (4, 4)}, 2, 4, seed), record=AdapterRecord(constraint={"choices": ["a", "b"]})
    )


def calibrated(**changes):
    made = {"threshold": 0.9, "max_error": 0.02, "coverage": 0.8, "error": 0.01, "rows": 500}
    made |= {"fingerprint": calibration_fingerprint(adapter()), "backend": "torch", "precision": "float32"}
    return replace(
        adapter(), record=AdapterRecord(constraint=adapter().record.constraint, calibration=made | changes)
    )


@pytest.fixture
def context(tiny_model):
    settings = Settings(model=str(tiny_model), backend="torch", options={"backend.dtype": "float32"})
    with Context(settings) as context:
        yield context


def test_the_threshold_holds_where_it_was_made(context, caplog):
    assert valid_threshold(calibrated(), context, "run") == 0.9
    assert valid_threshold(adapter(), context, "run") is None
    assert not caplog.text


def test_other_weights_or_another_interface_void_it(context, caplog):
    record = calibrated().record
    for changed in (
        replace(adapter(seed=1), record=record),
        replace(adapter(), record=record.model_copy(update={"system_prompt": "Be brief."})),
        replace(adapter(), record=record.model_copy(update={"constraint": "none"})),
    ):
        caplog.clear()
        assert valid_threshold(changed, context, "run") is None
        assert "so it is not used" in caplog.text


def test_another_precision_voids_it_and_another_backend_does_not(context, caplog):
    assert valid_threshold(calibrated(backend="mlx"), context, "my run") == 0.9 and not caplog.text
    assert valid_threshold(calibrated(precision="bfloat16"), context, "my run") is None
    assert "calibrate 'my run' --backend torch -o backend.dtype=float32 --max-error 0.02" in caplog.text


def test_a_macs_precision_is_that_of_the_stored_weights(context):
    assert valid_threshold(calibrated(backend="mlx", precision="auto"), context, "run") == 0.9


@pytest.mark.parametrize("then", [{"precision": "float32 nf4"}, {"base_fingerprint": "of other weights"}])
def test_another_copy_of_the_base_model_voids_it(context, then):
    assert valid_threshold(calibrated(**then), context, "run") is None


def test_a_damaged_calibration_is_refused():
    with pytest.raises(InputError, match="damaged .calibration.threshold"):
        AdapterRecord.parse({"calibration": {"threshold": "high"}}, "tunewright.json")
