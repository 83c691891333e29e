"""Whether a fallback's answer is what the request asked for."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tunewright import Choices, JsonSchema, Regex, Reply
from tunewright.base.text import fold_answer, fold_label
from tunewright.chat.constraints import Constraint, ToolCalls
from tunewright.chat.validation import is_valid, matches
from tunewright.dataset import Shape
from tunewright.play.json_values import read_json
from tunewright_publish.serve.structure import Structure


def fitted(reply: Reply, structure: Structure, stops: Sequence[str]) -> Reply | None:
    """The reply as the adapter would have written it, or None if it is not an answer to the request."""
    if reply.finish != "stop":
        return None
    text, calls = reply.text, reply.tool_calls
    if (
        structure.forced or structure.must_call
    ) and not calls:  # a model without tools writes the call as the adapter does
        with suppress(ValueError):
            if call := structure.read_call(json.dumps(read_json(text))):
                text, calls = "", [(call[0], json.dumps(call[1], ensure_ascii=False))]
    if calls:
        schemas = structure.functions
        fit = all(name in schemas and _fitted_text(given, JsonSchema(schemas[name])) for name, given in calls)
        return replace(reply, text=text, tool_calls=calls) if fit else None
    constraint = structure.text
    if isinstance(constraint, Choices):  # a stop text may cut a label short
        cut = [label.partition(stop)[0].strip() for label in constraint.labels for stop in stops]
        constraint = Choices([*constraint.labels, *cut])
    if not text or structure.must_call:
        return None
    answer = _fitted_text(text, constraint)
    return replace(reply, text=answer) if answer else None


def respelled(reply: Reply, shape: Shape) -> Reply:
    """The reply as the shape writes it, if that is the same answer: `4.0` as `4`, or labels in order."""
    if not shape.fits(reply.text):
        return reply
    written = shape.write(shape.value(reply.text))
    # A score is written within its scale, and would agree with one that is merely near.
    same = shape.value(written) == shape.value(reply.text) if shape.predicts == "score" else True
    return replace(reply, text=written) if same and shape.agree(written, reply.text) else reply


def _fitted_text(text: str, constraint: Constraint | None) -> str | None:
    if constraint is None or isinstance(constraint, ToolCalls):
        return text
    if isinstance(constraint, Choices):
        if text in constraint.labels:
            return text
        labels = {fold_label(label): label for label in constraint.labels}
        return labels.get(fold_answer(text, labels))
    if isinstance(constraint, Regex):
        return text if matches(constraint, text) else None
    with suppress(ValueError, RecursionError):
        if is_valid(value := read_json(text), constraint.schema):
            return json.dumps(value, ensure_ascii=False)
    return None
