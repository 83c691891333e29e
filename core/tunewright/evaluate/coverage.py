"""A calibration in words and as a table, for the terminal, the report and the card alike."""

from collections.abc import Sequence

from tunewright.evaluate.display import Table
from tunewright.records.adapter import Calibration

CALIBRATION_ASSUMPTIONS = (
    "The bound assumes that new inputs are drawn like the calibration rows, and that those rows' labels are "
    "right. It holds for greedy replies under the adapter's own prompt and constraint, and for the accepted "
    "answers as a whole, not for each label. If the inputs drift, calibrate again."
)
"""What the guarantee of a threshold rests on."""


def calibration_sentence(calibration: Calibration) -> str:
    """What a threshold accepts and what it guarantees, in two sentences."""
    unfit = f", {calibration.out_of_scope:,} of which fit no label" if calibration.out_of_scope else ""
    return (
        f"The threshold {calibration.threshold:.6g} accepts {calibration.coverage:.1%} of "
        f"{calibration.rows:,} calibration rows{unfit}. With 95% confidence, under "
        f"{calibration.max_error * 100:g}% of accepted answers are wrong ({calibration.error:.1%} were here)."
    )


def coverage_table(curve: Sequence[Sequence[float]], threshold: float | None) -> Table:
    """The error at each tenth of the coverage, and at the chosen threshold."""
    tenths = [min(curve, key=lambda cut: abs(cut[1] - tenth / 10)) for tenth in range(1, 11)]
    rows = [
        [f"{cut[1]:.0%}", f"{cut[2]:.1%}", f"{cut[0]:.6g}", "chosen" if cut[0] == threshold else ""]
        for cut in curve
        if cut in tenths or cut[0] == threshold
    ]
    return Table(["Accepted", "Wrong among them", "Threshold", ""], rows)
