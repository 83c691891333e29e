"""Bytes to text, whichever way the file was saved."""

import gzip
import io
import logging
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import chardet

from tunewright.base.errors import InputError
from tunewright.data.rows import MAX_ROW_CHARACTERS, BadRow, check_characters

log = logging.getLogger(__name__)

STDIN = Path("-")
SAMPLE_BYTES = 100_000
AMID_ASCII = re.compile(
    rb"(?<=[\1-\x7f]{24})(?:[\1-\x7f]{4})+(?=[\1-\x7f]{24})"
)  # it would drown a few accents
# Those that programs still save in. Among all that chardet knows, a short file often fits a DOS code page.
ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp874", "koi8-r"),
    *(f"cp{page}" for page in range(1250, 1258)),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)


def read_text(path: str | Path) -> str:
    """A recipe, prompt or template file as text, with plain line ends."""
    with open_bytes(Path(path).expanduser()) as file:
        text = decode(file, None, lambda guess: log.warning(f"{path}: {guess}."), path).read(
            MAX_ROW_CHARACTERS + 1
        )
    if len(text) > MAX_ROW_CHARACTERS:
        raise InputError(f"{path} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten it.")
    for number, line in enumerate(text.split("\n"), 1):
        try:
            check_characters(line)
        except BadRow as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return unicodedata.normalize("NFC", text)


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A file or standard input, unpacked if it is gzip. A failure to read it becomes an InputError."""
    try:
        with (
            open(sys.stdin.fileno(), "rb", closefd=False) if path == STDIN else path.open("rb") as file,
            gzip.open(file) if file.peek().startswith(b"\x1f\x8b") else nullcontext(file) as unpacked,
        ):
            yield unpacked
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not readable text ({error}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def decode(file: Any, encoding: str | None, note: Callable[[str], None], path: str | Path) -> TextIO:
    """The file as text, in `encoding` or else in the one that chardet finds.

    Bytes that do not decode are left for `check_characters`, which names their row.
    """
    if encoding is None:
        sample = _sample(file) if file.seekable() and path != STDIN else file.peek(1)
        found = chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)
        if found["encoding"] is None and found["mime_type"] != "application/octet-stream":
            raise InputError(f"{path} is not text but {found['mime_type']}. Unpack it, or extract its text.")
        encoding = found["encoding"] or "utf-8"
        if not encoding.startswith("utf") and (
            word := re.search(r"[\w ]{,20}[^\0-\x7f][\w ]{,20}", sample.decode(encoding, "replace"))
        ):
            note(
                f"it is not UTF-8, and is read as {encoding}: {word[0]!r}. If that is wrong, save it as UTF-8"
            )
    return io.TextIOWrapper(
        file, "utf-8-sig" if encoding in ("ascii", "utf-8") else encoding, "surrogateescape"
    )


def _sample(file: Any) -> bytes:
    """The part of a file that shows its encoding. The first accent can come on the last line."""
    start = file.peek(1)
    chunks = iter(partial(file.read, SAMPLE_BYTES), b"")
    sample: bytes = next((chunk + next(chunks, b"") for chunk in chunks if not chunk.isascii()), start)
    file.seek(0)
    return AMID_ASCII.sub(b"", sample)


def line_pieces(file: TextIO) -> Iterator[str]:
    """Lines, of which one that is over the limit comes in pieces, so that it never fills the memory."""
    return iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), "")


def whole_lines(pieces: Iterator[str]) -> Iterator[str]:
    """The first piece of each line. One that is over the limit shows by its length."""
    for piece in pieces:
        yield piece
        while piece and not piece.endswith("\n"):
            piece = next(pieces, "")
