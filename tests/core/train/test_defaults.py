import json
import shutil

import pytest

from tunewright import Context, Example, Settings, load_adapter, run_recipe, train_adapter
from tunewright.adapters.models import find_model
from tunewright.adapters.weight_size import weight_size
from tunewright.run.recipe import load_recipe
from tunewright.testing import make_tiny_model
from tunewright.train.defaults import fitting_options


@pytest.mark.parametrize(
    ("rows", "labels", "expected"),
    [(3000, 77, (4, 16, 32)), (8500, 77, (2, 16, 32)), (5000, 2, (1, 8, 16)), (2000, 2000, (2, 8, 16))],
)
def test_the_fewer_rows_a_label_has_the_more_passes_it_gets(rows, labels, expected):
    assert (
        tuple(fitting_options([Example(str(n), target=str(n % labels)) for n in range(rows)]).values())
        == expected
    )


def test_json_targets_get_more_passes_than_text():
    examples = [Example(str(n), target=f'{{"n": {n}}}') for n in range(2000)]
    assert fitting_options(examples) == {"epochs": 4, "batch_size": 16, "rank": 32}


@pytest.mark.parametrize(("rows", "same", "expected"), [(2000, True, 16), (2000, False, 8), (300, True, 8)])
def test_many_rows_that_share_long_tools_get_larger_batches(rows, same, expected):
    def example(n):
        tools = [{"name": "find" if same else f"find{n}", "description": "Looks it up. " * 200}]
        return Example(str(n), [{"role": "user", "content": f"Find {n}."}], f"Found {n}.", tools=tools)

    assert fitting_options(list(map(example, range(rows))))["batch_size"] == expected


@pytest.mark.parametrize(
    ("given", "steps"), [({}, 4), ({"epochs": 1}, 1), ({"batch_size": 4}, 8), ({"steps": 3}, 3)]
)
def test_options_that_are_given_keep_their_meaning(tiny_model, registry, tmp_path, given, steps):
    run = train_adapter(tmp_path / "run", task="echo", model=tiny_model, limit=8, registry=registry, **given)
    assert run.record["stages"][0]["steps"] == steps and load_adapter(run.folder).rank == 16


@pytest.fixture(scope="module")
def small_weights(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("small") / "model", initializer_range=0.02)


def first_rate(folder, model, registry, **given):
    train_adapter(folder, task="echo", model=model, steps=1, registry=registry, **given)
    return json.loads((folder / "metrics.jsonl").read_text())["lr"]


@pytest.mark.parametrize(
    ("given", "rate"), [({}, 2e-4), ({"lr": 1e-3}, 1e-3), ({"method": "grpo", "max_tokens": 2}, 1e-4)]
)
def test_small_weights_take_a_lower_rate_unless_one_is_given(small_weights, registry, tmp_path, given, rate):
    assert first_rate(tmp_path, small_weights, registry, **given) == pytest.approx(rate)


def test_large_weights_take_the_whole_rate(tiny_model, registry, tmp_path):
    assert first_rate(tmp_path, tiny_model, registry) == pytest.approx(1e-3)


def test_the_size_of_weights_is_read_from_bfloat16_shards(small_weights, tmp_path):
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(small_weights, dtype="bfloat16")
    network.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert weight_size(find_model(str(tmp_path))) == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1"])
def test_damaged_weights_are_left_for_loading_to_report(small_weights, tmp_path, content):
    shutil.copy(f"{small_weights}/config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(content)
    assert weight_size(find_model(str(tmp_path))) is None


@pytest.mark.parametrize("backend", ["torch", "mlx"])
def test_weights_that_the_files_do_not_show_are_measured_once_loaded(backend, tiny_model, tmp_path):
    pytest.importorskip(backend)
    context = Context(Settings(backend=backend, options={"backend.load_in_4bit": backend == "mlx"}))
    assert context.backend().weight_size(tiny_model) == pytest.approx(
        weight_size(find_model(tiny_model)), rel=0.1
    )


def test_weights_in_a_bin_file_take_the_rate_of_the_same_weights_in_safetensors(
    tiny_model, registry, tmp_path
):
    import torch
    from safetensors.torch import load_file

    model = shutil.copytree(tiny_model, tmp_path / "model")
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    assert first_rate(tmp_path / "run", model, registry) == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("small", "given", "rate"), [(0, {}, 1.5e-3), (1, {}, 3e-4), (1, {"sft.lr": 1e-3}, 1e-3)]
)
def test_a_built_in_recipe_scales_its_rate_and_records_it(
    tiny_model, small_weights, tmp_path, small, given, rate
):
    changes = {"model": small_weights if small else tiny_model, "sft.steps": 1, "sft.validation_limit": 1}
    run = run_recipe(load_recipe("sales", changes | given), tmp_path, skip=["grpo", "eval"])
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["lr"] == rate
    assert run.record["config"]["stages"][0]["lr"] == rate
