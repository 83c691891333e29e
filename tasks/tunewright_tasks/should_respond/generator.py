"""Generated group chats whose label follows from how they were built.

The same sentences turn up under different labels, said to the agent or to someone else, so that the
words alone never give the answer away.
"""

import itertools
import random
import re
import tomllib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from tunewright import Split, derive_seed
from tunewright_tasks.should_respond.conversation import Conversation, Line
from tunewright_tasks.should_respond.prompt import HISTORY_WORDS, with_placeholders
from tunewright_tasks.should_respond.rows import ACTIONS, IGNORE, RESPOND, STOP

# The split of each tenth entry in a list. It ignores the seed, so no seed can leak a sentence.
DEAL = ("train", "train", "train", "test", "train", "train", "validation", "train", "test", "train")

SLOT = re.compile(r"\{(\w+)\}")
# What may be said to anyone by name, each as often as it is listed.
ADDRESSED = ("question", "question", "request", "request", "request", "remark", "remark", "follow_up")


@cache
def _table(name: str) -> dict[str, list[str]]:
    text = Path(__file__).with_name("phrases.toml").read_text(encoding="utf-8")
    return {
        key: [entry.strip() for line in entries.strip().splitlines() for entry in line.split("|")]
        for key, entries in tomllib.loads(text)[name].items()
    }


@cache
def dealt(split: Split) -> dict[str, list[str]]:
    """This split's share of each list of names and sentence patterns."""
    return {
        key: [entry for entry, owner in zip(entries, itertools.cycle(DEAL)) if owner == split]
        for key, entries in _table("dealt").items()
    }


def shared() -> dict[str, list[str]]:
    """What every split uses: the words that fill a pattern's slots, and the ways to address someone."""
    return _table("shared")


def spare_names(seed: int) -> Iterator[str]:
    """Endless distinct names that no generated chat uses."""
    names = random.Random(seed).sample(shared()["spare"], len(shared()["spare"]))
    return (f"{name}{lap or ''}" for lap in itertools.count() for name in names)


class Scene:
    """One chat in the making. `user` has the last word, unless the agent does."""

    def __init__(self, split: Split, rng: random.Random) -> None:
        self.rng = rng
        self.phrases = dealt(split)
        self.agent, self.alias, self.look_alike = rng.choice(self.phrases["agent"]).split("/")
        self.user, self.peer, *self.crowd = map(self._handle, rng.sample(self.phrases["person"], 5))
        self.aliases = [self.alias] if rng.random() < 0.15 else []
        self.history: list[Line] = []

    def direct(self) -> None:
        self._background()
        self._say(self.user, self.rng.choice(ADDRESSED), to=self.agent)

    def mention(self) -> None:
        self._background()
        self._say(self.user, self.rng.choice(ADDRESSED), to=f"@{self.agent}")

    def by_alias(self) -> None:
        self.aliases = [self.alias]
        self._background()
        self._say(self.user, self.rng.choice(ADDRESSED), to=self.alias)

    def cancel(self) -> None:
        self._background()
        self._say(self.user, "cancel", to=self._call(self.agent))

    def thread(self) -> None:
        self._say(self.user, self._thread_with(self.agent))

    def stop(self) -> None:
        if self.rng.random() < 0.3:
            self._exchange(self.rng.choice([self.user, self.peer]), self.agent)
        else:
            self._background()
        self._say(self.user, "quiet", to=self._call(self.rng.choice([self.agent, *self.aliases])))

    def stop_in_thread(self) -> None:
        self._exchange(self.user, self.agent)
        self._say(self.user, "quiet")

    def chatter(self) -> None:
        self._background()
        self._say(self.user, self.rng.choice(("chatter", "chatter", "chatter", "stop_talk")))

    def open_call(self) -> None:
        self._background()
        self._say(self.user, self.rng.choice(("open_call", "open_call", "question")))

    def about(self) -> None:
        self._background()
        self._say(self.user, "about", to=self.peer if self.rng.random() < 0.1 else None, name=self.agent)

    def other_addressee(self) -> None:
        if self.rng.random() < 0.3:
            self._exchange(self.user, self.agent)
        else:
            self._background()
        kind = self.rng.choice((*ADDRESSED, "cancel", "quiet", "quiet", "quiet"))
        self._say(self.user, kind, to=self._call(self.peer))

    def other_thread(self) -> None:
        self._say(self.user, self._thread_with(self.peer) if self.rng.random() < 0.8 else self._hushed_peer())

    def by_look_alike(self) -> None:
        self._background()
        self._say(self.user, self.rng.choice((*ADDRESSED, "quiet")), to=self._call(self.look_alike))

    def own(self) -> None:
        self._background()
        self._say(self.user, "request", to=self._call(self.agent))
        self._say(self.agent, self.rng.choice(("answer", "answer", "ask_back", "own")))

    def _background(self) -> None:
        """Earlier talk, in which the agent has no open thread with the user."""
        rng = self.rng
        if rng.random() < 0.25:
            self._exchange(rng.choice([self.peer, self.crowd[0]]), rng.choice([self.agent, self.crowd[1]]))
        for _ in range(rng.choice((0, 0, 0, 1, 1, 1, 2, 3) if not self.history else (0, 0, 1))):
            kind = rng.choices(("chatter", "about", "stop_talk"), (8, 1, 1))[0]
            self._say(rng.choice([self.user, self.peer, *self.crowd]), kind, name=self.agent)

    def _exchange(self, asker: str, helper: str, reply: str = "answer") -> None:
        self._say(asker, self.rng.choice(("question", "request")), to=self._call(helper))
        self._say(helper, reply, to=asker if self.rng.random() < 0.25 else None)

    def _thread_with(self, helper: str) -> str:
        """Start a thread between the user and `helper`, and return the kind of line that continues it."""
        rng = self.rng
        if rng.random() < 0.2:
            self._say(rng.choice(self.crowd), "chatter")
        asked_back = rng.random() < 0.3
        self._exchange(self.user, helper, "ask_back" if asked_back else "answer")
        if rng.random() < 0.2:
            self._say(rng.choice(self.crowd), "chatter")
        return "detail" if asked_back else rng.choice(("follow_up", "follow_up", "follow_up", "cancel"))

    def _hushed_peer(self) -> str:
        self._exchange(self.user, self.peer)
        return "quiet"

    def _say(self, speaker: str, kind: str, to: str | None = None, name: str = "") -> None:
        rng = self.rng
        text = self._typo(rng.choice(self.phrases[kind]), speaker)
        if to:
            frames = shared()["mention" if to.startswith("@") else "address"]
            asks = text.endswith("?")
            text = rng.choice(frames).replace("{text}", text.removesuffix("?")) + "?" * asks
        values = {"to": to, "name": name}
        text = SLOT.sub(lambda slot: values.get(slot[1]) or rng.choice(shared()[slot[1]]), text)
        self.history.append(Line(speaker, self._style(text, speaker)))

    def _call(self, name: str) -> str:
        return f"@{name}" if self.rng.random() < 0.25 else name

    def _handle(self, name: str) -> str:
        return self.rng.choice([name] * 5 + [name.lower(), f"{name.lower()}{self.rng.randrange(100)}"])

    def _typo(self, pattern: str, speaker: str) -> str:
        """Now and then a person swaps, drops or doubles a letter, though never in a name."""
        words = list(re.finditer(r"(?<![{\w])[a-z]{5,}", pattern))
        if speaker == self.agent or not words or self.rng.random() > 0.1:
            return pattern
        word = self.rng.choice(words)
        at = self.rng.randrange(word.start() + 1, word.end() - 1)
        first, second = pattern[at], pattern[at + 1]
        return (
            pattern[:at] + self.rng.choice([second + first, second, first * 2 + second]) + pattern[at + 2 :]
        )

    def _style(self, text: str, speaker: str) -> str:
        style = self.rng.choices(("tidy", "plain", "lower", "bare", "loud"), (40, 20, 20, 18, 2))[0]
        if style == "tidy" or (speaker == self.agent and style != "plain"):
            ending = "" if text.endswith("?") else self.rng.choice((".", ".", "!", ""))
            return text[0].upper() + text[1:] + ending
        if style == "bare":
            return re.sub(r"[,?!.:']", "", text).lower()
        return {"plain": text, "lower": text.lower(), "loud": text.upper()}[style]


# Each slice, with its label, its weight among that label's rows, and its scene.
SLICES: dict[str, tuple[str, int, Callable[[Scene], None]]] = {
    "direct address": (RESPOND, 8, Scene.direct),
    "@mention": (RESPOND, 2, Scene.mention),
    "alias": (RESPOND, 1, Scene.by_alias),
    "cancel a job": (RESPOND, 4, Scene.cancel),
    "own thread": (RESPOND, 5, Scene.thread),
    "stop": (STOP, 4, Scene.stop),
    "stop in thread": (STOP, 1, Scene.stop_in_thread),
    "chatter": (IGNORE, 3, Scene.chatter),
    "open call": (IGNORE, 2, Scene.open_call),
    "third-person mention": (IGNORE, 7, Scene.about),
    "other addressee": (IGNORE, 5, Scene.other_addressee),
    "other thread": (IGNORE, 3, Scene.other_thread),
    "look-alike name": (IGNORE, 1, Scene.by_look_alike),
    "own message": (IGNORE, 2, Scene.own),
}
# STOP has the least to teach. One round fills a batch of the default size. Held-out rows are balanced.
TRAINING_MIX = (RESPOND, IGNORE, STOP, IGNORE, RESPOND, IGNORE, STOP, RESPOND)


def generate_rows(
    split: Split, count: int, seed: int = 0, open_calls: bool = False, aliases: bool = True
) -> list[dict[str, Any]]:
    """Native rows that differ in more than their names. The first rows are the same whatever the count."""
    labels = {name: action for name, (action, _, _) in SLICES.items() if aliases or name != "alias"}
    labels["open call"] = RESPOND if open_calls else IGNORE
    mix = TRAINING_MIX if split == "train" else ACTIONS
    rng = random.Random(derive_seed("should-respond", split, seed))
    rows: dict[tuple[Line, ...], dict[str, Any]] = {}
    while len(rows) < count:
        action = mix[len(rows) % len(mix)]
        names = [name for name, label in labels.items() if label == action]
        [name] = rng.choices(names, [SLICES[name][1] for name in names])
        scene = Scene(split, rng)
        scene.aliases = scene.aliases if aliases else []
        SLICES[name][2](scene)
        chat = Conversation(scene.agent, scene.history, scene.aliases)
        rows.setdefault(
            tuple(with_placeholders(chat.shortened(HISTORY_WORDS))),
            chat.to_row() | {"action": action, "slice": name},
        )
    return list(rows.values())
