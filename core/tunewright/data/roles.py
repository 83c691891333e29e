"""What each column of a file is used for, in words, and notes on what the user may not expect."""

from collections.abc import Sequence
from dataclasses import replace

from tunewright.data import columns
from tunewright.data.cells import column_of
from tunewright.data.formats import RowFormat
from tunewright.data.rows import fold_name

UNUSED = "unused"
SPLIT_ROLE = "gives each row its split"
GROUP_ROLE = "keeps rows in one split"
TRAJECTORY = {
    **dict.fromkeys(("metadata", "metadatajson", "metadata_json"), "input (its task)"),
    **dict.fromkeys(("steps", "stepsjson", "steps_json"), "target (the last step)"),
    **dict.fromkeys(("scenarioid", "scenario_id"), GROUP_ROLE),
}


def with_roles(form: RowFormat, names: Sequence[str], unwanted: Sequence[str]) -> RowFormat:
    """The format with the role of each of these columns, and with its notes."""
    target = form.target and ".".join(filter(None, [form.target, form.reply_path]))
    learned = "chosen reply" if form.rejected else "tool calls to learn" if form.calls else "target"
    given = [
        *(
            (name, {"text": "text to learn", "chat": "conversation"}.get(form.format, "input"))
            for name in form.inputs
        ),
        *((name, "option") for name in (form.choices.columns if form.choices else ())),
        (form.conversation, "text to learn" if form.format == "text" else "conversation"),
        *((name, "target") for name in (form.derived.columns if form.derived else ())),
        (form.split, SPLIT_ROLE),
        (None if form.derived else target, learned),
        (form.rejected, "rejected reply"),
        (form.reasoning, "reasoning before the target"),
        (form.score, "picks the rows that are used"),
        *((name, GROUP_ROLE) for name in form.groups or ()),
        ("isscored" if form.score else None, "picks the rows that are used"),
        *(
            (name, _extra_role(name, form))
            for name in sorted(form.extras)
            if form.format not in ("text", "trajectory")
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
    known = TRAJECTORY if form.format == "trajectory" else {}
    said = {name: ", ".join(each) or known.get(name, UNUSED) for name, each in roles.items()}
    form.notes.update(dict.fromkeys(_notes(form, said, unwanted)))
    return replace(form, roles=said)


def _extra_role(name: str, form: RowFormat) -> str | None:
    if name == form.system or name.endswith(columns.SYSTEM):
        return "system prompt"
    return "tools" if name.endswith(columns.TOOLS) else "earlier turns" if name == "history" else None


def _notes(form: RowFormat, roles: dict[str, str], unwanted: Sequence[str]) -> list[str]:
    expected = {
        *columns.METADATA,
        *columns.MEDIA,
        *map(fold_name, unwanted),
        *["reasoning"] * bool(form.score),
    }
    unused = [name for name, role in roles.items() if role == UNUSED and name not in {*expected, "isscored"}]
    notes = []
    if unused and form.format not in ("trajectory", "episodes"):
        thought = [
            name for name in unused if name in columns.REASONING and form.answered and not form.rejected
        ]
        hint = f" To train on the reasoning too, add -o reasoning={thought[0]}." if thought else ""
        notes.append(f"Columns that the model does not see: {', '.join(unused[:20])}.{hint}")
    if form.format == "columns" and roles.get("system") == "system prompt" and form.system != "system":
        notes.append(
            "The column 'system' is each row's system prompt. To leave it out, add -o unused=system; "
            f"to show it with the input, add -o input={','.join(form.inputs)},system."
        )
    if form.markup:
        notes.append(f"The text has a chat template already ({form.markup.name}), and is read as turns.")
    if form.structured and not (form.calls or form.derived or form.reading.layout):
        notes.append(f"'{form.target}' holds JSON values, which the model learns to write as text.")
    return notes
