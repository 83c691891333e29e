"""The settings of a training stage."""

from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from tunewright.base.options import Options


class TrainOptions(Options):
    """The options of every training method. A stage whose options extend these takes `-o train.KEY=`."""

    trains: ClassVar[bool] = True

    start: str | None = Field(default=None, alias="from")
    """The adapter to start from: `base`, an earlier stage, a folder or a Hub id. By default it is the last
    stage that trained, or else the base model.
    """
    steps: PositiveInt | None = None
    """The number of training steps. Give this or `epochs`."""
    epochs: PositiveFloat | None = None
    """Passes over the examples. Without `steps`, SFT fits them to the data, and other methods make one."""
    limit: PositiveInt | None = None
    """Train on a seeded sample of this many examples."""
    batch_size: PositiveInt = 8
    """The number of examples in a step."""
    lr: PositiveFloat = 1e-3
    """The peak learning rate, which is reached after the warm-up and then decays linearly."""
    scaled_lr: PositiveFloat | None = None
    """A recipe's rate for a base model with large weights, such as SmolLM2. It is lowered in
    proportion for one with smaller weights, and holds unless `lr` is given.
    """
    warmup: float = Field(default=0.05, ge=0, le=1)
    """The share of the steps over which the learning rate rises to its peak."""
    rank: PositiveInt = 16
    """The LoRA rank."""
    alpha: PositiveFloat | None = None
    """LoRA's alpha. The update is scaled by alpha divided by the rank. By default twice the rank."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this global norm."""
    max_tokens: PositiveInt | None = None
    """SFT and DPO: the longest row, by default the model's context. GRPO: the longest reply."""
    too_long: Literal["drop", "cut"] = "drop"
    """SFT and DPO: whether an answer that passes the longest row is left out, or trained without its end."""
    token_budget: PositiveInt = 2048
    """The most tokens in one forward pass. It changes memory use, but never the gradient. Unless you set it,
    a GPU with room to spare takes up to 16,384.
    """
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. By default one is saved every two minutes."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints are kept. The one that validated best is kept too."""
    safeguard: bool = True
    """Validate from the start, keep the best step, go back with a lower rate after a divergence, and fail if
    training did only harm. In GRPO, a reply that breaks a reward function counts as its group's worst.
    """
    validate_every: PositiveInt | None = None
    """Steps between validations. By default a stage validates up to four times after its start."""
    validation_limit: PositiveInt | None = None
    """Validate on a seeded sample of this many examples. By default 16 to 200, by the stage's length,
    and 200 with `validate_every`.
    """

    @property
    def has_rate(self) -> bool:
        """Whether the user or a recipe has set the rate, so that the stage need not choose one."""
        return "lr" in self.model_fields_set or self.scaled_lr is not None

    @model_validator(mode="after")
    def _steps_or_epochs(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class SftOptions(TrainOptions):
    """The options of supervised fine-tuning."""

    lr: PositiveFloat = 1e-3
    """The peak learning rate. Unless you set it, it is lowered for a base model with small weights."""
    unlabelled: Path | None = None
    """A file of inputs without answers. An encoder also learns its surest guesses for them, if that helps."""
    episodes: str | None = None
    """An earlier `rank` or `rollout` stage, whose best episodes take the place of the task's answers."""
    min_score: float = 0.7
    """With `episodes`, only episodes with at least this score are imitated."""

    @model_validator(mode="after")
    def _score_needs_episodes(self) -> Self:
        if self.episodes is None and self.min_score != SftOptions.model_fields["min_score"].default:
            raise ValueError("min_score goes with `episodes`; for a ranked file use -o min_score=X")
        return self


class DpoOptions(TrainOptions):
    """The options of direct preference optimisation."""

    lr: PositiveFloat = 5e-5
    """The peak learning rate, which is reached after the warm-up and then decays linearly."""
    beta: PositiveFloat = 0.1
    """How closely the adapter is held to the one that it starts from."""


class GrpoOptions(TrainOptions):
    """The options of group relative policy optimisation."""

    lr: PositiveFloat = 1e-4
    """The peak learning rate. Unless you set it, a small model that starts from its base takes up to 3e-4."""
    group_size: int = Field(default=8, ge=2)
    """How many times each example is played in a step."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature."""
    loss: Literal["dapo", "dr_grpo", "grpo"] = "dapo"
    """What the loss is divided by: the step's tokens (dapo), a constant (dr_grpo) or each episode's tokens
    (grpo).
    """
    beta: NonNegativeFloat = 0.0
    """The weight of the KL penalty against the starting adapter."""
    epsilon: PositiveFloat = 0.2
    """How far the probability ratio may move before it is clipped."""
    iterations: PositiveInt = 1
    """The number of optimiser updates on each batch of episodes."""
    scale_rewards: bool = True
    """Divide advantages by their group's standard deviation."""
    reward_temperature: PositiveFloat | None = None
    """Take advantages from a softmax of the rewards at this temperature, in place of `scale_rewards`. A rare
    success then weighs as much as a common one.
    """
    resample: bool = True
    """Replace a solved group with another example's, and try detours where a group has settled on a poorer
    reply. It is off with a judge, with `turn_credit`, and on the backends `tinker` and `trl`.
    """
    learn_constraint: bool = True
    """Under a constraint, also teach the model to keep to it unaided, so that the adapter works without."""
    exploration: NonNegativeFloat = 0.0
    """Under a constraint, how strongly each choice is pulled towards even odds, so that the model keeps
    trying every option. The pull fades in the second half of the run.
    """
    turn_credit: float = Field(default=0.0, ge=0, le=1)
    """The share of a turn's advantage that comes from its own reward, in a task that pays each turn. The rest
    comes from the episode's reward.
    """
    max_ungraded: float = Field(default=0.1, ge=0, le=1)
    """Stop when more than this share of the episodes could not be graded."""
    patience: PositiveInt | None = 20
    """Stop after this many steps in a row in which every group was tied."""
