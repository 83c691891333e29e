"""The files behind a source: a file, a folder[:SPLIT], or a Hub dataset OWNER/NAME[/CONFIG][:SPLIT]."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Any

from tunewright.base.errors import InputError, suggest

DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|tab|txt|parquet|arrow)(\.gz)?$", re.IGNORECASE)
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/([\w.-]+))?")
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval"),
}


@dataclass(frozen=True)
class Dataset:
    splits: Mapping[str, Sequence[str]]
    fetch: Callable[[str], Path]


def source_files(source: str | Path) -> list[Path]:
    """The local files to read, downloaded if need be. Unless a split is named, those of `train`."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    name, split = _name_and_split(str(source))
    dataset = _open(name)
    split = split or (next(iter(dataset.splits)) if len(dataset.splits) == 1 else "train")
    split = split if split in dataset.splits else _split_in(split) or split
    if split not in dataset.splits:
        raise InputError(
            f"{name} has no split '{split}'. Write {name}:SPLIT. {suggest(split, dataset.splits)}"
        )
    return [dataset.fetch(file) for file in dataset.splits[split]]


def own_splits(source: str) -> list[str]:
    """The splits that a folder or Hub dataset comes with. None for a file, or where one is named."""
    if Path(source).expanduser().is_file() or _name_and_split(source)[1]:
        return []
    return list(_open(source).splits)


def _name_and_split(source: str) -> tuple[str, str | None]:
    named = re.fullmatch(r"(.{2,}):([\w.-]+)", source)
    return (named[1], named[2]) if named and not Path(source).exists() else (source, None)


def _open(name: str) -> Dataset:
    path = Path(name).expanduser()
    if path.is_dir():
        return _folder(path, None)
    if path.exists():
        raise InputError(f"{name} is a pipe or a device, and data is read more than once. Save it to a file.")
    if DATA_FILE.search(name) or not (match := HUB_ID.fullmatch(name)):
        raise InputError(f"Cannot read {name}: there is no such file. Check the path.")
    return _hub_dataset(match[1], match[2])


def _folder(folder: Path, config: str | None) -> Dataset:
    card: Mapping[str, Any] = {}
    if (folder / "README.md").is_file():
        from huggingface_hub import metadata_load

        card = metadata_load(folder / "README.md") or {}
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return Dataset(_splits(str(folder), files, card, config), folder.joinpath)


@lru_cache(maxsize=8)
def _hub_dataset(repo: str, config: str | None) -> Dataset:
    """Its files are read as any others are, so that rows of mixed types stay as they were written."""
    from huggingface_hub import HfApi, hf_hub_download

    def failure(error: Exception) -> InputError:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        return InputError(
            f"'{repo}' is not a file here and did not load from the Hugging Face Hub ({cause}). "
            "Check the name and your connection; a private or gated dataset needs `hf auth login`."
        )

    try:
        info = HfApi().dataset_info(repo)
    except Exception as error:  # the HTTP library's errors share no base class with the Hub's
        raise failure(error) from error

    def fetch(file: str) -> Path:
        try:
            return Path(hf_hub_download(repo, file, repo_type="dataset", revision=info.sha))
        except Exception as error:
            raise failure(error) from error

    files = [sibling.rfilename for sibling in info.siblings or ()]
    card: Any = info.card_data
    return Dataset(_splits(repo, files, card.to_dict() if card else {}, config), fetch)


def _splits(name: str, files: list[str], card: Mapping[str, Any], config: str | None) -> dict[str, list[str]]:
    files = sorted(
        file
        for file in files
        if DATA_FILE.search(file) and Path(file).name not in NOT_DATA and "/." not in f"/{file}"
    )
    files = [file for file in files if not file.lower().endswith(".txt")] or files
    listed = _pick_config(name, card, config).get("data_files") or "*"
    splits: dict[str, list[str]] = {}
    for entry in listed if isinstance(listed, list) else [listed]:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else (None, entry)
        patterns = [paths] if isinstance(paths, str) else paths
        for file in files:
            if any(fnmatch(file, pattern.replace("**/", "*")) for pattern in patterns):
                splits.setdefault(split or _split_in(file) or "", []).append(file)
    if not splits:
        raise InputError(f"{name} holds no JSONL, JSON, CSV, TSV or Parquet file. Name a data file.")
    if unnamed := splits.pop("", None):
        if "train" in splits:
            raise InputError(
                f"It is unclear which split {unnamed[0]} of {name} is in. Name the file to read."
            )
        splits["train"] = unnamed
    return splits


def _pick_config(name: str, card: Mapping[str, Any], asked: str | None) -> Mapping[str, Any]:
    configs = {config.get("config_name", "default"): config for config in card.get("configs") or ()}
    if asked is None and len(configs) < 2:
        return next(iter(configs.values()), {})
    asked = asked or next((key for key, config in configs.items() if config.get("default")), "default")
    if asked not in configs:
        raise InputError(f"Name a configuration of {name}, as {name}/CONFIG. {suggest(asked, configs)}")
    return dict(configs[asked])


def _split_in(file: str) -> str | None:
    """The split that a file's name, or else its nearest folder, mentions."""
    for word in reversed(re.findall("[a-z]+", file.lower())):
        for split, words in SPLIT_WORDS.items():
            if word in words:
                return split
    return None
