"""The models that an evaluation compares, each with the prompt and the constraint that it gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tunewright.adapters.store import load_adapter
from tunewright.base.episodes import Example
from tunewright.base.errors import InputError
from tunewright.chat.constraints import ConstraintSetting
from tunewright.evaluate.held_out import HeldOut
from tunewright.host.context import Context
from tunewright.run.run import Run
from tunewright.tuned.interface import obeyed, settled
from tunewright.tuned.model import TunedModel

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


def open_adapters(sources: Mapping[str, str], context: Context, lead: str | None) -> dict[str, TunedModel]:
    """The `lead` adapter must fit the evaluation's base model. Any other may bring its own."""

    def opened(name: str, source: str) -> TunedModel:
        try:
            return TunedModel.open(source, context)
        except InputError:
            own = load_adapter(context.settings.locate(source)).base_model
            if name == lead or own in (None, context.model_name()):
                raise
            apart = context.shared(("base model", str(own)), lambda: context.with_settings(model=own))
            return TunedModel.open(source, apart)

    return {name: opened(name, source) for name, source in sources.items()}


def list_arms(
    run: Run,
    models: dict[str, TunedModel],
    candidates: Mapping[str, str],
    held_out: HeldOut,
    derived: ConstraintSetting,
) -> list[Arm]:
    """The base model first and the final adapter last. Models without one are spoken to as the last is.

    `derived` is the constraint for an adapter that recorded none, where the evaluated task gives none either.
    """
    job, context, examples = run.job, run.job.context, held_out.examples
    plain = TunedModel.open(None, context)

    def arm(name: str, tuned: TunedModel) -> Arm:
        posed = held_out.posed.get(name, examples)
        constraint = settled(tuned.constraint, job.task, examples)
        constraint = obeyed(derived if constraint == "auto" else constraint, context)
        prompt, model = tuned.prompt_for(posed), tuned.context.model_name()
        return Arm(name, model, posed, tuned, prompt, tuned.fixed_prompt, constraint, name)

    tuned = [arm(name, model) for name, model in models.items()]
    # A model that was not trained keeps the instructions that the examples give it.
    base = replace(tuned[-1], name=BASE, tuned=plain, fixed_prompt=False) if tuned else arm(BASE, plain)
    if replaces := tuned and tuned[-1].tuned.record.replaces:  # only the student does without that prompt
        base = replace(base, system_prompt=replaces.system_prompt)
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
