"""The shape `calls`: tool calls, among which some replies may be text."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tunewright import Episode, Example, Options, Score
from tunewright.base.text import fold_text, split_thought
from tunewright.chat.calls import HERMES, Call, Tools, read_calls
from tunewright.chat.constraints import Constraint, ToolCalls
from tunewright.dataset import Match, Shape, Tally, Targets
from tunewright.play.json_values import json_fields, read_json
from tunewright.play.replies import said
from tunewright.play.shape import Item, Totals, count_items, f1
from tunewright_tasks.dataset.schemas import Inference, target_schema

TEXT = "(text)"  # in the table, for a reply that calls nothing
FEWEST_CALLS = 0.25  # of the rows. Any words are right for the others, so with fewer the user is asked.


def _written_calls(text: str) -> list[Call]:
    """The calls in a text: between `<tool_call>` tags, or as JSON that holds nothing else."""
    with suppress(ValueError):
        entries = value if isinstance(value := read_json(text), list) else [value]
        if all(isinstance(each, dict) and each.keys() == {"name", "arguments"} for each in entries):
            return read_calls(json.dumps(entries))
    return HERMES.read(text, ())[1]


def _arguments(calls: Sequence[Call]) -> Counter[Any]:
    fields = ((name, json_fields(json.dumps(arguments)) or {}) for name, arguments in calls)
    return Counter((name, *field) for name, each in fields for field in each.items())


def _count_arguments(reply: str, target: str) -> Totals:
    return count_items(_arguments(read_calls(reply)), _arguments(read_calls(target)))


def _in_order(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """A value whose keys come in the order of its schema, as the constraint has them."""
    if not isinstance(schema, Mapping):
        return value
    if (name := str(schema.get("$ref", "")).rpartition("/")[2]) and isinstance(value, dict | list):
        schema = {**root.get("definitions", {}), **root.get("$defs", {})}.get(name, {})
    for option in [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]:
        value = _in_order(value, option, root)
    if isinstance(value, list):
        return [_in_order(item, schema.get("items"), root) for item in value]
    if not isinstance(value, dict):
        return value
    known = schema.get("properties") or {}
    return {key: _in_order(value[key], known[key], root) for key in known if key in value} | {
        key: inner for key, inner in value.items() if key not in known
    }


def _fault(calls: Sequence[Call], tools: Tools) -> str | None:
    """Why some call does not fit its tool. A schema that is itself faulty bars nothing."""
    from jsonschema import Draft202012Validator, exceptions
    from referencing import Registry

    schemas = ToolCalls().of(tools).functions
    for name, arguments in calls if schemas else ():
        if name not in schemas:
            return f"it calls '{name}', which is not among its tools"
        try:
            # With an empty registry, no `$ref` is downloaded.
            errors = Draft202012Validator(schemas[name], registry=Registry()).iter_errors(arguments)
            error = exceptions.best_match(errors)
        except Exception:  # jsonschema raises all kinds of errors for a malformed schema
            continue
        if error:
            return f"its call does not fit the schema of '{name}': {error.message[:200]}"
    return None


class CallsOptions(Options):
    same_text: bool = False
    """Where the target is text, only that text is right. Otherwise any words without a call are."""


class Calls(Shape):
    """The wrong function earns nothing. The right one earns a half, and its arguments the other half."""

    name, precedence = "calls", 80
    item_name = "function"

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        calls = sum(isinstance(target, list) for target in targets.values)
        if not (calls := calls or sum(bool(_written_calls(str(target))) for target in targets.values)):
            return None
        if (share := calls / len(targets.values)) >= FEWEST_CALLS:
            return Match(f"{share:.0%} of them call a tool")
        few = f"{calls:,} in {len(targets.values):,} call a tool (any words are then right for the others)"
        return Match(few, False)

    def fit(self, targets: Targets) -> None:
        """Rows that give no tools write their calls as text, and so does the model."""
        native = any(isinstance(target, list) for target in targets.values)
        self.learned["as_text"] = not native and any(_written_calls(str(t)) for t in targets.values)

    def target_text(self, target: Any) -> str:
        calls = _written_calls(target) if self.learned.get("as_text") and isinstance(target, str) else []
        return super().target_text([{"name": name, "arguments": given} for name, given in calls] or target)

    def respell(self, target: Any, tools: Tools = ()) -> Any:
        if not isinstance(target, list):
            return target
        schemas = ToolCalls().of(tools).functions
        return [
            call
            | {"arguments": _in_order(call["arguments"], schema := schemas.get(call["name"], {}), schema)}
            for call in target
        ]

    def constraint(self, training: Targets) -> Constraint | None:
        if not self.learned.get("as_text"):
            return ToolCalls()
        return target_schema(training.values, training.inputs, Inference(training.tidy))

    def fault(self, example: Example) -> str | None:
        return _fault(read_calls(self.target_text(example.target)), example.tools)

    def reply_text(self, episode: Episode) -> str:
        """Text that only spells a call has called nothing, so it is quoted."""
        called = episode.messages and episode.messages[-1].get("tool_calls")
        text = said(episode)
        if self.learned.get("as_text"):
            return self.target_text(text)
        return json.dumps(text) if not called and read_calls(text) else text

    async def _grade(self, episode: Episode) -> Score:
        score = await super()._grade(episode)
        if not (calls := read_calls(self.reply_text(episode))):
            return score
        valid = _fault(calls, episode.example.tools) is None
        return replace(score, metrics={**score.metrics, "valid_calls": valid})

    def grade_text(self, reply: str, target: str) -> Score:
        chosen = Counter(name for name, _ in self.items(reply).elements())
        functions = chosen == Counter(name for name, _ in self.items(target).elements())
        right = self.items(reply) == self.items(target)
        # Parallel calls that swap their arguments have each of them, and are still wrong.
        value = 1 if right else functions * min((1 + f1(_count_arguments(reply, target))) / 2, 0.9)
        feedback = f"The right call is: {target}" if read_calls(target) else "Reply in words, with no call."
        return Score(value, {"accuracy": right, "function_accuracy": functions}, "" if right else feedback)

    def items(self, reply: str) -> Counter[Item]:
        calls: list[Item] = [(call[0], frozenset(_arguments([call]))) for call in read_calls(reply)]
        words = fold_text(split_thought(reply)[1])
        return Counter(calls or [(TEXT, words if self.options.same_text else "")] * bool(words))

    def tallies(self) -> Mapping[str, Tally]:
        return {"argument_f1": Tally(_count_arguments, f1)}

    def commonest(self, targets: Sequence[str]) -> str:
        kinds = [frozenset(self.items(target).items()) for target in targets]
        return targets[kinds.index(Counter(kinds).most_common(1)[0][0])]
