"""Reading a judge's reply. An answer that is missing, ambiguous or out of range raises BadReply."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tunewright.base.episodes import Score
from tunewright.judging.client import BadReply

OBJECT_START = re.compile(r'\{\s*"')


def without_thinking(text: str) -> str:
    """The reply after a model's reasoning. Some chat templates write the opening <think> themselves."""
    before, closed, after = text.partition("</think>")
    if text.lstrip().startswith("<think>"):
        return after
    # A judge that grades a reasoning model may mention the tags in its answer.
    mentioned = "<think>" in before or any(len(before) in span for _, span in _objects(text))
    return after if closed and not mentioned else text


def read_object(text: str, key: str) -> dict[str, Any]:
    """The JSON object that has `key`, be it bare, in a code fence or amid prose."""
    found = [value for value, _ in _objects(without_thinking(text)) if key in value]
    if not found:
        raise BadReply(f'held no JSON object with "{key}"')
    # One of the two may be a quotation from the judged text.
    if any(repr(other[key]) != repr(found[0][key]) for other in found):
        raise BadReply(f'held several JSON objects that differ in "{key}"')
    return found[-1]


def _objects(text: str) -> Iterator[tuple[dict[str, Any], range]]:
    """Each JSON object in `text`, and the positions that it covers."""
    decoder, position = json.JSONDecoder(strict=False), 0
    while start := OBJECT_START.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position = start.end()
        else:
            yield value, range(start.start(), position)


def read_score(text: str) -> Score:
    """The score from 0 to 1 that the reply gives, with its reasoning as the feedback."""
    return _score(read_object(text, "score"))


def read_scores(text: str, ids: Collection[str]) -> dict[str, Score]:
    """Exactly one score for each id, matched by id and never by position."""
    entries = read_object(text, "scores")["scores"]
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadReply('did not give "scores" as a list of objects')
    given = [str(entry.get("id")).strip().upper() for entry in entries]
    if sorted(given) != sorted(ids):
        raise BadReply(f"did not score each of the ids {', '.join(ids)} exactly once")
    return {name: _score(entry) for name, entry in zip(given, entries, strict=True)}


def read_option(text: str, key: str, options: Sequence[str]) -> tuple[str, str]:
    """The one of `options` that the reply gives as `key`, and its reasoning."""
    answer = read_object(text, key)
    said = "" if answer[key] is None else str(answer[key]).strip()
    matches = [option for option in options if option.casefold() == said.casefold()]
    if said not in options and len(matches) != 1:
        raise BadReply(f'gave a "{key}" that is not an allowed one')
    return said if said in options else matches[0], _reasoning(answer)


def _score(answer: Mapping[str, Any]) -> Score:
    try:
        value = float(str(answer.get("score")))
    except ValueError:
        raise BadReply("gave a score that is not a number") from None
    if not 0 <= value <= 1:
        raise BadReply("gave a score outside 0 to 1")
    return Score(value, feedback=_reasoning(answer))


def _reasoning(answer: Mapping[str, Any]) -> str:
    return str(answer.get("reasoning") or "")
