"""Writing episodes as elizaOS trajectories, in the `steps` layout of its benchmark."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

from tunewright.base.episodes import Episode, Message
from tunewright.base.text import as_text


def to_trajectory(episode: Episode, agent: str, times: Sequence[float] | None) -> dict[str, Any]:
    """A row with one step for each of the model's replies. `times` are when its group started and ended.

    Steps have no place for a system prompt, tools or a target, so `metadata.episode` keeps the whole episode.
    """
    started, ended = times or (None, None)
    messages, example = episode.messages, episode.example
    given = sum(message["role"] == "assistant" for message in example.messages)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"][given:]
    timestamp = None if ended is None else round(ended * 1000)
    steps = [
        _step(number, _since_last_reply(messages[:index]), messages[index], timestamp)
        for number, index in enumerate(replies, 1)
    ]
    if steps:
        steps[-1] |= {"reward": episode.value if episode.score else 0, "done": True}
    opening = messages[: replies[0]] if replies else messages
    task = next((as_text(m.get("content") or "") for m in reversed(opening) if m["role"] == "user"), "")
    row = {
        "id": str(uuid4()),
        "trajectoryId": str(uuid4()),
        "agentId": str(uuid5(NAMESPACE_OID, agent)),
        "scenarioId": f"{example.id}-{example.fingerprint()}",
        "startTime": _iso(started),
        "endTime": _iso(ended),
        "durationMs": None if started is None or ended is None else round((ended - started) * 1000),
        "steps": steps,
        "metadata": {"task": task, "episode": replace(episode, score=None).to_json()},
        "isTrainingData": True,
    }
    if episode.score is None or episode.value is None:
        return row
    return row | {"score": episode.value, "reasoning": episode.score.feedback, "isScored": True}


def _step(number: int, seen: list[Message], reply: Message, timestamp: int | None) -> dict[str, Any]:
    is_one_question = [message["role"] for message in seen] == ["user"]
    calls = {"toolCalls": reply["tool_calls"]} if reply.get("tool_calls") else {}
    return {
        "stepId": str(uuid4()),
        "stepNumber": number,
        "timestamp": timestamp,
        "environmentState": {"timestamp": timestamp},
        "observation": {"userMessage": seen[0]["content"]} if is_one_question else {"messages": seen},
        "providerAccesses": [],
        "llmCalls": [],
        "action": {
            "attemptId": str(uuid4()),
            "timestamp": timestamp,
            "actionType": "tool_call" if calls else "text_response",
            "actionName": "response",
            "parameters": {"text": reply.get("content") or "", **calls},
            "success": True,
        },
        "reward": 0,
        "done": False,
        "metadata": {},
    }


def _since_last_reply(messages: list[Message]) -> list[Message]:
    ends = [index for index, message in enumerate(messages, 1) if message["role"] in ("assistant", "system")]
    return messages[max(ends, default=0) :]


def _iso(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
