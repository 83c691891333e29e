"""Texts that are filed under their classes: by a prefix, a folder or a list."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunewright.data.columns import TARGETS
from tunewright.data.rows import Fields
from tunewright.data.sources import DATA_FILE, is_split_file, split_named
from tunewright.dataset import Layout, LayoutRow, Source

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+?),?(?:\s+,)?(?!\S)\s*")
UNLABELLED = ("unsup", "unlabeled", "unlabelled")
INTENT_NAMES, PATTERNS = ("tag", "intent", "name"), ("patterns", "examples", "utterances", "text")


class FastText(Layout):
    @staticmethod
    def recognises(source: Source) -> bool:
        lines = [line for line in source.first_lines if line.strip()]
        labelled = [line for line in lines if FASTTEXT_LABEL.search(line) and not line.startswith('{"')]
        return 2 * len(labelled) > len(lines) and source.fields.isdisjoint(TARGETS)

    def records(self, source: Source) -> Iterator[str]:
        return filter(str.strip, source.lines())

    def read(self, record: str) -> LayoutRow:
        labels = list(dict.fromkeys(FASTTEXT_LABEL.findall(record)))
        left_out = None if labels else "they have no label."
        return LayoutRow({"text": FASTTEXT_LABEL.sub("", record).strip()}, {"label": labels}, left_out)


class ClassFolders(Layout):
    notes = ("Each file is one row, labelled by its folder. For plain text, add -o layout=none.",)

    def __init__(self, source: Source) -> None:
        self.depth = _class_depth(source)

    @staticmethod
    def recognises(source: Source) -> bool:
        if any(DATA_FILE.search(p.name) and p.suffix.lower() != ".txt" for p in source.paths):
            return False
        if all(is_split_file(path) for path in source.paths):
            return False
        depth = _class_depth(source)
        classes = {path.parts[depth] for path in source.paths if path.parts[depth + 1 :]}
        return len(source.paths) > len(classes) > 1 or bool(classes and depth > _root_depth(source))

    def records(self, source: Source) -> Iterator[tuple[Path, str]]:
        return ((path, source.text()) for path in source.files())

    def read(self, record: tuple[Path, str]) -> LayoutRow:
        path, text = record
        label, *rest = path.parts[self.depth :]
        left_out = None if rest and label.lower() not in UNLABELLED else "they are in no class's folder."
        return LayoutRow({"id": "/".join([label, *rest]), "text": text.strip()}, {"label": label}, left_out)


def _root_depth(source: Source) -> int:
    name = source.name if Path(source.name).expanduser().exists() else source.name.rpartition(":")[0]
    root = Path(name).expanduser().resolve()
    if not source.paths[0].is_relative_to(root):
        raise ValueError("it is no folder")
    return len(root.parts)


def _class_depth(source: Source) -> int:
    """Which part of a file's path is its class. The folder of a split may stand above it."""
    depth = _root_depth(source)
    return depth + all(split_named(path.parts[depth]) for path in source.paths)


class Intents(Layout):
    @staticmethod
    def recognises(source: Source) -> bool:
        first = source.first_rows[0]
        intent = Fields(first["intents"][0]) if "intents" in first else first
        listed = "intents" in first or "patterns" in first
        return (
            listed and _first(intent, INTENT_NAMES, str) is not None and bool(_first(intent, PATTERNS, list))
        )

    def records(self, source: Source) -> Iterator[tuple[Any, Any]]:
        for row in source.rows():
            for intent in row["intents"] if isinstance(row.get("intents"), list) else [row]:
                patterns = _first(Fields(intent), PATTERNS, list) if isinstance(intent, dict) else None
                yield from ((intent, pattern) for pattern in patterns or [""])

    def read(self, record: tuple[Any, Any]) -> LayoutRow:
        intent, pattern = record
        text = pattern["text"] if isinstance(pattern, dict) else pattern
        left_out = None if text.strip() else "they are intents without a pattern."
        return LayoutRow({"text": text}, {"tag": _first(Fields(intent), INTENT_NAMES, str)}, left_out)


def _first(intent: Fields, names: tuple[str, ...], kind: type) -> Any:
    return next((value for value in map(intent.get, names) if isinstance(value, kind)), None)
