"""What every token-level backend must do. A check takes a policy, and raises AssertionError on a fault.

The checks suit a small float32 model, such as `make_tiny_model` gives, and may share one policy.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tunewright.adapters.adapter import Adapter, new_adapter
from tunewright.base.arrays import Floats
from tunewright.base.errors import InputError
from tunewright.compute.policy import TRAINABLE, Adam, Event, Group, Loss, Policy, Request, Row, State
from tunewright.host.backend import Backend
from tunewright.train.losses import CrossEntropy, PolicyGradient, PreferenceLoss
from tunewright.train.microbatch import accumulate

TOLERANCE = 1e-3
VOCABULARY = 200  # any model has these token ids


def random_adapter(policy: Policy, seed: int = 0) -> Adapter:
    """An adapter that changes the model, with a rank and a scale that are nobody's default."""
    adapter, random = new_adapter(policy.linear_shapes(), 3, 7, seed), np.random.default_rng(seed)
    noise = {key: random.normal(0, 0.03, adapter.weights[key].shape) for key in sorted(adapter.weights)}
    return replace(
        adapter, weights={k: (w + noise[k]).astype(np.float32) for k, w in adapter.weights.items()}
    )


def example_groups(seed: int = 0) -> list[Group]:
    """Uneven rows under one system prompt: replies, a repeat, turns with gaps; and a row apart."""
    random = np.random.default_rng(seed)

    def text(length: int) -> list[int]:
        return [int(token) for token in random.integers(4, VOCABULARY, length)]

    def row(prompt: list[int], reply: list[int], skip: Sequence[int] = ()) -> Row:
        targets = [len(prompt) + offset for offset in range(len(reply)) if offset not in skip]
        return Row(prompt + reply, targets, random.uniform(0.01, 0.05), random.normal())

    system, turn, repeated = text(20), text(36), text(3)
    first, second = system + text(19), system + text(23)
    return [
        [row(first, text(1)), row(first, text(9)), row(first, repeated), row(first, repeated)],
        [row(second, turn + text(4), range(5, 30)), row(second, turn + text(7)), row(second, text(2))],
        [row(text(1), text(6))],
    ]


def generate(policy: Policy, requests: Sequence[Request], gap: int = 0) -> list[list[Event]]:
    """Each request's events. A request is submitted `gap` steps after the one before."""
    events: dict[int, list[Event]] = defaultdict(list)

    def step() -> None:
        for event in policy.step():
            events[event.request].append(event)

    ids = []
    for request in requests:
        ids.append(policy.submit(request))
        for _ in range(gap):
            step()
    for _ in range(100 + sum(10 + request.max_tokens for request in requests)):
        if all(events[number] and events[number][-1].finish for number in ids):
            return [events[number] for number in ids]
        step()
    raise AssertionError("A request never finished.")


def gradient(policy: Policy, batches: Sequence[Sequence[Group]], loss: Loss) -> tuple[float, Floats]:
    """The loss and gradient at `random_adapter`. With betas of 0, Adam's first moment is the gradient."""
    policy.set_state(State(random_adapter(policy)))
    total = sum(policy.forward_backward(batch, loss)["loss"] for batch in batches)
    policy.optim_step(Adam(0.0, betas=(0.0, 0.0), max_grad_norm=None))
    return total, flatten(policy.get_state().first_moments)


def flatten(tensors: Mapping[str, Floats]) -> Floats:
    return np.concatenate([tensors[key].ravel() for key in sorted(tensors)])


def assert_close(actual: Floats, expected: Any, what: str) -> None:
    """Equal within a thousandth of the largest value."""
    assert np.abs(expected).max() > 0, f"{what}: all zero"
    assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max(), err_msg=what)


def _requests(adapter: str | None) -> list[Request]:
    rows = [row for group in example_groups() for row in group]
    return [
        Request(row.tokens[: row.targets[0]], 3 + seed % 4, temperature=0.7, seed=seed, adapter=adapter)
        for seed, row in enumerate(rows)
    ]


def _tokens(events: Sequence[Event]) -> list[int]:
    return [event.token for event in events]


def _check_agreement(policy: Policy, requests: Sequence[Request], replies: Sequence[Sequence[Event]]) -> None:
    for request, events in zip(requests, replies, strict=True):
        tokens = [*request.prompt, *_tokens(events)]
        row = Row(tokens, range(len(request.prompt), len(tokens)))
        [trained] = policy.logprobs([[row]], request.adapter, request.temperature or 1)
        assert_allclose([e.logprob for e in events], trained, atol=TOLERANCE, err_msg="sampled and trained")


def sampled_and_trained_logprobs_agree(policy: Policy) -> None:
    """Sampling and training give the same log-probabilities.

    This is checked at a temperature, over a second turn, and after an update, which must empty any cache.
    """
    policy.set_state(State(random_adapter(policy)))
    first = _requests(TRAINABLE)
    replies = generate(policy, first)
    _check_agreement(policy, first, replies)
    second = [replace(r, prompt=[*r.prompt, *_tokens(e), 5, 6]) for r, e in zip(first, replies, strict=True)]
    _check_agreement(policy, second, generate(policy, second))
    policy.forward_backward(example_groups(), CrossEntropy())
    policy.optim_step(Adam(1e-2))
    _check_agreement(policy, second, generate(policy, second))


def tokens_are_drawn_by_the_documented_rule(policy: Policy) -> None:
    settings = [(0.0, 1.0), (1.0, 1.0), (0.7, 1.0), (1.3, 0.6)]
    requests = [Request([7, 8, 9], 4, frozenset(), t, p, 5, top_logprobs=10**6) for t, p in settings]
    for request, events in zip(requests, generate(policy, requests), strict=True):
        random = np.random.default_rng(request.seed)
        for event in events:
            order = np.array([token for token, _ in event.top])
            ranked = np.exp([logprob for _, logprob in event.top])
            assert (np.diff(ranked) <= 0).all() and abs(ranked.sum() - 1) < TOLERANCE, "top log-probabilities"
            assert abs(dict(event.top)[event.token] - event.logprob) < TOLERANCE, "top log-probabilities"
            kept = ranked * (ranked.cumsum() - ranked < request.top_p if request.top_p < 1 else 1)
            cumulative = kept[order.argsort()].cumsum()
            drawn = np.searchsorted(cumulative, random.random() * cumulative[-1], side="right")
            assert event.token == (drawn if request.temperature else order[0]), f"the draw for {request}"


def neighbours_do_not_change_a_reply(policy: Policy) -> None:
    """A reply is the same alone, in a batch, and when it joins the replies of other adapters midway."""
    policy.add_adapter("first", random_adapter(policy, 1))
    policy.add_adapter("second", random_adapter(policy, 2))
    names = ["first", "first", None, "second"]
    requests = [replace(request, adapter=names[n % 4]) for n, request in enumerate(_requests(None))]
    alone = [_tokens(generate(policy, [request])[0]) for request in requests]
    for gap in (0, 1):
        replies = generate(policy, requests, gap)
        assert [_tokens(events) for events in replies] == alone, "A reply depends on its batch."
    _check_agreement(policy, requests, replies)


def replies_stop_and_can_be_cancelled(policy: Policy) -> None:
    request = Request([7, 8, 9], 5, temperature=1.0, seed=3)
    [events] = generate(policy, [request])
    assert [event.finish for event in events] == [None] * 4 + ["length"], "the token limit"
    tokens = _tokens(events)
    [stopped] = generate(policy, [replace(request, stop_tokens=frozenset([tokens[2]]))])
    assert _tokens(stopped) == tokens[: tokens.index(tokens[2]) + 1], "A reply must end with its stop token."
    assert stopped[-1].finish == "stop", "the reason for a stop"
    cancelled = policy.submit(replace(request, max_tokens=50))
    policy.step()
    policy.cancel(cancelled)
    assert not policy.step(), "A cancelled request went on."
    assert _tokens(generate(policy, [request])[0]) == tokens, "A cancelled request left something behind."


def adapters_apply_and_leave_no_trace(policy: Policy) -> None:
    groups, adapter = example_groups(), random_adapter(policy)

    def score(name: str | None) -> Floats:
        return np.concatenate(policy.logprobs(groups, name))

    base = score(None)
    policy.add_adapter("probe", adapter)
    adapted = score("probe")
    assert np.abs(adapted - base).max() > 10 * TOLERANCE, "The adapter has no effect."
    assert_allclose(score(None), base, atol=1e-5, err_msg="the base model, after an adapter")
    halved: dict[str, Any] = {
        key: values / 2 if "lora_B" in key else values for key, values in adapter.weights.items()
    }
    policy.add_adapter("probe", replace(adapter, weights=halved, alpha=2 * adapter.alpha))
    assert_allclose(score("probe"), adapted, atol=TOLERANCE, err_msg="the scale is alpha / rank")
    one_layer = dict(list(policy.linear_shapes().items())[:1])
    policy.add_adapter("probe", new_adapter(one_layer, 2, 2, 0))
    assert_allclose(score("probe"), base, atol=TOLERANCE, err_msg="an adapter that was replaced")


def bad_adapters_are_refused(policy: Policy) -> None:
    attempts: dict[str, Callable[[], object]] = {
        "an unknown name in a request": lambda: policy.submit(Request([7], 1, adapter="unknown")),
        "an unknown name in logprobs": lambda: policy.logprobs(example_groups(), "unknown"),
        "an unused tensor": lambda: policy.add_adapter("odd", new_adapter({"no.layer": (4, 4)}, 2, 2, 0)),
    }
    for what, attempt in attempts.items():
        with suppress(InputError):
            attempt()
            raise AssertionError(f"No InputError for {what}.")


def shared_prefixes_give_the_plain_gradient(policy: Policy) -> None:
    """Rows that share a prefix give the same gradient as when each has a pass to itself."""
    groups = example_groups()
    alone: list[list[Group]] = [[[row]] for group in groups for row in group]
    for loss in (CrossEntropy(), PolicyGradient(temperature=0.7)):
        together, apart = gradient(policy, [groups], loss), gradient(policy, alone, loss)
        assert abs(together[0] - apart[0]) < TOLERANCE, f"the loss of {loss}"
        assert_close(together[1], apart[1], f"the gradient of {loss}")


def micro_batch_size_changes_nothing(policy: Policy) -> None:
    results = []
    for budget in (10_000, 100):
        policy.set_state(State(random_adapter(policy)))
        policy.forward_backward(example_groups(1), CrossEntropy())
        policy.zero_grad()
        metrics, _ = accumulate(policy, example_groups(), CrossEntropy(), budget)
        results.append([metrics["loss"], policy.optim_step(Adam(1e-3))["grad_norm"]])
    loss, expected = gradient(policy, [example_groups()], CrossEntropy())
    assert_allclose(
        results, [[loss, float(np.linalg.norm(expected))]] * 2, rtol=TOLERANCE, err_msg="loss and norm"
    )


def the_gradient_is_the_slope_of_the_loss(policy: Policy) -> None:
    """The gradient matches finite differences, for losses that use all of the array functions."""
    rows = [row for group in example_groups() for row in group]
    anchors = policy.logprobs([rows], None)
    rows = [replace(r, old_logprobs=a, reference_logprobs=a) for r, a in zip(rows, anchors, strict=True)]
    pair = [replace(rows[1], advantage=1), replace(rows[2], advantage=-1)]
    adapter = random_adapter(policy)
    cases: list[tuple[Group, Loss]] = [(rows, PolicyGradient(beta=0.5)), (pair, PreferenceLoss(beta=0.3))]
    for group, loss in cases:
        _, slope = gradient(policy, [[group]], loss)
        direction, norm, ends = policy.get_state().first_moments, float(np.linalg.norm(slope)), []
        for distance in (1e-3, -1e-3):
            moved = {key: w + distance / norm * direction[key] for key, w in adapter.weights.items()}
            policy.set_state(State(replace(adapter, weights=moved)))
            ends.append(policy.forward_backward([group], loss)["loss"])
        assert_allclose((ends[0] - ends[1]) / 2e-3, norm, rtol=0.03, err_msg=f"the slope of {loss}")


def the_optimiser_is_clipped_adamw(policy: Policy) -> None:
    groups = example_groups()
    _, slope = gradient(policy, [groups], CrossEntropy())
    adapter, norm = random_adapter(policy), float(np.linalg.norm(slope))
    moments = {key: np.full_like(values, 1e-3) for key, values in adapter.weights.items()}
    policy.set_state(State(adapter, moments, moments, 4))
    policy.forward_backward(groups, CrossEntropy())
    reported = policy.optim_step(Adam(0.1, (0.8, 0.9), 1e-2, weight_decay=0.5, max_grad_norm=norm / 2))
    assert_allclose(reported["grad_norm"], norm, rtol=TOLERANCE, err_msg="the norm before clipping")
    first, second = 0.8e-3 + 0.2 * slope / 2, 0.9e-3 + 0.1 * (slope / 2) ** 2
    change = 0.1 * first / (1 - 0.8**5) / (np.sqrt(second / (1 - 0.9**5)) + 1e-2)
    state = policy.get_state()
    assert state.step == 5, "the step count"
    expected = 0.95 * flatten(adapter.weights) - change
    assert_close(flatten(state.adapter.weights), expected, "the weights")
    assert_close(flatten(state.second_moments), second, "the second moments")


def a_non_finite_gradient_is_not_applied(policy: Policy) -> None:
    adapter = random_adapter(policy)
    policy.set_state(State(adapter))
    policy.forward_backward([[Row([7, 8, 9], [1, 2], weight=np.inf)]], CrossEntropy())
    assert not np.isfinite(policy.optim_step(Adam(1e-2))["grad_norm"]), "The norm must be reported as it is."
    assert_array_equal(flatten(policy.get_state().adapter.weights), flatten(adapter.weights))
    policy.forward_backward([[Row([7, 8, 9], [1, 2])]], CrossEntropy())
    assert np.isfinite(policy.optim_step(Adam(1e-2))["grad_norm"]), "The bad gradient was not cleared."


def resuming_equals_an_unbroken_run(policy: Policy) -> None:
    def train(steps: range) -> State:
        for step in steps:
            policy.forward_backward(example_groups(step), CrossEntropy())
            policy.optim_step(Adam(1e-2, weight_decay=0.1))
        return policy.get_state()

    policy.set_state(State(random_adapter(policy)))
    halfway, unbroken = train(range(2)), train(range(2, 4))
    policy.set_state(halfway)
    resumed = train(range(2, 4))
    assert (halfway.step, resumed.step, unbroken.step) == (2, 4, 4), "the step count"
    assert_close(flatten(resumed.adapter.weights), flatten(unbroken.adapter.weights), "the weights")
    assert_close(flatten(resumed.first_moments), flatten(unbroken.first_moments), "the first moments")


BACKEND_CHECKS: tuple[Callable[[Policy], None], ...] = (
    sampled_and_trained_logprobs_agree,
    tokens_are_drawn_by_the_documented_rule,
    neighbours_do_not_change_a_reply,
    replies_stop_and_can_be_cancelled,
    adapters_apply_and_leave_no_trace,
    bad_adapters_are_refused,
    shared_prefixes_give_the_plain_gradient,
    micro_batch_size_changes_nothing,
    the_gradient_is_the_slope_of_the_loss,
    the_optimiser_is_clipped_adamw,
    a_non_finite_gradient_is_not_applied,
    resuming_equals_an_unbroken_run,
)
"""The checks of `check_backend`, one by one. Each takes a policy and raises AssertionError on a fault."""


def check_backend(backend: Backend, model: str) -> None:
    """Raise AssertionError unless the backend passes all of `BACKEND_CHECKS` with `model`."""
    policy = backend.load(model)
    assert isinstance(policy, Policy), "`load` must return a Policy."
    for check in BACKEND_CHECKS:
        try:
            check(policy)
        except AssertionError as error:
            raise AssertionError(f"{check.__name__}: {error}") from error
