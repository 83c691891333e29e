"""Small data files in any form, and what a model would learn from them."""

import csv
import json

import pytest

from tunewright import convert_data

PAID, FROZE, LOCKED = "I paid twice", "The page freezes", "I cannot sign in"
TICKETS = [(PAID, "billing"), (FROZE, "bug"), (LOCKED, "access")]
SEVERAL = [(PAID, ["billing", "bug"]), (FROZE, ["bug"]), (LOCKED, ["access"])]


def write(path, content):
    """A text as it is, files by their names, or rows in the form that the file's name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    elif isinstance(content, dict):
        for name, inner in content.items():
            write(path / name, inner)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            table = csv.DictWriter(file, sorted({key for row in content for key in row}))
            table.writeheader()
            for row in content:
                table.writerow(
                    {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
                )
    else:
        lines = [content] if path.suffix == ".json" else content
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture
def learned(tmp_path, registry):
    """The prompt and the reply of each row. A reply in JSON is given as its value."""

    def read(name, content, **options):
        rows = convert_data(write(tmp_path / name, content), options=options, registry=registry)
        said = [[message["content"] for message in row["messages"]] for row in rows]
        return [(*asked, json.loads(reply) if reply[0] in "[{" else reply) for *asked, reply in said]

    return read
