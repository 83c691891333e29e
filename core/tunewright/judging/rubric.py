"""Rubrics: the ones that ship, by name, and the user's own files."""

from dataclasses import dataclass
from pathlib import Path

from tunewright.base.errors import InputError, suggest
from tunewright.base.options import Options
from tunewright.data.text import read_text

NAMED = {path.stem: path for path in sorted(Path(__file__).with_name("rubrics").glob("*.md"))}


@dataclass(frozen=True)
class Rubric:
    """A text that tells a judge what a good reply does, and the name under which it is reported."""

    name: str
    text: str


def load_rubric(source: str | Path = "default", folder: Path | None = None) -> Rubric:
    """Load a built-in rubric by its name, or a text file by its path relative to `folder`."""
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
    """The options of every reward and stage that grades against a rubric."""

    rubric: str = "default"
    """A text file, or one of default, correct, concise, support, safety and trader."""
    reference: bool = True
    """Show the judge the example's known answer, where it has one."""
