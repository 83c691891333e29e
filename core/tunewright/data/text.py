"""Bytes to text, whichever way the file was saved."""

import codecs
import gzip
import io
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, TextIO, cast

from tunewright.base.errors import InputError
from tunewright.data.rows import MAX_ROW_CHARACTERS, BadRow, check_characters

log = logging.getLogger(__name__)

CHUNK = 1 << 20
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV",
    b"%PDF-": "a PDF. Extract its text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
}


def read_text(path: str | Path) -> str:
    """A recipe, prompt or template file as text, with plain line ends."""
    with open_text(Path(path).expanduser()) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        raise InputError(f"{path} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten it.")
    for number, line in enumerate(text.split("\n"), 1):
        try:
            check_characters(line)
        except BadRow as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return unicodedata.normalize("NFC", text)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8, in a file that otherwise is, are left for `check_characters` to find."""
    try:
        with path.open("rb") as raw:
            file: IO[bytes] = raw if raw.seekable() else io.BytesIO(raw.read())
            if _start(file).startswith(b"\x1f\x8b"):
                file = cast(IO[bytes], gzip.GzipFile(fileobj=file))
            encoding = _encoding(file, path)
            file.seek(0)
            errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
            with io.TextIOWrapper(file, encoding, errors) as text:
                yield text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not readable text ({error}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def bounded_lines(file: TextIO) -> Iterator[str]:
    """Lines, of which one that is over the limit is cut just past it, so that it never fills the memory."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(CHUNK)


def _start(file: IO[bytes]) -> bytes:
    start = file.read(4096)
    file.seek(0)
    return start


def _encoding(file: IO[bytes], path: Path) -> str:
    start = _start(file)
    for magic, what in NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {what}.")
    for mark, encoding in MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8:
        if min(even, odd) > max(even, odd) / 4:
            raise InputError(f"{path} is not a text file. Give JSONL, JSON, CSV, TSV or Parquet.")
        return "utf-16-le" if odd > even else "utf-16-be"
    return _utf8_or_windows(file, path)


def _utf8_or_windows(file: IO[bytes], path: Path) -> str:
    """The first accent can come on the last line, so this reads on until one settles the matter."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    while chunk := file.read(CHUNK):
        if chunk.isascii():
            continue
        chunk += file.read(CHUNK)
        text = decoder.decode(chunk, final=len(chunk) < 2 * CHUNK)
        runs = re.findall("[\udc80-\udcff]+", text)
        stray = sum(map(len, runs))
        valid = len(text) - len(text.encode("ascii", "ignore")) - stray
        # Windows-1252 and Asian code pages make valid UTF-8 only now and then, by chance.
        if valid and valid * 2 >= stray:
            break
        if stray >= 8 and sum(len(run) for run in runs if len(run) > 2) > stray / 2:
            raise InputError(f"{path} is neither UTF-8, UTF-16 nor Windows-1252. Save it as UTF-8.")
        if valid:
            break
        _mention_windows(path)
        return "cp1252"
    return "utf-8"


@lru_cache(maxsize=16)
def _mention_windows(path: Path) -> None:
    log.warning(
        f"{path} is not UTF-8, so it is read as Windows-1252. If accents look wrong, save it as UTF-8."
    )
