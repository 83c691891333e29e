"""Files as labelling and logging tools export them."""

from tunewright import Plugin, hookimpl

LAYOUTS = {
    "argilla": ("argilla:Argilla", "Argilla's records, flat or nested."),
    "class-folders": ("classes:ClassFolders", "A folder for each class, with a file for each text."),
    "conll": ("tagged:Conll", "A word on each line with its tag, as in CoNLL-2003 and CoNLL-U."),
    "doccano": ("doccano:Doccano", "doccano's labels, spans and texts, and other rows with spans."),
    "fasttext": ("classes:FastText", "Lines with `__label__NAME`."),
    "intents": ("classes:Intents", "A chatbot's intents, each with its patterns."),
    "label-studio": ("label_studio:LabelStudio", "Label Studio's JSON export."),
    "label-studio-table": ("label_studio:LabelStudioTable", "Label Studio's JSON-MIN, CSV and TSV exports."),
    "langfuse": ("langfuse:Langfuse", "Langfuse's observations, traces and dataset items."),
    "prodigy": ("prodigy:Prodigy", "What Prodigy's `db-out` writes."),
    "tagged-tokens": ("tagged:TaggedTokens", "Rows with a list of `tokens` and a list of their tags."),
    "transcripts": ("transcripts:Transcripts", "Texts with `### Human:` or `### Instruction:` headings."),
}


@hookimpl
def register_layouts() -> list[Plugin]:
    return [Plugin(name, f"{__name__}.{target}", summary=said) for name, (target, said) in LAYOUTS.items()]
