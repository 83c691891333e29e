"""The example plugin for elizaOS gives the adapter the very prompt that it was trained on."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.judge_server import judge_server
from tunewright_tasks.should_respond import build_messages

EXAMPLE = Path(__file__).parents[2] / "examples" / "elizaos"
SCRIPT = """
const [plugin, url, ...prompts] = process.argv.slice(1);
const ask = (await import(plugin)).shouldRespond({ url, messages: 3 }).models.TEXT_SMALL;
const runtime = { useModel: (kind) => kind };
console.log(JSON.stringify(await Promise.all(prompts.map((prompt) => ask(runtime, { prompt })))));
"""


@pytest.mark.needs("node")
def test_a_live_prompt_arrives_as_trained_and_other_jobs_go_elsewhere():
    said = [("Ann", "Vega, hi"), ("Vega", "Hello!"), ("Ann", "two lines (really)")]
    history = [{"speaker": speaker, "text": text} for speaker, text in said]
    [trained] = build_messages("Vega", history, template=(EXAMPLE / "should-respond.txt").read_text())
    live = (
        trained["content"]
        .replace("Messages\n", "Messages\n09:00 (2 hours ago) [id] Bo: long ago\n")
        .replace("Hello!", "Hello!\n(Vega's internal thought: be\nkind)\n(Vega's actions: REPLY)")
        .replace("two lines (really)", "two\n\nlines (really)\n")
    )
    with judge_server() as server:
        server.answers("RESPOND")
        arguments = [(EXAMPLE / "plugin.mjs").as_uri(), server.url, live, "Summarise this."]
        printed = subprocess.check_output(["node", "--input-type=module", "-e", SCRIPT, *arguments])
    assert json.loads(printed) == ["RESPOND", "TEXT_LARGE"]
    assert [request["body"]["messages"] for request in server.requests] == [[trained]]
