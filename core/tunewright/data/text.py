"""Bytes to text, whichever way the file was saved."""

import gzip
import io
import logging
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import chardet

from tunewright.base.errors import InputError
from tunewright.data.rows import MAX_ROW_CHARACTERS, BadRow, check_characters

log = logging.getLogger(__name__)

STDIN = Path("-")
SAMPLE_LINES, SAMPLE_LINE_BYTES = 200, 1000
CLEARLY_LIKELIER = 1.1  # than the next reading, by chardet's confidence
# Those that programs still save in. Among all that chardet knows, a short file often fits a DOS code page.
ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp874", "koi8-r"),
    *(f"cp{page}" for page in range(1250, 1258)),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949", "mac-roman"),
)


def read_text(path: str | Path) -> str:
    """A recipe, prompt or template file as text, with plain line ends."""
    with open_bytes(Path(path).expanduser()) as file:
        encoding = find_encoding(file, path, lambda note: log.warning(f"{path}: {note}"))
        text = decode(file, encoding).read(MAX_ROW_CHARACTERS + 1)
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


def decode(file: Any, encoding: str) -> TextIO:
    """The file as text. Bytes that do not decode are left for `check_characters`, which names their row."""
    return io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding, "surrogateescape")


def find_encoding(file: Any, path: str | Path, note: Callable[[str], None], flag: str = "") -> str:
    """UTF-8, also with a few damaged bytes, or else what chardet finds. `flag` can name the encoding."""
    sample: bytes = file.peek(1)
    if b"\0" not in sample:  # as UTF-16 and binary files have
        if file.seekable() and path != STDIN:  # the first accent can come on the last line
            lines = iter(partial(file.readline, SAMPLE_LINE_BYTES), b"")
            sample = b"".join(islice((line for line in lines if not line.isascii()), SAMPLE_LINES))
            file.seek(0)
        accents = [character for character in sample.decode(errors="replace") if not character.isascii()]
        if 2 * accents.count("\ufffd") <= len(accents):
            return "utf-8"
    guesses = chardet.detect_all(sample, True, include_encodings=ENCODINGS, compat_names=False)
    if (best := guesses[0])["encoding"] is None and best["mime_type"] != "application/octet-stream":
        raise InputError(f"{path} is not text but {best['mime_type']}. Unpack it, or extract its text.")
    if (encoding := best["encoding"] or "utf-8").startswith(("utf", "ascii")):
        return encoding
    readings: dict[str, str] = {}
    for guess in guesses:
        if (name := guess["encoding"]) and guess["confidence"] * CLEARLY_LIKELIER >= best["confidence"]:
            words = dict.fromkeys(w for w in sample.decode(name, "replace").split() if not w.isascii())
            readings.setdefault(" ".join(words), name)
    shown = ", or ".join(f"{name} ({words[:60]!r})" for words, name in readings.items())
    remedy = f"save it as UTF-8{flag and f', or add {flag}'}."
    if len(readings) > 1:
        raise InputError(f"{path} is not UTF-8, and could be {shown}. To say which, {remedy}")
    note(f"it is not UTF-8, and is read as {shown}. If that is wrong, {remedy}")
    return encoding


def line_pieces(file: TextIO) -> Iterator[str]:
    """Lines, of which one that is over the limit comes in pieces, so that it never fills the memory."""
    return iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), "")


def whole_lines(pieces: Iterator[str]) -> Iterator[str]:
    """The first piece of each line. One that is over the limit shows by its length."""
    for piece in pieces:
        yield piece
        while piece and not piece.endswith("\n"):
            piece = next(pieces, "")
