"""OpenAI's Decisions API. An adapter answers the choice questions whose choices are its labels."""

import json
from contextlib import suppress
from typing import Any

from pydantic import Field, StrictBool, StrictStr

from tunewright import Choices, Reply
from tunewright.chat.encoder import prompt_text
from tunewright.data.rows import BadRow, fold_name
from tunewright.tuned.model import TunedModel
from tunewright_publish.serve.body import Open
from tunewright_publish.serve.cascade import Cascade
from tunewright_publish.serve.checks import fitted
from tunewright_publish.serve.choice import WholeChoice
from tunewright_publish.serve.completion import Json, verdict_of
from tunewright_publish.serve.responses import RecentItems, chat_request, response_usage
from tunewright_publish.serve.structure import Structure

NOT_OWN = "An adapter answers only a choice question whose choices are its labels."


class Choice(Open):
    value: StrictStr | StrictBool


class Question(Open):
    type: str
    name: str | None = None
    choices: list[Choice] = []


class DecisionBody(Open):
    model: str
    input: str | list[dict[str, Any]]
    questions: list[Question] = Field(min_length=1, max_length=400)


async def decide(body: DecisionBody, cascade: Cascade) -> Json:
    """Each adapter reads the input once, however many of the questions are its own."""
    models = cascade.models
    names = models.distilled if body.model not in models.names and models.distilled else [body.model]
    served = {name: models.get(name) for name in names}
    replies: dict[str, tuple[Json, dict[str, float]]] = {}
    answers = []
    for question in body.questions:
        own = {name: values for name in names if (values := _values_by_label(question, served[name]))}
        if len(own) != 1:
            reason = f"{' and '.join(own)} have these labels. Name one as the model." if own else NOT_OWN
            answers.append({"type": "refusal", "name": question.name, "reason": reason})
            continue
        [(name, values)] = own.items()
        if name not in replies:
            replies[name] = await _ask(body, name, cascade)
        answers.append({"name": question.name} | _answer(*replies[name], values))
    counts = [reply.get("usage") or {} for reply, _ in replies.values()]
    read, written = (sum(c.get(key, 0) for c in counts) for key in ("prompt_tokens", "completion_tokens"))
    return {"model": body.model, "answers": answers, "usage": response_usage(read, written)}


def _values_by_label(question: Question, tuned: TunedModel) -> dict[str, str | bool] | None:
    """In the question's order, the choice that each label stands for. None if they are not the same."""
    if question.type != "choice" or not isinstance(own := tuned.reply_constraint, Choices):
        return None
    truths = {label.lower() == "true": label for label in own.labels if label.lower() in ("true", "false")}
    values = [choice.value for choice in question.choices]
    labels = [truths.get(value, "") if isinstance(value, bool) else value for value in values]
    return dict(zip(labels, values, strict=True)) if sorted(labels) == sorted(own.labels) else None


async def _ask(body: DecisionBody, name: str, cascade: Cascade) -> tuple[Json, dict[str, float]]:
    """The cascade's reply, and the adapter's probabilities if that is its own."""
    tuned = cascade.models.get(name)
    items = body.input if isinstance(body.input, str) else [_with_text(item, tuned) for item in body.input]
    sent = chat_request({"model": name, "input": items}, RecentItems())
    completion = await cascade.begin(sent, probabilities=True)
    reply, choice = await cascade.whole(sent, completion), completion and completion.choices[0]
    found = choice.prediction if isinstance(choice, WholeChoice) and reply["answered_by"] == name else None
    return reply, (found and found.probabilities) or {}


def _answer(reply: Json, shares: dict[str, float], values: dict[str, str | bool]) -> Json:
    text = reply["choices"][0]["message"].get("content") or ""
    if not (label := fitted(Reply(text.strip()), Structure(Choices(list(values))), ())):
        return {"type": "refusal", "reason": f"{reply['answered_by']} gave none of the choices."}
    # A fallback tells no probabilities. Its choice is the one that stands, so that gets them all.
    if not shares:
        shares, reply = {label.text: 1.0}, reply | {"confidence": 1.0}
    return verdict_of(reply) | {
        "type": "choice",
        "choice": values[label.text],
        "probabilities": [
            {"value": value, "probability": shares.get(each, 0.0)} for each, value in values.items()
        ],
        "answered_by": reply["answered_by"],
    }


def _with_text(item: Json, tuned: TunedModel) -> Json:
    """An item whose JSON parts have become text."""
    if not isinstance(parts := item.get("content"), list):
        return item
    return item | {
        "content": [
            {"type": "input_text", "text": _as_text(part.get("data"), tuned)}
            if isinstance(part, dict) and part.get("type") == "input_json"
            else part
            for part in parts
        ]
    }


def _as_text(data: Any, tuned: TunedModel) -> str:
    """An object with the adapter's input columns is read as a row of its training file."""
    columns = set(map(fold_name, (tuned.record.inputs or {}).get("inputs", ())))
    if columns and isinstance(data, dict) and columns <= set(map(fold_name, data)):
        with suppress(BadRow):
            return prompt_text(tuned.pose(data).messages)
    return json.dumps(data, ensure_ascii=False)
