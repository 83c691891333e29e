"""The settings of a prompt search."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from tunewright.base.options import Options


class PromptOptions(Options):
    """The options of `optimize-prompt`."""

    budget: PositiveInt = 600
    """The most episodes that the search may play. The final test is not counted."""
    rounds: PositiveInt = 20
    """The most rewrites to ask for."""
    validation_limit: PositiveInt = 50
    """Prompts are compared on one seeded sample of this many validation examples."""
    batch_size: PositiveInt = 8
    """Training examples from which each rewrite is made. It must score higher on them to be validated."""
    temperature: NonNegativeFloat = 0.0
    """The temperature at which the model replies."""
    max_tokens: PositiveInt | None = None
    """The longest reply. By default the task decides."""
    concurrency: PositiveInt = 64
    """Episodes in play at once."""
    max_ungraded: float = Field(default=0.1, ge=0, le=1)
    """Stop when more than this share of the episodes could not be graded."""
