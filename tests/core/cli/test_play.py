import io

import pytest

from tunewright import Example, Plugin, Task, per_episode


class Notes(Task):
    def examples(self, split):
        return [Example("only", [{"role": "user", "content": "[bold]Take notes.\x1b[2J"}])]

    async def play(self, example, chat):
        def note(text: str) -> str:
            """Keep a note."""
            return f"kept {text!r}"

        def add(a: int, b: int) -> int:
            return a + b

        await chat.use_tools([note, add])

    def rewards(self):
        return [per_episode(lambda completion: len(completion))]


@pytest.fixture
def play(cli, registry, monkeypatch):
    registry.add("task", Plugin("notes", lambda options, context: Notes()))

    def play(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return cli("play", *flags)

    return play


def test_a_person_wins_a_sales_call(play):
    typed = "".join(f"action: {a}\ncontent: Hi.\n\n" for a in ("prospect", "qualify", "present", "close"))
    outcome = play(typed, "--task", "sales", "-o", "levels=1")
    assert outcome.code == 0 and outcome.out.count("you:") == 4
    assert "It is a deal." in outcome.out and "Reward 0.6 " in outcome.out


def test_tools_take_json_text_lines_or_a_file(play, tmp_path):
    (tmp_path / "a note").write_text("filed")
    typed = (
        f'/add {{"a": 1, "b": 2}}\n/note hi\n/note\none\n\n two\n.\n/note @{tmp_path}/a note\n```\n\n```\n\n'
    )
    episode = play(typed, "--task", "notes", "--json").json
    results = [message["content"] for message in episode["messages"] if message["role"] == "tool"]
    assert results == ["3", "kept 'hi'", "kept 'one\\n\\n two\\n'", "kept 'filed'"]
    assert episode["messages"][-1]["content"] == "```\n\n```"


def test_a_slip_is_explained_and_costs_no_turn(play):
    outcome = play("/not hi\n/add 1 2\n/note @missing\ndone\n", "--task", "notes", "--json")
    assert len(outcome.json["messages"]) == 2
    assert "Did you mean 'note'" in outcome.err and "JSON object, with: a, b" in outcome.err
    assert "[bold]Take notes.\\x1b[2J" in outcome.err


def test_leaving_early_gives_no_score(play):
    outcome = play("action: prospect\ncontent: Hi.\n", "--task", "sales")
    assert outcome.code == 1 and "Reward" not in outcome.out


def test_an_example_is_picked_by_its_id(play):
    assert play("b\n", "--task", "echo", "--example", "101", "--json").json["score"]["value"] == 2
    assert play("", "--task", "echo", "--example", "7").code == 2
