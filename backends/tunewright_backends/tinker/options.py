"""The settings of the tinker backend."""

from pydantic import PositiveFloat, PositiveInt

from tunewright import Options


class TinkerOptions(Options):
    """What `-o backend.KEY=VALUE` sets."""

    token_cap: PositiveInt | None = None
    """Stop before the run's tokens exceed this number. Tokens used before a resume count too."""
    timeout: PositiveFloat = 900
    """Seconds to wait for any one answer from Tinker."""
    checkpoint_days: PositiveInt = 7
    """How long Tinker stores a checkpoint for resuming. The result of a stage is stored until deleted."""
