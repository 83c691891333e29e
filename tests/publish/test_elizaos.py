"""The gatekeeper for elizaOS: the example plugin, `serve`, and both inside a real runtime."""

import json
import shutil
import subprocess
from pathlib import Path

import httpx2
import pytest

from tests.judge_server import judge_server
from tunewright import train_adapter
from tunewright_publish import serve_adapters
from tunewright_tasks.should_respond import build_messages

EXAMPLE = Path(__file__).parents[2] / "examples" / "elizaos"
LIVE = (
    "<task>Decide on behalf of Vega whether they should speak.</task>\n<providers>\n# Conversation Messages\n"
    "11:00 (just now) [a1] Ann: Vega, hush\n\n</providers>"
)
COMPACT = build_messages("Vega", [{"speaker": "Ann", "text": "Vega, hush"}])
SCRIPT = """
const [plugin, url, ...prompts] = process.argv.slice(1);
const ask = (await import(plugin)).shouldRespond({ url, aliases: ["Vee"] }).models.TEXT_SMALL;
const small = [{ provider: "tunewright-should-respond" }, { provider: "b", handler: () => "other model" }];
const runtime = { models: new Map([["TEXT_SMALL", small]]) };
for (const prompt of prompts) console.log(await ask(runtime, { prompt }).catch((error) => error.message));
"""


def reply(action):
    return f"<response><action>{action}</action></response>"


@pytest.fixture(scope="module")
def gate(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "gate"
    train_adapter(
        out, task="should-respond", model=tiny_model, steps=1, batch_size=1, options={"train_rows": 2}
    )
    return out


@pytest.mark.needs("node")
def test_the_plugin_turns_stop_into_silence_and_passes_other_jobs_on():
    prompt = (EXAMPLE / "should-respond.txt").read_text()
    with judge_server() as server:
        server.answers(*map(reply, ["RESPOND", "STOP", "IGNORE", "MAYBE"]))
        arguments = [
            (EXAMPLE / "plugin.mjs").as_uri(),
            server.url,
            *[prompt] * 3,
            LIVE,
            "Summarise this.",
        ]
        printed = subprocess.check_output(
            ["node", "--input-type=module", "-e", SCRIPT, *arguments], text=True
        )
    respond, stop, ignore, unknown, other_job = printed.splitlines()
    assert [respond, stop, ignore] == [reply("RESPOND"), reply("IGNORE"), reply("IGNORE")]
    assert "gave no action" in unknown and other_job == "other model"
    assert server.requests[3]["body"]["messages"][0]["content"] == f'{LIVE}\nAlso called: ["Vee"]'


def test_serve_answers_a_live_prompt_as_it_answers_the_compact_one(gate):
    def ask(model, messages):
        request = {"model": model, "messages": messages, "max_tokens": 3, "logprobs": True}
        body = httpx2.post(f"{server.url}/chat/completions", json=request, timeout=60).json()
        logprobs = [token["logprob"] for token in body["choices"][0]["logprobs"]["content"]]
        return pytest.approx([body["usage"]["prompt_tokens"], *logprobs], abs=1e-4)

    live = [{"role": "system", "content": "Play Vega."}, {"role": "user", "content": LIVE}]
    with serve_adapters([gate], port=0) as server:
        assert ask("gate", live).expected == ask("gate", COMPACT)
        assert ask("base", live).expected != ask("base", COMPACT)


def test_generate_poses_a_live_prompt_as_serve_does_unless_it_is_raw(cli, gate):
    command = "generate", LIVE, "--adapter", gate, "--max-tokens", 1, "--json"
    assert cli(*command).json["messages"] == COMPACT
    assert cli(*command, "--raw").json["messages"] == [{"role": "user", "content": LIVE}]
    outcome = cli("generate", "--adapter", gate, "--raw")
    assert outcome.code == 2 and "--raw needs a prompt" in outcome.err


@pytest.mark.manual
@pytest.mark.needs("node", "npm")
def test_a_real_elizaos_runtime_responds_ignores_and_stops(tiny_model, tmp_path):
    """It installs elizaOS with npm. A tiny model learns the three chats by heart."""
    texts = {"RESPOND": "Vega, what time is it?", "IGNORE": "lunch anyone", "STOP": "Vega, be quiet!!!"}
    rows = [
        {"agent": "Vega", "history": [{"speaker": "Ann", "text": text}], "action": action}
        for action, text in texts.items()
    ]
    chats = tmp_path / "chats.jsonl"
    chats.write_text("".join(json.dumps(row) + "\n" for row in rows))
    values = {"task": "should-respond", "data": chats, "options": {"test_share": 0, "validation_share": 0}}
    train_adapter(tmp_path / "gate", model=tiny_model, steps=250, batch_size=3, lr=5e-3, **values)
    with chats.open("a") as file:
        file.writelines(json.dumps(row | {"room": "THREAD"}) + "\n" for row in rows)
    project = shutil.copytree(EXAMPLE, tmp_path / "agent", ignore=shutil.ignore_patterns("node_modules"))
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=project, check=True)
    with serve_adapters([tmp_path / "gate"], port=0) as server:
        request = {"model": "gate", "messages": build_messages("Vega", rows[2]["history"]), "max_tokens": 64}
        stopped = httpx2.post(f"{server.url}/chat/completions", json=request, timeout=60).json()
        assert stopped["choices"][0]["message"]["content"] == reply("STOP")
        printed = subprocess.check_output(["node", "replay.mjs", chats, server.url], cwd=project, text=True)
    assert [json.loads(line)["spoke"] for line in printed.splitlines()] == [True, False, False] * 2
