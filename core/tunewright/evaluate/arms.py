"""The models that an evaluation compares, each with the prompt and the constraint that it gets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tunewright.base.episodes import Example, Split
from tunewright.base.errors import InputError
from tunewright.base.settings import Settings
from tunewright.base.terminal import quietly
from tunewright.chat.constraints import ConstraintSetting
from tunewright.host.job import Job
from tunewright.run.run import Run
from tunewright.tuned.interface import obeyed, settled
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)
BASE = "base"


@dataclass(frozen=True)
class Arm:
    """One contestant: a model, perhaps with an adapter, and how it is spoken to."""

    name: str
    model: str
    examples: Sequence[Example]
    tuned: TunedModel
    system_prompt: str | None = None
    fixed_prompt: bool = False  # whether the examples' own system messages are dropped
    constraint: ConstraintSetting = None
    slot: str = "tuned"  # the name under which the model holds the adapter

    @property
    def adapter(self) -> str | None:
        """The adapter's source, if there is one."""
        return self.tuned.source


def list_arms(
    run: Run,
    models: dict[str, TunedModel],
    candidates: Mapping[str, str],
    split: Split,
    examples: Sequence[Example],
    derived: ConstraintSetting,
) -> list[Arm]:
    """The base model first and the final adapter last. Models without one are spoken to as the last is.

    `derived` is the constraint for an adapter that recorded none, where the evaluated task gives none either.
    """
    job, context = run.job, run.job.context
    plain = TunedModel.open(None, context)
    final = next(reversed(models.values()), plain)

    def arm(name: str, tuned: TunedModel) -> Arm:
        posed = _as_trained(job, name, tuned, final, split, examples)
        constraint = settled(tuned.constraint, job.task, examples)
        constraint = obeyed(derived if constraint == "auto" else constraint, context)
        prompt = tuned.prompt_for(posed)
        return Arm(name, context.model_name(), posed, tuned, prompt, tuned.fixed_prompt, constraint, name)

    tuned = [arm(name, model) for name, model in models.items()]
    # A model that was not trained keeps the instructions that the examples give it.
    base = replace(tuned[-1], name=BASE, tuned=plain, fixed_prompt=False) if tuned else arm(BASE, plain)
    full = [replace(base, name=name, model=job.settings.locate(model)) for name, model in candidates.items()]
    prompted = [
        replace(
            each,
            name=stage if each is base else f"{each.name}+{stage}",
            system_prompt=better or each.system_prompt,
        )
        for stage, better in run.prompts().items()
        for each in [base, *tuned[-1:]]
    ]
    return [base, *full, *prompted, *tuned]


def _as_trained(
    job: Job,
    name: str,
    tuned: TunedModel,
    final: TunedModel,
    split: Split,
    examples: Sequence[Example],
) -> Sequence[Example]:
    """The examples, posed with the adapter's own task options, such as its input columns.

    The evaluation took its options from the final adapter. Any others are the user's, and hold for all.
    """
    own, inherited = (
        Settings(options=each.record.settings.get("options", {})).task_options() for each in (tuned, final)
    )
    if tuned.record.task != job.name:
        return examples
    given = {
        key: value
        for key, value in job.resolved_settings()["options"].items()
        if key in job.task_options.model_fields_set and inherited.get(key) != value
    }
    if changed := [key for key in given if key in own and own[key] != given[key]]:
        log.warning(f"'{name}' is evaluated with another {', '.join(changed)} than it was trained with.")
    if own == inherited:
        return examples
    try:
        with quietly():
            others = {k: v for k, v in job.settings.options.items() if k not in job.settings.task_options()}
            other = Job(job.context.with_settings(options=others | own | given))
            posed = {example.id: example for example in other.examples(split)}
        if all(example.id in posed and posed[example.id].row == example.row for example in examples):
            return [replace(example, messages=posed[example.id].messages) for example in examples]
    except InputError as error:
        log.debug(error)
    log.warning(f"'{name}' was trained with other task options, which do not fit these examples.")
    return examples
