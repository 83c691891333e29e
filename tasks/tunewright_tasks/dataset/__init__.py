"""The user's own file, in any of the usual formats."""

from tunewright import Options, Plugin, hookimpl

SHAPES = {  # the module and class, the options, and the summary
    "label": ("label:Label", None, "One of a set of classes."),
    "labels": ("labels:Labels", None, "Several of a set of classes."),
    "score": ("score:Scale", "score:ScaleOptions", "A number on a scale."),
    "entities": ("entities:Entities", None, "Words of the input, each with a type."),
    "json": ("objects:Json", None, "A JSON object."),
    "calls": ("calls:Calls", "calls:CallsOptions", "Tool calls, mixed with text or not."),
    "sql": ("sql:Sql", "sql:SqlOptions", "An SQL query."),
    "code": ("text:Code", None, "Other code, or a JSON list. It must equal its target."),
    "answer": ("text:Answer", None, "A number or a formula, perhaps at the end of a worked solution."),
    "text": ("text:Text", None, "Anything else."),
}


@hookimpl
def register_shapes() -> list[Plugin]:
    at = f"{__name__}.shapes."
    return [
        Plugin(name, at + shape, at + options if options else Options, summary)
        for name, (shape, options, summary) in SHAPES.items()
    ]


@hookimpl
def register_tasks() -> list[Plugin]:
    return [
        Plugin(
            "dataset",
            f"{__name__}.task:Dataset",
            f"{__name__}.options:DatasetOptions",
            "Your own file: chats, prompts and answers, labelled texts, pairs or plain text.",
        )
    ]
