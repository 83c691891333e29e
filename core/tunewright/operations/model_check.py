"""`doctor --model`: whether one model works on this machine, tried on its real weights."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tunewright.adapters.adapter import new_adapter
from tunewright.adapters.models import find_model
from tunewright.base.arrays import Floats
from tunewright.base.episodes import Demonstration
from tunewright.base.errors import InputError
from tunewright.base.text import split_thought
from tunewright.chat.local import LocalModel
from tunewright.chat.model import ChatRequest, Sampling
from tunewright.chat.rows import demonstration_rows
from tunewright.chat.thoughts import tagged_thought
from tunewright.compute.policy import Adam, Row, State
from tunewright.host.context import Context, default_backend
from tunewright.host.registry import Registry
from tunewright.operations.doctor import error_cause
from tunewright.operations.keywords import open_context
from tunewright.train.estimate import training_memory
from tunewright.train.losses import CrossEntropy
from tunewright.train.trials import end_token_problem

TALK = [
    {"role": "system", "content": "Answer in a few words."},
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Blue."},
    {"role": "user", "content": "And a café in Zürich?"},
    {"role": "assistant", "content": "Café Odeon, I think."},
]
RANK, TOKENS = 16, 512
MEMORY_MARGIN = 1.5
Finding = tuple[bool, str]


def check_model(model: str, *, registry: Registry | None = None, **values: Any) -> list[dict[str, Any]]:
    """Try a model's template, end token, sampling, training and fast path. Keywords are those of `Settings`.

    Each finding has the `check`, whether it `passed`, and a `detail`.
    """
    with open_context({"model": model, **values}, "doctor", registry) as context:
        if not context.backend().local or context.backend().hosted:
            raise InputError("This backend runs no model on this machine. Use --backend torch or mlx.")
        return list(_findings(context))


def _findings(context: Context) -> Iterator[dict[str, Any]]:
    checks: Mapping[str, Callable[[Context], Finding]] = {
        "template round trip": _round_trip,
        "end token": _end_token,
        "sampler against trainer": _sampler,
        "memory against the estimate": _memory,
        "fast path against plain": _fast_path,  # last, as it loads the model again
    }
    _model(context)
    for name, check in checks.items():
        try:
            passed, detail = check(context)
        except Exception as error:
            passed, detail = False, error_cause(error)
        yield {"check": name, "passed": passed, "detail": detail}


def _model(context: Context) -> LocalModel:
    model = context.load_model()
    assert isinstance(model, LocalModel)
    return model


def _round_trip(context: Context) -> Finding:
    template = context.template()
    [*_, row] = demonstration_rows(template, Demonstration(TALK))
    prompt, text = template.prompt(TALK[:-1])
    if list(row.tokens[: len(prompt)]) != prompt:
        return False, "a conversation is tokenised in one way for training and in another for a reply"
    *reply, end = row.tokens[len(prompt) :]
    said = split_thought(tagged_thought(template.decode(reply), text))[1].strip()
    if said != TALK[-1]["content"] or end not in template.stop_tokens:
        return False, f"{TALK[-1]['content']!r} is trained as {template.decode([*reply, end])!r}"
    return True, "a trained reply reads back as it was written"


def _end_token(context: Context) -> Finding:
    problem, template = end_token_problem(_model(context)), context.template()
    return problem is None, problem or f"a turn ends with {template.decode([template.end_of_turn])}"


def _sampler(context: Context) -> Finding:
    model = _model(context)
    turn = context.wait(model.complete(ChatRequest(TALK[:-1], Sampling(24, temperature=1)))).turn
    assert turn is not None
    tokens = turn.prompt + turn.tokens
    [trained] = model.policy.logprobs([[Row(tokens, range(len(turn.prompt), len(tokens)))]], None)
    return _agreement(context, np.array(turn.logprobs), trained)


def _memory(context: Context) -> Finding:
    model, backend = _model(context), context.backend()
    model.policy.set_state(State(new_adapter(model.policy.linear_shapes(), RANK, 2 * RANK, 0)))
    tokens = model.template.encode("One, two, three. " * TOKENS)[: min(TOKENS, model.template.context_length)]
    row = Row(tokens, range(1, len(tokens)), 1 / len(tokens))
    model.policy.forward_backward([[row]], CrossEntropy())
    if not 0 < (norm := model.policy.optim_step(Adam(1e-4))["grad_norm"]) < math.inf:
        return False, f"a training step has a gradient of {norm}; try -o backend.dtype=float32"
    peak = getattr(backend, "peak_memory", lambda: None)() or _process_peak()
    estimate = training_memory(find_model(model.name).config, backend.describe(), RANK, len(tokens))
    said = f"{peak / 1e9:.1f} GB for a step on {len(tokens)} tokens, estimated at {estimate / 1e9:.1f} GB"
    return peak < MEMORY_MARGIN * estimate, said


def _process_peak() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _fast_path(context: Context) -> Finding:
    name, values = context.settings.backend or default_backend(), context.settings.section("backend")
    if not (
        _model(context).policy.shares_prefix and hasattr(context.options("backend", name, values), "fast")
    ):
        return True, "this model runs on the plain path"
    talks = [Demonstration(TALK), Demonstration([*TALK[:2], TALK[-1]])]
    rows = [row for talk in talks for row in demonstration_rows(context.template(), talk)]
    fast = np.concatenate(_model(context).policy.logprobs([rows], None))
    context.unload_model(context.model_name())
    plain = context.build("backend", name, values | {"fast": False}).load(context.model_name())
    return _agreement(context, fast, np.concatenate(plain.logprobs([rows], None)))


def _agreement(context: Context, one: Floats, other: Floats) -> Finding:
    gap, described = float(abs(one - other).mean()), context.backend().describe()
    allowed = 1e-3 if described.get("dtype") == "float32" and not described.get("quantization") else 0.1
    return gap < allowed, f"log-probabilities differ by {gap:.1g} on average, and {allowed:g} is allowed"
