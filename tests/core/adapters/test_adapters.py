import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tunewright import InputError, convert_adapter, load_adapter, save_adapter
from tunewright.adapters.adapter import lora_keys, new_adapter
from tunewright.adapters.checks import check_base, check_fit
from tunewright.adapters.mlx_format import mlx_path, transformers_path
from tunewright.adapters.models import ModelInfo, base_record, full_precision_base
from tunewright.adapters.store import find_adapter
from tunewright.records.adapter import AdapterRecord

SHAPES = {f"model.layers.{n}.self_attn.{name}": (8, 6) for n in range(3) for name in ("q_proj", "v_proj")}
FIRST = "model.layers.0.self_attn.q_proj"
FILES = {"peft": "adapter_model.safetensors", "mlx": "adapters.safetensors"}


def model_folder(folder, card=None, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    random = np.random.default_rng(list(folder.name.encode()))
    save_file({f"{module}.weight": random.random((6, 8)) for module in SHAPES}, folder / "model.safetensors")
    if card:
        (folder / "README.md").write_text(card)
    return str(folder)


@pytest.fixture
def adapter(tmp_path):
    fresh = new_adapter(SHAPES, 3, 7, 0, model_folder(tmp_path / "base"))
    random = np.random.default_rng(0)
    weights = {key: random.normal(size=w.shape).astype(np.float32) for key, w in fresh.weights.items()}
    return replace(
        fresh, weights=weights, record=AdapterRecord(method="sft"), trained_rows=frozenset({"a", "b"})
    )


def saved(adapter, folder, form="peft", tensors=None, **config):
    save_adapter(adapter, folder, form)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if tensors:
        save_file(tensors(load_file(folder / FILES[form])), folder / FILES[form])
    return folder


def without(text):
    return lambda tensors: {key: value for key, value in tensors.items() if text not in key}


def test_a_round_trip_through_both_formats_changes_nothing(adapter, tmp_path):
    save_adapter(adapter, tmp_path / "run" / "adapter")
    convert_adapter(tmp_path / "run", tmp_path / "mlx", "mlx")
    convert_adapter(tmp_path / "mlx" / "adapters.safetensors", tmp_path / "peft", "peft")
    back = load_adapter(tmp_path / "peft")
    assert (back.digest(), back.rank, back.alpha) == (adapter.digest(), 3, 7)
    assert (back.base_model, back.record.method) == (adapter.base_model, "sft")
    assert back.trained_rows == {"a", "b"}
    with pytest.raises(InputError, match="never overwritten"):
        convert_adapter(tmp_path / "run", tmp_path / "peft", "mlx")


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("peft", {"use_dora": True}, "use_dora=True"),
        ("peft", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("peft", {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ("peft", {"peft_type": "IA3"}, "peft_type='IA3'"),
        ("peft", {"r": 4}, "the rank 4 in its config, but 3"),
        ("peft", {"r": "many"}, "faulty adapter_config.json .r: "),
        ("peft", {"lora_alpha": 0}, "changes nothing"),
        ("peft", {"target_modules": "("}, "not a regular expression"),
        ("peft", {"target_modules": ["q_proj"]}, "v_proj', which its config leaves out"),
        ("peft", {"tensors": without(f"{FIRST}.lora_B")}, "lacks the B matrix"),
        ("peft", {"tensors": without(FIRST)}, f"lacks the weights of '{FIRST}'"),
        ("peft", {"tensors": without("lora")}, "no tensors"),
        ("peft", {"tensors": lambda t: {f"_orig_mod.{k}": v for k, v in t.items()}}, "would go unused"),
        ("peft", {"tensors": lambda t: t | {"model.norm.weight": np.ones(3)}}, "'model.norm.weight'"),
        ("peft", {"tensors": lambda t: {k: v * np.nan for k, v in t.items()}}, "NaN"),
        ("peft", {"tensors": lambda t: {k: v.astype(np.int8) for k, v in t.items()}}, "as I8"),
        ("mlx", {"fine_tune_type": "dora"}, "fine_tune_type='dora'"),
        ("mlx", {"lora_parameters": {"rank": 3, "alpha": 7}}, "lora_parameters.scale: field required"),
        ("mlx", {"lora_parameters": {"rank": 3, "scale": 1}, "num_layers": 2}, "its config leaves out"),
        ("mlx", {"tensors": without(FIRST)}, f"lacks the weights of '{FIRST}'"),
        ("mlx", {"tensors": lambda t: {k: v[None] for k, v in t.items()}}, "would go unused"),
    ],
)
def test_what_cannot_be_applied_exactly_is_refused(adapter, tmp_path, form, change, message):
    with pytest.raises(InputError, match=message):
        load_adapter(saved(adapter, tmp_path / "a", form, **change))


@pytest.mark.parametrize(
    ("form", "config"),
    [
        ("peft", {"target_modules": ["q_proj", "v_proj"]}),
        ("peft", {"target_modules": ".*_proj"}),
        ("mlx", {"lora_parameters": {"rank": 3, "scale": 1}, "num_layers": 3}),
    ],
)
def test_a_layer_that_a_pattern_promises_must_have_weights(adapter, tmp_path, form, config):
    check_fit(load_adapter(saved(adapter, tmp_path / "whole", form, **config)), SHAPES, "whole")
    folder = saved(adapter, tmp_path / "part", form, without(FIRST), **config)
    with pytest.raises(InputError, match=f"lacks the weights of '{FIRST}'"):
        check_fit(load_adapter(folder), SHAPES, "part")
    with pytest.raises(InputError, match=f"lacks the weights of '{FIRST}'"):
        convert_adapter(folder, tmp_path / "out", "mlx")


def test_tensors_that_the_model_would_not_use_are_refused(adapter):
    with pytest.raises(InputError, match="does not have"):
        check_fit(adapter, {FIRST: (8, 6)}, "a")
    with pytest.raises(InputError, match=r"shape \(8, 6\), and the model \(8, 8\)"):
        check_fit(adapter, SHAPES | {FIRST: (8, 8)}, "a")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("adapter_config.json", "[]", "no JSON object"),
        ("adapter_config.json", "{", "unreadable adapter_config.json"),
        ("adapter_model.safetensors", "version https://git-lfs", "no readable adapter_model.safetensors"),
        ("tunewright.json", '{"format_version": 3}', "Upgrade Tunewright"),
    ],
)
def test_a_damaged_file_is_named(adapter, tmp_path, name, content, message):
    (saved(adapter, tmp_path / "a") / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_adapter(tmp_path / "a")


def test_a_pickle_is_not_read(adapter, tmp_path):
    (saved(adapter, tmp_path / "a") / FILES["peft"]).rename(tmp_path / "a" / "adapter_model.bin")
    with pytest.raises(InputError, match="pickle"):
        load_adapter(tmp_path / "a")


def test_a_wrong_path_says_what_is_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "cut").mkdir(parents=True)
    (tmp_path / "runs" / "cut" / "run.json").write_text("{}")
    model_folder(tmp_path / "model")
    for source, message in {
        "runs/typo": "Give a run",
        "runs/cut": "--resume",
        "model": "whole model",
    }.items():
        with pytest.raises(InputError, match=message):
            find_adapter(source)


def test_an_adapter_from_a_quantised_base_also_fits_the_original(adapter, tmp_path, caplog):
    original = adapter.base_model
    small = model_folder(tmp_path / "small", f"---\nbase_model: {original}\n---\n", quantization={"bits": 4})
    record = base_record(small, {})
    assert (record["base_quantization"], record["base_full_precision"]) == ("4-bit", original)
    folder = saved(replace(adapter, base_model=small, record=AdapterRecord(**record)), tmp_path / "a")
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == original
    trained = load_adapter(folder)
    assert (trained.base_model, trained.full_precision_base) == (small, original)

    check_base(trained, small, "a")
    assert "another precision" not in caplog.text
    check_base(trained, original, "a")
    check_base(adapter, small, "a")
    assert caplog.text.count("another precision") == 2
    with pytest.raises(InputError, match="was trained on"):
        check_base(trained, model_folder(tmp_path / "other"), "a")
    assert base_record(original, {"quantization": "nf4"})["base_quantization"] == "nf4"


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\nbase_model: lab/Big-Instruct\n---\n", "lab/Big-Instruct"),
        ("---\nbase_model: lab/Big\n---\n", None),
        (
            "---\nbase_model: lab/Big\n---\nconverted to MLX format from [lab/Big-Instruct](x)",
            "lab/Big-Instruct",
        ),
    ],
)
def test_a_card_copied_from_the_original_does_not_mislead(tmp_path, card, expected):
    (tmp_path / "README.md").write_text(card)
    info = ModelInfo("someone/Big-Instruct-4bit", tmp_path, {"quantization": {"bits": 4}}, "abc")
    assert full_precision_base(info) == expected


@pytest.mark.parametrize(
    "config", [{"hidden_size": 96}, {"n_embd": 96}, {"dim": 96}, {"text_config": {"hidden_size": 96}}]
)
def test_every_familys_name_for_the_width_is_read(tmp_path, config):
    assert ModelInfo("someone/model", tmp_path, config, None).width == 96


@pytest.mark.parametrize(
    ("model_type", "ours", "theirs"),
    [
        ("llama", "model.layers.1.mlp.up_proj", "model.layers.1.mlp.up_proj"),
        ("qwen3_5", "model.layers.1.mlp.up_proj", "language_model.model.layers.1.mlp.up_proj"),
        ("gemma3", "model.language_model.layers.1.mlp.up_proj", "language_model.model.layers.1.mlp.up_proj"),
    ],
)
def test_module_names_translate_both_ways(model_type, ours, theirs):
    assert (mlx_path(ours, model_type), transformers_path(theirs, model_type)) == (theirs, ours)


def test_a_config_saved_on_windows_loads(adapter, tmp_path):
    path = saved(adapter, tmp_path / "a") / "adapter_config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    key = lora_keys(FIRST)[0]
    np.testing.assert_array_equal(load_adapter(tmp_path / "a").weights[key], adapter.weights[key])
