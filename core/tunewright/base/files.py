"""Files and folders that appear whole or not at all, and that are as private as the rows they hold."""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from tunewright.base.errors import InputError

OWNER_ONLY, BY_UMASK = 0o600, 0o666


@dataclass(eq=False)
class _Outputs:
    private: bool
    mode: int = BY_UMASK


_outputs: list[_Outputs] = []  # the open `private_outputs` blocks, the innermost last


@contextmanager
def private_outputs(private: bool = True) -> Iterator[None]:
    """Open the files that the block writes to no one who cannot read the data that it has read.

    With False the umask alone decides, as it should for an export. It also works as a decorator.
    """
    _outputs.append(block := _Outputs(private, _outputs[-1].mode if _outputs else BY_UMASK))
    try:
        yield
    finally:
        _outputs.remove(block)


def note_source(path: Path) -> None:
    """Say that rows are read from this file, so that `private_outputs` takes its mode."""
    if _outputs and path.is_file():
        status = path.stat()
        mode = status.st_mode | OWNER_ONLY
        if not mode & stat.S_IROTH and hasattr(os, "getegid") and status.st_gid != os.getegid():
            mode = OWNER_ONLY  # a new file belongs to another group
        for block in _outputs:
            block.mode &= mode


def output_opener(mode: int = BY_UMASK) -> Callable[[str, int], int]:
    """An `opener` for `open`, which gives a new file at most this mode, and that of `private_outputs`."""
    mode &= _outputs[-1].mode if _outputs and _outputs[-1].private else BY_UMASK
    return lambda path, flags: os.open(path, flags, mode)


@contextmanager
def atomic_file(path: Path, mode: int = BY_UMASK) -> Iterator[BinaryIO]:
    """Yield a file to write, which takes the place of `path` if the block succeeds, and is no wider."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    mode &= path.stat().st_mode | OWNER_ONLY if path.exists() else BY_UMASK
    try:
        with open(partial, "wb", opener=output_opener(mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, content: str | bytes, mode: int = BY_UMASK) -> None:
    """Write a file so that it appears whole or not at all. Missing parent folders are created."""
    with atomic_file(path, mode) as file:
        # Lone surrogates, which JSON input can hold, go back to the escapes that they came from.
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_json(path: Path, value: Any) -> None:
    """Write a value as an indented JSON file, atomically."""
    write_atomic(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill, which takes the place of `path` if the block succeeds.

    A folder that is empty, or is the working directory, is filled instead, since a shell may be in it.
    """
    path = path.resolve()
    partial, old = path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.old")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        shutil.rmtree(old, ignore_errors=True)
        if path.is_dir() and (path.samefile(".") or not any(path.iterdir())):
            _move_contents(path, old)
            _move_contents(partial, path)
        else:
            if path.exists():
                path.rename(old)
            partial.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move_contents(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for child in list(source.iterdir()):
        shutil.move(child, target / child.name)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_new(path: Path | None) -> None:
    """Refuse an output file that is there already."""
    if path and os.path.lexists(path):
        raise InputError(f"{path} exists, and is never overwritten. Pick another --out.")


@contextmanager
def locked(path: Path, lock: Path | None = None) -> Iterator[None]:
    """Keep other processes from writing `path`. The system frees the lock when its process dies.

    The lock file is `lock`, or else a hidden one beside `path` that is removed afterwards.
    """
    file = lock or path.with_name(f".{path.name}.lock")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(file, blocking=False).acquire()
    except Timeout:
        raise InputError(f"Another process is using {path}. Wait for it, or pick another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Pick another --out.") from error
    with held:
        try:
            yield
        finally:
            if lock is None:
                with suppress(OSError):  # Windows removes no file that is open
                    file.unlink()
