"""SmolLM2-135M-Instruct itself: its tokenizer, its template and its weights."""

import numpy as np
import pytest

from tunewright import Context, Row, Settings, generate_replies, train_adapter
from tunewright.adapters.models import SMALL_MODEL

pytestmark = pytest.mark.real_model


def test_the_fast_path_gives_the_plain_log_probabilities():
    def logprobs(fast):
        options = {"backend.fast": fast, "backend.dtype": "float32"}
        with Context(Settings(model=SMALL_MODEL, backend="torch", options=options)) as context:
            model = context.load_model()
            assert model.policy.shares_prefix is fast
            prompt, _ = model.template.prompt([{"role": "user", "content": "Name a colour."}])
            replies = [prompt + model.template.encode(text) for text in ("Red.", "Blue, I think.")]
            rows = [Row(tokens, range(len(prompt), len(tokens))) for tokens in replies]
            return np.concatenate(model.policy.logprobs([rows], None))

    np.testing.assert_allclose(logprobs(True), logprobs(False), atol=1e-3)


def test_a_few_steps_teach_the_reply_format(tmp_path):
    settings = {
        "task": "should-respond",
        "model": SMALL_MODEL,
        "backend": "torch",
        "options": {"train_rows": 24},
    }
    run = train_adapter(tmp_path / "run", steps=12, batch_size=1, lr=2e-3, **settings)
    base, tuned = generate_replies("Ann: Bot, hello", [run.folder], backend="torch", max_tokens=16)["replies"]
    assert tuned["text"].startswith("<response><action>") and tuned["text"].endswith("</action></response>")
    assert not tuned["truncated"] and base["text"] != tuned["text"]
