"""`data label`: a judge labels raw rows, and each is marked as model-labelled."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from tunewright.base.errors import InputError, Ungraded
from tunewright.base.options import Options
from tunewright.data.reader import read_rows
from tunewright.data.rows import BadRow
from tunewright.host.context import Context
from tunewright.host.registry import Registry
from tunewright.judging.client import JudgeClient
from tunewright.judging.grader import Labelling, load_rubric
from tunewright.judging.judged_file import JudgedFile, Outcome, Record, check_apart
from tunewright.operations.keywords import judge_settings
from tunewright.operations.notebook import Rows, reads_rows

SPEAKER = ("speaker", "author", "username", "user", "name", "from")
TEXT = ("text", "content", "message")
ROOM = ("roomId", "room", "channel")


class LabelOptions(Options):
    """The options of `data label`."""

    labels: list[str] = []
    """The allowed labels, where no task supplies them."""
    rubric: str | None = None
    """A text file that says what each label means. With a task, it is added to the task's rules."""
    field: str | None = None
    """Where the label goes. By default `label`, or what the task reads."""
    agent: str | None = None
    """Read the file as a chat log of this agent, one message a row."""
    history: PositiveInt = 6
    """Messages in each row that is made from a chat log."""
    max_ungraded: float = Field(default=0.1, ge=0, le=1)
    """Fail when more than this share of the rows could not be labelled."""


@reads_rows
def label_file(
    source: Rows, out: str | Path, *, registry: Registry | None = None, **values: Any
) -> dict[str, Any]:
    """Write the rows of `source` to `out` with a judge's labels, and return a summary.

    Keywords are `judge`, `task`, the other fields of `Settings`, and the fields of `LabelOptions`.
    A row that has a label keeps it. One that the judge could not label is counted and left out.
    """
    settings, options = judge_settings(values, LabelOptions, "data label")
    out = Path(out).expanduser()
    with Context(settings, registry) as context:
        judge, labelling = context.judge(), _labelling(context, options)
        check_apart(source, out)
        items = _read(source, labelling, options, settings.skip_bad_rows)
        method = [labelling.labels, labelling.instructions, labelling.field]
        judged = JudgedFile(out, [row for row, _ in items], {"judge": judge.name}, method)
        given = {index: row for index, (row, _) in enumerate(items) if _has_label(row, labelling.field)}

        async def label(unit: Sequence[int]) -> list[Outcome]:
            return [await _label(judge, labelling, items[index][1]) for index in unit]

        with judged.open(lambda row: _has_label(row, labelling.field)):
            resumed = len(judged.done)
            units = [
                [index] for index in range(len(items)) if index not in given and index not in judged.done
            ]
            context.wait(judged.fill("label", units, label, judge.options.concurrency))
            judged.finish([row for _, row in sorted((given | judged.done).items())])
    labels = Counter(str(row[labelling.field]) for row in judged.done.values())
    return judged.summary(len(items) - len(given), options.max_ungraded) | {
        "judge": judge.name,
        "labelled": len(judged.done),
        "resumed": resumed,
        "already_labelled": len(given),
        "labels": dict(labels.most_common()),
        "usage": asdict(judge.usage),
    }


async def _label(judge: JudgeClient, labelling: Labelling, shown: str) -> Outcome:
    try:
        label, reasoning = await labelling.ask(judge, shown)
    except Ungraded as error:
        return str(error)
    return {labelling.field: label, "label_source": "model-labelled", "label_reasoning": reasoning}


def _labelling(context: Context, options: LabelOptions) -> Labelling:
    settings = context.settings
    rules = [load_rubric(options.rubric, settings.folder).text] if options.rubric else []
    labels = list(dict.fromkeys(options.labels))
    task = context.build("task", settings.task, settings.task_options()) if settings.task else None
    if task is not None and hasattr(task, "labelling"):
        if labels:
            raise InputError(
                f"The task '{settings.task}' has labels of its own. Leave out --labels or --task."
            )
        labelling: Labelling = task.labelling()
        labelling = replace(labelling, instructions="\n\n".join([labelling.instructions, *rules]))
    elif len(labels) < 2:
        raise InputError(
            "Name two or more labels with --labels A,B, or a task that has them, such as should-respond."
        )
    else:
        labelling = Labelling(labels, rules[0] if rules else "Pick the label that fits best.")
    return replace(labelling, field=options.field or labelling.field)


def _has_label(row: Record, field: str) -> bool:
    return str(row.get(field, "")).strip() != "" and row[field] is not None


def _read(
    source: str | Path, labelling: Labelling, options: LabelOptions, skip_bad_rows: bool
) -> list[tuple[Record, str]]:
    """Each row, with its text as the judge will see it."""
    expand = chat_windows(options.agent, options.history) if options.agent else dict

    def parse(raw: Record, _line: int) -> tuple[Record, str]:
        if not options.agent and {"speaker", "text"} <= raw.keys() and labelling.field == "action":
            raise BadRow(None, "this is one message of a chat log", "Name the agent with --agent NAME.")
        row = expand(raw)
        return row, labelling.show({key: value for key, value in row.items() if key != labelling.field})

    items = list(read_rows(source, parse, skip_bad_rows=skip_bad_rows))
    if not items:
        raise InputError(f"{source} has no rows to label. Check the file.")
    return items


def chat_windows(agent: str, length: int) -> Callable[[Record], Record]:
    """A function that turns each message of a log, in order, into a row with its room's latest messages."""
    rooms: dict[str, list[dict[str, str]]] = defaultdict(list)

    def window(row: Record) -> Record:
        speaker, text, room = (_first(row, names) for names in (SPEAKER, TEXT, ROOM))
        if speaker is None or text is None:
            remedy = f"Give each message a speaker ({', '.join(SPEAKER)}) and a text ({', '.join(TEXT)})."
            raise BadRow(None, f"there is no {'speaker' if speaker is None else 'text'}", remedy)
        history = rooms[room or ""]
        history[:] = [*history, {"speaker": speaker, "text": text}][-length:]
        return {**row, "agent": agent, "history": list(history)}

    return window


def _first(row: Record, names: Sequence[str]) -> str | None:
    """The first of these fields that the row has. Exports nest some, as `content.text` or `author.name`."""
    fields = {key.casefold(): value for key, value in row.items()}
    for name in names:
        value = fields.get(name.casefold())
        if (found := _first(value, names) if isinstance(value, dict) else value) is not None:
            return str(found)
    return None
