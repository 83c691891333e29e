"""Options of the tasks that split a user's file."""

from typing import Self

from pydantic import Field, model_validator

from tunewright import Options


class ShareOptions(Options):
    test_share: float = Field(default=0.1, ge=0, lt=1)
    """The share of a file's rows held out for the test, unless there is a test file."""
    validation_share: float = Field(default=0.05, ge=0, lt=1)
    """The share held out for validation."""

    @model_validator(mode="after")
    def _leaves_training_rows(self) -> Self:
        if self.test_share + self.validation_share >= 1:
            raise ValueError("test_share and validation_share leave nothing to train on")
        return self
