"""Train and evaluate SNIPS as entities or as tool calls, with default settings.

    python -m benchmarks.shapes entities FOLDER --out runs/entities
    python -m benchmarks.shapes calls FOLDER --out runs/calls

FOLDER holds train.jsonl and test.jsonl, with rows like {"text": ..., "output": {"intent": ..., SLOT: ...}}.
A slot that occurs twice has its values joined by "; ".
"""

import argparse
import json
import logging
import random
import time
from pathlib import Path

from tunewright import evaluate_models, tool_call, train_adapter


def as_entities(row, tools):
    slots = {slot: words.split("; ") for slot, words in row["output"].items() if slot != "intent"}
    return {"text": row["text"], "entities": slots}


def as_call(row, tools):
    arguments = dict(row["output"])
    reply = {"role": "assistant", "tool_calls": [tool_call(arguments.pop("intent"), arguments)]}
    return {"messages": [{"role": "user", "content": row["text"]}, reply], "tools": tools}


def tools_of(rows):
    """A tool for each intent. A slot that all of its rows have is required."""
    tools = []
    for intent in sorted({row["output"]["intent"] for row in rows}):
        slots = [row["output"].keys() - {"intent"} for row in rows if row["output"]["intent"] == intent]
        parameters = {
            "type": "object",
            "properties": {slot: {"type": "string"} for slot in sorted(set.union(*slots))},
            "required": sorted(set.intersection(*slots)),
            "additionalProperties": False,
        }
        tools.append({"type": "function", "function": {"name": intent, "parameters": parameters}})
    return tools


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["entities", "calls"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--epochs", type=float, help="By default they are chosen, as all other settings are.")
    parser.add_argument("--limit", type=int, help="Evaluate on only so many test rows.")
    parser.add_argument("--rival", action="append", default=[])
    parser.add_argument("--only", choices=["train", "eval"])
    given = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tunewright").setLevel(logging.INFO)
    train, test = (
        list(map(json.loads, (given.folder / f"{split}.jsonl").read_text().splitlines()))
        for split in ("train", "test")
    )
    tools, rewrite = tools_of(train + test), as_entities if given.shape == "entities" else as_call
    given.out.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", random.Random(0).sample(train, given.rows)), ("test", test)):
        (given.out / f"{name}.jsonl").write_text("".join(json.dumps(rewrite(r, tools)) + "\n" for r in rows))
    run, files = given.out / "run", {"data": given.out / "train.jsonl", "test_data": given.out / "test.jsonl"}
    if given.only != "eval":
        columns = {"input": "text", "target": "entities"} if given.shape == "entities" else {}
        train_adapter(**files, options=columns, epochs=given.epochs, out=run, resume=run.exists())
        print(f"Trained in {time.process_time():.0f} CPU seconds.")
    if given.only != "train":
        result = evaluate_models(adapters=[run], limit=given.limit, rivals=given.rival)
        for entry in result["models"] + result["baselines"]:
            print(entry["name"], entry["ci95"], {name: round(x, 3) for name, x in entry["metrics"].items()})
        print(result["conclusion"], f"{time.process_time():.0f} CPU seconds in all.")


if __name__ == "__main__":
    main()
