"""The rival `embeddings`: a sentence encoder with logistic regression."""

from functools import partial

from tunewright import Context, Options
from tunewright.evaluate import Lesson
from tunewright_plugins.rivals.linear import LinearClassifier, can_classify

STRENGTHS = (30.0, 3.0, 300.0)  # vectors of length 1 need little regularisation


class EmbeddingsOptions(Options):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence encoder: a Hub id or a folder."""


class Embeddings:
    def __init__(self, options: EmbeddingsOptions, context: Context) -> None:
        self.model = context.settings.locate(options.model)

    def fit(self, lesson: Lesson) -> LinearClassifier | None:
        if not can_classify(lesson):
            return None
        from sentence_transformers import SentenceTransformer
        from sklearn.linear_model import LogisticRegression

        features = partial(
            SentenceTransformer(self.model).encode, normalize_embeddings=True, show_progress_bar=False
        )
        return LinearClassifier(lesson, features, lambda c: LogisticRegression(C=c, max_iter=1000), STRENGTHS)
