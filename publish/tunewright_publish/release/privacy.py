"""Keeping this machine's paths and secrets out of what is published."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import get_token

from tunewright import InputError

SECRET_NAME = re.compile(
    r"(^|[._-])((api|access|secret|private)_?key|token|secret|password|auth|authorization|headers?)$", re.I
)
SECRET_VALUE = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gsk_\w{20,}|ghp_\w{30,}|AKIA[0-9A-Z]{16})")
SHORTEST_SECRET = 12
# An optional PROVIDER: and then an absolute path.
PATH = re.compile(r"(?P<prefix>[\w-]{2,}:)?(?P<path>(~?/|[A-Za-z]:[\\/]|\\\\)[^\n]*)")
URL = re.compile(r"\w+://")
SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)[\\/]snapshots[\\/]\w+$")


def scrub(value: Any) -> Any:
    """JSON values with paths cut to their last part, and without secrets or servers' addresses."""
    if isinstance(value, Mapping):
        return {
            public_name(key): inner if _is_interface(key, inner) else scrub(inner)
            for key, inner in value.items()
            if not _is_private(key, inner)
        }
    if isinstance(value, list):
        return [scrub(inner) for inner in value if not _is_private("", inner)]
    return public_name(value) if isinstance(value, str) else value


def public_name(text: str) -> str:
    """A path's last part, or its Hub id if it lies in the Hub's cache. Other text stays as it is."""
    if not (match := PATH.fullmatch(text)):
        return text
    cached = SNAPSHOT.search(text)
    name = f"{cached[1]}/{cached[2]}" if cached else PureWindowsPath(match["path"]).name
    return (match["prefix"] or "") + name


def _is_interface(key: str, value: Any) -> bool:
    """An adapter needs its prompt and its constraint whole, even where they look like paths."""
    return key in ("system_prompt", "chat_template") or (key == "constraint" and isinstance(value, Mapping))


def _is_private(key: str, value: Any) -> bool:
    if isinstance(value, str) and not _is_interface(key, value) and URL.search(value):
        return True
    return isinstance(value, str | Mapping) and bool(SECRET_NAME.search(key))


def check_clean(bundle: Path, folders: list[Path]) -> None:
    """Refuse files that still hold a secret after scrubbing, such as a key or a private path in a prompt."""
    secrets = {f"the value of {k}": v for k, v in os.environ.items() if SECRET_NAME.search(k)}
    secrets["your Hugging Face token"] = get_token() or ""
    private = {what: value for what, value in secrets.items() if len(value) >= SHORTEST_SECRET}
    private |= {f"the local path {folder}": str(folder) for folder in folders if len(folder.parts) > 2}
    for path in sorted(bundle.rglob("*")):
        if path.suffix in (".md", ".json", ".toml"):
            text = path.read_text(encoding="utf-8")
            found = [what for what, value in private.items() if value in text]
            found += ["what looks like an API key"] if SECRET_VALUE.search(text) else []
            if found:
                raise InputError(
                    f"Nothing was published, because {path.name} would hold {found[0]}. Remove it from the "
                    "system prompt or the options in run.json, eval.json and adapter/tunewright.json."
                )
