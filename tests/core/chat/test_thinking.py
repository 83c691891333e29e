"""Reasoning, the date and other arguments of real chat templates."""

import json
from datetime import UTC, datetime

import pytest
from openai import OpenAI

from tests.real_templates import model_with_template
from tunewright import Context, Demonstration, Settings, load_adapter, train_adapter
from tunewright.base.text import split_thought
from tunewright.chat.rows import demonstration_rows
from tunewright.chat.template import load_template
from tunewright.chat.thoughts import tagged_thought
from tunewright_publish import serve_adapters

QUESTION = {"role": "user", "content": "1 a"}
THINKERS = {"qwen3": "qwen3", "deepseek_r1_distill": "qwen2", "gptoss": "llama"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: model_with_template(tmp_path_factory.mktemp(name), architecture, name)
        for name, architecture in (THINKERS | {"llama3_2": "llama"}).items()
    }


def trained_text(template, **reply):
    [row] = demonstration_rows(template, Demonstration([QUESTION, {"role": "assistant", **reply}]))
    prompt, text = template.prompt([QUESTION])
    assert list(row.tokens[: len(prompt)]) == prompt
    return text, template.decode(row.tokens[len(prompt) : -1])


@pytest.mark.parametrize("name", THINKERS)
def test_without_thinking_the_answer_comes_first(models, name):
    template = load_template(models[name]).with_arguments({"enable_thinking": False})
    prompt, reply = trained_text(template, content="red")
    assert reply == "red"
    assert prompt.count("<think>") == prompt.count("</think>")


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize(
    "reply", [{"content": "<think>Hmm.</think>red"}, {"content": "red", "reasoning_content": "Hmm."}]
)
def test_a_thought_is_trained_once_and_closed(models, name, reply):
    prompt, said = trained_text(load_template(models[name]), **reply)
    assert said.count("Hmm.") == 1
    assert split_thought(tagged_thought(said, prompt)) == ("Hmm.", "red")


def test_a_reply_that_ends_inside_its_thought_has_no_answer():
    assert split_thought("<think>red, or") == ("red, or", "")


def test_a_reply_in_channels_can_be_followed_by_another_turn(models):
    template = load_template(models["gptoss"])
    said = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>red"
    reply = template.parse_reply(tagged_thought(said, ""), (), 0)
    assert split_thought(reply["content"]) == ("Hmm.", "red")
    assert "<|message|>red<|end|>" in template.render([QUESTION, reply, QUESTION])


def test_an_adapter_keeps_the_date_of_its_training(models, tmp_path, registry):
    run = train_adapter(tmp_path, task="echo", model=models["llama3_2"], steps=1, registry=registry).folder
    today = json.loads((run / "run.json").read_text())["started"][:10]
    assert load_adapter(run).record.template_arguments == {"date": today}
    record = run / "adapter" / "tunewright.json"
    record.write_text(record.read_text().replace(f'"date": "{today}"', '"date": "2020-02-03"'))
    with Context(Settings(model=models["llama3_2"])) as context:
        model = context.load_model()
        model.add_adapter("old", str(run))
        assert "03 Feb 2020" in model.guides_for("old").template.render([QUESTION])
        assert datetime.now(UTC).strftime("%b %Y") in model.template.render([QUESTION])


def test_short_answers_turn_thinking_off(models, tmp_path):
    rows = [{"text": f"{n} a", "label": "ab"[n % 2]} for n in range(20)]
    for thinking, expected in (("auto", False), ("on", True)):
        run = train_adapter(tmp_path / thinking, data=rows, model=models["qwen3"], steps=1, thinking=thinking)
        assert load_adapter(run.folder).record.template_arguments == {"enable_thinking": expected}


def test_a_learned_thought_is_served_as_reasoning(models, tmp_path):
    rows = [{"prompt": f"{n} a", "completion": "<think>Hm</think>red"} for n in range(20)]
    run = train_adapter(tmp_path, data=rows, model=models["deepseek_r1_distill"], steps=50, lr=5e-3).folder
    with serve_adapters({"m": run}, port=0) as server, OpenAI(base_url=server.url, api_key="-") as client:
        message = client.chat.completions.create(model="m", messages=[QUESTION]).choices[0].message
        chunks = client.chat.completions.create(model="m", messages=[QUESTION], stream=True)
        deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    streamed = ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning_content", "content")]
    assert [message.reasoning_content, message.content] == streamed == ["Hm", "red"]
