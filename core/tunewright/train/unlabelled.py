"""Self-training: labels for unlabelled rows, spread from the labelled ones over their nearest neighbours."""

import logging
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tunewright.base.arrays import Floats
from tunewright.base.episodes import Example
from tunewright.base.errors import InputError
from tunewright.base.related import is_related, related_keys
from tunewright.base.seeds import seeded_sample
from tunewright.data.layouts import find_layout
from tunewright.data.reader import read_rows
from tunewright.data.rows import BadRow, ReadOptions
from tunewright.host.job import Job
from tunewright.records.adapter import AdapterRecord
from tunewright.train.confidence import NEAR, USUAL_SHARE
from tunewright.tuned.model import TunedModel
from tunewright.tuned.rows import RowReader

log = logging.getLogger(__name__)

MOST_ROWS = 20_000
NEIGHBOURS, SHARPNESS = 10, 15  # a neighbour's weight is exp(SHARPNESS * cosine)
NEIGHBOURS_SHARE, ROUNDS = 0.8, 8  # of a row's probabilities, in each round of spreading
SHRINKAGE, TEMPERATURE = 0.5, 8  # of the linear discriminant that makes the first guesses
SUREST_SHARE = 0.7  # of the rows that get a label
FOLDS = 5


def read_unlabelled(job: Job, source: Path) -> list[Example]:
    """The file's inputs, posed as in training, without those related to labelled rows of any split."""
    context, form = job.context, getattr(job.task, "input_format", None)
    reading = ReadOptions(layout=find_layout(str(source), ReadOptions(), context.layouts(), None))
    skips = job.settings.skip_bad_rows
    rows = list(read_rows(source, lambda row, _: row, skip_bad_rows=skips, options=reading))
    record = AdapterRecord(inputs=form().to_json() if form else None)
    reader, base = (
        RowReader(record, job.task, str(source), rows[:256], (), reading),
        TunedModel(None, context),
    )
    base.task = job.task
    examples = []
    for number, row in enumerate(rows, 1):
        with suppress(BadRow):  # an empty text teaches nothing
            examples.append(replace(base.pose(row, reader), id=f"\0unlabelled {number}"))
    labelled = job.examples("train")
    for split in ("validation", "test"):
        with suppress(InputError):
            labelled += job.examples(split)
    keys = related_keys(labelled)
    kept = [example for example in examples if not is_related(example, keys)]
    if len(kept) < len(rows):
        log.info(f"{len(rows) - len(kept):,} rows of {source.name} are empty or related to labelled ones.")
    return seeded_sample(kept, MOST_ROWS, job.settings.seed)


def guess_labels(vectors: Floats, labels: Any, rows: int) -> dict[int, int]:
    """The surest guesses, by their place among the unlabelled rows. There are none if they do not help.

    The first of `vectors` have these `labels`. Of those, the first `rows` are held out in turn for the check.
    """
    known, own = np.arange(len(labels)), vectors[: len(labels)]
    if not len(near := _near(own, vectors[len(labels) :])):
        log.info("The unlabelled rows are unlike the labelled ones, so they are not used.")
        return {}
    vectors = np.concatenate([own, vectors[len(labels) + near]])
    graph, own_graph = _neighbours(vectors), _neighbours(own)
    folds = np.argsort(np.argsort(labels[:rows], kind="stable")) % FOLDS
    right = np.zeros(2)
    for held in (np.flatnonzero(folds == fold) for fold in range(FOLDS)):
        rest = np.setdiff1d(known, held)
        guesses = _spread(own_graph, own, labels, rest), _spread(graph, vectors, labels, rest)
        right += [(shares[held].argmax(1) == labels[held]).sum() for shares in guesses]
    alone, helped = right / rows
    found = f"In a trial on labelled rows, the unlabelled ones took accuracy from {alone:.1%} to {helped:.1%}"
    if helped <= alone:
        log.info(f"{found}, so they are not used.")
        return {}
    shares = _spread(graph, vectors, labels, known)[len(labels) :]
    guessed, sureness = shares.argmax(1), shares.max(1)
    kept: dict[int, int] = {}
    for label in np.unique(guessed).tolist():  # label by label, or the hard ones would get no rows
        places = np.flatnonzero(guessed == label)
        surest = places[np.argsort(-sureness[places])[: round(SUREST_SHARE * len(places))]]
        kept |= dict.fromkeys(near[surest].tolist(), label)
    log.info(f"{found}, so the {len(kept):,} surest are trained on too.")
    return kept


def _near(labelled: Floats, others: Floats) -> Any:
    """The places of the others that are near a labelled row. A far one may fit no label."""
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(n_neighbors=1, metric="sqeuclidean").fit(labelled)  # twice the cosine distance
    usual = max(np.quantile(index.kneighbors()[0], USUAL_SHARE), 2 * NEAR)
    return np.flatnonzero(index.kneighbors(others)[0][:, 0] <= usual)


def _neighbours(vectors: Floats) -> Any:
    """A sparse matrix that averages over each row's nearest neighbours."""
    from sklearn.neighbors import kneighbors_graph
    from sklearn.preprocessing import normalize

    graph = kneighbors_graph(vectors, min(NEIGHBOURS, len(vectors) - 1), mode="distance")
    graph.data = np.exp(-SHARPNESS * graph.data**2 / 2)
    return normalize(graph, "l1")


def _spread(graph: Any, vectors: Floats, labels: Any, known: Any) -> Any:
    """Each row's probabilities: guessed from the `known` rows, and then spread over the graph."""
    from scipy.special import softmax
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    with warnings.catch_warnings(action="ignore"):  # about labels with one row
        model = LinearDiscriminantAnalysis("lsqr", SHRINKAGE).fit(vectors[known], labels[known])
    scores = model.decision_function(vectors).reshape(len(vectors), -1)
    scores = np.c_[0 * scores, scores] if len(model.classes_) == 2 else scores
    first = np.zeros((len(vectors), labels.max() + 1))
    first[:, model.classes_] = softmax(scores / TEMPERATURE, axis=1)
    shares = first.copy()
    for _ in range(ROUNDS):
        shares[known] = np.eye(first.shape[1])[labels[known]]
        shares = NEIGHBOURS_SHARE * (graph @ shares) + (1 - NEIGHBOURS_SHARE) * first
    return shares
