"""Rewards that need no judge."""

from tunewright import Plugin, hookimpl


@hookimpl
def register_rewards() -> list[Plugin]:
    matching, form, numbers = (f"{__name__}.{module}" for module in ("matching", "form", "numbers"))
    return [
        Plugin("exact", f"{matching}:Exact", f"{matching}:ExactOptions", "1 if the reply is the target."),
        Plugin("f1", f"{matching}:F1", summary="The overlap of the reply's words with the target's."),
        Plugin(
            "final-number",
            f"{numbers}:FinalNumber",
            f"{numbers}:NumberOptions",
            "1 if the reply ends on the target's number.",
        ),
        Plugin(
            "math",
            f"{numbers}:Math",
            f"{numbers}:NumberOptions",
            "1 if the reply's final answer has the value of the target's, which may be a formula.",
        ),
        Plugin(
            "json-value",
            f"{matching}:JsonValue",
            f"{matching}:JsonOptions",
            "The F1 of a JSON reply's fields, compared by value.",
        ),
        Plugin("regex", f"{form}:regex", f"{form}:RegexOptions", "1 if the reply matches a pattern."),
        Plugin(
            "json-schema",
            f"{form}:json_schema",
            f"{form}:SchemaOptions",
            "1 if the reply is JSON that fits a schema.",
        ),
        Plugin("length", f"{form}:length", f"{form}:LengthOptions", "1 if the reply's length is in range."),
    ]
