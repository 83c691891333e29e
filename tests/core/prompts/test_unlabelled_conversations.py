"""`optimize-prompt --task should-respond` on conversations that have no label."""

import json
import re

import pytest

from tunewright import InputError, train_adapter

SHAPES = {
    "native": lambda text: {"agent": "Ada", "history": [{"speaker": "Sam", "text": text}]},
    "elizaOS": lambda text: {"messages": [{"role": "user", "content": f"Should Ada answer?\nSam: {text}"}]},
}


def due(text):
    return "RESPOND" if "ping" in text else "IGNORE"


@pytest.fixture(params=SHAPES)
def chats(request, jsonl):
    return jsonl(
        "chats.jsonl", [SHAPES[request.param](f"{('ping', 'lunch')[n % 2]} {n}") for n in range(200)]
    )


@pytest.fixture
def optimize(cli, chats, judge, model, tmp_path):
    """The model always says STOP, until the judge's rewrite tells it to think."""

    def reply(request):
        action = (
            due(request.messages[-1]["content"]) if request.messages[0]["content"] == "Think." else "STOP"
        )
        return f"<response><action>{action}</action></response>"

    def answer(question):
        if "<row>" in question:
            return {"label": due(question)}
        return "Think." if "<episode" in question else {"score": int("<action>STOP" not in question)}

    model.script, judge.script = reply, answer
    command = "optimize-prompt", "--task", "should-respond", "--backend", "scripted", "--data", chats
    return lambda *flags: cli(*command, "--rounds", 1, "--out", tmp_path / "run", "--json", *flags)


def test_the_judge_labels_each_conversation_that_is_played_once(optimize, judge, tmp_path):
    outcome = optimize("--judge", "scripted:m", "-o", "judge.cache=false")
    base, tuned = outcome.json["models"][0], outcome.json["models"][-1]
    assert (base["metrics"]["accuracy"], tuned["metrics"]["accuracy"]) == (0, 1)
    assert tuned["slices"]["label"]["model-labelled"]["n"] == 20 and "agreement with the judge" in outcome.err
    assert tuned["confusion"].keys() == {"RESPOND", "IGNORE"}
    assert (tmp_path / "run/prompt.txt").read_text() == "Think.\n"
    asked = [question for question in judge.questions if "<row>" in question]
    assert len(asked) == len(set(asked)) == 8 + 10 + 20
    assert not any(re.search("Think|<action>", question) for question in asked)


def test_the_judge_can_score_the_replies_instead(optimize, judge):
    result = optimize("--judge", "scripted:m", "--reward", "judge").json
    assert (result["metric"], result["models"][-1]["metrics"]["reward"]) == ("reward", 1)
    assert not any("<row>" in question for question in judge.questions)


def test_they_need_a_judge_to_be_graded_and_a_label_to_be_learned(cli, chats, judge, registry, tiny_model):
    outcome = cli("data", "check", chats, "--task", "should-respond")
    assert outcome.code and "--judge" in outcome.out + outcome.err
    settings = {"task": "should-respond", "data": chats, "model": tiny_model, "judge": "scripted:m"}
    with pytest.raises(InputError, match="data label"):
        train_adapter(chats.with_name("sft"), registry=registry, **settings)


def test_data_label_gives_them_labels_to_learn_from(cli, chats, judge, tmp_path):
    judge.script, out = lambda question: {"label": due(question)}, tmp_path / "labelled.jsonl"
    assert (
        cli("data", "label", chats, "--task", "should-respond", "--judge", "scripted:m", "--out", out).code
        == 0
    )
    rows = map(json.loads, cli("data", "convert", out, "--task", "should-respond").out.splitlines())
    answers = [re.search(r"<action>(\w+)", row["messages"][-1]["content"])[1] for row in rows]
    assert answers == ["RESPOND", "IGNORE"] * 100
