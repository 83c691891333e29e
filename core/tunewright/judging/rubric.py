"""Rubrics: the ones that ship, by name, and the user's own files."""

from dataclasses import dataclass
from pathlib import Path

from tunewright.base.errors import InputError, suggest
from tunewright.base.options import Options
from tunewright.data.text import read_text

NAMED = {path.stem: path for path in sorted(Path(__file__).with_name("rubrics").glob("*.md"))}


@dataclass(frozen=True)
class Rubric:
    name: str
    text: str


def load_rubric(source: str | Path = "default", folder: Path | None = None) -> Rubric:
    """A built-in name, or a text file relative to `folder`."""
    path = NAMED.get(str(source)) or (folder or Path()) / Path(source).expanduser()
    if not path.is_file():
        raise InputError(
            f"The rubric '{source}' is not a file or a built-in name. {suggest(path.stem, NAMED)}"
        )
    text = "\n".join(read_text(path).strip().splitlines())
    if not text:
        raise InputError(f"The rubric {source} is empty. Write in it what a good reply does.")
    return Rubric(str(source) if str(source) in NAMED else path.name, text)


class RubricOptions(Options):
    rubric: str = "default"
    """A text file, or one of default, correct, concise, support, safety and trader."""
    reference: bool = True
    """Show the judge the example's known answer, where it has one."""
