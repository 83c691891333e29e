"""Saying what each column of a file is used for, so that none is left out in silence."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tunewright.data import columns
from tunewright.data.records import Layout
from tunewright.data.rows import fold_name

UNUSED = "unused"
TRAJECTORY = {
    **dict.fromkeys(("metadata", "metadatajson", "metadata_json"), "input (its task)"),
    **dict.fromkeys(("steps", "stepsjson", "steps_json"), "target (the last step)"),
    **dict.fromkeys(("scenarioid", "scenario_id"), "keeps rows in one split"),
}


def column_of(path: str) -> str:
    """The column in which a path such as `meta.answer` starts."""
    return fold_name(re.split(r"[.\[]", path)[0])


def with_roles(layout: Layout, names: Sequence[str], unwanted: Sequence[str]) -> Layout:
    """The layout with the role of each of these columns, and notes on what the user may not expect."""
    target = layout.target and ".".join(filter(None, [layout.target, layout.reply_path]))
    given = [
        *(
            (name, {"text": "text to learn", "chat": "conversation"}.get(layout.format, "input"))
            for name in layout.inputs
        ),
        *((name, "option") for name in (layout.choices.columns if layout.choices else ())),
        (layout.conversation, "text to learn" if layout.format == "text" else "conversation"),
        (target, "chosen reply" if layout.rejected else "tool calls to learn" if layout.calls else "target"),
        (layout.rejected, "rejected reply"),
        (layout.reasoning, "reasoning before the target"),
        (layout.score, "picks the rows that are used"),
        ("isscored" if layout.score else None, "picks the rows that are used"),
        *(
            (name, _extra_role(name, layout))
            for name in sorted(layout.extras)
            if layout.format not in ("text", "trajectory")
        ),
    ]
    roles: dict[str, list[str]] = {name: [] for name in names}
    for path, role in given:
        if (
            path
            and role
            and (name := fold_name(path) if fold_name(path) in roles else column_of(path)) in roles
        ):
            roles[name].append(role if name == fold_name(path) else f"{role} ({path})")
    known = TRAJECTORY if layout.format == "trajectory" else {}
    said = {name: ", ".join(each) or known.get(name, UNUSED) for name, each in roles.items()}
    layout.notes.update(dict.fromkeys(_notes(layout, said, unwanted)))
    return replace(layout, roles=said)


def _extra_role(name: str, layout: Layout) -> str | None:
    if name == layout.system or name.endswith(columns.SYSTEM):
        return "system prompt"
    return "tools" if name.endswith(columns.TOOLS) else "earlier turns" if name == "history" else None


def _notes(layout: Layout, roles: dict[str, str], unwanted: Sequence[str]) -> list[str]:
    expected = {
        *columns.METADATA,
        *columns.MEDIA,
        *map(fold_name, unwanted),
        *["reasoning"] * bool(layout.score),
    }
    unused = [name for name, role in roles.items() if role == UNUSED and name not in {*expected, "isscored"}]
    notes = []
    if unused and layout.format not in ("trajectory", "episodes"):
        thought = [
            name for name in unused if name in columns.REASONING and layout.answered and not layout.rejected
        ]
        hint = f" To train on the reasoning too, add -o reasoning={thought[0]}." if thought else ""
        notes.append(f"Columns that the model does not see: {', '.join(unused[:20])}.{hint}")
    if layout.format == "columns" and roles.get("system") == "system prompt" and layout.system != "system":
        notes.append(
            "The column 'system' is each row's system prompt. To leave it out, add -o unused=system; "
            f"to show it with the input, add -o input={','.join(layout.inputs)},system."
        )
    if layout.markup:
        notes.append(f"The text has a chat template already ({layout.markup.name}), and is read as turns.")
    if layout.structured and not layout.calls:
        notes.append(f"'{layout.target}' holds JSON values, which the model learns to write as text.")
    return notes
