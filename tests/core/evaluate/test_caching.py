"""What a second evaluation samples again."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tunewright import Context, Settings
from tunewright.chat.model import ChatRequest, Sampling
from tunewright.evaluate.runner import cached_replies
from tunewright_backends.torch.policy import TorchPolicy


@pytest.fixture
def asked(monkeypatch):
    """The adapter of each request that reaches the model."""
    adapters, submit = [], TorchPolicy.submit
    monkeypatch.setattr(
        TorchPolicy, "submit", lambda self, request: adapters.append(request.adapter) or submit(self, request)
    )
    return adapters


def test_a_second_evaluation_samples_only_from_the_adapter(cli, echo_run, asked, tmp_path):
    def evaluate(out, *flags):
        asked.clear()
        cli("eval", "--adapter", f"tuned={echo_run}", "--limit", 6, "--out", tmp_path / out, *flags)
        return set(asked), [
            (tmp_path / out / name).read_text() for name in ("episodes.jsonl", "rivals.jsonl")
        ]

    first, second = evaluate("first"), evaluate("second")
    assert (first[0], second[0]) == ({None, "tuned"}, {"tuned"})
    assert first[1] == second[1]
    assert evaluate("uncached", "--no-cache") == first


def test_a_reply_is_reused_only_where_it_would_be_the_same(tiny_model, asked, tmp_path):
    model = str(shutil.copytree(tiny_model, tmp_path / "model"))
    request = ChatRequest([{"role": "user", "content": "Hello"}], Sampling(8, 1.0))

    def reply(request, **options):
        asked.clear()
        settings = Settings(model=model, backend="torch", options=options)
        with Context(settings) as context, cached_replies(context, model):
            completion = context.wait(context.load_model().complete(request))
        return completion.turn.tokens, completion.finish, bool(asked)

    early = replace(request, until=lambda text: True)
    assert reply(early)[1:] == ("stop", True)
    tokens, finish, sampled = reply(request)
    assert (len(tokens), finish, sampled) == (8, "length", True)
    assert reply(request) == (tokens, "length", False)
    assert reply(early) == (tokens[:1], "stop", False)
    assert reply(replace(request, seed=1))[2]
    assert reply(request, **{"backend.dtype": "bfloat16"})[2]
    os.utime(Path(model) / "model.safetensors", (0, 0))
    assert reply(request)[2]
