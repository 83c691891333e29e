"""chart.png and report.html."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunewright.base.episodes import Example
from tunewright.base.files import write_atomic
from tunewright.base.terminal import printable
from tunewright.base.text import as_text
from tunewright.evaluate import chart, display
from tunewright.evaluate.changes import clip, list_changes
from tunewright.evaluate.conclusion import conclusion_of
from tunewright.evaluate.curves import read_curves
from tunewright.evaluate.mistakes import list_mistakes
from tunewright.evaluate.results import Played
from tunewright.evaluate.rival import prompt_text
from tunewright.play.task import Task

MOST_MISTAKES = 15


def write_report(
    folder: Path,
    result: Mapping[str, Any],
    played: Played,
    task: Task | None = None,
    rivals: Played | None = None,
    suspects: Sequence[tuple[Example, str]] = (),
) -> None:
    """Write both into a run folder. Training curves come from its metrics.jsonl, if it has one."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    curves, metric = read_curves(folder), result.get("example_metric", result["metric"])
    mistakes = list_mistakes(played[list(played)[-1]], metric, task, rivals or {})
    tags = Counter(tag for mistake in mistakes for tag in mistake.tags)
    environment = Environment(
        loader=PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html").render(
        result=result,
        display=display,
        bars=_bars(result),
        curves=base64.b64encode(chart.curves_svg(curves)).decode() if curves else None,
        matrices=[_matrix(model) for model in result["models"] if model["confusion"]],
        listings=list_changes(played, metric),
        metric=metric,
        verdict=conclusion_of(result)["verdict"],
        mistakes=mistakes,
        tags={tag: (index, tags[tag]) for index, tag in enumerate(sorted(tags))},
        suspects=[(e.id, clip(prompt_text(e.messages)), as_text(e.target), reply) for e, reply in suspects],
    )
    write_atomic(folder / "report.html", printable(page))
    write_atomic(folder / "chart.png", chart.scores_png(result))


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
    wrong = [(due, said, n) for due, row in counts.items() for said, n in row.items() if said != due]
    rows = [[due, said, str(n)] for due, said, n in sorted(wrong, key=lambda cell: -cell[2])[:MOST_MISTAKES]]
    return {"name": model["name"], "mistakes": display.Table(["Expected", "Predicted", "Count"], rows)}
