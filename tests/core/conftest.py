import asyncio
import json

import pytest

from tunewright import JudgeOptions, Plugin, Reply


class ScriptedJudge:
    """`script` gets the question's last message, and returns a Reply, a text or a JSON value."""

    def __init__(self):
        self.script = None
        self.questions = []
        self.in_flight = self.most_in_flight = 0

    async def complete(self, messages):
        self.questions.append(messages[-1]["content"])
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(0)
        self.in_flight -= 1
        said = self.script(messages[-1]["content"])
        if isinstance(said, Reply):
            return said
        return Reply(said if isinstance(said, str) else json.dumps(said))


class Impatient(JudgeOptions):
    backoff: float = 0.0


@pytest.fixture
def judge(registry):
    """The judge `scripted:m`."""
    judge = ScriptedJudge()
    registry.add("judge", Plugin("scripted", lambda options, context: judge, Impatient))
    return judge


@pytest.fixture
def model(scripted_backend):
    return scripted_backend


@pytest.fixture
def jsonl(tmp_path):
    """`jsonl(name, rows)` writes a file and returns its path; `jsonl(name)` reads one."""

    def jsonl(name, rows=None):
        path = tmp_path / name
        if rows is None:
            return [json.loads(line) for line in path.read_bytes().splitlines()]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return jsonl
