"""Models and adapters whose files differ from those of a plain instruct model."""

import shutil
from contextlib import nullcontext

import pytest
from safetensors.numpy import load_file, save_file

from tunewright import Context, InputError, Settings, load_adapter, train_adapter
from tunewright.chat.template import load_template
from tunewright.testing import make_tiny_model
from tunewright_publish import export_adapter

OWN_TEMPLATE = "{% for m in messages %}{{ '[' + m.role + ']' + m.content + '<|im_end|>' }}{% endfor %}" + (
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
QUESTION = [{"role": "user", "content": "a"}]


@pytest.mark.parametrize("untrained", [False, True])
def test_an_end_token_that_cannot_be_learned_gets_a_remedy(untrained, tmp_path, registry):
    model = make_tiny_model(tmp_path / "model")
    if untrained:
        weights = load_file(file := f"{model}/model.safetensors")
        weights["lm_head.weight"][1:4] = weights["lm_head.weight"][1]
        save_file(weights, file, {"format": "pt"})
    with pytest.raises(InputError, match="instruction-tuned version") if untrained else nullcontext():
        train_adapter(tmp_path / "run", task="echo", model=model, steps=1, registry=registry)
    assert (tmp_path / "run/adapter").exists() is not untrained


def test_an_adapters_own_template_wins(echo_run, tiny_model, tmp_path, registry):
    adapter = shutil.copytree(echo_run / "adapter", tmp_path / "adapter")
    tokenizer = load_template(tiny_model).tokenizer
    tokenizer.chat_template = OWN_TEMPLATE
    tokenizer.save_pretrained(adapter)
    with Context(Settings(model=tiny_model)) as context:
        model = context.load_model()
        model.add_adapter("own", str(adapter))
        assert model.guides_for("own").template.render(QUESTION) == "[user]a<|im_end|>[assistant]"
        assert model.template.render(QUESTION).startswith("<|im_start|>")
    export_adapter(adapter, tmp_path / "merged", format="merged", registry=registry)
    assert load_template(str(tmp_path / "merged")).render(QUESTION) == "[user]a<|im_end|>[assistant]"


def test_a_vision_tower_gets_no_adapter(tiny_models, tmp_path, registry):
    from transformers import AutoConfig, Gemma3Config, Gemma3ForConditionalGeneration

    model = shutil.copytree(tiny_models("gemma3_text"), tmp_path / "model")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(
        text_config=AutoConfig.from_pretrained(model).to_dict(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    Gemma3ForConditionalGeneration(config).save_pretrained(model)
    run = train_adapter(tmp_path / "run", task="echo", model=str(model), steps=1, registry=registry)
    modules = load_adapter(run.folder).modules
    assert len(modules) == 14 and all("language_model" in path for path in modules)
