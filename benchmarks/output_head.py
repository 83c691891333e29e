"""The memory that a training pass adds for 2,048 targets at Qwen's vocabulary.

Run it with `python -m benchmarks.output_head`. The model is tiny apart from its output head.
"""

import tempfile
from pathlib import Path

import click

from benchmarks.measure import Result, alone, peak_gb
from tunewright import Context, Row, Settings
from tunewright.adapters.adapter import new_adapter
from tunewright.compute.policy import State
from tunewright.testing import make_tiny_model
from tunewright.train.losses import CrossEntropy

VOCABULARY, ROWS, TARGETS_IN_A_ROW = 151_936, 16, 128


def make_model(folder: Path) -> Result:
    return {"model": make_tiny_model(folder, vocab_size=VOCABULARY, hidden_size=16, num_attention_heads=2)}


def one_pass(model: str, backend: str) -> Result:
    with Context(Settings(backend=backend, options={"backend.fast": False})) as context:
        policy = context.backend().load(model)
        policy.set_state(State(new_adapter(policy.linear_shapes(), 4, 8, 0)))
        tokens = range(TARGETS_IN_A_ROW + 1)
        before = peak_gb()
        policy.forward_backward([[Row(tokens, tokens[1:], 1)]] * ROWS, CrossEntropy())
        return {"added_gb": peak_gb() - before}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny = alone(make_model, Path(scratch))["model"]
        for name in ("torch", "mlx"):
            click.echo(f"{name}: {alone(one_pass, tiny, name)['added_gb']:.2f} GB")
