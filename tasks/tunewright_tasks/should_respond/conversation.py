"""A group chat as an agent sees it, and the names that its messages mention."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

# In scripts without spaces, a name has no word boundary to stand on.
LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"
# Apart from the names' own patterns, because that class takes milliseconds to compile.
NAME_START = re.compile(rf"(?<!{LETTER})(?<![@/])(?=\S)")
NAME_END = re.compile(rf"(?!{LETTER}|@\w)")
HANDLE = re.compile(r"(?<!\w)@\w+")
# Shorter names, such as "A" or "Al", match only in their own case.
SHORTEST_CASELESS_NAME = 3


class Line(NamedTuple):
    speaker: str
    text: str


@dataclass(frozen=True)
class Conversation:
    agent: str
    history: Sequence[Line]
    aliases: Sequence[str] = ()

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Conversation":
        history = [Line(line["speaker"], line["text"]) for line in row["history"]]
        return cls(row["agent"], history, row.get("aliases") or ())

    @classmethod
    def from_transcript(cls, agent: str, text: str) -> "Conversation":
        """One message a line, as `Name: text`. A line without a name is the user's."""
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        spoken = [re.fullmatch(r"([\w.@-]+): (.*)", line) for line in lines]
        history = [
            Line(*s.groups()) if s else Line("User", line) for s, line in zip(spoken, lines, strict=True)
        ]
        return cls(agent, history)

    def to_row(self) -> dict[str, Any]:
        aliases = {"aliases": list(self.aliases)} if self.aliases else {}
        return {"agent": self.agent, **aliases, "history": [line._asdict() for line in self.history]}

    @property
    def agent_names(self) -> list[str]:
        return [self.agent, *self.aliases]

    def names_agent(self) -> bool:
        """Whether the last message holds the agent's name or an alias, for whatever reason."""
        return any(find_names(self.history[-1].text, self.agent_names))

    @property
    def agent_key(self) -> str:
        return name_key(self.agent)

    def exchanges(self) -> list[tuple[str, set[str]]]:
        """For each message, the key of its speaker and those of the others whom it names."""
        own = dict.fromkeys(map(name_key, self.agent_names), self.agent_key)

        def key(name: str) -> str:
            return own.get(name_key(name), name_key(name))

        return [
            (key(speaker), {key(found[0]) for found in self._mentions(text)} - {key(speaker)})
            for speaker, text in self.history
        ]

    def others(self) -> list[str]:
        """The key of everyone else who speaks or is @mentioned, the latest speaker first."""
        lines = self.history[::-1]
        names = [line.speaker for line in lines] + [m[0] for line in lines for m in self._mentions(line.text)]
        own = set(map(name_key, self.agent_names))
        return [key for key in dict.fromkeys(map(name_key, names)) if key not in own]

    def rewrite(self, speaker: Callable[[str], str], mention: Callable[[str], str]) -> list[Line]:
        """The history with each participant's name replaced, where they speak and where they are named."""
        lines = []
        for name, text in self.history:
            for found in reversed(list(self._mentions(text))):
                text = text[: found.start()] + mention(found[0]) + text[found.end() :]
            lines.append(Line(speaker(name), text))
        return lines

    def shortened(self, words: int) -> "Conversation":
        """Each message but the last, cut to its first words, the names after them and any question mark."""

        def cut(text: str) -> str:
            text = " ".join(text.split())
            mentions = list(self._mentions(text))
            # A name counts as one word, so that renaming people never moves the cut.
            gaps = [
                at
                for at, c in enumerate(text)
                if c == " " and not any(m.start() < at < m.end() for m in mentions)
            ]
            if len(gaps) < words:
                return text
            end = gaps[words - 1]
            return " ".join([text[:end], *(m[0] for m in mentions if m.start() > end)]) + "?" * text.endswith(
                "?"
            )

        *earlier, last = self.history
        return replace(self, history=[*(Line(speaker, cut(text)) for speaker, text in earlier), last])

    def renamed(self, names: Iterable[str]) -> "Conversation":
        """The same chat among people called `names`, of which there must be enough."""
        keys = dict.fromkeys([*map(name_key, self.agent_names), *self.others()])
        new = dict(zip(keys, names, strict=False))

        def rename(name: str) -> str:
            return new.get(name_key(name), name)

        history = self.rewrite(rename, lambda name: "@" * name.startswith("@") + rename(name))
        return Conversation(rename(self.agent), history, [rename(alias) for alias in self.aliases])

    def _mentions(self, text: str) -> Iterator[re.Match[str]]:
        return find_names(
            text, [*self.agent_names, *(line.speaker for line in self.history)], any_handle=True
        )


def name_key(name: str) -> str:
    return _bare(name).casefold()


def find_names(text: str, names: Iterable[str], any_handle: bool = False) -> Iterator[re.Match[str]]:
    """Each mention, from the left. Where two names fit, the longer one counts."""
    patterns = [_pattern(name) for name in sorted(set(map(_bare, names)) - {""}, key=len, reverse=True)]
    patterns = [pattern for pattern in [*patterns, *[HANDLE] * any_handle] if pattern.search(text)]
    end = 0
    for start in NAME_START.finditer(text) if patterns else ():
        for pattern in patterns if start.start() >= end else ():
            if (found := pattern.match(text, start.start())) and NAME_END.match(text, found.end()):
                end = found.end()
                yield found
                break


def _bare(name: str) -> str:
    return " ".join(name.split()).removeprefix("@")


@lru_cache(maxsize=4096)
def _pattern(name: str) -> re.Pattern[str]:
    written = re.escape(name).replace(r"\ ", r"\s+")
    caseless = len(name) >= SHORTEST_CASELESS_NAME
    return re.compile(f"@?(?i:{written})" if caseless else f"{written}|@(?i:{written})")
