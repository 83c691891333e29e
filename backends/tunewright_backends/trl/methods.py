"""SFT, DPO and GRPO as TRL's trainers, fed with the tokens and masks that every backend trains on."""

import importlib.util
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from tunewright import Episode, InputError, Row
from tunewright.chat.rows import turn_rows
from tunewright.compute.policy import Metrics
from tunewright.train.options import DpoOptions, GrpoOptions
from tunewright.train.rollouts import Rollouts
from tunewright.train.training import Training
from tunewright_backends.trl.options import TrlOptions
from tunewright_backends.trl.sampler import lend_model

Items = Sequence[Mapping[str, Any]]
# Ungraded episodes are reported by the stage, and TRL would also warn of what fills a short batch.
logging.getLogger(GRPOTrainer.__module__).addFilter(lambda record: "returned None" not in str(record.msg))
REWRITTEN = (
    "TRL trains on one token sequence for each {}, and this model's chat template (or the task) rewrites "
    "earlier turns, so the turns do not form one. Use --backend torch or mlx."
)


class TrlMethod(ABC):
    config: Any  # TRL's config class
    updates = 1  # of TRL's steps in one of ours

    def __init__(self, training: Training, options: TrlOptions) -> None:
        self.training = training
        self.options = options
        self.tokenizer = training.job.context.template().tokenizer
        self.items_per_step = training.options.batch_size
        if self.items_per_step % training.world.size:
            raise InputError(
                f"TRL gives each of the {training.world.size} processes the same number of examples. "
                "Make --batch-size a multiple of that."
            )

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The method's own fields of the config."""

    @abstractmethod
    def trainer(self, network: Any, config: Any, steps: range) -> Any: ...

    def metrics(self, logs: Mapping[str, float]) -> Metrics:
        """What the method adds to a step's line, given TRL's."""
        return {}

    def _dataset(self, steps: range, **columns: str) -> Any:
        """The ids of each step's examples. TRL's batches are of one size, so a short one repeats itself."""
        batches = (itertools.cycle(self.training.batch(step)) for step in steps)
        ids = [example.id for batch in batches for example in itertools.islice(batch, self.items_per_step)]
        return Dataset.from_dict({"id": ids} | {name: [text] * len(ids) for name, text in columns.items()})


class TrlSft(TrlMethod):
    config = SFTConfig

    def settings(self) -> dict[str, Any]:
        if any(row.weight != 1 for rows in self.training.rows.values() for row in rows):
            raise InputError(
                "TRL cannot weigh replies. Keep each `weight` at 0 or 1, or use --backend torch."
            )
        return {"max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}

    def trainer(self, network: Any, config: Any, steps: range) -> Any:
        def collate(items: Items) -> dict[str, torch.Tensor]:
            batch = _padded([row for item in items for row in self.training.rows[item["id"]]])
            labels = batch["input_ids"].masked_fill(batch.pop("completion_mask") == 0, -100)
            return batch | {"labels": labels}

        return SFTTrainer(network, config, collate, self._dataset(steps), processing_class=self.tokenizer)


class TrlDpo(TrlMethod):
    config = DPOConfig

    def settings(self) -> dict[str, Any]:
        assert isinstance(self.training.options, DpoOptions)
        if any(len(rows) != 2 for rows in self.training.rows.values()):
            raise InputError(REWRITTEN.format("side of a pair"))
        return {"max_length": None, "beta": self.training.options.beta}

    def trainer(self, network: Any, config: Any, steps: range) -> Any:
        def collate(items: Items) -> dict[str, torch.Tensor]:
            rows = [row for item in items for row in self.training.rows[item["id"]]]
            return _padded(sorted(rows, key=lambda row: -row.advantage))  # all chosen, then all rejected

        # The trainer insists on texts to tokenise, which the collator never reads.
        dataset = self._dataset(steps, prompt="\n", chosen="", rejected="")
        return DPOTrainer(
            network,
            args=config,
            data_collator=collate,
            train_dataset=dataset,
            processing_class=self.tokenizer,
        )

    def metrics(self, logs: Mapping[str, float]) -> Metrics:
        return {"margin": logs["rewards/margins"], "preferred": logs["rewards/accuracies"]}


class TrlGrpo(TrlMethod):
    """GRPO on TRL's trainer.

    Each process plays and grades whole groups, so a reward that ranks a group sees all of it.
    """

    config = GRPOConfig

    def __init__(self, training: Training, options: TrlOptions) -> None:
        super().__init__(training, options)
        assert isinstance(training.options, GrpoOptions)
        self.stage = training.options
        self.rollouts = Rollouts(training, self.stage)
        self.items_per_step *= self.stage.group_size
        self.updates = self.stage.iterations
        self._metrics: Metrics = {}

    def settings(self) -> dict[str, Any]:
        if self.options.config.get("use_vllm") and not importlib.util.find_spec("vllm"):
            raise InputError("use_vllm needs vLLM. Install it: pip install 'trl[vllm]'")
        for option in ("exploration", "turn_credit", "reward_temperature"):
            if getattr(self.stage, option):
                raise InputError(f"TRL has no train.{option}. Use --backend torch or mlx.")
        stop_tokens = sorted(self.training.job.context.template().stop_tokens)
        return {
            "num_generations": self.stage.group_size,
            "num_iterations": self.stage.iterations,
            "max_completion_length": self.rollouts.sampling.max_tokens,
            "temperature": self.stage.temperature,
            "loss_type": self.stage.loss,
            "beta": self.stage.beta,
            "epsilon": self.stage.epsilon,
            "scale_rewards": self.stage.scale_rewards,
            "use_bias_correction_kl": False,
            "disable_dropout": True,
            "generation_kwargs": {"stop_token_ids": stop_tokens}
            if self.options.config.get("use_vllm")
            else None,
        }

    def trainer(self, network: Any, config: Any, steps: range) -> Any:
        def reward(score: list[float | None], **_: Any) -> list[float | None]:
            return score

        # The task picks each step's examples and writes its own prompts, so these only count the steps.
        dataset = Dataset.from_dict({"prompt": [""] * self.training.options.batch_size * len(steps)})
        return GRPOTrainer(
            network, reward, config, dataset, processing_class=self.tokenizer, rollout_func=self._rollout
        )

    def metrics(self, logs: Mapping[str, float]) -> Metrics:
        return self._metrics | ({"kl": logs["kl"]} if "kl" in logs else {})

    def _rollout(self, prompts: Sequence[str], trainer: Any) -> dict[str, list[Any]]:
        step = len(self.training.history)
        with lend_model(trainer, self.training, self.options) as model:
            groups = self.rollouts.play(step, model, None)
        played = self.training.world.join(groups)  # only now has every process finished sampling
        self._metrics = self.rollouts.review(step, played, played)
        episodes: list[Episode | None] = [episode for group in groups for episode in group]
        entries = [self._entry(episode) for episode in episodes + [None] * (len(prompts) - len(episodes))]
        return {key: [entry[key] for entry in entries] for key in entries[0]}

    def _entry(self, episode: Episode | None) -> dict[str, Any]:
        """An ungraded episode, like the filling of a short batch, has no score and no token to train."""
        graded = episode is not None and episode.value is not None
        rows = turn_rows(episode.turns) if episode and graded else []
        if len(rows) > 1:
            raise InputError(REWRITTEN.format("episode"))
        [row] = rows or [Row([self.tokenizer.eos_token_id] * 2, [])]
        logprobs = [value for turn in episode.turns for value in turn.logprobs] if episode and rows else []
        sampled = dict(zip(row.targets, logprobs, strict=True))
        positions = range(min(row.targets, default=1), len(row.tokens))
        return {
            "prompt_ids": list(row.tokens[: positions.start]),
            "completion_ids": list(row.tokens[positions.start :]),
            "env_mask": [int(position in sampled) for position in positions],
            "logprobs": [sampled.get(position, 0.0) for position in positions],
            "score": episode.value if episode else None,
        }


METHODS: dict[str, type[TrlMethod]] = {"sft": TrlSft, "dpo": TrlDpo, "grpo": TrlGrpo}


def _padded(rows: Sequence[Row]) -> dict[str, torch.Tensor]:
    tokens = [torch.tensor(row.tokens) for row in rows]
    input_ids = pad_sequence(tokens, batch_first=True)
    trained = torch.zeros_like(input_ids)
    for mask, row in zip(trained, rows, strict=True):
        mask[list(row.targets)] = 1
    present = pad_sequence([torch.ones_like(part) for part in tokens], batch_first=True)
    return {"input_ids": input_ids, "attention_mask": present, "completion_mask": trained}
