"""What a user would reach for in place of an adapter."""

from tunewright import Plugin, hookimpl


@hookimpl
def register_rivals() -> list[Plugin]:
    return [
        Plugin(
            "tfidf", f"{__name__}.classifiers:Tfidf", summary="Word and character n-grams with a linear SVM."
        ),
        Plugin("commonest", f"{__name__}.remembered:Commonest", summary="The best reply that never changes."),
        Plugin("nearest", f"{__name__}.remembered:Nearest", summary="The reply of the nearest training row."),
        Plugin("seen-spans", f"{__name__}.remembered:SeenSpans", summary="The entities seen in training."),
        Plugin(
            "prompted",
            f"{__name__}.prompted:Prompted",
            f"{__name__}.prompted:PromptedOptions",
            "The base model, told the labels or the schema, with a few training rows as examples.",
        ),
        Plugin(
            "embeddings",
            f"{__name__}.classifiers:Embeddings",
            f"{__name__}.classifiers:EmbeddingsOptions",
            "A sentence encoder with a linear model.",
        ),
    ]
