import json
import os
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.label_files import label_rows, write_csv
from tests.llama_server import llama_server
from tunewright import load_adapter, save_adapter, train_adapter
from tunewright.adapters.adapter import new_adapter
from tunewright.chat.template import Template, load_template
from tunewright.records.adapter import AdapterRecord
from tunewright.testing import make_tiny_model
from tunewright_publish import export_adapter
from tunewright_publish.export import gguf_file
from tunewright_publish.export.modelfile import modelfile, with_default_system

TOKENS = list(range(4, 200))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
needs_llama_server = pytest.mark.needs("llama-server")


def random_adapter(base, folder, size=0.02):
    layers = AutoModelForCausalLM.from_pretrained(base).named_modules()
    shapes = {name: (m.in_features, m.out_features) for name, m in layers if name.endswith("_proj")}
    adapter, random = new_adapter(shapes, 4, 12, 0, base), np.random.default_rng(0)
    weights = {
        key: random.normal(0, size, values.shape).astype(np.float32) if "lora_B" in key else values
        for key, values in adapter.weights.items()
    }
    save_adapter(replace(adapter, weights=weights), folder)
    return folder


def logprobs(base, adapter=None, tokens=TOKENS):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)


@pytest.mark.parametrize("format", ["peft", "mlx"])
def test_an_adapter_format_reads_back_the_same(cli, echo_run, tmp_path, format):
    result = cli("export", echo_run, "--format", format, "--out", tmp_path / "out", "--json").json
    weights = {"peft": "adapter_model.safetensors", "mlx": "adapters.safetensors"}[format]
    assert str(tmp_path / "out" / weights) in result["files"]
    assert load_adapter(tmp_path / "out").digest() == load_adapter(echo_run).digest()


def test_a_merged_model_is_the_adapter(cli, echo_run, tiny_model, tmp_path):
    out = tmp_path / "merged"
    outcome = cli("export", echo_run, "--format", "merged", "--out", out)
    assert "keeps 100.0% of the adapter's effect" in outcome.out, outcome.err
    assert torch.allclose(logprobs(out), logprobs(tiny_model, echo_run / "adapter"), atol=1e-3)
    result = cli("eval", "--adapter", echo_run, "--candidate", f"merged={out}", "--json").json
    assert result["models"][1]["metrics"] == result["models"][2]["metrics"]


@pytest.fixture(scope="module")
def prompted(tiny_model, tmp_path_factory):
    """A classifier with a system prompt, on a base model that samples."""
    folder = tmp_path_factory.mktemp("prompted")
    base = shutil.copytree(tiny_model, folder / "base")
    sampling = {"do_sample": True, "temperature": 9.0, "top_k": 0, "repetition_penalty": 9.0}
    (base / "generation_config.json").write_text(json.dumps(sampling))
    write_csv(folder / "rows.csv", label_rows(range(100, 300)))
    given = {"data": folder / "rows.csv", "model": base, "system_prompt": "Sort it."}
    return train_adapter(folder / "run", steps=100, lr=3e-3, **given).folder


def test_a_merged_model_holds_its_prompt_and_decodes_greedily(cli, prompted, tmp_path):
    earlier = os.umask(0o027)
    try:
        result = cli("export", prompted, "--format", "merged", "--out", tmp_path / "out", "--json").json
    finally:
        os.umask(earlier)
    assert result["check"]["score"] == {"metric": "accuracy", "examples": 30, "adapter": 1, "export": 1}
    files = list((tmp_path / "out").iterdir())
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}
    assert not any(str(prompted.parent).encode() in path.read_bytes() for path in files)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    network = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for text, label in [("401 a", "first"), ("402 b", "second")] * 3:
        asked = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        whole = tokenizer.decode(network.generate(**inputs)[0], skip_special_tokens=True)
        assert whole == f"system\nSort it.\nuser\n{text}\nassistant\n{label}"


def test_the_check_catches_an_export_without_its_prompt(cli, prompted, tmp_path, monkeypatch):
    garbled = load_template(load_adapter(prompted).base_model).tokenizer
    garbled.chat_template = "Hello"
    monkeypatch.setattr("tunewright_publish.export.merge.with_default_system", lambda *_: garbled)
    outcome = cli("export", prompted, "--format", "merged", "--out", tmp_path / "out")
    assert (outcome.code, "the adapter has 1.000" in outcome.err, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.parametrize("format", ["merged", "gguf"])
def test_an_adapter_that_needs_its_constraint_is_not_exported(cli, tiny_model, tmp_path, format):
    rows, out = tmp_path / "rows.csv", tmp_path / "out"
    write_csv(rows, label_rows(range(100, 300)))
    run = train_adapter(tmp_path / "run", data=rows, model=tiny_model, steps=1).folder
    export = ["export", run, "--format", format, "--dtype", "f32", "--out", out]
    refused = cli(*export)
    assert (refused.code, "has accuracy 0.000 where" in refused.err, out.exists()) == (1, True, False)

    rows.rename(tmp_path / "moved.csv")
    assert "no reply that fits" in cli(*export).err
    assert cli(*export, "--data", tmp_path / "none.csv").code == 2
    anyway = cli(*export, "--data", tmp_path / "moved.csv", "--allow-worse")
    assert anyway.code == 0 and "100 examples" in anyway.out and "accuracy 0.000, against" in anyway.out


def test_without_its_data_an_adapter_that_needs_its_schema_is_not_exported(cli, tiny_model, tmp_path):
    rows = [{"text": f"{n} a", "output": json.dumps({"number": n})} for n in range(20)]
    data = write_csv(tmp_path / "rows.csv", rows)
    run = train_adapter(tmp_path / "run", data=data, model=tiny_model, steps=1).folder
    data.unlink()
    refused = cli("export", run, "--format", "merged", "--out", tmp_path / "out")
    assert (refused.code, "no reply that fits" in refused.err, (tmp_path / "out").exists()) == (
        1,
        True,
        False,
    )


def test_a_template_without_a_system_role_gets_the_prompt_as_in_training(tiny_model):
    tokenizer = load_template(tiny_model).tokenizer
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    template, asked = Template(tokenizer, 512), [{"role": "user", "content": "Hi"}]
    exported = with_default_system(template, 'Say "é".')
    assert exported.apply_chat_template(asked, add_generation_prompt=True, tokenize=False) == template.render(
        [{"role": "system", "content": 'Say "é".'}, *asked]
    )


@pytest.mark.parametrize(("format", "dtype"), [("merged", "bf16"), ("gguf", "q8_0")])
def test_an_export_that_rounds_the_training_away_is_refused(cli, tiny_model, tmp_path, format, dtype):
    faint = random_adapter(tiny_model, tmp_path / "faint", size=1e-4)
    outcome = cli("export", faint, "--format", format, "--dtype", dtype, "--out", tmp_path / "out")
    assert (outcome.code, "The training was lost" in outcome.err) == (1, True), outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["faint"]
    assert cli("export", faint, "--format", format, "--dtype", "f32", "--out", tmp_path / "out").code == 0


def test_the_check_catches_weights_in_the_wrong_order(cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_file, "_interleave_halves", lambda values, heads: values)
    adapter = random_adapter(tiny_model, tmp_path / "adapter")
    outcome = cli("export", adapter, "--format", "gguf", "--out", tmp_path / "model.gguf")
    assert (outcome.code, list(tmp_path.iterdir())) == (1, [adapter])


def test_a_quantised_base_is_never_merged_into(cli, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base-4bit")
    adapter = random_adapter(str(base), tmp_path / "adapter")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization": {"bits": 4}}))
    arguments = ["export", adapter, "--format", "merged", "--out", tmp_path / "out"]
    assert "full-precision original" in cli(*arguments).err
    assert cli(*arguments, "--model", tiny_model).code == 0


@pytest.mark.parametrize(("dtype", "stored"), [("f16", "F16"), ("q8_0", "Q8_0")])
def test_gguf_has_the_asked_type_and_a_modelfile(cli, echo_run, tmp_path, dtype, stored):
    out = tmp_path / "echo.gguf"
    result = cli("export", echo_run, "--format", "gguf", "--dtype", dtype, "--out", out, "--json").json
    assert result["check"]["kept"] > 0.99
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(out).tensors} == {"F32", stored}
    lines = (tmp_path / "Modelfile").read_text().splitlines()
    assert lines[0] == "FROM ./echo.gguf" and 'PARAMETER stop "<|im_end|>"' in lines


def test_the_modelfile_follows_the_chat_template(tiny_model):
    text = modelfile("my model.gguf", load_template(tiny_model), "Be brief.")
    assert text.startswith(
        'FROM "./my model.gguf"\n'
        'TEMPLATE """{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n<|im_start|>user\n'
        "{{ else }}<|im_start|>user\n{{ end }}"
    )
    assert "<|im_end|>\n<|im_start|>assistant\n" in text and 'SYSTEM """Be brief."""' in text
    assert "PARAMETER top_k 1\n" in text
    assert 'SYSTEM """Say "yes""""' in modelfile("m.gguf", load_template(tiny_model), 'Say "yes"')
    assert r'{{ "<|im_start|>system\nSay \"\"\"' in modelfile(
        "m.gguf", load_template(tiny_model), 'Say """\n'
    )


@needs_llama_server
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_llama_server_computes_what_the_adapter_does(tmp_path, architecture, config):
    base = make_tiny_model(tmp_path / "base", architecture, **config)
    adapter = random_adapter(base, tmp_path / "adapter", size=0.1)
    export_adapter(adapter, tmp_path / "out", format="gguf")
    messages = [{"role": "user", "content": "It's 12345 €,\n\n  naïve! " * 4}]
    prompt, _ = load_template(base).prompt(messages)
    with llama_server(tmp_path / "out/model.gguf") as client:
        text = client.post("/apply-template", json={"messages": messages}).json()["prompt"]
        assert (
            client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"] == prompt
        )
        # Only a token that is a whole character is reported with its probabilities.
        request = {"prompt": prompt, "n_predict": 1, "n_probs": 10, "logit_bias": [[50, 1000]]}
        top = client.post("/completion", json=request).json()["completion_probabilities"][0]["top_logprobs"]
    ids, served = [entry["id"] for entry in top], torch.tensor([entry["logprob"] for entry in top])
    assert torch.allclose(served, logprobs(base, adapter, prompt)[ids], atol=0.05)
    assert not torch.allclose(served, logprobs(base, None, prompt)[ids], atol=0.3)


@needs_llama_server
def test_the_gguf_files_own_template_adds_the_system_prompt(tiny_model, tmp_path):
    system = 'Say """\n"yes" {{ 1 }} {% raw %} \\ naïve\t🙂'
    adapter = load_adapter(random_adapter(tiny_model, tmp_path / "random"))
    save_adapter(replace(adapter, record=AdapterRecord(system_prompt=system)), tmp_path / "adapter")
    export_adapter(tmp_path / "adapter", tmp_path / "out", format="gguf")
    asked, template = [{"role": "user", "content": "Hi"}], load_template(tiny_model)
    with llama_server(tmp_path / "out/model.gguf") as client:
        for sent, read in [([], system), ([{"role": "system", "content": "Mine."}], "Mine.")]:
            prompt = client.post("/apply-template", json={"messages": sent + asked}).json()["prompt"]
            assert prompt == template.render([{"role": "system", "content": read}, *asked])


@needs_llama_server
def test_the_endpoint_backend_scores_the_gguf_as_the_adapter_scored(cli, echo_run, tmp_path):
    assert cli("export", echo_run, "--format", "gguf", "--dtype", "q8_0", "--out", tmp_path / "out").code == 0
    own = cli("eval", "--adapter", echo_run, "--json").json["models"][-1]["metrics"]["accuracy"]
    with llama_server(tmp_path / "out/model.gguf") as client:
        endpoint = ["--backend", "endpoint", "-o", f"backend.url={client.base_url}"]
        served = cli("eval", "--task", "echo", *endpoint, "--json").json["models"][0]["metrics"]["accuracy"]
    assert served == own > 0.9


def test_bad_input_is_named_and_nothing_is_overwritten(cli, echo_run, tiny_models, tmp_path):
    gemma = random_adapter(tiny_models("gemma3_text"), tmp_path / "gemma")
    (tmp_path / "taken.gguf").write_text("mine")
    for arguments, words in [
        ([gemma, "--format", "gguf", "--out", tmp_path / "out"], "--format merged"),
        ([echo_run, "--format", "merged", "--dtype", "q8_0", "--out", tmp_path / "out"], "Use f32 or"),
        ([echo_run, "--format", "gguf", "--out", tmp_path / "taken.gguf"], "never overwritten"),
        ([echo_run, "--format", "peft", "--out", gemma], "never overwritten"),
        ([tmp_path / "none", "--format", "merged", "--out", tmp_path / "out"], "no adapter at"),
    ]:
        outcome = cli("export", *arguments)
        assert (outcome.code, words in outcome.err) == (2, True), outcome.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gemma", "taken.gguf"]
