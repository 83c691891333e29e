"""Version 1 of the records, as the releases c8bfd70 and bfa7fd9 wrote them, read as version 2 in memory.

This is the only module that knows an old default. Its functions take and return plain JSON values.
"""

from typing import Any


def adapter(values: dict[str, Any]) -> dict[str, Any]:
    """An adapter's record. Version 1 has no system prompt both for rows without one and for varied ones."""
    settings, inputs = values.get("settings", {}), values.get("inputs") or {}
    prompt = settings.get("system_prompt") or values.get("system_prompt")
    plain_columns = bool(inputs) and inputs["format"] not in ("text", "trajectory", "unknown")
    plain_columns = plain_columns and not any(inputs[key] for key in ("conversation", "system", "markup"))
    plain_columns = plain_columns and not any("system" in name for name in inputs["extras"])
    return values | {"system_prompt": prompt, "without_system_prompt": prompt is None and plain_columns}
