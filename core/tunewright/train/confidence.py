"""What a trained adapter needs to know how sure it is: a temperature, and its training rows' vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tunewright.adapters.adapter import Adapter
from tunewright.base.arrays import Floats
from tunewright.base.episodes import Example
from tunewright.base.process import map_bounded
from tunewright.base.seeds import seeded_sample
from tunewright.base.terminal import quietly
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.constraints import Choices
from tunewright.chat.encoder import EncoderModel, distances, prompt_text
from tunewright.chat.local import LocalModel
from tunewright.chat.model import ChatRequest, ContextFull
from tunewright.train.training import Training
from tunewright.tuned.model import CONCURRENCY, TunedModel

SLOT = "<trained>"
TEMPERATURES = np.geomspace(1 / 4, 4, 81)
FEWEST_ROWS, MOST_ROWS, MOST_DECODED = 30, 1000, 200  # of the validation rows
MOST_VECTORS = 20_000
USUAL_SHARE = 0.97  # of the inputs, whose confidence is their probability. A lower one defers right answers.
NEAR = 0.05  # a mere rewording is this close, and is not new even where the rows follow a template


def with_confidence(training: Training, adapter: Adapter) -> Adapter:
    """The adapter with what the training and validation rows tell of its confidence."""
    context, labels = training.job.context, training.constraint
    backend = context.backend()
    if adapter.record.head:
        model = context.load_model()
        assert isinstance(model, EncoderModel)
        return _for_encoder(training, adapter, model)
    is_here = getattr(backend, "obeys_constraints", False) and not hasattr(backend, "run_stage")
    if not (
        isinstance(labels, Choices) and is_here and isinstance(model := context.load_model(), LocalModel)
    ):
        return adapter
    if len(examples := _validation_rows(training, MOST_DECODED)) < FEWEST_ROWS:
        return adapter
    model.attach(SLOT, adapter, training.name)

    async def ask(example: Example) -> Mapping[str, float]:
        messages = with_system_prompt(example.messages, training.system_prompt)
        request = ChatRequest(messages, adapter=SLOT, constraint=labels, probabilities=True)
        try:
            return (await model.complete(request)).probabilities or {}
        except ContextFull:
            return {}

    found = context.wait(map_bounded(ask, examples, CONCURRENCY))
    logits = np.log([[max(shares.get(label, 0), 1e-30) for label in labels.labels] for shares in found])
    temperature = fit_temperature(logits, _right(training, examples, labels.labels))
    return replace(adapter, record=adapter.record.model_copy(update={"temperature": temperature}))


def _for_encoder(training: Training, adapter: Adapter, model: EncoderModel) -> Adapter:
    assert adapter.record.head
    model.attach(SLOT, replace(adapter, vectors=None), training.name)
    earlier = _earlier_rows(training)
    taught = seeded_sample([*training.examples, *earlier], MOST_VECTORS, training.seed)
    vectors = model.vectors(list(dict.fromkeys(prompt_text(example.messages) for example in taught)), SLOT)
    head, examples = adapter.record.head.model_copy(), _validation_rows(training, MOST_ROWS)
    if is_validated := len(examples) >= FEWEST_ROWS:
        reading = model.read([prompt_text(example.messages) for example in examples], SLOT)
        apart = distances(reading.vectors, vectors)
        if head.shape == "label":
            head.scale /= fit_temperature(reading.logits, _right(training, examples, head.labels))
    else:  # each training row's distance from the others
        apart = 1 - np.sort(vectors[:MOST_ROWS] @ vectors.T)[:, -min(2, len(vectors))]
    head.usual_distance = max(float(np.quantile(apart, USUAL_SHARE)), NEAR)
    stored = training.start.vectors if training.start else None
    if stored is not None and len({prompt_text(example.messages) for example in earlier}) < len(stored):
        # Rows that are not at hand cannot be read anew, so their vectors from before this training stand in.
        vectors = np.concatenate([vectors, stored])[:MOST_VECTORS]
    changes = {"head": head, "selected": adapter.record.selected or is_validated}
    return replace(adapter, record=adapter.record.model_copy(update=changes), vectors=vectors)


def _earlier_rows(training: Training) -> list[Example]:
    """The rows that the starting adapter learned, as far as its files are at hand."""
    if not (start := training.start):
        return []
    tuned = TunedModel.open(training.run.find_adapter(training.options.start), training.job.context)
    with quietly():
        return [example for example in tuned.examples("train") if example.fingerprint() in start.trained_rows]


def fit_temperature(logits: Floats, right: Floats) -> float:
    """The temperature that gives the right labels the highest likelihood (Guo et al., arXiv 1706.04599).

    As Platt does, it counts one more row as wrong, so that rows without a mistake do not teach certainty.
    """
    from scipy.special import log_softmax

    known = right.any(1)
    if known.sum() < FEWEST_ROWS:
        return 1.0
    logits, right = logits[known], right[known]
    runner_up = np.eye(right.shape[1])[np.where(right, -np.inf, logits).argmax(1)]
    expected = right + runner_up / len(right)
    likelihoods = [(expected * log_softmax(logits / each, axis=1)).sum() for each in TEMPERATURES]
    return float(TEMPERATURES[np.argmax(likelihoods)])


def _validation_rows(training: Training, most: int) -> list[Example]:
    return seeded_sample([e for e in training.validation_examples if e.messages], most, training.seed)


def _right(training: Training, examples: Sequence[Example], labels: Sequence[str]) -> Floats:
    """A row for each example, with a 1 at its label if that is among these."""
    shown = [training.job.task.demonstration(example) for example in examples]
    answers = [each and each.messages[-1].get("content") for each in shown]
    return np.array([[answer == label for label in labels] for answer in answers], np.float32)
