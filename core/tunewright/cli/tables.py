"""Runs and evaluations as terminal tables."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from tunewright.base.terminal import print_json, printable, stdout
from tunewright.evaluate import display
from tunewright.evaluate.conclusion import conclusion_of
from tunewright.run.run import RunResult

STYLES = {"better": "green", "done": "green", "worse": "red", "failed": "red"}
STYLES |= {"unclear": "yellow", "no_signal": "yellow", "skipped": "dim"}
MOST_SLICES = 20


def print_run(result: RunResult, as_json: bool) -> None:
    if as_json:
        student = result.record["student"]
        print_json(
            {
                "folder": str(result.folder),
                "student": student,
                "run": result.record,
                **(result.evaluation or {}),
            }
        )
        return
    print_table(display.stages_table(result.record))
    if result.adapter:
        print_line(f"Adapter: {result.adapter}")
    if result.evaluation:
        print_evaluation(result.evaluation, result.folder)
    elif result.adapter:
        print_line(f"See whether it worked: tunewright eval --adapter {result.folder}")


def print_evaluation(result: Mapping[str, Any], folder: Path | None) -> None:
    print_line(display.subject(result), "bold")
    print_table(display.metrics_table(result))
    # A column for every rival would leave a terminal no room for the slices' names.
    strongest = [entry for entry in result["baselines"] if entry["name"] == conclusion_of(result)["rival"]]
    slices = display.slice_tables({**result, "baselines": strongest})
    for table in [display.rivals_table(result), display.fields_table(result), *slices]:
        if 0 < len(table.rows) <= MOST_SLICES:
            print_table(table)
    if (comparisons := display.comparisons_table(result)).rows:
        print_table(comparisons)
    for caution in display.cautions(result):
        print_line(f"Caution: {caution}", "yellow")
    if advice := display.advice(result):
        print_line(advice)
    if folder:
        print_line(f"Report: {folder / 'report.html'}")
    print_line(display.conclusion_sentence(result), f"bold {STYLES[conclusion_of(result)['verdict']]}")


def print_line(text: str, style: str | None = None) -> None:
    stdout.print(printable(text), style=style, soft_wrap=True)


def print_table(table: display.Table, text_columns: Collection[int] = (0,)) -> None:
    """Print a table. Figures are right-aligned and never wrapped, and verdicts and statuses are coloured."""
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(table.header):
        if index in text_columns:
            shown.add_column(Text(printable(name)), overflow="fold")
        else:
            width = max((len(row[index]) for row in table.rows), default=1)
            longest_word = max(map(len, name.split()), default=1)
            shown.add_column(
                Text(printable(name)), justify="right", overflow="fold", width=max(width, longest_word)
            )
    for *cells, last in table.rows:
        shown.add_row(*(Text(printable(cell)) for cell in cells), Text(printable(last), STYLES.get(last, "")))
    stdout.print(shown)
    stdout.print()
