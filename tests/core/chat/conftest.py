import asyncio
import copy

import pytest

from tests.real_templates import REAL_TEMPLATES
from tunewright import Chat, Episode, Example
from tunewright.chat.local import LocalModel
from tunewright.chat.model import Sampling
from tunewright.chat.template import Template, load_template
from tunewright.compute.policy import Event

END_TOKENS = ["<|eot_id|>", "<end_of_turn>"]


@pytest.fixture(scope="session")
def template_of(tiny_model):
    """A byte-level tokenizer, with one merged token, under a real model's chat template."""
    tokenizer = load_template(tiny_model).tokenizer
    tokenizer.add_special_tokens({"additional_special_tokens": END_TOKENS})
    tokenizer.add_tokens(["hello"])

    def make(name, context_length=8192):
        own = copy.copy(tokenizer)
        own.chat_template = name if "{" in name else (REAL_TEMPLATES / f"{name}.jinja").read_text()
        return Template(own, context_length)

    return make


class ScriptedPolicy:
    """Samples the given replies, one for each request, and keeps the prompts."""

    def __init__(self, replies):
        self.replies, self.prompts, self.active, self.sampled = list(replies), [], {}, 0

    def submit(self, request):
        self.prompts.append(list(request.prompt))
        self.active[len(self.prompts)] = (request, self.replies.pop(0)[: request.max_tokens])
        return len(self.prompts)

    def step(self):
        events = []
        for key, (request, tokens) in list(self.active.items()):
            token = tokens.pop(0)
            finish = "stop" if token in request.stop_tokens else None if tokens else "length"
            events.append(Event(key, token, -1.0, finish))
            if finish:
                del self.active[key]
        self.sampled += len(events)
        return events

    def cancel(self, request):
        del self.active[request]


@pytest.fixture
def converse():
    """Run `script(chat)` against a model that samples `replies`: texts, or lists of ids."""

    def run(template, replies, script):
        ids = [[*template.encode(r), template.end_of_turn] if isinstance(r, str) else r for r in replies]
        policy = ScriptedPolicy(ids)
        episode = Episode(Example("1"), [{"role": "user", "content": "Go."}])
        chat = Chat(episode, LocalModel("scripted", policy, template), Sampling(max_tokens=400), seed=0)
        return asyncio.run(script(chat)), episode, policy

    return run
