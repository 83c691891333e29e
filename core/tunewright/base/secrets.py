"""Keeping the keys and passwords that an address can hold out of what is stored or shown."""

import re
from collections.abc import Mapping
from typing import Any

from tunewright.base.errors import InputError

HIDDEN = "***"
URL = re.compile(r"\w+://\S+")
API_KEY = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gsk_\w{20,}|ghp_\w{30,}|AKIA[0-9A-Z]{16})")
# A user and password, any value in the query but an API's version, and a long random part of the path.
SECRET_PARTS = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<==)(?<!version=)[^&\s]+|(?<=/)(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{32,}(?![^/?])"
)
# A model needs these word for word.
PROMPTS = ("system_prompt", "constraint", "chat_template", "inputs", "replaces", "head", "shape", "tools")


def without_secrets(value: Any, key: str = "") -> Any:
    """JSON values in which each address, alone or in an `error`, has its secret parts hidden."""
    if key in PROMPTS:
        return value
    if isinstance(value, Mapping):
        return {name: without_secrets(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_secrets(inner, key) for inner in value]
    if isinstance(value, str) and (key == "error" or URL.fullmatch(value.strip())):
        return URL.sub(lambda url: SECRET_PARTS.sub(HIDDEN, API_KEY.sub(HIDDEN, url[0])), value)
    return value


def secret_parts(url: str) -> list[str]:
    """What `without_secrets` hides of an address."""
    return [*API_KEY.findall(url), *SECRET_PARTS.findall(url)]


def check_not_hidden(addresses: Mapping[str, Any]) -> None:
    """Refuse an address, given by its flag or option, that comes from a record and so lacks its secret."""
    for name, value in addresses.items():
        if isinstance(value, str) and HIDDEN in value and URL.fullmatch(value):
            raise InputError(f"The key or password in {value} was not stored. Give {name} again.")
