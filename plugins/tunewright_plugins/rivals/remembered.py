"""The rivals that only remember their training rows: `commonest`, `nearest` and `seen-spans`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from tunewright import Context, Options
from tunewright.chat.quotes import WORD, quoted_text
from tunewright.evaluate import TextClassifier, TrainingData, prompt_text
from tunewright_plugins.rivals.classifiers import tfidf_features

Words = tuple[str, ...]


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


class SeenSpans:
    """Marks the words that were an entity in most training rows that hold them, the longest first."""

    def __init__(self, options: Options, context: Context) -> None:
        pass

    def fit(self, training: TrainingData) -> Rule | None:
        training.require_rows()
        if not ((shape := training.shape) and shape.name == "entities" and training.examples):
            return None
        types: dict[Words, Counter[str]] = defaultdict(Counter)
        for _, reply in training.examples:
            for span in shape.value(reply) or ():
                types[tuple(WORD.findall(span["text"].casefold()))][span["type"]] += 1
        longest = max(map(len, types), default=0)
        texts = (quoted_text(example.messages) for example, _ in training.examples)
        seen = Counter(words for text in texts for words, _, _ in _matches(text, types, longest))
        known = {
            words: max(n, key=n.__getitem__) for words, n in types.items() if 2 * n.total() >= seen[words]
        }

        def marked(text: str) -> str:
            found = _matches(text, known, longest)
            return shape.write(
                [{"type": known[words], "text": text[start:end]} for words, start, end in found]
            )

        return Rule(marked)


def _matches(text: str, known: Container[Words], longest: int) -> Iterator[tuple[Words, int, int]]:
    """From left to right, the longest known words at each place, with their offsets."""
    found, at = list(WORD.finditer(text)), 0
    folded = [word[0].casefold() for word in found]
    while at < len(found):
        ends = range(min(at + longest, len(found)), at, -1)
        if end := next((end for end in ends if tuple(folded[at:end]) in known), None):
            yield tuple(folded[at:end]), found[at].start(), found[end - 1].end()
        at = end or at + 1
