"""The peak memory and the accuracy of the rival `tfidf` on generated rows with many labels."""

import random
import resource
import string
import sys

import click

from tunewright import Context, Example, Options, Settings
from tunewright.evaluate import TrainingData
from tunewright_plugins.rivals.classifiers import Tfidf


@click.command()
@click.option("--labels", default=1000)
@click.option("--rows", default=5000)
def main(labels: int, rows: int) -> None:
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(3, 9))) for _ in range(20_000)]
    topics = [draw.sample(words, 5) for _ in range(labels)]

    def pair(number: int) -> tuple[Example, str]:
        text = " ".join([*draw.sample(topics[number % labels], 2), *draw.sample(words, 10)])
        return Example(str(number), [{"role": "user", "content": text}]), f"label {number % labels}"

    train, validation, test = ([pair(number) for number in range(count)] for count in (rows, 250, 500))
    names = sorted({reply for _, reply in train})
    model = Tfidf(Options(), Context(Settings())).fit(TrainingData(train, validation, names))
    right = sum(model.predict(example.messages[0]["content"]) == reply for example, reply in test)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    click.echo(f"accuracy {right / len(test):.3f}, peak memory {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
