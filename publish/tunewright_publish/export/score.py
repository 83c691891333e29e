"""An export's score on the adapter's task, when it is called as its user will call it."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from tunewright import Episode, Example, InputError, Job, RunError
from tunewright.base.terminal import progress_bar, quietly
from tunewright.chat.constraints import ConstraintSetting
from tunewright.chat.model import ChatModel, ChatRequest, Completion, ContextFull, Sampling
from tunewright.chat.openai import normalize, normalize_tools
from tunewright.chat.template import Template
from tunewright.chat.thoughts import tagged_thought
from tunewright.evaluate.results import summarize_evaluation
from tunewright.host.context import Context
from tunewright.play.player import Player
from tunewright.tuned.model import TunedModel
from tunewright_publish.release.evidence import MARGIN

log = logging.getLogger(__name__)

BATCH, BATCH_TOKENS = 16, 2048  # padding long prompts costs more time and memory than a batch saves
# Stock transformers is slow on a CPU, so long episodes get fewer examples.
MOST_EXAMPLES, MOST_TOKENS = 100, 4000
PROMPT_TOKEN_COST = 0.05  # a prompt is read in one pass


class StockModel:
    """An export in stock transformers: its own chat template and generation settings, and no constraint."""

    name = "export"

    def __init__(self, network: Any, tokenizer: Any, template: Template, system: str | None) -> None:
        self.network, self.tokenizer, self.template, self.system = network, tokenizer, template, system
        self._waiting: list[tuple[ChatRequest, list[int], list[int]]] = []

    def add_adapter(self, name: str, source: str) -> None:
        raise InputError("An export takes no adapter.")

    async def complete(self, request: ChatRequest) -> Completion:
        messages = [normalize(message) for message in request.messages]
        messages, tools = self.template.dialect.fit_tools(messages, normalize_tools(request.tools))
        if messages[0] == {"role": "system", "content": self.system}:
            del messages[0]  # the export must supply it
        text = self.tokenizer.apply_chat_template(
            messages, list(tools) or None, add_generation_prompt=True, tokenize=False
        )
        prompt = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if len(prompt) >= self.template.context_length:
            raise ContextFull("the prompt fills the model's context")
        reply: list[int] = []
        self._waiting.append((request, prompt, reply))
        await asyncio.sleep(0.01)  # lets the other episodes join the batch
        while not reply:
            self._generate()
        ended = reply[-1] in self.template.stop_tokens
        said = tagged_thought(self.template.decode(reply[:-1] if ended else reply), text)
        message = self.template.parse_reply(said, request.tools, request.seed)
        cut = not ended and len(reply) >= request.sampling.max_tokens
        return Completion(message, "length" if cut else "stop", tokens=len(reply))

    def _generate(self) -> None:
        """Fill in the replies of the waiting requests that end by the same rules as the first."""
        first = self._waiting[0][0]
        batch = [w for w in self._waiting if (w[0].sampling, w[0].stop) == (first.sampling, first.stop)]
        batch = batch[: max(1, BATCH_TOKENS // max(len(prompt) for _, prompt, _ in batch))]
        self._waiting = [waiting for waiting in self._waiting if not any(waiting is w for w in batch)]
        end = self.template.end_of_turn
        width = max(len(prompt) for _, prompt, _ in batch)
        written = self.network.generate(
            torch.tensor([[end] * (width - len(prompt)) + prompt for _, prompt, _ in batch]),
            attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for _, p, _ in batch]),
            max_new_tokens=min(first.sampling.max_tokens, self.template.context_length - width),
            stop_strings=list(first.stop) or None,
            tokenizer=self.tokenizer,
            pad_token_id=end,
        )
        for (_, _, reply), tokens in zip(batch, written[:, width:].tolist(), strict=True):
            stops = (at + 1 for at, token in enumerate(tokens) if token in self.template.stop_tokens)
            reply += tokens[: next(stops, None)]


class TaskScore:
    """The adapter's episodes on held-out rows, under its prompt and constraint, to hold an export against."""

    def __init__(self, tuned: TunedModel, job: Job, examples: Sequence[Example]) -> None:
        self.tuned, self.job, self.prompt = tuned, job, tuned.prompt_for(examples)
        log.info("Scoring the adapter")
        self.expected: list[Episode] = []
        for start in range(0, len(examples), BATCH):
            self.expected += self._play(tuned.load(), examples[start : start + BATCH], tuned.constraint)
            turns = (turn for episode in self.expected for turn in episode.turns)
            if sum(len(turn.tokens) + PROMPT_TOKEN_COST * len(turn.prompt) for turn in turns) > MOST_TOKENS:
                break
        self.examples = examples[: len(self.expected)]

    def check(self, exported: StockModel, allow_worse: bool) -> dict[str, Any]:
        """Score the export. Raises RunError if it is clearly behind the adapter."""
        with progress_bar("Scoring the export", len(self.examples)) as advance:
            episodes = self._play(exported, self.examples, None, on_group=lambda *_: advance())
        played = {"adapter": self.expected, "export": episodes}
        result = summarize_evaluation(self.job.name, self.job.task, played)
        if not result["comparisons"][0]["pairs"]:  # the task's metric may read log-probabilities
            result = summarize_evaluation(self.job.name, self.job.task, played, metric="reward")
        metric, [comparison] = result["metric"], result["comparisons"]
        if not comparison["pairs"]:
            cause = next((error for model in result["models"] for error in model["errors"]), "no score")
            raise RunError(f"The export could not be scored ({cause}). Nothing was written.")
        before, after = result["models"][0]["metrics"][metric], result["models"][1]["worst_case"]
        loss = after - before if result["lower_is_better"] else before - after
        margin = max(MARGIN, 1.5 / comparison["pairs"]) * max(1, abs(before))
        if (loss > margin or comparison["verdict"] == "worse") and not allow_worse:
            raise RunError(
                f"As its user would call it, with no constraint, the export has {metric} {after:.3f} where "
                f"the adapter has {before:.3f}, on {len(self.examples)} examples. Nothing was written. Train "
                "for longer, try a finer --dtype, or use `tunewright serve`. --allow-worse writes it anyway."
            )
        return {"metric": metric, "examples": len(self.examples), "adapter": before, "export": after}

    def _play(
        self, model: ChatModel, examples: Sequence[Example], constraint: ConstraintSetting, **how: Any
    ) -> list[Episode]:
        tuned, task = self.tuned, self.job.task
        sampling = Sampling(task.max_tokens, constraint=constraint)
        player = Player(task, model, sampling, tuned.slot, self.prompt, tuned.fixed_prompt)
        return [e for [e] in self.job.play(player, examples, 0, concurrency=BATCH, keep_tokens=True, **how)]


def held_out_examples(context: Context) -> tuple[Job, list[Example]]:
    """The context's job, ready to play, and the examples to check on. Raises an error if it has none."""
    examples: list[Example] = []
    with quietly():
        job = Job(context)
        for split in ("validation", "test"):
            with suppress(InputError):
                examples += job.examples(split, MOST_EXAMPLES)
        examples = examples or job.examples("train" if context.settings.data else "test", MOST_EXAMPLES)
        job.prepare()
    return job, [example for example in examples[:MOST_EXAMPLES] if example.messages]
