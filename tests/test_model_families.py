"""A tiny model of each family learns three labels, and every way of running it gives the same answers.

CI tries one family, and `make test-manual` the others.
"""

import json
import re
from pathlib import Path

import pytest
from openai import OpenAI

from tests.llama_server import llama_server
from tests.programs import need
from tests.real_templates import as_instruct_model, model_with_template
from tools.model_families import FAMILIES
from tunewright import Context, InputError, Settings, evaluate_models, load, train_adapter
from tunewright.testing import make_tiny_model
from tunewright_publish import export_adapter, publish_adapter, serve_adapters

ALWAYS = ("Qwen3",)
LABELS = {"a": "red", "b": "tan", "c": "ink"}
ROWS = [{"text": f"{n} {'abc'[n % 3] * 4}", "label": LABELS["abc"[n % 3]]} for n in range(100, 220)]
TEXTS, ANSWERS = ["131 aaaa", "132 bbbb", "133 cccc"], list(LABELS.values())
SIZES = {"mistral": {"sliding_window": None}, "gpt2": {"n_inner": 256}, "granite": {"logits_scaling": 0.5}}


def marks(family):
    return [pytest.mark.xdist_group(family.name), *([] if family.name in ALWAYS else [pytest.mark.manual])]


@pytest.fixture(
    scope="module",
    params=[pytest.param(family, id=family.name, marks=marks(family)) for family in FAMILIES],
)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def run(family, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("family"), SIZES.get(family.architecture, {})
    if family.template:
        model = model_with_template(folder / "model", family.architecture, family.template, **config)
    else:
        model = make_tiny_model(folder / "model", family.architecture, **config)
    as_instruct_model(model)
    return train_adapter(
        folder / "run", data=ROWS, model=model, backend="torch", steps=80, batch_size=6, lr=4e-3
    ).folder


def asking(text):
    return [{"role": "user", "content": text}]


def predictions(run, **values):
    with load(run, **values) as adapter:
        return [answer.text for answer in adapter.predict(TEXTS)]


def test_eval_finds_that_it_has_learned(run, family):
    [_, tuned] = evaluate_models([run], backend="torch", rivals=["none"])["models"]
    for metrics in (tuned["metrics"], tuned["unconstrained"]["metrics"]):
        assert min(metrics["accuracy"], metrics["macro_f1"]) >= 0.9
    with Context(Settings(model=str(run.parent / "model"), backend="torch")) as context:
        assert context.load_model().policy.shares_prefix is family.fast


def test_predict_and_serve(run):
    assert predictions(run, backend="torch") == ANSWERS
    with (
        serve_adapters({"m": run}, backend="torch", port=0) as server,
        OpenAI(base_url=server.url, api_key="-") as client,
    ):
        replies = [client.chat.completions.create(model="m", messages=asking(text)) for text in TEXTS]
    assert [reply.choices[0].message.content for reply in replies] == ANSWERS


def test_the_cards_code_for_stock_peft(run, monkeypatch, capsys):
    monkeypatch.chdir(run.parent)
    publish_adapter(run, "release", publisher="folder", allow_unproven=True, license="mit")
    code = re.search(
        r"```python\n(from peft.*?)```", Path("release/README.md").read_text(encoding="utf-8"), re.S
    )[1]
    capsys.readouterr()
    for text in TEXTS:
        exec(re.sub(r"messages = \[.*?\n\]", f"messages = {asking(text)}", code, flags=re.S), {})
    assert capsys.readouterr().out.split() == ANSWERS


def test_the_merged_export(run, tmp_path):
    from transformers import pipeline

    export_adapter(run, tmp_path / "merged", format="merged")
    generate = pipeline(
        "text-generation", str(tmp_path / "merged"), device="cpu", max_new_tokens=8, do_sample=False
    )
    assert [generate(asking(text))[0]["generated_text"][-1]["content"].strip() for text in TEXTS] == ANSWERS


def test_mlx(run, family):
    pytest.importorskip("mlx_lm")
    if family.mlx:
        assert predictions(run, backend="mlx") == ANSWERS
    else:
        with pytest.raises(InputError, match="could not load .* Try --backend torch"):
            predictions(run, backend="mlx")


def test_gguf(run, family, tmp_path):
    if not family.gguf:
        with pytest.raises(InputError, match=family.architecture):
            export_adapter(run, tmp_path / "model.gguf", format="gguf")
        return
    need("llama-server")
    export_adapter(run, tmp_path / "model.gguf", format="gguf")
    with llama_server(tmp_path / "model.gguf") as client:
        bodies = ({"messages": asking(text), "temperature": 0, "max_tokens": 8} for text in TEXTS)
        replies = [client.post("/v1/chat/completions", json=body).json() for body in bodies]
    assert [reply["choices"][0]["message"]["content"].strip() for reply in replies] == ANSWERS


def test_doctor_finds_no_fault(run, cli):
    outcome = cli("doctor", "--model", run.parent / "model", "--backend", "torch", "--json")
    # The peak of memory is that of the whole test process.
    checks = [e for e in json.loads(outcome.out)["model_checks"] if "GB for a step" not in e["detail"]]
    assert [each for each in checks if not each["passed"]] == [] and len(checks) == 4
