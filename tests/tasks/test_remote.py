"""The remote tasks, against servers made with the real openenv package, on loopback."""

import asyncio
import itertools
import json
import math
import socket
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

pytest.importorskip("openenv")

from contextlib import nullcontext

import httpx2
import uvicorn
from fastmcp import FastMCP
from openenv.core import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.harness.capture.sessions import evaluation_sampling
from openenv.harbor import rollout as harbor_rollout
from openenv.harbor.environment import HarborEnvironment
from openenv.harbor.models import HarborConversation, HarborRolloutResult
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tunewright import Context, Job, Plugin, RunError, Settings, evaluate_models, train_adapter
from tunewright.base.access import Listener
from tunewright.testing import EchoTask
from tunewright_tasks.remote.served import build_app, guarded

MODEL_URL = "http://llm.invalid/v1"
KEY = "sk-test-0123456789"


@contextmanager
def running(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda app: servers.enter_context(running(app))


@pytest.fixture
def silent_port():
    """A port of our own on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def model(scripted_backend):
    """With what the endpoint backend's models tell a task."""
    model = scripted_backend
    model.url, model.api_key = MODEL_URL, KEY
    model.served_name = lambda adapter: model.adapters.get(adapter, model.name)
    return model


@pytest.fixture
def evaluate(model, registry, tmp_path):
    """The evaluation's result, with its episodes."""

    def evaluate(task, options, adapters=(), **values):
        out = values.pop("out", tmp_path / f"run{len(list(tmp_path.iterdir()))}")
        values |= {"task": task, "backend": "scripted", "options": options, "registry": registry}
        result = evaluate_models(adapters, out=out, **values)
        lines = (out / "episodes.jsonl").read_text().splitlines()
        return SimpleNamespace(**result, episodes=list(map(json.loads, lines)))

    return evaluate


class Guess(Action):
    number: int


class Move(Guess):
    why: str


class Hint(Observation):
    hint: str = ""
    guesses: int = 0


class GuessingGame(Environment):
    """The secret is the seed's last digit. A miss costs 1 and a hit earns 10. One session, as by default."""

    state = State()

    def reset(self, seed=None, episode_id=None, **_):
        self.seed, self.guesses = seed, 0
        return Hint(hint=f"game {seed}", metadata={"secret": "hidden"})

    def step(self, action, **_):
        self.guesses += 1
        hit = action.number == self.seed % 10
        return Hint(hint="yes" if hit else "no", guesses=self.guesses, reward=10 if hit else -1, done=hit)


def count_up(request):
    return str(sum(message["role"] == "assistant" for message in request.messages))


def test_a_server_with_one_session_is_played_in_turns(serve, evaluate, model):
    model.script = count_up
    url = serve(create_fastapi_app(GuessingGame, Guess, Hint))
    result = evaluate("openenv", {"url": url, "test_seeds": 10})
    earned = {e["example"]["row"]["seed"]: e["score"]["value"] for e in result.episodes}
    assert earned == {seed: 10 - seed % 10 for seed in range(2, 30, 3)}
    said = [
        m["content"] for m in next(e for e in result.episodes if e["example"]["id"] == "seed-2")["messages"]
    ]
    assert "your number" in said[0] and "hidden" not in "".join(said)
    assert said[1:4] == ["hint: game 2\nguesses: 0", "0", "hint: no\nguesses: 1"]

    options = {"url": url, "test_seeds": 2, "reward": "last", "max_turns": 4, "observation_fields": "hint"}
    episodes = sorted(evaluate("openenv", options).episodes, key=lambda e: e["example"]["id"])
    assert [(e["score"]["value"], e["messages"][-1]["content"]) for e in episodes] == [
        (10, "yes"),
        (-1, "no"),
    ]


def test_an_invalid_action_is_the_models_mistake_and_not_an_outage(serve, evaluate, model):
    replies = ["Two?", '{"number": "two", "why": ""}', 'So:\n```json\n{"number": 2, "why": "a {hunch}"}\n```']
    model.script = lambda request: replies[int(count_up(request))]
    url = serve(create_fastapi_app(GuessingGame, Move, Hint))
    [episode] = evaluate("openenv", {"url": url, "test_seeds": 1}).episodes
    assert episode["score"]["value"] == pytest.approx(9.8)
    assert "no JSON object" in episode["messages"][3]["content"]
    assert "number: Input should be a valid integer" in episode["messages"][5]["content"]


def test_an_mcp_environments_tools_are_shown_and_called(serve, evaluate, model):
    class Calculator(MCPEnvironment):
        state = State()

        def __init__(self):
            mcp = FastMCP("calculator")

            @mcp.tool
            def double(n: int) -> int:
                """Twice a number."""
                return 2 * n

            super().__init__(mcp)

        def reset(self, **_):
            return Observation()

        def _step_impl(self, action, **_):
            raise NotImplementedError

    model.script = lambda request: '{"tool_name": "double", "arguments": {"n": 321}}'
    url = serve(create_fastapi_app(Calculator, CallToolAction, CallToolObservation))
    [episode] = evaluate("openenv", {"url": url, "test_seeds": 1, "max_turns": 1}).episodes
    assert "Twice a number." in episode["messages"][0]["content"]
    assert "642" in episode["messages"][-1]["content"]


class Pitch(Action):
    action_type: str
    content: str
    target: str = ""


class Prospect(Observation):
    prospect_response: str = ""
    constraints_violated: list[str] = []
    reward_components: dict = {}


class SalesPath(Environment):
    """The wire format of the SalesPath server. Levels 1 and 2 close, and each level breaks one more rule."""

    state = State()

    def reset(self, difficulty=1):
        self.level = difficulty
        return Prospect(prospect_response=f"Level {difficulty}.")

    def step(self, action):
        done = action.action_type in ("CLOSE", "DISQUALIFY")
        outcome = {"CLOSE": 1 if self.level < 3 else -0.5, "DISQUALIFY": 0.5}.get(action.action_type, 0)
        fields = {
            "constraints_violated": ["R01"] * (self.level - 1),
            "reward_components": {"r_outcome": outcome},
        }
        return Prospect(prospect_response=action.content, reward=outcome, done=done, **fields)


def test_the_salespath_recipe_reports_violations_and_close_rate_by_level(serve, cli, model, tmp_path):
    def seller(request):
        last = "DISQUALIFY" if "Level 4" in request.messages[1]["content"] else "CLOSE"
        return ["Hello!", "ACTION: PROSPECT\nCONTENT: Hi.", f"ACTION: {last}\nCONTENT: Bye."][
            int(count_up(request))
        ]

    model.script = seller
    url = serve(create_fastapi_app(SalesPath, Pitch, Prospect))
    settings = [f"options.url={url}", "options.test_seeds=8", "backend=scripted"]
    outcome = cli("run", "salespath", "--skip", "grpo", "--out", tmp_path, *(f"--set={s}" for s in settings))
    assert outcome.code == 0, outcome.err
    [entry] = json.loads((tmp_path / "eval.json").read_text())["models"]
    names = "close_rate", "violations", "turns", "reward"
    levels = {
        level: [part["metrics"][n] for n in names] for level, part in entry["slices"]["difficulty"].items()
    }
    assert levels == {"1": [1, 0, 3, 0.8], "2": [1, 1, 3, 0.8], "3": [0, 2, 3, -0.7], "4": [0, 3, 3, 0.3]}
    assert (entry["metrics"]["close_rate"], entry["metrics"]["violations"]) == (0.5, 1.5)
    assert "close_rate by difficulty" in outcome.out and "violations by difficulty" in outcome.out


def test_fields_of_the_observation_become_metrics_and_mistakes_are_named(serve, cli, model):
    model.script = lambda request: '{"action_type": "CLOSE", "content": "Deal?"}'
    url = serve(create_fastapi_app(SalesPath, Pitch, Prospect))
    command = "eval", "--task", "openenv", "--backend", "scripted", "--json", "--limit", 1, "-o", f"url={url}"
    outcome = cli(
        *command, "-o", "observation_metrics=reward_components.r_outcome,reward_components.r_outcom"
    )
    assert outcome.json["models"][0]["metrics"]["reward_components.r_outcome"] == 1
    assert "No episode ended with the field 'reward_components.r_outcom'" in outcome.err
    for option, words in [
        ("observation_metrics=constraints_violate", "Did you mean 'constraints_violated'"),
        ("observation_metrics=last_action.type == CLOSE", "no field 'last_action.type'"),
        ("observation_metrics=prospect_response", "needs a number or a list"),
        ("observation_metrics=prospect_response = Deal", "cannot read"),
        ("observation_metrics=prospect_response > Deal", "cannot read"),
        ("action_pattern=(?P<content>.*)", "Add the option instructions"),
    ]:
        outcome = cli(*command, "-o", option)
        assert outcome.code == 2 and words in outcome.err


def hanging_up(app):
    """The connection drops where the server would have said "drop"."""

    async def wrapped(scope, receive, send):
        async def drop(message):
            await send({"type": "websocket.close"} if '"drop"' in (message.get("text") or "") else message)

        await app(scope, receive, drop)

    return wrapped


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "out of disk"),
        ("drop", "hung up"),
        ("hang", "timed out"),
        (None, "without a reward"),
        (math.nan, "without a reward"),
    ],
)
def test_an_outage_is_ungraded_and_too_many_end_the_run(fault, cause, serve, evaluate, model):
    released = threading.Event()

    class Faulty(GuessingGame):
        SUPPORTS_CONCURRENT_SESSIONS = True

        def step(self, action, **_):
            if self.seed != 5:
                return Hint(reward=1, done=True)
            if fault == "raise":
                raise OSError("out of disk")
            if fault == "hang":
                released.wait()
            return Hint(hint="drop") if fault == "drop" else Hint(reward=fault, done=True)

    model.script = count_up
    url = serve(hanging_up(create_fastapi_app(Faulty, Guess, Hint, 16)))
    options = {"url": url, "test_seeds": 4, "timeout": 2 if fault == "hang" else 60}
    try:
        [entry] = evaluate("openenv", options, max_ungraded=0.25).models
        assert (entry["graded"], entry["metrics"]["reward"]) == (3, 1) and cause in str(entry["errors"])
        if fault != "hang":
            pytest.raises(RunError, evaluate, "openenv", options).match(cause)
    finally:
        released.set()


@pytest.mark.parametrize("fault", ["same episode", "different problems"])
def test_a_server_that_ignores_seeds_gets_no_verdict(serve, evaluate, model, fault):
    openings = itertools.count()

    class Careless(GuessingGame):
        def reset(self, **_):
            hint = super().reset(0)
            return hint if fault == "same episode" else hint.model_copy(update={"hint": str(next(openings))})

    model.script = count_up
    found = evaluate("openenv", {"url": serve(create_fastapi_app(Careless, Guess, Hint)), "test_seeds": 3})
    assert fault in found.withheld[0]


@pytest.mark.parametrize("task", ["openenv", "harbor"])
def test_a_missing_server_stops_the_command_before_any_episode(task, cli, model, silent_port):
    command = "eval", "--task", task, "--backend", "scripted", "-o"
    outcome = cli(*command, f"url=http://127.0.0.1:{silent_port}")
    assert outcome.code == 1 and "Check the " in outcome.err and model.requests == []
    outcome = cli(*command, f"url=http://me:{KEY}@127.0.0.1:{silent_port}")
    assert outcome.code == 2 and KEY not in outcome.err


@pytest.fixture
def served(serve, registry):
    """`served(task)` gives the task's URL and its job."""
    with ExitStack() as contexts:

        def served(task, **options):
            job = Job(contexts.enter_context(Context(Settings(task=task, options=options), registry)))
            return serve(build_app(job, 8)), job

        yield served


def test_sales_scores_the_same_over_the_wire(served, evaluate, model):
    def seller(request):
        actions = ["PROSPECT", "QUALIFY", "PRESENT", "CLOSE"] if request.adapter else ["PRESENT"] * 4
        return f"ACTION: {actions[int(count_up(request))]}\nCONTENT: Hello."

    def outcomes(result):
        return sorted(json.dumps([e["model"], e["messages"], e["score"]["value"]]) for e in result.episodes)

    model.script = seller
    url, _ = served("sales", test_prospects=12)
    remote = evaluate("openenv", {"url": url, "test_seeds": 12, "metric": "success"}, {"tuned": "tuned"})
    local = evaluate("sales", {"test_prospects": 12}, {"tuned": "tuned"})
    assert outcomes(remote) == outcomes(local)
    for name in ("success", "violations"):
        assert [m["metrics"][name] for m in remote.models] == [m["metrics"][name] for m in local.models]
    assert remote.metric == "success" and remote.comparisons[0]["delta"] > 0


def test_the_stock_client_wins_a_served_sales_call(served):
    url, job = served("sales")
    system, opening, *rest = job.task.demonstration(job.examples("validation")[3]).messages
    with GenericEnvClient(base_url=url).sync() as client:
        with pytest.raises(RuntimeError, match="reset first"):
            client.step({"text": "Hello"})
        client.reset()
        first = client.reset(seed=3, split="validation").observation
        assert (first["system_prompt"], first["text"]) == (system["content"], opening["content"])
        steps = [client.step({"text": message["content"]}) for message in rest[::2]]
    assert [step.observation["text"] for step in steps[:-1]] == [message["content"] for message in rest[1::2]]
    assert steps[-1].done and steps[-1].reward > 0 and steps[-1].metadata["metrics"]["success"] == 1


def test_serve_env_answers_on_the_port_that_it_prints(cli, monkeypatch):
    serve, seen = uvicorn.Server.serve, {}

    async def serve_one_client(server, sockets):
        serving = asyncio.create_task(serve(server, sockets))
        seen["url"] = "http://{}:{}".format(*sockets[0].getsockname())
        async with GenericEnvClient(base_url=seen["url"]) as client:
            seen["first"] = (await client.reset()).observation
        server.should_exit = True
        await serving

    monkeypatch.setattr(uvicorn.Server, "serve", serve_one_client)
    outcome = cli("serve-env", "sales", "--port", 0)
    assert (outcome.code, outcome.out) == (0, f"Serving sales at {seen['url']}\n")
    assert seen["url"].startswith("http://127.0.0.1:") and "ACTION" in seen["first"]["system_prompt"]


def test_serve_env_lets_other_machines_in_only_with_a_key(cli):
    outcome = cli("serve-env", "sales", "--host", "0.0.0.0", "--port", 0)
    assert outcome.code == 2 and "--no-api-key" in outcome.err


@pytest.mark.parametrize(
    ("key", "headers", "status"),
    [
        (None, {}, 200),
        (None, {"Origin": "https://other.example"}, 403),
        ("sesame", {}, 401),
        ("sesame", {"Authorization": "Bearer sesame"}, 200),
    ],
)
def test_a_served_task_answers_only_those_whom_its_owner_meant(serve, registry, key, headers, status):
    listener = Listener("127.0.0.1", 0, key, False)
    with listener.socket, Context(Settings(task="echo"), registry) as context:
        url = serve(guarded(build_app(Job(context), 8), listener))
        assert httpx2.get(f"{url}/schema", headers=headers).status_code == status
        refused = nullcontext() if status == 200 else pytest.raises(InvalidStatus)
        with refused, connect(f"ws{url[4:]}/ws", additional_headers=headers, proxy=None):
            pass


def test_the_task_sends_the_key_that_is_named(serve, registry, evaluate, model, monkeypatch):
    listener, model.script = Listener("127.0.0.1", 0, "sesame", False), lambda request: "a"
    monkeypatch.setenv("SERVER_KEY", "sesame")
    with listener.socket, Context(Settings(task="echo"), registry) as context:
        options = {"url": serve(guarded(build_app(Job(context), 8), listener)), "test_seeds": 2}
        pytest.raises(RunError, evaluate, "openenv", options).match("api_key_env")
        assert evaluate("openenv", options | {"api_key_env": "SERVER_KEY"}).models[0]["graded"] == 2


def test_serve_env_names_a_port_that_is_taken(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("serve-env", "sales", "--port", taken.getsockname()[1])
    assert outcome.code == 2 and "--port" in outcome.err


def test_serve_env_refuses_a_task_with_tools(cli, registry):
    def look() -> str:
        return "nothing"

    class WithTools(EchoTask):
        async def play(self, example, chat):
            await chat.use_tools([look])

    registry.add("task", Plugin("tools", lambda options, context: WithTools()))
    outcome = cli("serve-env", "tools", "--port", 0)
    assert outcome.code == 2 and "uses tools" in outcome.err


def test_grpo_learns_from_a_server(served, registry, tiny_model, tmp_path):
    url, _ = served("echo")
    values = {"task": "openenv", "options": {"url": url, "instructions": "Go."}, "registry": registry}
    values |= {"steps": 12, "batch_size": 2, "lr": 0.01, "max_tokens": 4}
    train_adapter(tmp_path, model=tiny_model, method="grpo", **values)
    rewards = [json.loads(line)["reward"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert rewards[-1] > rewards[0] + 0.2


@pytest.fixture
def harbor(serve, tmp_path_factory, monkeypatch):
    """The real Harbor environment on 8 tasks. Only the agent and its sandbox are replaced, by `outcome`."""
    dataset = tmp_path_factory.mktemp("dataset")
    for index in range(8):
        (dataset / f"task{index}").mkdir()
        (dataset / f"task{index}/task.toml").touch()
        (dataset / f"task{index}/instruction.md").write_text("Make the tests pass.")
    harbor = SimpleNamespace(calls=[], outcome=lambda index, model: {"reward": float(model == "lora")})

    async def run_rollout(task_dir, **arguments):
        harbor.calls.append({"index": int(task_dir.name[-1]), **arguments})
        evaluation_sampling(arguments["eval_sampling"])
        talk = HarborConversation(messages=[{"role": "assistant", "content": f"I am {arguments['model']}."}])
        outcome = harbor.outcome(int(task_dir.name[-1]), arguments["model"])
        return HarborRolloutResult(conversations=[talk], n_turns=3, **outcome)

    async def resolve(upstream):
        return SimpleNamespace(served_model=None), "text"

    app = SimpleNamespace(state=SimpleNamespace(upstreams=SimpleNamespace(resolve=resolve)))
    service = SimpleNamespace(capture=SimpleNamespace(app=app, registry=None, inference=None), public_url="")
    monkeypatch.setattr(harbor_rollout, "run_rollout", run_rollout)
    monkeypatch.setattr(HarborEnvironment, "_service", staticmethod(lambda: service))
    monkeypatch.setattr(HarborEnvironment, "_datasets", [str(dataset)])
    kinds = HarborEnvironment, CallToolAction, CallToolObservation
    harbor.url = serve(create_fastapi_app(*kinds, 4, env_name="harbor_env"))
    return harbor


def test_harbor_pairs_models_on_the_tasks_that_both_finished(harbor, evaluate, tmp_path):
    def outcome(index, model):
        if (index, model) == (0, "lora"):
            return {"ok": False, "error": f"no sandbox for {KEY}"}
        if model == "lora":
            return {"reward": 1.0}
        return {"reward": 0.0, **({"ok": False, "exception_type": "AgentTimeoutError"} if index == 1 else {})}

    harbor.outcome = outcome
    options = {"url": harbor.url, "harness": "pi", "sandbox": "docker", "step_limit": 9, "top_k": 20}
    result = evaluate("harbor", options, {"tuned": "lora"}, temperature=0.6, top_p=0.9, max_ungraded=0.2)
    [comparison], (base, tuned) = result.comparisons, result.models
    assert (comparison["pairs"], comparison["only_candidate"], comparison["verdict"]) == (7, 7, "better")
    assert (base["graded"], base["metrics"]["out_of_time"]) == (8, 1 / 8)
    assert (tuned["graded"], tuned["metrics"]["solved"], tuned["same_as_base"]) == (7, 1, False)
    assert "no sandbox" in str(tuned["errors"]) and len(harbor.calls) == 16
    for call in harbor.calls:
        assert call["eval_sampling"] == {"temperature": 0.6, "top_p": 0.9, "top_k": 20}
        assert (call["harness"], call["sandbox"], call["agent_step_limit"]) == ("pi", "docker", 9)
        assert (call["upstream"].llm_url, call["upstream"].api_key) == (MODEL_URL, KEY)
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(("options", "solved"), [({}, 1 / 4), ({"solved_at": 0.5}, 3 / 4)])
def test_harbor_counts_a_partial_reward_as_unsolved(options, solved, harbor, evaluate):
    harbor.outcome = lambda index, model: {"reward": [0.0, 0.5, 0.99, 1.0][index]}
    [entry] = evaluate("harbor", {"url": harbor.url, "tasks": "0,1,2,3", **options}).models
    assert (entry["metrics"]["solved"], entry["metrics"]["reward"]) == (solved, pytest.approx(2.49 / 4))


def test_harbor_passes_on_why_the_server_could_not_load_a_split(harbor, cli, model, monkeypatch):
    def resolve(spec):
        raise ValueError(f"dataset {spec} is not in the registry")

    monkeypatch.setattr(HarborEnvironment, "_datasets", ["no-such@1"])
    monkeypatch.setattr("openenv.harbor.tasks.resolve_task_dirs", resolve)
    outcome = cli("eval", "--task", "harbor", "--backend", "scripted", "-o", f"url={harbor.url}")
    assert outcome.code == 2 and "no-such@1 is not in the registry" in outcome.err


def test_harbor_waits_for_a_full_server(harbor, evaluate):
    [entry] = evaluate("harbor", {"url": harbor.url, "sessions": 6, "tasks": [*range(6)]}).models
    assert entry["graded"] == len(harbor.calls) == 6


def test_a_failed_harbor_evaluation_resumes_with_the_missing_rollouts(harbor, evaluate, tmp_path):
    options = {"url": harbor.url, "tasks": "0,1,2"}
    harbor.outcome = lambda index, model: {"ok": False, "error": "no sandbox"} if index else {"reward": 1.0}
    pytest.raises(RunError, evaluate, "harbor", options, out=tmp_path).match("no sandbox")
    harbor.outcome, harbor.calls = lambda index, model: {"reward": 0.0}, []
    [entry] = evaluate("harbor", options, out=tmp_path, resume=True).models
    assert sorted(call["index"] for call in harbor.calls) == [1, 2] and entry["metrics"]["solved"] == 1 / 3


def test_a_harbor_run_from_before_the_threshold_resumes_under_one_rule(harbor, evaluate, tmp_path, caplog):
    options = {"url": harbor.url, "tasks": "0,1"}
    harbor.outcome = lambda index, model: {"ok": False, "error": "no sandbox"}
    pytest.raises(RunError, evaluate, "harbor", options, out=tmp_path)
    stored = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(stored | {"format_version": 1}))
    harbor.outcome = lambda index, model: {"reward": 0.5}
    [entry] = evaluate("harbor", options, out=tmp_path, resume=True).models
    assert entry["metrics"]["solved"] == 1 and "any reward above 0" in caplog.text


def test_harbor_refuses_what_it_cannot_do(harbor, cli, model, tiny_model, tmp_path):
    task = "--task", "harbor", "-o", f"url={harbor.url}"
    for arguments, remedy in [
        (["eval", "--model", tiny_model], "--backend endpoint"),
        (["eval", "--backend", "scripted", "-o", "split=other"], "no split 'other'"),
        (["eval", "--backend", "scripted", "-o", "split=other"], "served splits are"),
        (["eval", "--backend", "scripted", "-o", "tasks=1,8"], "has 8 tasks"),
        (["train", "--model", tiny_model, "--method", "grpo", "--out", tmp_path], "Use it with `eval`"),
    ]:
        outcome = cli(*arguments, *task)
        assert outcome.code == 2 and remedy in outcome.err
    assert harbor.calls == []
