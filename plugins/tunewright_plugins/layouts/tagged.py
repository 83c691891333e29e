"""Sentences with a tag for each word, in the schemes IO, IOB1, BIO, BIOES and BILOU."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import regex

from tunewright.base.text import UNSPACED
from tunewright.data.cells import nested
from tunewright.data.rows import Fields
from tunewright.dataset import Layout, LayoutRow, Source
from tunewright_plugins.layouts.annotations import Entities, marked_words, other_targets

SUFFIXES = (".conll", ".conllu", ".conll2003", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
TAG = re.compile(r"([BIESLUM])[-_](\S.*)")
BARE_TAG = re.compile(r"[A-Z][A-Z$_-]*|[^\w\s]+")
NAMED_ENTITY = re.compile(r"(?:^|[|\t])(?:NE|NER|name)=([^|]+)", re.IGNORECASE)
NO_SPACES = regex.compile(f"[{UNSPACED}\u3000-\u303f\uff00-\uffef]")
TAG_COLUMNS = ("ner_tags", "tags", "labels", "ner", "bio_tags", "slots", "slot_labels")
CONLLU_COLUMNS, FORM, UPOS, MISC = 10, 1, 3, 9
Lines = list[list[str]]


class Conll(Layout):
    def __init__(self, source: Source) -> None:
        lines = [line for sentence in _sentences(source.first_lines) for line in sentence]
        self.width = max(map(len, lines), key=[len(line) for line in lines].count)
        columns = list(zip(*(line for line in lines if len(line) == self.width), strict=True))
        self.universal = _is_universal(lines)
        if self.universal:
            self.word, self.tag = FORM, MISC if any(map(NAMED_ENTITY.search, source.lines())) else UPOS
        else:
            # CoNLL-2003 has phrases in the same scheme, and GermEval has a sparse column of nested entities.
            tagged = [at for at, cells in enumerate(columns) if _are_tags(cells)]
            named = [at for at in tagged if not {"B-NP", "I-NP"} & set(columns[at])] or tagged
            self.tag = min(named, key=lambda at: columns[at].count("O"), default=self.width - 1)
            words = (at for at, cells in enumerate(columns) if not all(map(str.isdecimal, cells)))
            self.word = next((at for at in words if at != self.tag), 0)
        self.each_word = self.tag != MISC and not ("O" in columns[self.tag] or _are_tags(columns[self.tag]))
        if self.each_word:
            self.notes = ["It marks no entities, so the model learns to list the words under their tags."]

    @staticmethod
    def recognises(source: Source) -> bool:
        if source.path.name.lower().removesuffix(".gz").endswith(SUFFIXES):
            return True
        sentences = list(_sentences(source.first_lines))
        lines = [line for sentence in sentences for line in sentence]
        width = len(lines[0])
        columns = list(zip(*(line for line in lines if len(line) == width), strict=True))
        if width < 2 or len(columns[0]) < 0.9 * len(lines) or len(lines) < 2 * len(sentences):
            return False
        if sum(" " in "".join(line) for line in lines) > len(lines) / 10:
            return False
        bare = all(map(BARE_TAG.fullmatch, columns[-1])) and len(sentences) > 1
        return _is_universal(lines) or bare or any(map(_are_tags, columns))

    def records(self, source: Source) -> Iterator[Lines]:
        return _sentences(source.lines())

    def read(self, record: Lines) -> LayoutRow:
        for line in (line for line in record if len(line) != self.width):
            raise ValueError(f"{' '.join(line)[:60]!r} does not have the {self.width} columns of other lines")
        # CoNLL-U also has lines for a contraction as a whole, and for words that were never said.
        lines = [line for line in record if not self.universal or line[0].isdecimal()]
        tags = [line[self.tag] for line in lines]
        if self.universal and self.tag == MISC:
            tags = [found[1] if (found := NAMED_ENTITY.search(tag)) else "O" for tag in tags]
        joined = [self.universal and "SpaceAfter=No" in line[MISC] for line in lines]
        tags = [f"S-{tag}" for tag in tags] if self.each_word else tags
        text, entities = tagged_text([line[self.word] for line in lines], tags, joined)
        return LayoutRow({"text": text}, {"entities": entities})


class TaggedTokens(Layout):
    def __init__(self, source: Source) -> None:
        self.column = next(name for name in TAG_COLUMNS if name in source.fields)
        self.inputs = ["text"]

    @staticmethod
    def recognises(source: Source) -> bool:
        names = [name for name in TAG_COLUMNS if name in source.fields and "tokens" in source.fields]
        return _are_tags([tag for row in source.first_rows for tag in nested(row[names[0]], names[0])])

    def read(self, record: Fields) -> LayoutRow:
        words, tags = (nested(record[name], name) for name in ("tokens", self.column))
        if len(words) != len(tags):
            raise ValueError(f"it has {len(words)} tokens and {len(tags)} tags")
        text, entities = tagged_text(words, tags, [False] * len(words))
        answers = other_targets(record) | {self.column: entities}
        others = {
            k: v for k, v in record.items() if not isinstance(v, list) and k not in ("tokens", *answers)
        }
        return LayoutRow(others | {"text": text}, answers)


def tagged_text(words: Sequence[str], tags: Sequence[str], joined: Sequence[bool]) -> tuple[str, Entities]:
    """The sentence and its entities. `joined` says of each word whether no space follows it."""
    text, inside = "", None
    spans: list[list[Any]] = []
    for word, tag, glued in zip(words, tags, [True, *joined], strict=False):
        text += "" if glued or NO_SPACES.search(text[-1:] + word[:1]) else " "
        start, text = len(text), text + word
        place, kind = found.groups() if (found := TAG.fullmatch(tag)) else ("I", None if tag == "O" else tag)
        if kind and kind == inside and place in "IMEL":
            spans[-1][1] = len(text)
        elif kind:
            spans.append([start, len(text), kind])
        inside = None if place in "ELSU" else kind
    return text, marked_words(text, spans)


def _is_universal(lines: Lines) -> bool:
    return len(lines[0]) == CONLLU_COLUMNS and lines[0][0] in ("1", "1-2", "1-3") and "_" in lines[0]


def _are_tags(cells: Sequence[Any]) -> bool:
    tags = sum(bool(TAG.fullmatch(cell)) for cell in cells)
    outside = cells.count("O")
    return bool(tags) and tags + outside >= 0.95 * len(cells) and (outside > 0 or len(set(cells)) < tags / 2)


def _sentences(lines: Iterable[str]) -> Iterator[Lines]:
    sentence: Lines = []
    for line in lines:
        cells = [cell.strip() for cell in line.strip().split("\t" if "\t" in line.strip() else None)]
        if not cells and sentence:
            yield sentence
            sentence = []
        elif cells and not line.startswith("-DOCSTART-") and (sentence or not _is_comment(cells)):
            sentence.append(cells)
    if sentence:
        yield sentence


def _is_comment(cells: Sequence[str]) -> bool:
    """A sentence may also begin with a hashtag."""
    return cells[0].startswith("#") and not (cells[-1] == "O" or TAG.fullmatch(cells[-1]))
