"""The plugin host: it finds plugins, and builds them from the settings. These names are public."""

from tunewright.host.calibration import (
    Calibration,
    calibration_fingerprint,
    read_calibration,
    valid_threshold,
)
from tunewright.host.interface import Interface, recorded_interface

__all__ = [
    "Calibration",
    "Interface",
    "calibration_fingerprint",
    "read_calibration",
    "recorded_interface",
    "valid_threshold",
]
