"""What 50 GRPO steps of 4 by 8 replies learn from the base model, on three files with a reward function each.

Run it with `python -m benchmarks.grpo_defaults OUT`. With `--lr` it tries other rates than the default, and
scores them on validation prompts. A reply is right if it earns the whole reward.
"""

import csv
import random
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import click

from tunewright import Score, Split, evaluate_models, train_adapter
from tunewright.adapters.models import SMALL_MODEL
from tunewright_tasks.instructions.checks import ONE_SENTENCE, dealt, find_fault, words_of

Row = Mapping[str, str]
PROMPTS: dict[Split, int] = {"train": 400, "validation": 100, "test": 200}
QUESTION_WORDS = ["What", "Why", "How", "Where", "Who", "When"]


def graded(*passed: bool) -> Score:
    return Score((sum(passed) / len(passed) + all(passed)) / 2, {"right": all(passed)})


def sentence_row(rng: random.Random, split: Split) -> Row:
    row = {
        "word": rng.choice(dealt("nouns", split)),
        "first": rng.choice(["", rng.choice(dealt("openers", split))]),
        "last": rng.choice(["", "!"]),
        "most": str(rng.randint(7, 10)),
    }
    asked = [f'begins with "{row["first"]}"'] * bool(row["first"]) + [f'uses the word "{row["word"]}"']
    asked += ["ends with an exclamation mark"] * bool(row["last"])
    return {
        "prompt": f"Write one short sentence that {', '.join(asked)} and has at most {row['most']} words."
    } | row


def sentence(completion: str, row: Row) -> Score:
    reply, words = completion.strip().strip('"'), words_of(completion)
    if find_fault(reply, row["word"]):
        return graded(False)
    is_framed = reply.startswith(row["first"]), reply.endswith(row["last"] or ".")
    return graded(row["word"] in words, *is_framed, len(words) <= int(row["most"]))


def question_row(rng: random.Random, split: Split) -> Row:
    word, first = rng.choice(dealt("nouns", split)), rng.choice(QUESTION_WORDS)
    return {"prompt": f'Ask a short "{first}" question about the {word}.', "word": word, "first": first}


def question(completion: str, row: Row) -> Score:
    reply, words = completion.strip().strip('"'), words_of(completion)
    if not ONE_SENTENCE.fullmatch(reply) or len(set(words)) < 5 or {"ask", "question"} & set(words):
        return graded(False)
    return graded(row["word"] in words, reply.startswith(row["first"]), reply.endswith("?"), len(words) <= 10)


def lookup_row(rng: random.Random, split: Split) -> Row:
    prices = dict(zip(rng.sample(dealt("nouns", split), 3), rng.sample(range(10, 100), 3), strict=True))
    word, facts = rng.choice(list(prices)), " ".join(f"The {k} costs {v}." for k, v in prices.items())
    prompt = f"{facts} What does the {word} cost? Answer with the number alone."
    return {"prompt": prompt, "price": str(prices[word])}


def lookup(completion: str, row: Row) -> Score:
    numbers = re.findall(r"\d+", completion)
    return graded(numbers == [row["price"]], len(completion.split()) <= 6, completion.strip().isdigit())


TASKS: dict[str, Callable[[random.Random, Split], Row]] = {
    "sentence": sentence_row,
    "question": question_row,
    "lookup": lookup_row,
}


def written(task: str, split: Split, folder: Path) -> Path:
    rng, path = random.Random(split), folder / f"{task}-{split}.csv"
    rows = [TASKS[task](rng, split) for _ in range(PROMPTS[split])]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return path


@click.command(help=__doc__)
@click.argument("out", type=Path)
@click.option("--task", "tasks", type=click.Choice(list(TASKS)), multiple=True, default=list(TASKS))
@click.option("--lr", "rates", type=float, multiple=True)
@click.option("--model", default=SMALL_MODEL, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(out: Path, tasks: list[str], rates: list[float], model: str, seed: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for task in tasks:
        adapters = {}
        for lr in rates or [None]:
            name = f"{task}-{lr or 'default'}-{seed}"
            adapters[name] = train_adapter(
                out / name,
                method="grpo",
                model=model,
                data=written(task, "train", out),
                rewards=[f"{__file__}:{task}"],
                options={"test_share": 0, "validation_share": 0},
                seed=seed,
                steps=50,
                batch_size=4,
                max_tokens=24,
                **{"lr": lr} if lr else {},
            ).folder
        held_out = written(task, "validation" if rates else "test", out)
        for each in evaluate_models(adapters, data=held_out, max_tokens=24, out=out / f"{name}-eval")[
            "models"
        ]:
            click.echo(f"{task}, {each['name']}: {each['metrics']['right']}")


if __name__ == "__main__":
    main()
