"""API keys, from the environment or a `.env` file. They never enter the settings or the environment."""

import os
from io import StringIO
from pathlib import Path

from dotenv import dotenv_values

from tunewright import InputError, Settings
from tunewright.data.text import read_text


def find_key(variable: str, settings: Settings) -> tuple[str | None, dict[str, str | None]]:
    """The key, and the other variables of the `.env` file that it came from, if it did.

    A file can thus name a server for its own key, and never for a key from somewhere else.
    """
    if key := os.environ.get(variable, "").strip():
        return _checked(key, variable), {}
    for folder in (Path(), settings.folder or Path()):
        if (folder / ".env").is_file():
            values = dotenv_values(stream=StringIO(read_text(folder / ".env")), interpolate=False)
            if key := (values.get(variable) or "").strip():
                return _checked(key, variable), values
    return None, {}


def _checked(key: str, variable: str) -> str:
    # An HTTP library would quote such a key in its error.
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise InputError(f"{variable} holds a space or a character that no key has. Copy the key again.")
    return key
