"""Choosing, among the installed shapes, the one that some targets have."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunewright.base.errors import InputError
from tunewright.host.context import Context
from tunewright.play.shape import Match, Shape, Targets

ROWS_THAT_SHOW_THE_SHAPE = 5000


def find_shape(
    context: Context, targets: Targets, names: Sequence[str] = (), options: Mapping[str, Any] | None = None
) -> Shape:
    """The targets' shape, fitted to them. With `names`, it is the first of those that fits, or the last."""
    name, match = _recognize(context, targets.sample(ROWS_THAT_SHOW_THE_SHAPE), names)
    shape: Shape = context.build("shape", name, {**context.settings.section("shape"), **(options or {})})
    shape.reason = match.reason
    shape.fit(targets)
    return shape


def stored_shape(context: Context, stored: Mapping[str, Any], options: Mapping[str, Any]) -> Shape:
    """The shape in an adapter's record, which can read and write replies without the training rows."""
    shape: Shape = context.build("shape", stored["name"], {**context.settings.section("shape"), **options})
    shape.learned = dict(stored["learned"])
    return shape


def _recognize(context: Context, sample: Targets, names: Sequence[str]) -> tuple[str, Match]:
    registry = context.registry
    installed = [
        name for name in registry.names("shape") if not registry.find("shape", name).plugin.missing()
    ]
    kinds: dict[str, type[Shape]] = {name: registry.get("shape", name).load() for name in names or installed}
    if names:
        fitting = ((name, match) for name in names if (match := kinds[name].recognize(sample)))
        return next(fitting, (names[-1], Match("the options or the adapter say so")))
    found: dict[str, Match] = {}
    for name, kind in sorted(kinds.items(), key=lambda entry: -entry[1].precedence):
        if any(match.sure and kinds[other].precedence > kind.precedence for other, match in found.items()):
            break
        if match := kind.recognize(sample):
            found[name] = match
    if len(found) > 1:
        readings = "".join(f"\n  -o shape={name}, as {match.reason}" for name, match in found.items())
        raise InputError(f"The answers could have more than one shape. Add the one that you mean:{readings}")
    return found.popitem()
