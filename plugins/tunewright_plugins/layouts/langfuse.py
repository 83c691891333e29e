"""Langfuse's observations, traces and dataset items, whose inputs and outputs are any JSON value."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from tunewright.base.text import as_text
from tunewright.data.cells import is_blank
from tunewright.data.columns import CONTEXTS, EXTRAS, GROUP_ID, MARKS, SPLITS
from tunewright.data.json_rows import parse_json
from tunewright.data.messages import is_message
from tunewright.data.rows import BadRow, Fields, fold_name
from tunewright.dataset import Layout, LayoutRow, Source

EXPECTED = ("expectedOutput", "expected_output")
LOGGED = ("traceid", "trace_id", "htmlpath", "bookmarked", "projectid", "project_id")
BLOCK_KEYS = {"text", "input", "thinking"}  # of Anthropic's content blocks
STRAY_SHARE = 0.1  # a key that fewer inputs have is no part of the prompt
KEPT = (
    *("id", "name", "model", "metadata"),
    # Any table with an expected output is read here, and may have these.
    *(*CONTEXTS, *EXTRAS, *SPLITS, *MARKS, "score", "kto_tag"),
)
OWN = re.compile(  # Langfuse's other fields, without their underscores
    "input|(expected)?output|type|level|status(message)?|tags|release|version|environment|public|bookmarked"
    "|htmlpath|observations|scores|comments|(created|updated)at|(start|end)time|.*(timestamp|latency)"
    "|(trace|project|dataset|source|parent|prompt|model|internalmodel).*(id|name|version|tags|parameters)"
    "|(input|output|total|prompt|completion|calculated).*(tokens|usage|cost|price|starttime)"
    "|(provided)?(usage|cost)(details)?|timetofirsttoken|tokenspersecond|unit"
)


class Langfuse(Layout):
    def __init__(self, source: Source) -> None:
        self.target = next((name for name in EXPECTED if fold_name(name) in source.fields), "output")
        self.observations = any(str(row.get("type")).upper() == "GENERATION" for row in source.rows())
        asked = [_input(row.get("input")) for row in source.first_rows if not self._left_out(row)]
        counts = Counter(name for each in asked for name in each if name not in ("tools", "system"))
        names = [name for name, count in counts.most_common() if count > STRAY_SHARE * len(asked)]
        self.inputs = ["messages"] if "messages" in counts else [] if names == ["input"] else names
        others = [
            name for name in source.fields if not (_is_kept(name) or OWN.fullmatch(name.replace("_", "")))
        ]
        if others:
            self.notes = [
                f"Columns that the model does not see: {', '.join(sorted(others)[:20])}. "
                "To show one, name both -o input and -o target."
            ]

    @staticmethod
    def recognises(source: Source) -> bool:
        if "input" not in source.fields or "instruction" in source.fields:
            return False
        traces = {"timestamp", "name"} <= source.fields and bool({"sessionid", "tags"} & source.fields)
        logged = "output" in source.fields and (traces or bool(source.fields.intersection(LOGGED)))
        return logged or bool(source.fields.intersection(map(fold_name, EXPECTED)))

    def read(self, record: Fields) -> LayoutRow:
        columns = {key: value for key, value in record.items() if _is_kept(fold_name(key))}
        columns |= (asked := _input(record.get("input")))
        if self.inputs == ["messages"] and list(asked) == ["input"]:
            columns["messages"] = [{"role": "user", "content": columns.pop("input")}]
        return LayoutRow(columns, {self.target: _output(record.get(self.target))}, self._left_out(record))

    def _left_out(self, row: Fields) -> str | None:
        if self.observations and str(row.get("type")).upper() != "GENERATION":
            return "they are spans or events, and no model's generation."
        if str(row.get("level")).upper() == "ERROR" or str(row.get("status")).upper() == "ARCHIVED":
            return "they failed or are archived."
        return "they have no output." if _decoded(row.get(self.target)) in (None, "") else None


def _is_kept(name: str) -> bool:
    return name in KEPT or bool(GROUP_ID.fullmatch(name))


def _decoded(value: Any) -> Any:
    """An export holds a value as JSON text, sometimes twice over. Other text stays as it is."""
    with suppress(BadRow):
        while isinstance(value, str) and (value.startswith(('"', "[", "{")) or value == "null"):
            value = parse_json(value)
    return value


def _output(cell: Any) -> str:
    """The reply as text. A message stays one, as JSON, if it has more than text."""
    value = _decoded(cell)
    match value:
        case {"choices": [{"message": message}, *_], "model": _} | [{"role": "assistant"} as message]:
            value = message
        case [{"type": "text" | "tool_use" | "thinking"} as block, *_] if block.keys() & BLOCK_KEYS:
            value = {"role": "assistant", "content": value}
    if not is_message(value):
        return as_text(value)
    said = {key: part for key, part in value.items() if key != "role" and not is_blank(part)}
    return as_text({"role": "assistant"} | said)


def _defines_tool(message: Any) -> bool:
    """LangChain's callback adds the tools that were offered to the messages."""
    match message:
        case {"role": "tool", "content": {"type": "function", "function": _}}:
            return True
    return False


def _input(cell: Any) -> dict[str, Any]:
    """The columns that an input stands for."""
    value = _decoded(cell)
    if isinstance(value, dict) and set(value) == {"args", "kwargs"}:  # of a function under @observe
        args = {
            "input" if len(value["args"]) == 1 else f"input_{n}": v for n, v in enumerate(value["args"], 1)
        }
        value = args | value["kwargs"]
    if isinstance(value, dict) and "messages" in value:
        return {key: value[key] for key in ("messages", "tools", "system") if not is_blank(value.get(key))}
    if is_message(value) or (isinstance(value, list) and value and is_message(value[0])):
        messages = value if isinstance(value, list) else [value]
        tools = [each["content"] for each in messages if _defines_tool(each)]
        return {"messages": [m for m in messages if not _defines_tool(m)]} | (
            {"tools": tools} if tools else {}
        )
    return value if isinstance(value, dict) else {"input": value}
