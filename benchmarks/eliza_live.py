"""Whether a should-respond adapter keeps its accuracy when a live elizaOS agent asks `serve`.

Run `python -m benchmarks.eliza_live RUN`. The same test chats are sent as compact prompts, as live prompts,
and as live prompts from a busy room, where strangers' messages come first. The live prompts are written here,
apart from the task's own code. With `--elizaos examples/elizaos`, after `npm install` there, a real runtime
also plays each chat, and is right when it speaks on RESPOND and only then.
"""

import json
import random
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import click
import openai

from tunewright import Context, Job, Settings
from tunewright.tuned.settings import trained_settings
from tunewright_publish import serve_adapters
from tunewright_tasks.should_respond import read_action

Row = dict[str, Any]

STRANGERS = [
    {"speaker": "Quillon", "text": "the trains are late again"},
    {"speaker": "Zephyrine", "text": "I finally repainted the kitchen"},
    {"speaker": "Quillon", "text": "it has rained all week here"},
    {"speaker": "Oswin", "text": "back from holiday, hello all"},
] * 5
FRAME = """<task>Decide on behalf of {agent} whether they should speak.</task>

<providers>
# About {agent}
A helper.

# Conversation Messages
{messages}


# Received Message
{speaker}: {text}


# Focus your response
Answer that message.

</providers>

<instructions>Answer RESPOND, IGNORE or STOP.</instructions>"""


def live_prompt(row: Row, history: list[Row], chance: random.Random) -> str:
    """The prompt as the plugin sends it, with the agent's thoughts and its records of staying silent."""
    agent = row["agent"]
    names = [agent, *(line["speaker"] for line in history)]
    ids = {name: uuid.UUID(bytes=chance.randbytes(16), version=4) for name in names}
    now = datetime(2026, 1, 1) + timedelta(seconds=chance.randrange(86400))
    ages = [*sorted((chance.randrange(600) for _ in history[1:]), reverse=True), 0]
    lines = []
    for place, (line, age) in enumerate(zip(history, ages, strict=True), 1):
        when = "just now" if age < 60 else "1 minute ago" if age < 120 else f"{age // 60} minutes ago"
        stamp = f"{now - timedelta(seconds=age):%H:%M} ({when})"
        lines.append(f"{stamp} [{ids[line['speaker']]}] {line['speaker']}: {line['text']}")
        if line["speaker"] == agent:
            lines += [f"({agent}'s internal thought: I can help.)", f" ({agent}'s actions: REPLY)"]
        elif place < len(history) and history[place]["speaker"] != agent:
            lines.append(f"({agent}'s internal thought: Not for me.)")
            lines.append(f"{stamp} [{ids[agent]}] ({agent}'s actions: IGNORE)")
    prompt = FRAME.format(agent=agent, messages="\n".join(lines), **history[-1])
    return f"{prompt}\nAlso called: {json.dumps(row['aliases'])}" if row.get("aliases") else prompt


def replay(folder: Path, rows: list[Row], url: str) -> list[bool]:
    """Whether a real elizaOS agent speaks after each chat."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as chats:
        chats.writelines(json.dumps(row) + "\n" for row in rows)
        chats.flush()
        printed = subprocess.check_output(["node", "replay.mjs", chats.name, url], cwd=folder, text=True)
    return [json.loads(line)["spoke"] for line in printed.splitlines()]


@click.command(help=__doc__)
@click.argument("run")
@click.option("--rows", "count", default=100, show_default=True, help="Test chats.")
@click.option("--elizaos", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(run: str, count: int, elizaos: Path | None) -> None:
    with Context(Settings(**trained_settings(run, {}))) as context:
        examples = Job(context).examples("test", count)
    rows, chance = [dict(example.row) for example in examples], random.Random(0)

    def live(earlier: list[Row]) -> list[Any]:
        prompts = (live_prompt(row, earlier + row["history"], chance) for row in rows)
        return [[{"role": "user", "content": prompt}] for prompt in prompts]

    requests = {
        "compact": [e.messages for e in examples],
        "live": live([]),
        "live, busy room": live(STRANGERS),
    }
    with serve_adapters({"gate": run}, port=0) as server, ThreadPoolExecutor(16) as pool:
        client = openai.OpenAI(base_url=server.url, api_key="none")

        def ask(messages: Any) -> str | None:
            reply = client.chat.completions.create(model="gate", messages=messages, max_tokens=64)
            return read_action(reply.choices[0].message.content or "")

        answers = {name: list(pool.map(ask, asked)) for name, asked in requests.items()}
        for name, actions in answers.items():
            right = sum(action == row["action"] for action, row in zip(actions, rows, strict=True))
            same = sum(action == other for action, other in zip(actions, answers["compact"], strict=True))
            click.echo(f"{name}: {right} of {len(rows)} right, {same} as on the compact prompt")
        if elizaos:
            spoke = replay(elizaos, rows, server.url)
            for label in ("RESPOND", "IGNORE", "STOP"):
                said = [spoken for spoken, row in zip(spoke, rows, strict=True) if row["action"] == label]
                click.echo(f"elizaOS spoke after {sum(said)} of {len(said)} chats labelled {label}")
            same = sum(
                s == (action == "RESPOND") for s, action in zip(spoke, answers["compact"], strict=True)
            )
            click.echo(f"elizaOS did as the compact prompt's answer says in {same} of {len(rows)} chats")


if __name__ == "__main__":
    main()
