"""The two figures: every model's score, and the training curves."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tunewright.base.terminal import printable
from tunewright.evaluate import display
from tunewright.evaluate.curves import Curve
from tunewright.records.adapter import Calibration

INK, MUTED, GRID = "#1c2430", "#667085", "#e4e7ec"
BLUE, PALE_BLUE, SLATE, GREY, ORANGE = "#2563eb", "#93b4f5", "#667085", "#d0d5dd", "#d97706"
STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": GRID,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "font.size": 9.5,
    "grid.color": GRID,
    "svg.fonttype": "path",
    "svg.hashsalt": "tunewright",
    "text.color": INK,
    "text.parse_math": False,  # a name may hold $ signs
    "text.usetex": False,
    "xtick.color": GRID,
    "xtick.labelcolor": MUTED,
    "ytick.color": GRID,
    "ytick.labelcolor": MUTED,
}
CURVES_IN_A_ROW = 3
MOST_POINTS = 400
LONGEST_NAME = 32


def scores_png(result: display.Result) -> bytes:
    """The headline metric of each baseline and model, with its 95% interval."""
    entries = [*result["baselines"], *result["models"]]
    sentence = display.conclusion_sentence(result)
    height = 1.2 + 0.42 * len(entries)
    with _figure(8, height) as figure:
        axes = figure.add_axes((0.26, 0.4 / height, 0.64, 1 - 1.2 / height))
        figure.text(
            0.02, 1 - 0.33 / height, printable(sentence), weight="bold", size=min(11, 880 / len(sentence))
        )
        caption = f"{printable(display.subject(result))}, with 95% intervals"
        figure.text(0.02, 1 - 0.58 / height, caption, color=MUTED)
        for row, (entry, colour) in enumerate(zip(entries, bar_colours(result), strict=True)):
            value = display.score(result, entry)
            axes.barh(row, value or 0, height=0.62, color=colour)
            if entry.get("ci95"):
                axes.plot(entry["ci95"], [row, row], color=INK, linewidth=1.2, marker="|", markersize=6)
            axes.text(1.02, row, display.number(value), va="center", transform=axes.get_yaxis_transform())
        axes.set_yticks(
            range(len(entries)), [printable(e["name"])[:LONGEST_NAME] for e in entries], color=INK
        )
        axes.set(xlim=score_range(result), ylim=(len(entries) - 0.5, -0.5))
        axes.grid(axis="x")
        return _save(figure, "png")


def bar_colours(result: display.Result) -> list[str]:
    tuned = [PALE_BLUE] * (len(result["models"]) - 2) + [BLUE] * (len(result["models"]) > 1)
    return [*[GREY] * len(result["baselines"]), SLATE, *tuned]


def score_range(result: display.Result) -> tuple[float, float]:
    """An axis that holds zero and every interval. For shares it runs from 0 to 1."""
    entries = [*result["baselines"], *result["models"]]
    scores = [display.score(result, entry) or 0.0 for entry in entries]
    if all(0 <= value <= 1 for value in scores):
        return 0.0, 1.0
    values = [0.0, *scores, *(end for entry in entries for end in entry.get("ci95") or ())]
    return min(values) * 1.03, max(values) * 1.03


def curves_svg(curves: Sequence[Curve]) -> bytes:
    columns = max(2, min(len(curves), CURVES_IN_A_ROW))
    rows = math.ceil(len(curves) / columns)
    with _figure(10, 2.6 * rows, layout="constrained") as figure:
        for index, curve in enumerate(curves, 1):
            _draw_curve(figure.add_subplot(rows, columns, index), curve)
        return _save(figure, "svg")


def coverage_svg(calibration: Calibration) -> bytes:
    """The error among accepted answers against the share that is accepted."""
    _, coverage, error = np.array(calibration.curve).T
    with _figure(10, 3, layout="constrained") as figure:
        axes = figure.add_subplot()
        axes.plot(coverage, error, color=BLUE, label="on the calibration rows")
        axes.axhline(calibration.max_error, color=SLATE, linestyle="--", linewidth=1, label="the bound")
        axes.plot(calibration.coverage, calibration.error, "o", color=ORANGE, label="the threshold")
        axes.set(xlim=(0, 1), ylim=(0, None), xlabel="accepted", ylabel="wrong among the accepted")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda share, _: f"{share * 100:g}%")
        axes.legend(frameon=False)
        axes.grid(axis="y")
        return _save(figure, "svg")


def points_svg(points: Sequence[tuple[float, float]]) -> bytes:
    """Predicted against true scores. A dot's area grows with the number of rows that it stands for."""
    places, counts = np.unique(points, axis=0, return_counts=True)
    with _figure(10, 4, layout="constrained") as figure:
        axes = figure.add_subplot()
        axes.scatter(*places.T, s=counts * min(25, 600 / counts.max()), color=BLUE, alpha=0.5, linewidths=0)
        ends = [places[:, 0].min(), places[:, 0].max()]
        axes.plot(ends, ends, color=SLATE, linestyle="--", linewidth=1, label="exactly right")
        axes.set(xlabel="true score", ylabel="predicted score")
        axes.legend(frameon=False)
        axes.grid()
        return _save(figure, "svg")


def learning_curve_svg(points: Sequence[Mapping[str, Any]], metric: str) -> bytes:
    """The score of the adapter and of tfidf against the number of training rows."""
    rows = [point["rows"] for point in points]
    with _figure(10, 3, layout="constrained") as figure:
        axes = figure.add_subplot()
        for name, colour in (("adapter", BLUE), ("tfidf", SLATE)):
            if all(point.get(name) is not None for point in points):
                axes.plot(rows, [point[name] for point in points], "o-", color=colour, label=name)
        axes.set(xscale="log", xlabel="training rows", ylabel=printable(metric))
        axes.set_xticks(rows, [f"{count:,}" for count in rows])
        axes.minorticks_off()
        axes.legend(frameon=False)
        axes.grid(axis="y")
        return _save(figure, "svg")


def _draw_curve(axes: Any, curve: Curve) -> None:
    points = np.array(curve.training)
    axes.plot(*_averaged(points, MOST_POINTS), color=PALE_BLUE, linewidth=0.8)
    axes.plot(*_averaged(points, 30), color=BLUE, marker="." if len(points) < 30 else "", label="training")
    if curve.validation:
        axes.plot(*np.array(curve.validation).T, "o", color=ORANGE, markersize=4, label="validation")
        axes.legend(frameon=False)
    if points[:, 1].min() > 0 and points[:, 1].max() > 100 * points[:, 1].min():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    axes.set_title(printable(curve.title))
    axes.set_xlabel("step", color=MUTED)
    axes.grid(axis="y")


def _averaged(points: Any, count: int) -> Any:
    """Steps and values, as the means of at most `count` stretches."""
    return np.array([part.mean(axis=0) for part in np.array_split(points, min(count, len(points)))]).T


@contextmanager
def _figure(width: float, height: float, layout: Any = None) -> Iterator[Any]:
    # Without pyplot, so that no window opens and a caller's own plots are left alone.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((width, height), dpi=150, layout=layout)


def _save(figure: Any, format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format, metadata={"Date": None} if format == "svg" else None)
    return buffer.getvalue()
