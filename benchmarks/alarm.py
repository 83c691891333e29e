"""How often the alarm of `serve --audit` is false, and how soon it is right, in a seeded simulation.

    python -m benchmarks.alarm [RUNS]

The bound is 5%. The rival is the exact binomial test of all audits so far, looked at after each one.
"""

import sys

import numpy as np
from scipy.stats import binom

from tunewright.evaluate.threshold import RISK, Alarm

BOUND, GOOD, AFTER = 0.05, 50_000, 5_000


def first_alarm(wrong: np.ndarray) -> float:
    """The number of audits after which the alarm sounds, or infinity."""
    alarm = Alarm(BOUND)
    for each in wrong.tolist():
        alarm.observe(each)
        if alarm.sounds:
            return alarm.audits
    return np.inf


def draw(seed: int, good: int, bad: int, error: float = 0.15) -> np.ndarray:
    """Audits that are exactly at the bound, and then some at a higher error."""
    return np.random.default_rng(seed).random(good + bad) < np.repeat([BOUND, error], [good, bad])


def main(runs: int) -> None:
    most = binom.isf(RISK, np.arange(1, 2 * GOOD + 1), BOUND)

    def binomial(wrong: np.ndarray) -> float:
        over = np.flatnonzero(wrong.cumsum() > most[: len(wrong)])
        return over[0] + 1 if len(over) else np.inf

    for name, test in [("alarm", first_alarm), ("binomial test", binomial)]:
        false = sum(np.isfinite(test(draw(seed, 2 * GOOD, 0))) for seed in range(runs))
        print(f"{name}: false in {false} of {runs} runs of {2 * GOOD:,} audits")
        for good, error in [(0, 0.15), (GOOD, 0.15), (0, 0.08)]:
            delays = np.array([test(draw(seed, good, AFTER, error)) for seed in range(runs // 4)]) - good
            print(
                f"  {error:.0%} after {good:,} good audits: a median of {np.median(delays[delays > 0]):.0f}"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 400)
