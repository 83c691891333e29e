"""The rivals that only remember their training rows: `commonest`, `nearest` and `seen-spans`."""

from collections.abc import Callable
from dataclasses import dataclass

from tunewright import Context, Options
from tunewright.evaluate import TextClassifier, TrainingData, prompt_text
from tunewright_plugins.rivals.classifiers import tfidf_features


@dataclass
class Rule(TextClassifier):
    reply: Callable[[str], str]

    def predict(self, text: str) -> str:
        return self.reply(text)


class Commonest:
    def __init__(self, options: Options, context: Context) -> None:
        pass

    def fit(self, training: TrainingData) -> Rule | None:
        if not (training.shape and training.examples):
            return None
        reply = training.shape.commonest([reply for _, reply in training.examples])
        return Rule(lambda _: reply)


class Nearest:
    def __init__(self, options: Options, context: Context) -> None:
        pass

    def fit(self, training: TrainingData) -> Rule | None:
        training.require_rows()
        if not training.examples:
            return None
        features, inputs = tfidf_features([prompt_text(example.messages) for example, _ in training.examples])
        by_feature = inputs.T.tocsr()
        return Rule(lambda text: training.examples[(features([text]) @ by_feature).toarray().argmax()][1])
