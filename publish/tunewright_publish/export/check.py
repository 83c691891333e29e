"""Whether an exported model still predicts the tokens that the adapter does."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from tunewright import Example, RunError
from tunewright.chat.template import Template
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)

PROMPTS = 8
REPLY_TOKENS = 24
LEAST_KEPT = 0.9
NO_EFFECT = 1e-9  # nats a token, which is below the noise of float32
GENERAL_PROMPTS = (
    "Hello! What can you do for me?",
    "What is 17 plus 26?",
    "Write a function that reverses a list.",
    "My order has not arrived. What should I do?",
)


def probe_prompts(tuned: TunedModel, examples: Sequence[Example], template: Template) -> list[list[int]]:
    """Prompts from the adapter's own task, where its training shows most, or else general ones."""
    asked = examples[:PROMPTS] or [tuned.pose(text) for text in GENERAL_PROMPTS]
    prompts = [template.prompt(tuned.messages(example), example.tools)[0] for example in asked]
    return [prompt[-(template.context_length - REPLY_TOKENS) :] for prompt in prompts]


class Reference:
    """The unmerged adapter's greedy replies, and its predictions at every token of them."""

    def __init__(self, tuned: Any, prompts: Sequence[list[int]]) -> None:
        self.transcripts = [(prompt, _greedy_reply(tuned, prompt)) for prompt in prompts]
        self.expected = self._predictions(tuned)
        with tuned.disable_adapter():
            self.effect = self._divergence(self._predictions(tuned))

    def check(self, exported: Any, dtype: str) -> dict[str, Any]:
        """Compare an export with this reference. `kept` is the share of the adapter's effect that is left."""
        predictions = self._predictions(exported)
        error = self._divergence(predictions)
        same = (predictions.argmax(-1) == self.expected.argmax(-1)).float().mean()
        kept = None
        if self.effect < NO_EFFECT:
            log.warning("This adapter changes nothing, so the export is a copy of the base model.")
        elif not (kept := 1 - error / self.effect) >= LEAST_KEPT:
            remedy = (
                "Use the adapter unmerged" if dtype == "f32" else "Export with a finer --dtype, such as f32"
            )
            raise RunError(
                f"The training was lost in the export: as {dtype}, the model keeps {max(0, kept):.0%} of the "
                f"adapter's effect, and {LEAST_KEPT:.0%} is needed. Nothing was written. {remedy}."
            )
        return {
            "kept": kept,
            "same_tokens": float(same),
            "prompts": len(self.transcripts),
            "tokens": len(predictions),
            "kl_base": self.effect,
            "kl_export": error,
        }

    @torch.no_grad()
    def _predictions(self, network: Any) -> torch.Tensor:
        logits = [
            network(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0, -len(reply) :]
            for prompt, reply in self.transcripts
        ]
        return torch.cat(logits).double().log_softmax(-1)

    def _divergence(self, predictions: torch.Tensor) -> float:
        return float((self.expected.exp() * (self.expected - predictions)).sum(-1).mean())


def _greedy_reply(network: Any, prompt: list[int]) -> list[int]:
    tokens = torch.tensor([prompt])
    written = network.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=REPLY_TOKENS)
    return list(written[0, len(prompt) :].tolist())
