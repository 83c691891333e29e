"""chart.png and report.html."""

import base64
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunewright.base.episodes import Example
from tunewright.base.files import write_atomic
from tunewright.base.terminal import printable
from tunewright.base.text import as_text
from tunewright.chat.encoder import prompt_text
from tunewright.evaluate import chart, display
from tunewright.evaluate.conclusion import conclusion_of
from tunewright.evaluate.curves import read_curves, read_samples
from tunewright.evaluate.excerpts import clip, list_changes, list_mistakes, list_points
from tunewright.evaluate.results import Played, direction
from tunewright.play.task import Task
from tunewright.records.adapter import Calibration

MOST_MISTAKES = 15
CALIBRATION_PART = re.compile("<!-- calibration -->.*?<!-- end of calibration -->", re.DOTALL)


def write_report(
    folder: Path,
    result: Mapping[str, Any],
    played: Played,
    task: Task | None = None,
    rivals: Played | None = None,
    suspects: Sequence[tuple[Example, str]] = (),
) -> None:
    """Write both into a run folder. Training curves come from its metrics.jsonl, if it has one."""
    curves, metric = read_curves(folder), result.get("example_metric", result["metric"])
    sign = direction(task, metric) if task else 1
    mistakes = list_mistakes(played[list(played)[-1]], metric, sign, task, rivals or {})
    tags = Counter(tag for mistake in mistakes for tag in mistake.tags)
    calibration = result["models"][-1].get("calibration")
    page = render_page(
        "report.html",
        title=display.conclusion_sentence(result),
        result=result,
        calibration=calibration and Calibration.model_validate(calibration),
        bars=_bars(result),
        curves=curves,
        samples=read_samples(folder),
        matrices=[_matrix(model) for model in result["models"] if model["confusion"]],
        points=list_points(played[list(played)[-1]], task),
        listings=list_changes(played, metric, sign),
        metric=metric,
        verdict=conclusion_of(result)["verdict"],
        mistakes=mistakes,
        tags={tag: (index, tags[tag]) for index, tag in enumerate(sorted(tags))},
        suspects=[(e.id, clip(prompt_text(e.messages)), as_text(e.target), reply) for e, reply in suspects],
    )
    write_atomic(folder / "report.html", page)
    write_atomic(folder / "chart.png", chart.scores_png(result))


def write_calibration_report(adapter_folder: Path, calibration: Calibration | None) -> Path:
    """Put a calibration into the report of the adapter's run, or else into a page of its own.

    None says there that the threshold is withdrawn.
    """
    run = adapter_folder.parent
    folder = run if adapter_folder.name == "adapter" and (run / "run.json").is_file() else adapter_folder
    page = render_page("calibration.html", title="Calibration", calibration=calibration)
    path = folder / "report.html"
    report = path.read_text(encoding="utf-8") if path.is_file() else ""
    if CALIBRATION_PART.search(report):
        [part] = CALIBRATION_PART.findall(page)
        page = CALIBRATION_PART.sub(lambda _: part, report)
    else:
        path = folder / "calibration.html"
    write_atomic(path, page)
    return path


def render_page(name: str, **values: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"chart": chart, "display": display}
    environment.filters["svg_url"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return printable(environment.get_template(name).render(**values))


def _bars(result: display.Result) -> list[dict[str, Any]]:
    low, high = chart.score_range(result)

    def span(*values: float) -> str:
        left, right = (min(max((value - low) / (high - low), 0), 1) for value in sorted(values))
        return f"left:{left:.2%};width:{right - left:.2%}"

    return [
        {
            "name": entry["name"],
            "score": display.number(display.score(result, entry)),
            "interval": display.interval(entry["ci95"]) if entry.get("ci95") else "",
            "bar": f"{span(0, display.score(result, entry) or 0)};background:{colour}",
            "whisker": span(*entry["ci95"]) if entry.get("ci95") else None,
        }
        for entry, colour in zip(
            [*result["baselines"], *result["models"]], chart.bar_colours(result), strict=True
        )
    ]


def _matrix(model: Mapping[str, Any]) -> dict[str, Any]:
    """The confusion matrix, or with many labels its commonest mistakes."""
    counts: Mapping[str, Mapping[str, int]] = model["confusion"]
    columns = list(dict.fromkeys([*counts, *sorted(label for row in counts.values() for label in row)]))
    if len(columns) <= display.MOST_LABELS:
        return {"name": model["name"], "columns": columns, "counts": counts, "mistakes": None}
    wrong = [
        (expected, predicted, n)
        for expected, row in counts.items()
        for predicted, n in row.items()
        if predicted != expected
    ]
    rows = [
        [expected, predicted, str(n)]
        for expected, predicted, n in sorted(wrong, key=lambda cell: -cell[2])[:MOST_MISTAKES]
    ]
    return {"name": model["name"], "mistakes": display.Table(["Expected", "Predicted", "Count"], rows)}
