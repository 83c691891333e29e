import asyncio
import itertools
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from tunewright import TRAINABLE, Choices, Context, InputError, JsonSchema, Regex, Row, Settings, load_adapter
from tunewright.base.process import map_bounded
from tunewright.chat.constraints import read_constraint
from tunewright.chat.grammar import ConstraintFailed
from tunewright.chat.model import ChatRequest, Sampling
from tunewright.chat.rows import turn_rows
from tunewright.compute.masks import mask_of
from tunewright.compute.policy import State
from tunewright.train.losses import CrossEntropy

LABELS = ["card", "card_lost", "cash", "top up", "top down", "é"]
SCHEMA = {
    "type": "object",
    "properties": {"category": {"enum": ["a", "bb"]}, "count": {"type": "integer"}},
    "required": ["category", "count"],
    "additionalProperties": False,
}
PATTERN = r"[ab]{2} and then [0-9]{1,3}"
CASES = {
    "choices": (Choices(LABELS), lambda text: text in LABELS),
    "schema": (JsonSchema(SCHEMA), lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    "regex": (Regex(PATTERN), lambda text: re.fullmatch(PATTERN, text)),
}
BACKENDS = {"fast": ("torch", True), "plain": ("torch", False), "mlx": ("mlx", True)}


@pytest.fixture(scope="module", params=BACKENDS)
def context(request, tiny_model, echo_run):
    backend, fast = BACKENDS[request.param]
    pytest.importorskip(backend)
    with Context(Settings(model=tiny_model, backend=backend, options={"backend.fast": fast})) as context:
        context.load_model().policy.set_state(State(load_adapter(echo_run)))
        yield context


def complete(context, constraint, count=6, adapter=None, **sampling):
    def ask(seed):
        messages = [{"role": "user", "content": f"Row {seed * 37}"}]
        request = ChatRequest(messages, Sampling(**sampling), seed, adapter, constraint=constraint)
        return context.load_model().complete(request)

    return context.wait(map_bounded(ask, range(count), count))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_random_models_replies_are_valid_or_marked_as_truncated(context, case, temperature):
    constraint, is_valid = CASES[case]
    replies = complete(context, constraint, max_tokens=60, temperature=temperature)
    whole = [reply.message["content"] for reply in replies if reply.finish == "stop"]
    assert all(map(is_valid, whole)) and (whole or case == "schema")
    assert all(len(reply.turn.tokens) == 60 for reply in replies if reply.finish != "stop")
    cut = complete(context, constraint, max_tokens=2, temperature=temperature)
    assert {(reply.finish, len(reply.turn.tokens)) for reply in cut} == {("length", 2)}


@pytest.mark.parametrize("case", CASES)
def test_the_sampler_and_the_trainer_agree_on_log_probabilities(context, case):
    replies = complete(context, CASES[case][0], 3, TRAINABLE, max_tokens=40, temperature=0.7)
    policy, rows = context.load_model().policy, [turn_rows([reply.turn])[0] for reply in replies]
    for reply, row, trained in zip(replies, rows, policy.logprobs([rows], TRAINABLE, 0.7), strict=True):
        sampled = dict(enumerate(reply.turn.logprobs, len(reply.turn.prompt)))
        np.testing.assert_allclose(trained, [sampled.pop(at) for at in row.targets], atol=2e-4)
        assert sampled and set(sampled.values()) == {0}  # the forced tokens
    loss = policy.forward_backward([rows], CrossEntropy(0.7))["loss"]
    policy.zero_grad()
    assert loss == pytest.approx(-sum(sum(reply.turn.logprobs) for reply in replies), rel=1e-3)


def test_the_gradient_under_masks_is_the_same_on_the_fast_and_the_plain_path(tiny_model, echo_run):
    rows = [Row([5, 6, 7, token], [2, 3], masks=[None, mask_of([token, 40, 41])]) for token in (8, 9)]
    gradients = []
    for fast in (True, False):
        policy = Context(Settings(backend="torch", options={"backend.fast": fast})).backend().load(tiny_model)
        policy.set_state(State(load_adapter(echo_run)))
        policy.forward_backward([rows], CrossEntropy())
        gradients.append(np.concatenate([tensor.grad.flatten() for tensor in policy.parameters.values()]))
    assert np.abs(gradients[0]).max() > 0.01
    np.testing.assert_allclose(*gradients, atol=1e-4)


def test_the_answer_is_the_likeliest_whole_label_and_not_the_greedy_one(context):
    labels = [*map("".join, itertools.product("ab", "cdefgh")), "x", "y", "z"]
    model, differs = context.load_model(), 0
    for reply in complete(context, Choices(labels), 8):
        prompt, encode = reply.turn.prompt, model.template.encode
        masks = [mask_of(encode("abxyz")), mask_of(encode("cdefgh"))]
        rows = [
            Row(
                prompt + encode(label),
                range(len(prompt), len(prompt) + len(label)),
                masks=masks[: len(label)],
            )
            for label in labels
        ]
        scores = dict(zip(labels, model.policy.logprobs([rows], None), strict=True))
        best = max(labels, key=lambda label: scores[label].sum())
        assert sum(math.exp(values.sum()) for values in scores.values()) == pytest.approx(1, abs=1e-4)
        assert reply.message["content"] == best
        assert reply.confidence == pytest.approx(math.exp(scores[best].sum()), rel=1e-3)
        differs += best[0] != max(labels, key=lambda label: scores[label][0])[0]
    assert differs


def test_forced_tokens_are_fed_as_prompt(context, monkeypatch):
    policy, asked = context.load_model().policy, []
    monkeypatch.setattr(
        policy, "submit", lambda r, submit=policy.submit: asked.append(replace(r)) or submit(r)
    )
    [reply] = complete(context, Regex(PATTERN), 1, temperature=1)
    assert len(asked) == 2 and list(asked[1].prompt) == reply.turn.prompt + reply.turn.tokens[:12]


@pytest.mark.parametrize("constraint", [Regex("(?=a)b"), JsonSchema({"type": "nothing"})])
def test_a_constraint_that_does_not_compile_is_refused(context, constraint):
    with pytest.raises(InputError, match="cannot be used"):
        complete(context, constraint)


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_matcher_that_fails_midway_fails_its_own_request_alone(context, monkeypatch, threaded, nested):
    wide = {"type": "object", "properties": {f"f{n}": {"type": "integer"} for n in range(501)}}
    if nested:  # then it fails inside the backend's step, after a sampled token
        wide = {"type": "array", "prefixItems": [{"enum": [1, 2]}, wide], "minItems": 2}
    model, messages = context.load_model(), [{"role": "user", "content": "Row 0"}]
    monkeypatch.setattr(model.batcher, "executor", ThreadPoolExecutor(1) if threaded else None)

    async def both():
        requests = (ChatRequest(messages, constraint=c) for c in (JsonSchema(wide), Regex("[ab]{60}")))
        return await asyncio.gather(*map(model.complete, requests), return_exceptions=True)

    failed, other = context.wait(both())
    assert isinstance(failed, ConstraintFailed) and "max is 2000" in str(failed)
    assert other.finish == "stop" and re.fullmatch("[ab]{60}", other.message["content"])


def test_every_form_of_the_setting(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    assert read_constraint(str(tmp_path / "schema.json")) == JsonSchema(SCHEMA)
    assert read_constraint("choices:a, b") == Choices(["a", "b"]) and read_constraint("regex:a:b") == Regex(
        "a:b"
    )
    assert all(read_constraint(Settings(constraint=c).constraint) == c for c, _ in CASES.values())
    with pytest.raises(InputError, match="choices:A,B"):
        read_constraint("shema.json")
