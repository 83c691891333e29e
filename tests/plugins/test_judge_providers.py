import asyncio
import json
import math
import os

import numpy as np
import pytest

from tests.judge_server import KEY, PROVIDERS, Answer, every_provider_on, judge_server
from tunewright import Context, Grader, InputError, Settings, evaluate_models, train_adapter
from tunewright.judging.grader import Rubric
from tunewright.judging.transcript import Transcript

GOOD = '{"reasoning": "Right.", "score": 0.8}'
every_provider = pytest.mark.parametrize("provider", PROVIDERS)


def transcript(reply="4"):
    return Transcript([{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": reply}])


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with every_provider_on(monkeypatch) as server:
        yield server


@pytest.fixture
def score(server, registry):
    """One score from the provider, and its usage."""

    def score(provider, **options):
        options = {f"judge.{key}": value for key, value in {"backoff": 0, "retries": 2, **options}.items()}
        url = server.url if provider == "openai-compatible" else None
        with Context(Settings(judge=f"{provider}:m", judge_url=url, options=options), registry) as context:
            judge = context.judge()
            return context.wait(Grader(judge, Rubric("r", "Be right.")).score(transcript())), judge.usage

    return score


@every_provider
@pytest.mark.parametrize("text", [GOOD, f"Here you are:\n```json\n{GOOD}\n```"])
def test_a_reply_becomes_a_score(provider, text, server, score):
    server.answers(text)
    result, usage = score(provider)
    assert (result.value, result.feedback) == (0.8, "Right.")
    assert (usage.calls, usage.input_tokens, usage.output_tokens) == (1, 11, 7)
    [request] = server.requests
    assert (request["path"], request["body"]["model"]) == (PROVIDERS[provider][1], "m")
    assert KEY in (request["headers"]["x-api-key"] or request["headers"]["authorization"])
    assert "Be right." in json.dumps(request["body"])


@every_provider
def test_a_reply_may_lack_usage(provider, server, score):
    server.answers(Answer(GOOD, usage=False))
    result, usage = score(provider)
    assert (result.value, usage.uncounted, usage.input_tokens) == (0.8, 1, 0)


@every_provider
def test_a_rate_limit_is_waited_out(provider, server, score, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    server.answers(Answer(status=429, headers={"Retry-After": "37"}), GOOD)
    assert score(provider)[0].value == 0.8
    assert ([wait for wait in waits if wait], len(server.requests)) == ([37], 2)


@every_provider
@pytest.mark.parametrize(
    ("answer", "cause", "calls"),
    [
        (Answer("Overloaded", status=500), "HTTP 500: Overloaded", 3),
        (Answer(GOOD, "length"), "cut off", 3),
        (Answer(GOOD, "refusal"), "refused", 1),
        (Answer("Looks fine to me."), "no JSON object", 3),
        (Answer(body={"hello": 1}), "not a model's reply", 3),
        (Answer(f"Bad request with {KEY}", status=400), "Bad request with [key]", 1),
    ],
)
def test_a_failure_is_ungraded_after_one_layer_of_retries(provider, answer, cause, calls, server, score):
    server.answers(answer)
    result, _ = score(provider)
    assert result.value is None and cause in result.error
    assert len(server.requests) == calls


@every_provider
def test_a_timeout_is_ungraded(provider, server, score):
    server.script = server.hang
    result, usage = score(provider, timeout=0.1, retries=1)
    assert result.value is None and "timed out" in result.error and usage.calls == 2


@every_provider
def test_a_wrong_key_stops_at_once_and_is_not_repeated(provider, server, score):
    server.answers(Answer(f"Incorrect API key: {KEY}", status=401))
    with pytest.raises(InputError, match=PROVIDERS[provider][0]) as raised:
        score(provider)
    assert KEY not in str(raised.value) and len(server.requests) == 1


@every_provider
def test_a_key_follows_no_redirect(provider, server, score):
    with judge_server() as other:
        other.answers(GOOD)
        server.answers(Answer(status=307, headers={"Location": f"{other.url}/v1/messages"}))
        with pytest.raises(InputError, match="307"):
            score(provider)
        assert other.requests == []


def test_a_model_that_refuses_a_temperature_is_asked_without(server, score):
    refusal = {"error": {"message": "No.", "param": "temperature", "code": "unsupported_value"}}
    server.script = lambda body: Answer(status=400, body=refusal) if "temperature" in body else GOOD
    assert score("openai")[0].value == 0.8


@pytest.mark.parametrize("provider", ["openai", "anthropic", "groq"])
@pytest.mark.parametrize(
    "command",
    [
        "rank rows.jsonl",
        "data label rows.jsonl --labels a,b",
        "optimize-prompt --task echo --model MODEL",
        "train --task echo --method grpo --reward judge --model MODEL",
    ],
)
def test_a_missing_key_stops_before_any_work(
    provider, command, server, cli, monkeypatch, tmp_path, tiny_model
):
    variable = PROVIDERS[provider][0]
    monkeypatch.delenv(variable)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    words = [tiny_model if word == "MODEL" else word for word in command.split()]
    outcome = cli(*words, "--judge", f"{provider}:m", "--out", "out")
    assert outcome.code == 2 and variable in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"] and server.requests == []


def test_a_key_can_come_from_a_dotenv_file(server, score, monkeypatch, tmp_path):
    monkeypatch.delenv("GROQ_API_KEY")
    (tmp_path / ".env").write_bytes(b'\xef\xbb\xbfexport GROQ_API_KEY="from-the-file"\r\n')
    server.answers(GOOD)
    assert score("groq")[0].value == 0.8
    assert server.requests[0]["headers"]["authorization"] == "Bearer from-the-file"
    assert "GROQ_API_KEY" not in os.environ


def test_a_key_goes_to_its_own_provider_only(server, score, monkeypatch, registry):
    monkeypatch.delenv("JUDGE_API_KEY")
    server.answers(GOOD)
    assert score("openai-compatible")[0].value == 0.8
    assert KEY not in str(server.requests[0]["headers"])
    with Context(Settings(judge="openai:m", judge_url=server.url), registry) as context:
        pytest.raises(InputError, context.judge).match("openai-compatible:m")


def test_no_key_is_written_into_a_run(server, registry, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEWRIGHT_CACHE", str(tmp_path / "cache"))
    server.answers(GOOD)
    settings = {"task": "echo", "model": tiny_model, "judge": "openai:m", "rewards": ["judge"]}
    result = evaluate_models(out=tmp_path / "run", limit=3, registry=registry, **settings)
    assert result["models"][0]["metrics"]["reward"] == pytest.approx(0.8)
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_local_judge_reads_the_models_own_probabilities(tiny_model, registry):
    import torch
    from transformers import AutoModelForCausalLM

    question, options = [{"role": "user", "content": "Is it so?"}], ["Yes", "No", "Perhaps"]
    with Context(Settings(judge=f"local:{tiny_model}"), registry) as context:
        probabilities = context.wait(context.judge().choose(question, options))
        template = context.template(str(tiny_model))
    model, (prompt, _) = AutoModelForCausalLM.from_pretrained(tiny_model), template.prompt(question)
    totals = []
    for answer in map(template.encode, options):
        logprobs = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        totals.append(logprobs[range(len(answer)), answer].sum().item())
    assert np.log(probabilities) == pytest.approx(np.array(totals) - np.logaddexp.reduce(totals), abs=1e-3)


def test_the_local_judge_scores_any_text_that_it_can_read_whole(tiny_model, registry):
    with Context(Settings(judge=f"local:{tiny_model}"), registry) as context:
        grader, template = (
            Grader(context.judge(), Rubric("r", "Be right.")),
            context.template(str(tiny_model)),
        )
        replies = ["", "\ud83d", template.tokenizer.eos_token, "long " * template.context_length]
        scores = context.wait(grader.rank([transcript(reply) for reply in replies]))
    assert all(0 <= score.value <= 1 for score in scores[:-1])
    assert scores[-1].value is None and "too few for this text" in scores[-1].error


def test_the_local_judge_ignores_the_adapter_that_it_trains(tiny_model, registry, tmp_path):
    settings = {"task": "echo", "model": str(tiny_model), "judge": f"local:{tiny_model}"}
    settings |= {"rewards": ["judge"], "options": {"judge.cache": False}}
    run = train_adapter(
        tmp_path,
        method="grpo",
        steps=2,
        batch_size=2,
        lr=0.05,
        safeguard=False,
        registry=registry,
        **settings,
    )
    assert run.record["stages"][0]["status"] == "done"
    with Context(Settings(**settings), registry) as context:
        grader = Grader(context.judge(), Rubric("r", "Be right."))
        before = context.wait(grader.score(transcript())).value
        assert context.judge().provider.model.policy is context.load_model().policy
        context.load_model().add_adapter("trained", str(run.adapter))
        assert math.isclose(context.wait(grader.score(transcript())).value, before, rel_tol=1e-6)
