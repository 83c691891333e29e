"""Judges under rate limits, outages and token limits, through each provider's own SDK."""

import asyncio
import hashlib
import json
import re

import pytest

from tests.judge_server import PROVIDERS, Answer, TokenLimit, chat_completion, error, every_provider_on
from tunewright import Context, RunError, Settings

GOOD = '{"reasoning": "Right.", "score": 0.8}'
every_provider = pytest.mark.parametrize("provider", PROVIDERS)


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with every_provider_on(monkeypatch) as server:
        yield server


@pytest.fixture
def judge_flags(server):
    def flags(provider, **options):
        url = ["--judge-url", server.url] if provider == "openai-compatible" else []
        given = [f"-ojudge.{key}={value}" for key, value in {"backoff": 0, **options}.items()]
        return ["--judge", f"{provider}:m", *url, *given]

    return flags


@pytest.fixture
def rank(cli, judge_flags, tmp_path):
    def rank(provider, rows, *flags, **options):
        lines = (json.dumps({"prompt": f"row {n}", "completion": "yes"}) for n in range(rows))
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        return cli(
            "rank", "in.jsonl", "--out", "out.jsonl", "--json", *flags, *judge_flags(provider, **options)
        )

    return rank


def row_number(body):
    found = re.search(r"row (\d+)", body["messages"][-1]["content"])
    return found and int(found[1])


def token_limit(body):
    return body.get("max_tokens") or body.get("max_completion_tokens")


def after(server, calls, failure):
    """Answer that many calls, and fail ever after."""
    server.answers(*[GOOD] * calls, failure)


@pytest.mark.parametrize(
    ("provider", "names_a_time"), [*((name, True) for name in PROVIDERS), ("groq", False)]
)
def test_eight_callers_under_a_token_limit_score_every_row(provider, names_a_time, server, rank):
    server.script = limit = TokenLimit(lambda body: GOOD, 2, 0.04, names_a_time)
    outcome = rank(provider, 40, concurrency=8, retries=0, backoff=0.01)
    assert (outcome.code, outcome.json["scored"]) == (0, 40)
    assert outcome.json["usage"]["calls"] == 40 + limit.refusals


def test_a_refusal_makes_every_caller_wait_and_go_one_at_a_time(server, rank, monkeypatch):
    waits, sleep = [], asyncio.sleep

    def record(seconds):
        waits.extend([(seconds, len(server.requests))] if seconds > 1 else [])
        return sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record)
    server.answers(*[Answer(status=429, headers={"Retry-After": "37"})] * 10, GOOD)
    outcome = rank("openai-compatible", 8)
    assert (outcome.json["scored"], waits) == (8, [(37, 8), (37, 9), (37, 10)])
    assert outcome.err.count("slows down") == 1


def test_a_short_outage_fails_no_row(server, rank):
    server.answers(*[GOOD] * 5, *[Answer(status=503)] * 7, GOOD)
    assert rank("openai-compatible", 30).json["scored"] == 30


@pytest.mark.parametrize(
    ("provider", "failure", "code", "said"),
    [
        ("anthropic", error(400, "Your credit balance is too low to access the API."), 1, "Add credit"),
        ("anthropic", error(400, "You have reached your specified API usage limits."), 1, "spending limit"),
        ("openai", error(429, "You exceeded your quota.", code="insufficient_quota"), 1, "Add credit"),
        ("groq", error(400, "The model `m` is gone.", code="model_decommissioned"), 2, "another model"),
        ("openai", error(400, "Unknown argument: reasoning_effort"), 2, "judge.reasoning_effort"),
        ("groq", Answer("Tokens per day", status=429, headers={"Retry-After": "5400"}), 1, "5,400 seconds"),
    ],
)
def test_an_error_that_cannot_pass_stops_at_once_and_keeps_the_work(
    provider, failure, code, said, server, rank
):
    after(server, 5, failure)
    outcome = rank(provider, 40, cache="false")
    assert outcome.code == code and said in outcome.err and "5 judged rows are kept" in outcome.err
    assert len(server.requests) <= 5 + 8
    server.answers(GOOD)
    summary = rank(provider, 40, cache="false").json
    assert (summary["resumed"], summary["scored"], summary["usage"]["calls"]) == (5, 40, 35)


@pytest.mark.parametrize(
    ("provider", "failure"),
    [
        *((name, Answer("Down", status=500)) for name in PROVIDERS),
        ("openai-compatible", Answer("Down", status=400)),
        ("openai-compatible", Answer("Down", status=429)),
    ],
)
def test_a_dead_judge_ends_an_evaluation_within_30_calls(
    provider, failure, server, cli, judge_flags, scripted_backend, tmp_path, monkeypatch
):
    command = [
        "eval",
        "--task",
        "echo",
        "--backend",
        "scripted",
        "--reward",
        "judge",
        "--out",
        "run",
        "--json",
    ]
    command += ["--rival", "none", *judge_flags(provider, cache="false")]
    after(server, 10, failure)
    outcome = cli(*command)
    assert outcome.code == 1 and "Down" in outcome.err
    assert len(server.requests) - 10 < 30
    [journal] = tmp_path.rglob("unfinished.jsonl")
    kept = len(journal.read_text().splitlines())
    assert 0 < kept <= 10  # an answer that was on its way at the stop is not kept

    server.answers(GOOD)
    # Calls that the first run cancelled may still reach the server, so the second has a key of its own.
    monkeypatch.setenv(PROVIDERS[provider][0], "sk-resumed")
    assert cli(*command, "--resume").json["models"][0]["graded"] == 40
    assert sum("sk-resumed" in str(request["headers"]) for request in server.requests) == 40 - kept


def test_a_judge_that_answers_only_garbage_is_given_up(server, rank):
    server.answers("Looks fine to me.")
    outcome = rank("openai-compatible", 200, retries=0)
    assert outcome.code == 1 and "50 questions in a row" in outcome.err and len(server.requests) < 60


@pytest.mark.parametrize(
    "failure", [Answer(status=500), error(400, "Too long."), error(429, "Request too large for m on TPM.")]
)
def test_rows_that_the_judge_cannot_take_do_not_make_it_look_dead(failure, server, rank):
    server.script = lambda body: failure if row_number(body) in range(16) else GOOD
    summary = rank("openai-compatible", 20, "--max-ungraded", 0.8).json
    assert (summary["scored"], summary["ungraded"]) == (4, 16)


def test_a_program_can_go_on_once_the_judge_is_back(server, registry):
    with Context(Settings(judge="openai-compatible:m", judge_url=server.url), registry) as context:
        question = [{"role": "user", "content": "Well?"}]
        server.answers(Answer(status=402), "Yes.")
        pytest.raises(RunError, context.wait, context.judge().complete(question))
        assert context.wait(context.judge().complete(question)).text == "Yes."


@every_provider
def test_a_reasoning_model_gets_room_and_keeps_it(provider, server, rank):
    server.script = lambda body: GOOD if token_limit(body) > 10_000 else Answer("", "length")
    assert rank(provider, 3, concurrency=1).json["scored"] == 3
    assert [token_limit(request["body"]) for request in server.requests] == [2048, 8192, *[20_000] * 3]


def test_a_token_limit_that_the_user_set_is_kept(server, rank):
    server.answers(Answer("", "length"))
    assert "judge.max_tokens" in rank("openai", 1, max_tokens=100).err
    assert {token_limit(request["body"]) for request in server.requests} == {100}


def test_a_server_without_more_room_is_asked_for_a_briefer_reply(server, rank):
    def script(body):
        if token_limit(body) > 4096:
            return error(400, "The maximum context length is 4096 tokens.")
        return GOOD if "briefly" in body["messages"][-1]["content"] else Answer("On and on", "length")

    server.script = script
    assert rank("openai-compatible", 2).json["scored"] == 2


@every_provider
def test_the_reasoning_effort_is_sent_and_keeps_cached_replies_apart(provider, server, rank, tmp_path):
    server.answers(GOOD)
    for options in ({}, {"reasoning_effort": "low"}, {}):
        assert rank(provider, 1, **options).code == 0
        (tmp_path / "out.jsonl").unlink()
    plain, effortful = (request["body"] for request in server.requests)
    field = {"output_config": {"effort": "low"}} if provider == "anthropic" else {"reasoning_effort": "low"}
    assert effortful == plain | field != plain


def test_a_compatible_server_can_be_sent_no_limit_and_no_temperature(server, rank):
    server.answers(GOOD)
    assert rank("openai-compatible", 1, max_tokens="none", temperature="none").code == 0
    assert server.requests[0]["body"].keys() == {"model", "messages"}


def test_a_gateway_that_refuses_those_fields_is_asked_without(server, rank):
    def script(body):
        if "max_tokens" in body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return error(400, "Unsupported value: 'temperature'.") if "temperature" in body else GOOD

    server.script = script
    assert rank("openai-compatible", 2, concurrency=1).json["scored"] == 2
    assert [request["body"].get("max_completion_tokens") for request in server.requests] == [
        None,
        *[2048] * 3,
    ]


def test_a_score_for_a_prompt_that_ollama_cut_is_not_used(server, rank, tmp_path):
    def script(body):
        count = 4096 if row_number(body) == 1 else len(json.dumps(body["messages"]))
        usage = {"prompt_tokens": count, "total_tokens": count + 7}
        return Answer(
            body=chat_completion(Answer(GOOD)) | {"system_fingerprint": "fp_ollama", "usage": usage}
        )

    server.script = script
    assert rank("openai-compatible", 2, "--max-ungraded", 0.5).code == 0
    whole, cut = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (whole["score"], cut["score"]) == (0.8, None) and "OLLAMA_CONTEXT_LENGTH" in cut["score_error"]


@every_provider
def test_replies_cached_before_there_was_a_reasoning_effort_are_found(provider, server, registry, tmp_path):
    question = [{"role": "user", "content": "Well?"}]
    url = server.url if provider == "openai-compatible" else None
    settings = Settings(judge=f"{provider}:m", judge_url=url, options={"judge.cache_dir": str(tmp_path)})
    with Context(settings, registry) as context:
        judge = context.judge()
        identity = [
            judge.name,
            judge.provider.identity,
            {"model": "m", "max_tokens": 2048, "temperature": 0.0},
        ]
        key = hashlib.sha256(json.dumps([identity, question], sort_keys=True).encode()).hexdigest()
        (tmp_path / key[:2]).mkdir()
        (tmp_path / key[:2] / f"{key}.json").write_text('{"format_version": 1, "answer": "Kept."}')
        assert context.wait(judge.complete(question)).text == "Kept."
