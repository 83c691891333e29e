"""Which rows teach, which choose, and which are only reported."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from tunewright.base.episodes import Example, Split
from tunewright.base.errors import InputError
from tunewright.base.seeds import derive_seed
from tunewright.base.settings import Settings
from tunewright.data.examples import Survey
from tunewright.data.growth import Shares, Sides, earlier_sides, with_new_rows
from tunewright.data.reader import own_splits

log = logging.getLogger(__name__)

Splits = dict[Split, list[Example]]
Label = Callable[[Example], str | None]
TEST_SHARE = 0.1
VALIDATION_SHARE = 0.05


def split_examples(
    examples: Sequence[Example],
    seed: int,
    label: Label | None = None,
    *,
    test_share: float = TEST_SHARE,
    validation_share: float = VALIDATION_SHARE,
) -> Splits:
    """A seeded split, stratified by `label`, that keeps duplicates and clusters on one side.

    It depends on what the rows say and not on their order. Every label keeps a row in `train`.
    """
    strata: dict[str, list[list[int]]] = defaultdict(list)
    for _, group in sorted((derive_seed(seed, key), group) for key, group in _groups(examples).items()):
        strata[min(label(examples[index]) or "" for index in group) if label else ""].append(group)
    shares: dict[Split, float] = {"test": test_share, "validation": validation_share}
    sides: dict[Split, list[int]] = {"train": [], "validation": [], "test": []}
    spare: list[list[int]] = []
    seen = 0
    for _, (kept, *groups) in sorted(strata.items()):
        sides["train"] += kept
        seen += len(kept)
        for group in groups:
            seen += len(group)
            due = (
                side for side, share in shares.items() if len(sides[side]) + len(group) / 2 <= share * seen
            )
            if side := next(due, None):
                sides[side] += group
            else:
                spare.append(group)
    spare.sort(key=len, reverse=True)
    for side, share in shares.items():
        if share and spare and not sides[side]:  # a small file still gets something to evaluate on
            sides[side] += spare.pop()
    sides["train"] += [index for group in spare for index in group]
    return {side: [examples[index] for index in sorted(indices)] for side, indices in sides.items()}


def _groups(examples: Sequence[Example]) -> dict[str, list[int]]:
    """The examples that a shared prompt or cluster ties together, under the least of their keys."""
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while (above := parent.get(key, key)) != key:
            parent[key] = parent.get(above, above)
            key = above
        return key

    keys = [example.prompt_key() for example in examples]
    for key, example in zip(keys, examples, strict=True):
        if example.cluster is not None:
            low, high = sorted((root(key), root(f"\0cluster {example.cluster}")))
            parent[high] = low
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[root(key)].append(index)
    return groups


def file_splits(
    settings: Settings,
    read: Callable[[str], Sequence[Example]],
    label: Label | None = None,
    *,
    test_share: float = TEST_SHARE,
    validation_share: float = VALIDATION_SHARE,
) -> Splits:
    """The splits that the user's files supply, each file read with `read`. Empty if there is no file.

    It warns of what `data check` would, and keeps prompts that are evaluated out of training.
    """
    sources = split_sources(settings)
    splits: Splits = {side: list(read(source)) for side, source in sources.items()}
    surveys = {side: Survey(examples) for side, examples in splits.items()}
    for side, examples in splits.items():
        labels = Counter(name for example in examples if label and (name := label(example)))
        for warning in surveys[side].warnings(labels):
            log.warning(f"{Path(sources[side]).name}: {warning}")
    if "train" not in splits:
        return splits
    for side, other in (("train", "test"), ("train", "validation"), ("validation", "test")):
        if side in splits and other in splits:
            splits[side] = _without(splits[side], surveys[other], sources[side], sources[other])
    wanted: Shares = {"test": test_share, "validation": validation_share}
    shares = {side: share for side, share in wanted.items() if share and side not in splits}
    rows, earlier = splits.pop("train"), settings.earlier_split

    def divide(places: Sequence[int], shares: Shares) -> Sides:
        test, validation = shares.get("test", 0), shares.get("validation", 0)
        place = {id(rows[at]): at for at in places}
        chosen = [rows[at] for at in places]
        parts = split_examples(
            chosen, settings.split_seed, label, test_share=test, validation_share=validation
        )
        return {place[id(row)]: side for side, part in parts.items() for row in part}

    sides = earlier_sides(earlier, rows, sources["train"], divide, shares) if earlier else {}
    if earlier and sides:
        sides = with_new_rows(earlier, sides, _groups(rows).values(), divide, shares)
    parts: Splits = {"train": [], "validation": [], "test": []}
    for at, side in sorted((sides or divide(range(len(rows)), shares)).items()):
        parts[side].append(rows[at])
    parts |= splits
    for source in map(settings.locate, settings.more_data):
        held_out = Survey([*parts["validation"], *parts["test"]])
        parts["train"] += _without(list(read(source)), held_out, source, "the held-out rows")
    log.info("Rows: " + ", ".join(f"{len(examples):,} {side}" for side, examples in parts.items()))
    return parts


def split_sources(settings: Settings) -> dict[Split, str]:
    """Where each split is read from. A folder or Hub dataset may bring its own."""
    sources: dict[Split, str] = {}
    if settings.data:
        sources["train"] = data = settings.locate(settings.data)
        if "train" in (own := own_splits(data)):
            sources |= {side: f"{data}:{side}" for side in ("validation", "test") if side in own}
    if settings.test_data:
        test = settings.locate(settings.test_data)
        sources["test"] = f"{test}:test" if "test" in own_splits(test) else test
    return sources


def _without(examples: list[Example], held_out: Survey, source: str, other: str) -> list[Example]:
    leaked = Survey(examples).shared_with(held_out)
    if examples and leaked.all():
        raise InputError(f"Every prompt of {source} is also in {other}. Evaluate on other rows.")
    if leaked.any():
        log.warning(f"{leaked.sum():,} rows of {source} are left out, as their prompts are also in {other}.")
    return [example for example, shared in zip(examples, leaked, strict=True) if not shared]
