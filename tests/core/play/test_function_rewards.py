"""Reward functions as people already have them, and as they go wrong."""

import asyncio
import json
import os
import signal
import threading
import time

import pytest

from tunewright import Context, Episode, Example, InputError, Settings, per_episode, train_adapter
from tunewright.base.process import handling, sigterm_as_ctrl_c
from tunewright.play.rewards import RewardMix

ASKED = [{"role": "user", "content": "2 + 2?"}]
ROWS = [{"prompt": f"Say {n}", "answer": str(n)} for n in range(20)]


def graded(tmp_path, source, names=("score",), **options):
    (tmp_path / "mine.py").write_text(source)
    example = Example("0", ASKED, "4", {"question": "2 + 2?", "solution": "4"})
    opening = [{"role": "system", "content": "Add."}, *ASKED]
    group = [Episode(example, [*opening, {"role": "assistant", "content": text}]) for text in ("4", "5")]
    with Context(
        Settings(options={f"reward.score.{key}": value for key, value in options.items()})
    ) as context:
        context.wait(RewardMix([context.reward(f"{tmp_path}/mine.py:{name}") for name in names]).grade(group))
    return [episode.score for episode in group]


@pytest.mark.parametrize(
    ("parameters", "result", "style"),
    [
        ("completions, solution, **_", "[c[0]['content'] == s for c, s in zip(completions, solution)]", None),
        ("prompts, completions, answer", "[c == a for c, a in zip(completions, answer)]", "trl-text"),
        ("data_source, solution_str, ground_truth, extra_info=None", "solution_str == ground_truth", None),
        ("solution_str, ground_truth, **_", "{'score': solution_str == ground_truth, 'pred': 'x'}", None),
        ("completion, answer, **_", "completion[-1]['content'] == answer", None),
        ("completion, answer=None, **_", "completion[-1]['content'] == answer", "verifiers"),
    ],
)
def test_functions_of_other_libraries_run_unchanged(tmp_path, parameters, result, style):
    scores = graded(tmp_path, f"def score({parameters}): return {result}", style=style)
    assert [score.value for score in scores] == [1, 0]


def test_a_signature_that_fits_two_styles_gets_text_and_a_warning(tmp_path, caplog):
    scores = graded(
        tmp_path, "def score(completion, answer=None, **_): return completion == '4' and not answer"
    )
    assert [score.value for score in scores] == [1, 0]
    assert "-o reward.score.style=verifiers" in caplog.text


def test_none_from_a_trl_function_leaves_that_part_out(tmp_path):
    source = "def score(completions): return [None, 2]\ndef other(completion): return 1"
    assert [score.value for score in graded(tmp_path, source, ("score", "other"))] == [1, 3]
    assert [score.value for score in graded(tmp_path, source)] == [None, 2]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_sibling_is_imported_and_prints_stay_off_stdout(tmp_path, capsys, kind):
    (tmp_path / "sibling_of_a_reward.py").write_text("print('loading')\nDUE = '4'")
    source = "from sibling_of_a_reward import DUE\n"
    source += f"{kind} score(completion):\n print('hi')\n return completion == DUE"
    assert [score.value for score in graded(tmp_path, source)] == [1, 0]
    print("result")
    out, err = capsys.readouterr()
    assert out == "result\n" and err.count("hi") == 2


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def score(completion): raise SystemExit(0)", "raised SystemExit"),
        (
            "def score(completion):\n while True:\n  try: sum(range(99))\n  except Exception: pass",
            "took over 0.05",
        ),
        ("import asyncio\nasync def score(completion): await asyncio.Event().wait()", "took over 0.05"),
    ],
)
def test_a_reward_that_exits_or_hangs_leaves_the_episode_ungraded(tmp_path, source, cause):
    assert [cause in score.error for score in graded(tmp_path, source, timeout=0.05)] == [True, True]


@pytest.mark.parametrize("on_ctrl_c", [signal.default_int_handler, signal.SIG_IGN])
def test_sigterm_ends_a_hanging_reward(on_ctrl_c):
    calls = []

    def hang(completion):
        calls.append(completion)
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGTERM]).start()
        time.sleep(10)
        calls.append("woke")

    group = [Episode(Example("0"), []), Episode(Example("0"), [])]
    with handling(signal.SIGINT, on_ctrl_c), sigterm_as_ctrl_c(), pytest.raises(KeyboardInterrupt):
        asyncio.run(per_episode(hang)(group))
    assert calls == [""]


def test_a_broken_reward_is_refused_before_training(tmp_path, tiny_model):
    def broken(completions, **_):
        return [text.count("1") + len(text.strip()) for text in completions]

    with pytest.raises(InputError, match="AttributeError.*style=trl-text"):
        train_adapter(tmp_path / "run", data=ROWS, rewards=[broken], method="grpo", model=tiny_model)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


TASK = """
from tunewright import Example, Options, Task, per_episode

class Turns(Options):
    turns: int = 1

class Chatter(Task):
    max_tokens = 3

    def __init__(self, options: Turns, context):
        self.turns = options.turns

    def examples(self, split):
        return [Example(f"{split}{n}", [{"role": "user", "content": f"{split} {n}"}]) for n in range(4)]

    async def play(self, example, chat):
        for _ in range(self.turns):
            print("playing")
            await chat.reply()
            chat.user("More.")

    def rewards(self):
        return [per_episode(lambda episode: len(episode.messages))]
"""


def test_a_task_in_a_file_is_trained_and_then_found_from_elsewhere(cli, tmp_path, tiny_model, monkeypatch):
    (tmp_path / "task.py").write_text(TASK)
    monkeypatch.chdir(tmp_path)
    flags = ["--method", "grpo", "--steps", 1, "--group-size", 2, "--model", tiny_model, "--out", "run"]
    trained = cli(
        "train", "--task", "task.py:Chatter", "-o", "turns=2", "-o", "train.safeguard=false", *flags, "--json"
    )
    assert json.loads(trained.out) and "playing" in trained.err
    monkeypatch.chdir(tmp_path.parent)
    assert cli("eval", "--adapter", tmp_path / "run", "--json").json["models"][-1]["metrics"]["reward"] == 5
    refused = cli("generate", "--task", f"{tmp_path}/task.py:Turns", "--model", tiny_model)
    assert refused.code == 2 and "must extend tunewright.Task" in refused.err
