"""The settings of a training stage."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from tunewright.base.options import Options


class TrainOptions(Options):
    """The options of every training method. A stage whose options extend these takes `-o train.KEY=`."""

    trains: ClassVar[bool] = True

    start: str | None = Field(default=None, alias="from")
    """`base`, an earlier stage or an adapter. By default the last stage that trained, else the base."""
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    """Passes over the examples. Without `steps`, SFT fits them to the data, and other methods make one."""
    limit: PositiveInt | None = None
    """Train on a seeded sample of this many examples."""
    batch_size: PositiveInt = 8
    """Examples a step."""
    lr: PositiveFloat = 1e-3
    """The peak rate, reached after the warm-up and then lowered linearly."""
    warmup: float = Field(default=0.05, ge=0, le=1)
    """The share of steps over which the rate rises."""
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None
    """By default twice the rank."""
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    max_tokens: PositiveInt | None = None
    """SFT and DPO: the longest row, by default the model's context. GRPO: the longest reply."""
    token_budget: PositiveInt = 2048
    """Tokens in one forward pass. It changes memory use, never the gradient."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. By default one is saved every two minutes."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest stay on disk. The best validated one stays too."""
    validate_every: PositiveInt | None = None
    """Steps between validations. The stage then yields its best checkpoint, not its last."""
    validation_limit: PositiveInt = 200
    """Validate on a seeded sample of this many examples."""

    @model_validator(mode="after")
    def _steps_or_epochs(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class SftOptions(TrainOptions):
    episodes: str | None = None
    """An earlier `rank` or `rollout` stage, whose best episodes take the place of the task's answers."""
    min_score: float = 0.7
    """With `episodes`: the least score of an episode that is imitated."""
    from_data: list[Literal["epochs", "batch_size", "rank"]] | None = None
    """The options that are chosen to fit the training rows. By default, those of the three not given."""

    earlier_defaults: ClassVar[Mapping[str, Any]] = {"from_data": []}

    @model_validator(mode="after")
    def _leave_the_rest_to_the_data(self) -> Self:
        if self.from_data is None:
            given = {name for name in self.model_fields_set if getattr(self, name) is not None}
            keys = ("epochs", "batch_size", "rank")
            # A number of steps was chosen with the plain batch size and rank in mind.
            self.from_data = [] if self.steps else [key for key in keys if key not in given]
        return self

    @model_validator(mode="after")
    def _score_needs_episodes(self) -> Self:
        if self.episodes is None and self.min_score != SftOptions.model_fields["min_score"].default:
            raise ValueError("min_score goes with `episodes`; for a ranked file use -o min_score=X")
        return self


class DpoOptions(TrainOptions):
    lr: PositiveFloat = 5e-5
    """The peak rate, reached after the warm-up and then lowered linearly."""
    beta: PositiveFloat = 0.1
    """How closely the adapter is held to the one that it starts from."""


class GrpoOptions(TrainOptions):
    lr: PositiveFloat = 1e-4
    """The peak rate, reached after the warm-up and then lowered linearly."""
    group_size: int = Field(default=8, ge=2)
    """Times that each example is played."""
    temperature: PositiveFloat = 1.0
    loss: Literal["dapo", "dr_grpo", "grpo"] = "dapo"
    """Divide by the step's tokens, by a constant, or by each episode's tokens."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL penalty against the starting adapter."""
    epsilon: PositiveFloat = 0.2
    """How far the probability ratio may move before it is clipped."""
    iterations: PositiveInt = 1
    """Updates made from each batch of episodes."""
    scale_rewards: bool = True
    """Divide advantages by their group's standard deviation."""
    max_ungraded: float = Field(default=0.1, ge=0, le=1)
    """Stop when more than this share of the episodes could not be graded."""
