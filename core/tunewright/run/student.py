"""Choosing the student: a sentence encoder or a language model, and which encoder."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, cast

import numpy as np

from tunewright.adapters.models import MULTILINGUAL_ENCODER, default_encoder, find_model
from tunewright.base.earlier_split import EarlierSplit, row_keys
from tunewright.base.episodes import Example, Split
from tunewright.base.errors import InputError
from tunewright.base.seeds import seeded_sample
from tunewright.base.terminal import quietly
from tunewright.chat.encoder import MOST_CHARACTERS, EncoderModel, prompt_text
from tunewright.compute.world import launched_as
from tunewright.data.reader import own_splits
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.records.run import Recipe, RunRecord
from tunewright.tuned.head import Answers, read_answers

log = logging.getLogger(__name__)

ENCODER_STAGES = ("sft", "eval", "learning-curve", "publish")
DECODER_OPTIONS = ("max_tokens", "too_long", "episodes", "scaled_lr")
DECODER_SETTINGS = ("system_prompt", "constraint", "thinking", "template_arguments", "rewards")
ENCODER_BACKEND_OPTIONS = ("device", "dtype", "timeout_minutes")
SPEAKER = re.compile(r"^(\S[^:\n]{0,30}): ", re.MULTILINE)
TRIAL_ROWS, FEWEST_TRIAL_ROWS, TRIAL_CHARACTERS = 800, 100, 800_000
NEED_HELD_OUT_ROWS = {
    *("test_share", "validation_share", "validate_every", "validation_limit", "split"),
    *("adapters", "candidates", "predictions"),  # these cannot be trained anew on each fold
}
NOISE = 0.5  # of a balanced skill, where the rarest label has one row
FEW_ROWS = 20  # for each label
# The share of a constant answer's errors that a frozen encoder must avoid. It sees little of who said what.
LEAST_SKILL, LEAST_SKILL_IN_CHATS = 0.1, 0.9


def choose_student(job: Job, given: Mapping[str, Mapping[str, Any]], earlier: RunRecord | None) -> str | None:
    """Write the student, its model and its backend into the settings. Returns the reason for a choice.

    `given` holds the options of each stage, and `earlier` is the run that is resumed.
    """
    recipe, context = job.settings, job.context
    assert isinstance(recipe, Recipe)
    trains = any(stage.kind == "sft" for stage in recipe.stages)
    if earlier and not recipe.model and recipe.student in ("auto", earlier.student):
        recipe.student = earlier.student
        recipe.model = earlier.base_model if earlier.student == "encoder" else None
    obstacle, reason = _obstacle(recipe, given), earlier.student_reason if earlier else None
    if (unlabelled := any(options.get("unlabelled") for options in given.values())) and not recipe.model:
        recipe.student = "encoder" if recipe.student == "auto" else recipe.student
    if recipe.model:
        kind: Any = "encoder" if context.is_encoder() else "decoder"
        if recipe.student not in ("auto", kind):
            raise InputError(
                f"--student is {recipe.student}, but the model '{recipe.model}' is the other kind. "
                "Leave out one of the two. --from also sets the model."
            )
        recipe.student = kind
    if unlabelled and recipe.student == "decoder":
        raise InputError(
            "Only an encoder learns from --unlabelled. Leave that out, or use --student encoder."
        )
    if recipe.student == "encoder" and obstacle and any(stage.kind != "eval" for stage in recipe.stages):
        raise InputError(f"The student is an encoder, but {obstacle}. Train with --student decoder.")
    if not recipe.model and recipe.student != "decoder":
        if recipe.student == "auto" and (obstacle or not trains):
            recipe.student, reason = "decoder", obstacle if trains else None
        else:
            # An encoder runs on torch, which gets the `backend.` options only while it is the chosen one.
            chosen, recipe.backend = recipe.backend, "torch"
            recipe.model, reason = _trial(job, must=recipe.student == "encoder")
            recipe.backend = chosen
            recipe.student = "encoder" if recipe.model else "decoder"
        if reason:
            log.info(f"Student: the {recipe.student} {context.model_name()}, as {reason}.")
    if recipe.student == "encoder":
        recipe.backend = recipe.backend or "torch"
    return reason


def _obstacle(recipe: Recipe, given: Mapping[str, Mapping[str, Any]]) -> str | None:
    """What the user asked for that only a language model can do."""
    if recipe.backend not in (None, "torch"):
        return f"the backend {recipe.backend} runs only language models"
    defaults = {key: Recipe.model_fields[key].default for key in DECODER_SETTINGS}
    asked = [key for key in DECODER_SETTINGS if getattr(recipe, key) != defaults[key]]
    asked += [f"backend.{key}" for key in recipe.section("backend") if key not in ENCODER_BACKEND_OPTIONS]
    for stage in recipe.stages:
        if stage.kind not in ENCODER_STAGES:
            return f"{stage.kind} needs a language model"
        options = given[stage.name] if stage.kind == "sft" else {}
        asked += [key for key in DECODER_OPTIONS if options.get(key) not in (None, "drop")]
        if not recipe.model and options.get("from") not in (None, "base", *given):
            return "training starts from an adapter"
    return f"the option {asked[0]} needs a language model" if asked else None


def _trial(job: Job, must: bool) -> tuple[str | None, str]:
    """The encoder to train, or None for the decoder, and why. With `must`, it is an encoder."""
    examples = job.examples("train")
    try:
        answers = read_answers(job.task, examples)
        sample = _trial_rows(examples)
        texts = [prompt_text(example.messages)[:MOST_CHARACTERS] for example in sample]
        encoders = _fitting_encoders(job.context, texts)
    except InputError as error:
        if must:
            raise
        return None, str(error).partition(". ")[0].replace("The ", "the ", 1)
    is_chat = _are_chats(sample)
    if has_few_rows(answers, examples):  # a trial would be mostly noise
        if is_chat and not must:
            return None, "the inputs are conversations"
        return next(iter(encoders)), f"the rows are few{', and not in English' * (len(encoders) > 1)}"
    expected = answers.expected(sample)
    skills = {name: _skill(encoder.vectors(texts), expected) for name, encoder in encoders.items()}
    best = max(skills, key=lambda name: skills[name] + 0.05 * (name == MULTILINGUAL_ENCODER))
    for name in skills.keys() - {best}:
        job.context.unload_model(name)
    found = f"avoided {max(skills[best], 0):.0%} of a constant answer's errors in a trial"
    least = LEAST_SKILL_IN_CHATS if is_chat else LEAST_SKILL if answers.head.shape == "label" else -np.inf
    if skills[best] < least and not must:
        job.context.unload_model(best)
        return None, f"{'the inputs are conversations, and ' * is_chat}a frozen encoder {found}"
    language = "the rows are not in English, " * (best == MULTILINGUAL_ENCODER)
    return best, f"{language}the shape is {answers.head.shape}, and untrained it {found}"


def _trial_rows(examples: Sequence[Example]) -> list[Example]:
    """Fewer rows where they are long, since the part that decides may come last."""
    sample = seeded_sample(examples, TRIAL_ROWS, 0)
    characters = sum(len(prompt_text(example.messages)) for example in sample)
    return seeded_sample(
        sample, max(len(sample) * TRIAL_CHARACTERS // (characters + 1), FEWEST_TRIAL_ROWS), 0
    )


def with_all_rows(job: Job, given: Mapping[str, Mapping[str, Any]]) -> Job:
    """The job or, where a new encoder has too few rows to hold any out, one that trains on them all."""
    recipe = cast(Recipe, job.settings)
    kinds, asked = [stage.kind for stage in recipe.stages], {key for each in given.values() for key in each}
    asked |= {key for key in recipe.options if key.endswith("_share")}
    if (
        recipe.student != "encoder"
        or recipe.earlier_split
        or kinds.count("sft") != 1
        or ("eval" in kinds and not recipe.test_data and launched_as()[1] > 1)  # folds need a single process
        or not recipe.data
        or own_splits(recipe.locate(recipe.data))
        or any(options.get("from", "base") != "base" for options in given.values())
        or asked & NEED_HELD_OUT_ROWS
    ):
        return job
    examples = job.examples("train")
    if not has_few_rows(read_answers(job.task, examples), examples):
        return job
    for side in ("validation",) if recipe.test_data else ("validation", "test"):
        with suppress(InputError):
            examples += job.examples(cast(Split, side))
    recipe.earlier_split = EarlierSplit("this run", dict.fromkeys(row_keys(examples), "train"))
    verdict = " `eval` takes its verdict from cross-validation, or from new rows."
    with quietly():
        trained = (whole := Job(job.context)).examples("train")
        with suppress(InputError):  # a test file, or rows that their file marks, stay apart
            verdict = "" if whole.examples("test") else verdict
    log.info(f"The rows are too few to hold any out, so all {len(trained):,} are trained on.{verdict}")
    return whole


def has_few_rows(answers: Answers, examples: Sequence[Example]) -> bool:
    """Whether the rows are too few to hold any out."""
    return answers.head.shape == "label" and len(examples) <= FEW_ROWS * len(answers.head.labels)


def frozen_encoder(context: Context, texts: Sequence[str]) -> EncoderModel:
    """The base model if that is an encoder, or else the default one for the language of these texts."""
    if context.is_encoder():
        return _load(context, context.model_name())
    return next(iter(_fitting_encoders(context, texts).values()))


def _fitting_encoders(context: Context, texts: Sequence[str]) -> dict[str, EncoderModel]:
    """The default encoder, after the multilingual one if the texts are not in English."""
    if not (names := list(filter(None, dict.fromkeys([default_encoder(texts), default_encoder()])))):
        raise InputError("TUNEWRIGHT_ENCODER is none. Name an encoder with --model.")
    return {name: _load(context, name) for name in names}


def _load(context: Context, name: str) -> EncoderModel:
    if not find_model(name).is_encoder:
        raise InputError(f"The model '{name}' is no encoder. Name one such as {MULTILINGUAL_ENCODER}.")
    model = context.load_model(name, "torch")
    assert isinstance(model, EncoderModel)
    return model


def _are_chats(examples: Sequence[Example]) -> bool:
    """Whether many inputs have several turns. Speakers repeat or change places, and columns' names do not."""
    named = [tuple(SPEAKER.findall(prompt_text(example.messages))) for example in examples]
    pairs = {pair for names in named for pair in pairwise(names)}
    take_turns = sum(any((b, a) in pairs for a, b in pairwise(names)) for names in named) > len(named) / 10
    chats = [len(e.asked()) > 1 or (take_turns and len(n) > 1) for e, n in zip(examples, named, strict=True)]
    return sum(chats) > len(examples) / 4


def _skill(vectors: Any, expected: Any) -> float:
    """The share of a constant answer's errors that a linear model avoids, each row held out in its turn."""
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import KFold, cross_val_predict

    folds = KFold(min(5, len(vectors)), shuffle=True, random_state=0)  # a file may be sorted by label
    scores, shares = cross_val_predict(Ridge(0.3), vectors, expected, cv=folds), expected.mean(0)

    def skill(worth: Any, guesses: Any) -> float:
        right, constant = worth[range(len(worth)), guesses].mean(), worth.mean(0).max()
        return float((right - constant) / max(worth.max(1).mean() - constant, 1e-9))

    # A rare label seldom wins outright, so it is also tried with all labels weighing the same.
    balanced = skill(expected / np.maximum(shares, 1e-9), (scores - shares).argmax(1))
    return max(
        skill(expected, scores.argmax(1)),
        balanced - NOISE / np.sqrt(shares[shares > 0].min() * len(expected)),
    )
