"""Reading a reply as JSON, and comparing JSON by value."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from tunewright.base.text import split_thought

FENCED = re.compile(r"```\w*\s*\n(.*)\n\s*```", re.DOTALL)


def unfenced(text: str) -> str:
    """The text inside a code fence, if one is around it."""
    fenced = FENCED.fullmatch(text.strip())
    return fenced[1] if fenced else text


def read_json(text: str) -> Any:
    """The JSON value in a text, which may stand in a code fence. Raises ValueError."""
    try:
        return json.loads(unfenced(text), parse_constant=_refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def json_fields(text: str) -> dict[str, str] | None:
    """The fields of a JSON text by their dotted paths, or None if it is not JSON.

    Each value is written in one way, so that 1 equals 1.0 but not "1" or true, whatever the keys' order.
    """
    try:
        value = read_json(split_thought(text)[1])
        return {} if value == {} else dict(_flatten(value, ()))
    except (ValueError, RecursionError):
        return None


def filled(fields: dict[str, str]) -> dict[str, str]:
    """Those of `json_fields` that are not empty. Leaving a field empty finds nothing, and earns nothing."""
    return {name: value for name, value in fields.items() if value not in ("null", '""', "[]", "{}")}


def _flatten(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _flatten(inner, (*path, key.replace(".", r"\.")))
    else:
        whole = json.loads(
            json.dumps(value), parse_float=lambda s: int(n) if (n := float(s)).is_integer() else n
        )
        yield (
            ".".join(path) or "(value)",
            unicodedata.normalize("NFC", json.dumps(whole, sort_keys=True, ensure_ascii=False)),
        )
