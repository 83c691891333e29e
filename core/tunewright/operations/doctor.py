"""What this machine and this installation can do, and whether one model works here on its real weights."""

import math
import os
import platform
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import PackageNotFoundError, metadata, requires, version
from typing import Any

import numpy as np
import psutil
from packaging.requirements import Requirement

from tunewright.adapters.adapter import new_adapter
from tunewright.adapters.models import find_model
from tunewright.base.arrays import Floats
from tunewright.base.episodes import Demonstration
from tunewright.base.errors import InputError, TunewrightError, install_command
from tunewright.base.process import available_memory
from tunewright.base.settings import Settings
from tunewright.base.text import split_thought
from tunewright.chat.local import LocalModel
from tunewright.chat.model import ChatRequest, Sampling
from tunewright.chat.rows import demonstration_rows
from tunewright.chat.thoughts import tagged_thought
from tunewright.compute.policy import Adam, Row, State
from tunewright.host.context import Context, default_backend
from tunewright.host.registry import Registry
from tunewright.operations.keywords import open_context
from tunewright.play.sandbox import Limits, Program, default_sandbox
from tunewright.train.estimate import training_memory
from tunewright.train.losses import CrossEntropy
from tunewright.train.trials import end_token_problem

PLATFORMS = "Linux, WSL, or Apple Silicon with macOS 14 or later"
OLDEST_MACOS = 14
BUNDLES = ("all", "dev")
CHAT = [
    {"role": "system", "content": "Answer in a few words."},
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Blue."},
    {"role": "user", "content": "And a café in Zürich?"},
    {"role": "assistant", "content": "Café Odeon, I think."},
]
RANK, TOKENS = 16, 512
MEMORY_MARGIN = 1.5
Finding = tuple[bool, str]


def diagnose(registry: Registry | None = None) -> dict[str, Any]:
    """The hardware, each backend, the sandbox, each extra and any broken plugins. Loads no model."""
    registry = registry or Registry.discover()
    return {
        "version": version("tunewright"),
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "python": platform.python_version(),
            "cores": os.cpu_count(),
            "memory": psutil.virtual_memory().total,
            "free_memory": available_memory(),
        },
        "platform": {"supported": PLATFORMS, "problem": _platform_problem()},
        "default_backend": default_backend(),
        "backends": [_backend(name, registry) for name in registry.names("backend")],
        "sandbox": _sandbox(registry),
        "extras": _extras(),
        "broken_plugins": registry.broken,
    }


def _platform_problem() -> str | None:
    system = platform.system()
    if system == "Windows":
        return "Windows lacks the signals and file locks that Tunewright uses. Install it inside WSL."
    if system != "Darwin":
        return None if system == "Linux" else f"{system} is not supported. Use Linux."
    if platform.machine() != "arm64":
        return "PyTorch has no recent build for Intel Macs. On Apple Silicon, install a Python for arm64."
    if int(platform.mac_ver()[0].partition(".")[0] or OLDEST_MACOS) < OLDEST_MACOS:
        return f"Recent PyTorch and MLX need macOS {OLDEST_MACOS}. Update macOS."
    return None


def _backend(name: str, registry: Registry) -> dict[str, Any]:
    try:
        if not registry.get("backend", name).load().local:
            return {"name": name, "problem": None, "details": {}}
        with Context(Settings(backend=name), registry) as context:
            backend = context.backend()
            details = backend.describe() | {"default_model": backend.default_model()}
    except Exception as error:
        return {"name": name, "problem": _cause(error), "details": {}}
    return {"name": name, "problem": None, "details": details}


def _sandbox(registry: Registry) -> dict[str, Any]:
    try:
        with Context(registry=registry) as context:
            result = context.wait(context.sandbox().run(Program("python", "pass"), Limits()))
        problem = None if result.ok else f"an empty Python program failed: {result.stderr or result.status}"
    except Exception as error:
        problem = _cause(error)
    return {"name": default_sandbox(), "problem": problem}


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, TunewrightError) else f"{type(error).__name__}: {error}"


def _extras() -> list[dict[str, Any]]:
    """The extras that install something on this platform."""
    needed = defaultdict(set)
    requirements = [Requirement(text) for text in requires("tunewright") or ()]
    for extra in set(metadata("tunewright").get_all("Provides-Extra") or ()) - set(BUNDLES):
        for each in requirements:
            if (
                each.marker
                and each.marker.evaluate({"extra": extra})
                and not each.marker.evaluate({"extra": ""})
            ):
                needed[extra].add(each.name)
    return [
        {"name": extra, "installed": all(map(_installed, needed[extra])), "install": install_command(extra)}
        for extra in sorted(needed)
    ]


def _installed(distribution: str) -> bool:
    try:
        return bool(version(distribution))
    except PackageNotFoundError:
        return False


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
            passed, detail = False, _cause(error)
        yield {"check": name, "passed": passed, "detail": detail}


def _model(context: Context) -> LocalModel:
    context.template()  # refuses an encoder
    model = context.load_model()
    assert isinstance(model, LocalModel)
    return model


def _round_trip(context: Context) -> Finding:
    template = context.template()
    [*_, row] = demonstration_rows(template, Demonstration(CHAT))
    prompt, text = template.prompt(CHAT[:-1])
    if list(row.tokens[: len(prompt)]) != prompt:
        return False, "a conversation is tokenised in one way for training and in another for a reply"
    *reply, end = row.tokens[len(prompt) :]
    read_back = split_thought(tagged_thought(template.decode(reply), text))[1].strip()
    if read_back != CHAT[-1]["content"] or end not in template.stop_tokens:
        return False, f"{CHAT[-1]['content']!r} is trained as {template.decode([*reply, end])!r}"
    return True, "a trained reply reads back as it was written"


def _end_token(context: Context) -> Finding:
    problem, template = end_token_problem(_model(context)), context.template()
    return problem is None, problem or f"a turn ends with {template.decode([template.end_of_turn])}"


def _sampler(context: Context) -> Finding:
    model = _model(context)
    turn = context.wait(model.complete(ChatRequest(CHAT[:-1], Sampling(24, temperature=1)))).turn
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
    peak = backend.peak_memory() or _process_peak()
    estimate = training_memory(find_model(model.name).config, backend.describe(), RANK, len(tokens))
    detail = f"{peak / 1e9:.1f} GB for a step on {len(tokens)} tokens, estimated at {estimate / 1e9:.1f} GB"
    return peak < MEMORY_MARGIN * estimate, detail


def _process_peak() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _fast_path(context: Context) -> Finding:
    name, values = context.settings.backend or default_backend(), context.settings.section("backend")
    if not (
        _model(context).policy.shares_prefix and hasattr(context.options("backend", name, values), "fast")
    ):
        return True, "this model runs on the plain path"
    chats = [Demonstration(CHAT), Demonstration([*CHAT[:2], CHAT[-1]])]
    rows = [row for chat in chats for row in demonstration_rows(context.template(), chat)]
    fast = np.concatenate(_model(context).policy.logprobs([rows], None))
    path = getattr(_model(context).policy, "describe", lambda: "the fast path")()
    context.unload_model(context.model_name())
    plain = context.build("backend", name, values | {"fast": False}).load(context.model_name())
    passed, detail = _agreement(context, fast, np.concatenate(plain.logprobs([rows], None)))
    return passed, f"this model takes {path}; {detail}"


def _agreement(context: Context, one: Floats, other: Floats) -> Finding:
    gap, described = float(abs(one - other).mean()), context.backend().describe()
    allowed = 1e-3 if described.get("dtype") == "float32" and not described.get("quantization") else 0.1
    return gap < allowed, f"log-probabilities differ by {gap:.1g} on average, and {allowed:g} is allowed"
