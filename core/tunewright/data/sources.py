"""The files behind a source: a file, a folder[:SPLIT], or a Hub dataset OWNER/NAME[/CONFIG][:SPLIT].

The `datasets` library says which files make up which split. They are then read as any others are, so that
rows of mixed types stay as they were written.
"""

import glob
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tunewright.base.errors import InputError, suggest
from tunewright.base.files import note_source, write_json
from tunewright.data.text import STDIN

log = logging.getLogger(__name__)

DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|tab|txt|parquet|arrow|xlsx?|ods)(\.gz)?$", re.IGNORECASE)
NO_DOCUMENT = re.compile(r"\..*|__MACOSX|(README|LICEN[CS]E)(\.\w+)?|(?i:thumbs\.db|desktop\.ini)")
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/([\w.-]+))?")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "testa"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "testb", "holdout"), "test"),
}


class Dataset(NamedTuple):
    """A folder or a Hub dataset."""

    splits: Mapping[str, Sequence[str]]  # local paths, or paths within `repo`
    classes: Mapping[str, Sequence[str]]  # the names of the `ClassLabel` columns that its card describes
    repo: str | None = None
    revision: str | None = None


def source_files(source: str | Path) -> list[Path]:
    """The local files to read, downloaded if need be. Unless a split is named, those of `train`."""
    return open_source(source)[0]


def open_source(source: str | Path) -> tuple[list[Path], dict[str, Sequence[str]]]:
    """`source_files`, and the names of the classes in their columns."""
    path = Path(source).expanduser()
    if path.is_file() or path == STDIN:
        note_source(path)
        return [path], {}
    name, split = _name_and_split(str(source))
    dataset = _open(name)
    split = split or (next(iter(dataset.splits)) if len(dataset.splits) == 1 else "train")
    split = split if split in dataset.splits else SPLIT_WORDS.get(split.lower(), split)
    if split not in dataset.splits:
        raise InputError(
            f"{name} has no split '{split}'. Write {name}:SPLIT. {suggest(split, dataset.splits)}"
        )
    for file in (files := [_fetch(dataset, file) for file in dataset.splits[split]]):
        note_source(file)
    return files, dict(dataset.classes)


def split_names(source: str) -> list[str]:
    """The splits of a folder or Hub dataset. None for a file, or where one is named."""
    if Path(source).expanduser().is_file() or _name_and_split(source)[1]:
        return []
    return list(_open(source).splits)


def split_named(path: str) -> str | None:
    """The split that a file's or folder's name mentions, if any."""
    words = re.findall("[a-z]+", path.lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def _name_and_split(source: str) -> tuple[str, str | None]:
    named = re.fullmatch(r"(.{2,}):([\w.-]+)", source)
    return (named[1], named[2]) if named and not Path(source).exists() else (source, None)


def _open(name: str) -> Dataset:
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        raise InputError(f"{name} is a pipe or a device, and data is read more than once. Save it to a file.")
    if path.is_dir():
        return _documents(path.resolve()) or _lay_out(name, path.resolve().as_posix(), None)
    if not DATA_FILE.search(name) and path.parent.name and (path.parent / "README.md").is_file():
        return _lay_out(str(path.parent), path.parent.resolve().as_posix(), path.name)
    if DATA_FILE.search(name) or not (match := HUB_ID.fullmatch(name)):
        raise InputError(f"Cannot read {name}: there is no such file. Check the path.")
    return _hub_dataset(match[1], match[2])


def is_split_file(file: Path) -> bool:
    """Whether a file is a split, as `train.txt` is. One such as `train_17.txt` is a row of a split."""
    return bool(split_named(file.name)) and not re.search(r"_\d+\.", file.name)


def _documents(root: Path) -> Dataset | None:
    """A folder that holds no table, such as one with a folder for each class, or with CoNLL files.

    A class may be called `training`, and a document `test.txt`, so only the top level can name splits.
    """
    inside = (file.relative_to(root) for file in sorted(root.rglob("*")) if file.is_file())
    files = [file for file in inside if not any(map(NO_DOCUMENT.fullmatch, file.parts))]
    known = [file.name.lower().removesuffix(".gz") for file in files if DATA_FILE.search(file.name)]
    folders = {file.parts[0] for file in files if file.parts[1:]}
    if not files or any(not name.endswith(".txt") for name in known) or (known and len(folders) < 2):
        return None
    if "\nconfigs:" in _card_text(root.as_posix()):  # its card says which files make up which split
        return None
    if not folders or all(map(is_split_file, files)):
        return Dataset(_with_unplaced(str(root), str(root), {}, [str(root / file) for file in files]), {})
    by_split = all(map(split_named, folders)) or {"train", "test"} <= folders
    splits: dict[str, list[str]] = {}
    for file in files:
        if file.parts[1:] and (split := split_named(file.parts[0]) if by_split else "train"):
            splits.setdefault(split, []).append(str(root / file))
        else:
            _mention(f"{file} belongs to no class or split of {root}, and is not read.")
    return Dataset(splits, {})


@lru_cache(maxsize=8)
def _hub_dataset(repo: str, config: str | None) -> Dataset:
    """Its layout is kept in the Hub's cache, so that what has been read once can be read offline."""
    from huggingface_hub import HfApi, cached_assets_path

    kept = cached_assets_path("tunewright", "layouts", repo) / f"{config or ''}.layout.json"
    try:
        revision = HfApi().dataset_info(repo).sha
        root = f"hf://datasets/{repo}@{revision}"
        splits, classes, *_ = _lay_out(repo, root, config)
    except InputError:
        raise
    except Exception as error:  # the HTTP library's errors share no base class with the Hub's
        if not kept.is_file():
            raise _failure(repo, error) from error
        log.warning(f"The Hub did not give '{repo}', so the copy in the cache is read.")
        return Dataset(**json.loads(kept.read_bytes()))
    within = {split: [file.removeprefix(f"{root}/") for file in files] for split, files in splits.items()}
    write_json(kept, (dataset := Dataset(within, classes, repo, revision))._asdict())
    return dataset


def _fetch(dataset: Dataset, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    if dataset.repo is None:
        return Path(file)
    try:
        return Path(hf_hub_download(dataset.repo, file, repo_type="dataset", revision=dataset.revision))
    except Exception as error:
        raise _failure(dataset.repo, error) from error


def _failure(repo: str, error: Exception) -> InputError:
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return InputError(
        f"'{repo}' is not a file here and did not load from the Hugging Face Hub ({cause}). "
        "Check the name and your connection; a private or gated dataset needs `hf auth login`."
    )


def _lay_out(name: str, root: str, config: str | None) -> Dataset:
    import yaml
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    from tunewright.data.arrow_rows import class_names

    def files(patterns: Sequence[str]) -> list[str]:
        found: list[str] = []
        for pattern in patterns:
            with suppress(FileNotFoundError):
                found += resolve_pattern(pattern, glob.escape(base))
        found = sorted({f for f in found if DATA_FILE.search(f) and not f.endswith("/state.json")})
        return [file for file in found if not file.lower().endswith(".txt")] or found

    try:
        card = DatasetCard(_card_text(root), ignore_metadata_errors=True).data
        configs = MetadataConfigs.from_dataset_card_data(card)
        config = config or configs.get_default_config_name()
        if config and not configs and not root.startswith("hf://"):
            raise InputError(f"Cannot read {name}/{config}: there is no such file. Check the path.")
        if (config or configs) and config not in configs:
            raise InputError(
                f"Name a configuration of {name}, as {name}/CONFIG. {suggest(config or '', configs)}"
            )
        described: dict[str, Any] = configs.get(config, {})
        base, listed = f"{root}/{described.get('data_dir', '')}".rstrip("/"), described.get("data_files")
        patterns = sanitize_patterns(listed) if listed else get_data_patterns(glob.escape(base))
        info = DatasetInfosDict.from_dataset_card_data(card).get(config or "default")
    except FileNotFoundError:
        patterns, listed, info = {}, True, None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(
            f"The README.md of {name} has a faulty header ({error}). Name a data file."
        ) from error
    splits = {str(split): found for split, each in patterns.items() if (found := files(each))}
    if not listed:
        splits = _with_unplaced(name, base, {} if patterns == {"train": ["**"]} else splits, files(["**"]))
    if not splits:
        raise InputError(f"{name} holds no JSONL, JSON, CSV, TSV, Parquet or Excel file. Name a data file.")
    return Dataset(splits, class_names(info.features.to_dict()) if info and info.features else {})


def _card_text(root: str) -> str:
    import fsspec

    with suppress(FileNotFoundError):
        system, path = fsspec.url_to_fs(f"{root}/README.md")
        return str(system.read_text(path, encoding="utf-8-sig", errors="replace"))
    return "---\n{}\n---\n"  # without a header, huggingface_hub would print a warning


def _with_unplaced(
    name: str, base: str, splits: dict[str, list[str]], every: list[str]
) -> dict[str, list[str]]:
    """`datasets` knows no capitals, as in Test.csv, and passes over the data.csv beside a test.csv."""
    placed = {file for files in splits.values() for file in files}
    trains = any("train" in split for split in splits)
    for file in (file for file in every if file not in placed):
        split = split_named(file.removeprefix(base))
        if split or not trains:
            splits.setdefault(split or "train", []).append(file)
        else:
            _mention(f"{file.removeprefix(f'{base}/')} belongs to no split of {name}, and is not read.")
    return splits


@lru_cache(maxsize=64)
def _mention(warning: str) -> None:
    log.warning(warning)
