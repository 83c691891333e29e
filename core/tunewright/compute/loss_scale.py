"""Loss scaling, which keeps small gradients from vanishing in float16."""

from collections.abc import Iterator

FIRST_SCALE = 2.0**16
PASSES_TO_GROW = 200


class LossScale:
    """The factor by which a loss is multiplied before its backward pass, and its gradient divided after."""

    def __init__(self) -> None:
        self.value = FIRST_SCALE
        self._passes = 0

    def attempts(self) -> Iterator[float]:
        """Ever smaller factors, down to 1. Take the next if the gradient overflowed, and lose no step."""
        self._passes += 1
        if self._passes % PASSES_TO_GROW == 0:
            self.value = min(4 * self.value, FIRST_SCALE)
        yield self.value
        while self.value > 1:
            self.value /= 4
            yield self.value
