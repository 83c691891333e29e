import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from tunewright.base.files import check_new
from tunewright.cli.flags import file_flags
from tunewright.host.registry import Registry
from tunewright.operations.inspection.convert import convert_data

# JSON allows these inside a string, but many programs take them for the end of a line or act on them.
ESCAPES = {code: f"\\u{code:04x}" for code in (0x2028, 0x2029, *range(0x7F, 0xA0))}


@click.command()
@click.argument("source", metavar="FILE")
@click.option("--out", type=Path, metavar="FILE", help="The file to write. By default the rows are printed.")
@file_flags
@click.pass_obj
def command(registry: Registry, /, out: Path | None, **values: Any) -> None:
    """Print FILE as chat JSONL: the conversations that training would see."""
    check_new(out)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
    # Nothing appears until every row has been read, so a bad one never leaves half a file.
    with tempfile.TemporaryDirectory(dir=out and out.parent, prefix=".") as scratch:
        whole = Path(scratch) / "rows.jsonl"
        with whole.open("wb") as file:
            for row in convert_data(registry=registry, **values):
                file.write(f"{json.dumps(row, ensure_ascii=False).translate(ESCAPES)}\n".encode())
        if out:
            whole.replace(out)
            return
        with whole.open("rb") as rows:
            shutil.copyfileobj(rows, sys.stdout.buffer)
        sys.stdout.buffer.flush()
