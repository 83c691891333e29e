"""The host's part of a GPU's decoding step, beside that of an earlier commit. It needs no GPU.

The network is left out, and the vocabulary is tiny, since their work is the device's. The commit bfa7fd9
needs `pip install ijson`.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import click

SOURCES = ["core", "backends", "plugins", "publish", "tasks"]
VOCABULARY, PROMPT, REPLY, GROUP = 151_936, 170, 256, 8


def step_milliseconds(model: str, replies: int) -> float:
    """The mean over whole replies, so that reading the prompts and retiring the replies count."""
    import torch

    from tunewright import Context, Settings
    from tunewright.compute.policy import Request
    from tunewright_backends.torch.fast import attention
    from tunewright_backends.torch.fast.decoder import Decoder
    from tunewright_backends.torch.fast.layer import Layer

    options = {"backend.device": "cpu", "backend.kernels": False, "backend.max_batch": replies}
    if hasattr(Decoder, "run"):  # on a GPU, all of `run` is one graph
        options["backend.fixed_shape"] = True
        stub = mock.patch.object(Decoder, "run", lambda _, tokens, *rest: torch.zeros(len(tokens), 64))
    else:
        attention.CPU_TILE, attention.CPU_CALL_COST = (
            attention.ACCELERATOR_TILE,
            attention.ACCELERATOR_CALL_COST,
        )
        stub = mock.patch.object(
            Layer, "__call__", lambda _, x, run, cache, keep: x if keep is None else x[keep]
        )
    policy = Context(Settings(backend="torch", options=options)).backend().load(model)
    for index in range(replies):
        prompt = random.Random(index // GROUP).choices(range(4, 260), k=PROMPT)
        policy.submit(Request(prompt, REPLY, temperature=1, seed=index))
    with stub:
        started, left = time.perf_counter(), replies * REPLY
        while left:
            left -= len(policy.step())
    return 1000 * (time.perf_counter() - started) / REPLY


def mask_milliseconds(replies: int) -> float:
    """From the constraints' bytes to the array that is copied to the device."""
    from tunewright.compute import masks

    build = getattr(masks, "packed_masks", masks.forbidden_tokens)
    rows, seconds = [random.randbytes(VOCABULARY // 8) for _ in range(replies)], []
    for _ in range(9):
        started = time.perf_counter()
        build(rows, VOCABULARY)
        seconds.append(time.perf_counter() - started)
    return 1000 * median(seconds)


@click.command(help=__doc__)
@click.option("--against", default="bfa7fd9", show_default=True, help="The commit to compare with.")
@click.option("--model", hidden=True)
def main(against: str, model: str | None) -> None:
    if model:
        steps = {f"step of {count}": step_milliseconds(model, count) for count in (64, 256, 512)}
        click.echo(json.dumps(steps | {"masks of 512": mask_milliseconds(512)}))
        return
    from tunewright.testing import make_tiny_model

    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", against, *SOURCES])
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        command = [sys.executable, "-P", __file__, "--model", make_tiny_model(Path(scratch, "model"))]
        earlier = os.environ | {"PYTHONPATH": os.pathsep.join(f"{scratch}/{name}" for name in SOURCES)}
        then, now = (json.loads(subprocess.check_output(command, env=env)) for env in (earlier, os.environ))
    for name, value in now.items():
        click.echo(f"{name}: {value:.2f} ms, against {then[name]:.2f} ms ({then[name] / value:.1f}x)")


if __name__ == "__main__":
    main()
