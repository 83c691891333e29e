"""The models that an evaluation compares, each with the prompt and the constraint that it gets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tunewright.adapters.adapter import Adapter
from tunewright.base.episodes import Example, Split
from tunewright.base.errors import InputError
from tunewright.chat.constraints import ConstraintSetting
from tunewright.evaluate.training_data import adapter_task_options, quietly, related_job, with_task_options
from tunewright.host.interface import apply_interface, obeyed, settled
from tunewright.host.job import Job
from tunewright.run.run import Run

log = logging.getLogger(__name__)
BASE = "base"


@dataclass(frozen=True)
class Arm:
    """One contestant: a model, perhaps with an adapter, and how it is spoken to."""

    name: str
    model: str
    examples: Sequence[Example]
    system_prompt: str | None = None
    constraint: ConstraintSetting = None
    adapter: str | None = None  # its source
    adapter_name: str | None = None  # the name under which the model holds it


def list_arms(
    run: Run,
    sources: Mapping[str, str],
    adapters: dict[str, Adapter],
    candidates: Mapping[str, str],
    split: Split,
    examples: Sequence[Example],
    derived: ConstraintSetting,
) -> list[Arm]:
    """The base model first and the final adapter last. Models without one are spoken to as the last is.

    `derived` is the constraint for an adapter that recorded none, where the evaluated task gives none either.
    """
    job, context = run.job, run.job.context
    final = next(reversed(adapters.values()), None)

    def arm(name: str, source: str | None) -> Arm:
        adapter = adapters.get(name)
        posed = _as_trained(job, name, adapter, final, split, examples)
        interface = apply_interface(adapter, job.settings, posed, adapters.values(), f"'{name}'")
        constraint = settled(interface.constraint, job.task, examples)
        constraint = obeyed(derived if constraint == "auto" else constraint, context)
        return Arm(
            name, context.model_name(), posed, interface.system_prompt, constraint, source, source and name
        )

    tuned = [arm(name, source) for name, source in sources.items()]
    base = replace(tuned[-1], name=BASE, adapter=None, adapter_name=None) if tuned else arm(BASE, None)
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
    adapter: Adapter | None,
    final: Adapter | None,
    split: Split,
    examples: Sequence[Example],
) -> Sequence[Example]:
    """The examples, posed with the adapter's own task options, such as its input columns.

    The evaluation took its options from the final adapter. Any others are the user's, and hold for all.
    """
    own, inherited = adapter_task_options(job, adapter), adapter_task_options(job, final)
    if adapter is None or adapter.record.task != job.name:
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
            other = related_job(job, {"options": with_task_options(job.settings, own | given)})
            posed = {example.id: example for example in other.examples(split)}
        if all(example.id in posed and posed[example.id].row == example.row for example in examples):
            return [replace(example, messages=posed[example.id].messages) for example in examples]
    except InputError as error:
        log.debug(error)
    log.warning(f"'{name}' was trained with other task options, which do not fit these examples.")
    return examples
