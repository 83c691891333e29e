"""An exported adapter in a real Ollama server, asked directly and through the endpoint backend."""

import os
import socket
import subprocess
from dataclasses import replace

import httpx2
import pytest

from tests.programs import need
from tunewright import Context, Settings, load_adapter, save_adapter
from tunewright.chat.model import ChatRequest, ContextFull, Sampling
from tunewright.records.adapter import AdapterRecord
from tunewright.testing import echo_registry
from tunewright_publish import export_adapter

CONTEXT = 256  # in tokens, and the tiny model's tokens are bytes
QUOTING = 'Say """so""" or "no"'


@pytest.fixture(scope="module")
def ollama(echo_run, tmp_path_factory):
    """The URL of a server with the models `gate` and `quoting`, which has a system prompt."""
    need("ollama")
    home = tmp_path_factory.mktemp("ollama")
    save_adapter(
        replace(load_adapter(echo_run), record=AdapterRecord(system_prompt=QUOTING)), home / "prompted"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": host}
    environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["ollama", "serve"], **quiet) as server:
        try:
            with httpx2.Client(timeout=60, transport=httpx2.HTTPTransport(retries=8)) as client:
                client.get(f"http://{host}")
            for name, adapter in [("gate", echo_run), ("quoting", home / "prompted")]:
                export_adapter(adapter, home / name, format="gguf", dtype="f32", registry=echo_registry())
                with (home / name / "Modelfile").open("a") as modelfile:
                    modelfile.write("PARAMETER num_thread 1\n")
                subprocess.run(
                    ["ollama", "create", name, "-f", home / name / "Modelfile"], check=True, **quiet
                )
            yield f"http://{host}"
        finally:
            server.terminate()


def user(text):
    return {"role": "user", "content": text}


def test_its_openai_route_answers_greedily(ollama):
    def ask(**sampling):
        # The adapter never saw such a prompt, so it is unsure, and sampling would show.
        request = {"model": "gate", "messages": [user("WHY?")], "max_tokens": 6, **sampling}
        body = httpx2.post(f"{ollama}/v1/chat/completions", json=request, timeout=60).json()
        return body["choices"][0]["message"]["content"]

    assert {ask(seed=seed) for seed in range(12)} == {ask(temperature=0)}


def test_a_system_prompt_with_quotes_needs_no_template(ollama):
    shown = httpx2.post(f"{ollama}/api/show", json={"model": "quoting"}, timeout=60).json()
    assert shown.get("system") == QUOTING


def test_the_endpoint_backend_scores_it_as_the_adapter_scored(cli, ollama, echo_run):
    own = cli("eval", "--adapter", echo_run, "--json").json["models"][-1]["metrics"]
    endpoint = "--backend", "endpoint", "-o", f"backend.url={ollama}", "--model", "gate"
    assert cli("eval", "--task", "echo", *endpoint, "--json").json["models"][0]["metrics"] == own


@pytest.mark.parametrize(
    ("messages", "is_cut"),
    [
        ([user("x" * 200)], False),
        ([user("x" * 900)], True),
        ([user("x" * 90), {"role": "assistant", "content": "a"}, user("x" * 60)], False),
        ([user("x" * 240), {"role": "assistant", "content": "a"}, user("x")], True),
    ],
    ids=["fits", "tokens are cut", "three messages fit", "a message is dropped"],
)
def test_the_endpoint_backend_notices_a_cut_prompt(ollama, messages, is_cut):
    settings = Settings(backend="endpoint", model="gate:latest", options={"backend.url": ollama})
    with Context(settings) as context:
        asking = context.load_model().complete(ChatRequest(messages, Sampling(1)))
        if is_cut:
            pytest.raises(ContextFull, context.wait, asking).match("256 tokens.*OLLAMA_CONTEXT_LENGTH")
        else:
            assert context.wait(asking).tokens == 1


@pytest.mark.parametrize(("length", "is_cut"), [(100, False), (900, True)])
def test_a_judge_notices_a_cut_prompt(ollama, length, is_cut):
    settings = Settings(
        judge="openai-compatible:gate", judge_url=ollama, options={"judge.max_tokens": 1, "judge.timeout": 20}
    )
    with Context(settings) as context:
        asking = context.judge().provider.complete(
            [{"role": "system", "content": "Rubric."}, user("x" * length)]
        )
        if is_cut:
            pytest.raises(ContextFull, context.wait, asking).match("OLLAMA_CONTEXT_LENGTH")
        else:
            assert context.wait(asking).output_tokens == 1
