"""Real models' chat templates, as TRL ships them, and tiny models that speak them."""

import importlib.util
import re
from pathlib import Path

from transformers import GenerationConfig

from tunewright.chat.template import load_template
from tunewright.testing import make_tiny_model

REAL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CONTROL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>|<(?:start|end)_of_turn>")


def real_template(name):
    return (REAL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def model_with_template(folder, architecture, name, **config):
    text = real_template(name)
    tokens = sorted(set(CONTROL_TOKEN.findall(text)))
    return make_tiny_model(folder, architecture, chat_template=text, special_tokens=tokens, **config)


def as_instruct_model(model):
    """Name the end of a turn in the generation config, which is how stock libraries know to stop."""
    config = GenerationConfig.from_pretrained(model)
    config.eos_token_id = sorted(load_template(model).stop_tokens)
    config.save_pretrained(model)
    return model
