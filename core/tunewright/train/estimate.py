"""Roughly what a training stage will need."""

import heapq
import logging
from collections.abc import Mapping
from statistics import median
from typing import Any

from tunewright.adapters.models import find_model
from tunewright.base.terminal import duration
from tunewright.compute.policy import MOST_LOGITS
from tunewright.train.encoding import tokenised
from tunewright.train.training import Training

log = logging.getLogger(__name__)

LIBRARY_BYTES = 0.8e9
TIMED_STEPS = 3
LARGE_BUDGETS = (16384, 8192, 4096)


def training_memory(config: Mapping[str, Any], backend: Mapping[str, Any], rank: int, tokens: int) -> float:
    """Estimate the bytes needed to train with passes of `tokens`, without activation checkpointing."""
    config = config.get("text_config", config)
    width = config.get("hidden_size") or config.get("n_embd") or 1024
    inner = config.get("intermediate_size") or 4 * width
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 24
    experts = config.get("num_local_experts") or config.get("num_experts") or 1
    heads = config.get("num_attention_heads") or 1
    keys = width * (config.get("num_key_value_heads") or heads) // heads
    embeddings = config.get("vocab_size", 0) * width * (1 if config.get("tie_word_embeddings", True) else 2)
    feed_forward = 3 * width * experts * (config.get("moe_intermediate_size") or inner)
    size = 4 if backend.get("dtype") == "float32" else 2
    quantized = backend.get("quantization") or config.get("quantization") or config.get("quantization_config")
    weights = layers * (2 * width * (width + keys) + feed_forward) * (0.6 if quantized else size)
    features = layers * (9 * width + 2 * keys + 3 * inner)  # the inputs and outputs of the adapted layers
    adapter = 16 * rank * features  # each weight has a gradient and two moments, in float32
    head = 16 * min(tokens * config.get("vocab_size", 0), MOST_LOGITS)  # four copies of them, in float32
    return float(LIBRARY_BYTES + weights + embeddings * size + adapter + head + tokens * features * size)


def tokens_that_fit(config: Mapping[str, Any], backend: Mapping[str, Any], rank: int) -> int | None:
    """The largest token budget that a GPU has ample room for. A CPU gains nothing from larger passes."""
    if backend.get("device", "cpu") == "cpu":
        return None
    room = 0.7 * backend.get("free_memory", 0)
    return next(
        (size for size in LARGE_BUDGETS if training_memory(config, backend, rank, size) <= room), None
    )


def report_memory(training: Training) -> None:
    context, options = training.job.context, training.options
    plan = f"{training.name}: {len(training.examples):,} examples in {training.steps:,} steps."
    if context.backend().hosted:
        log.info(plan)
        return
    known = tokenised(training.rows)
    sizes = [sum(len(row.tokens) for row in rows) for rows in known]
    tokens = options.token_budget
    if sizes:
        longest = max(len(row.tokens) for rows in known for row in rows)
        tokens = max(longest, min(tokens, sum(heapq.nlargest(options.batch_size, sizes))))
    backend = context.backend().describe()
    rank = training.start.rank if training.start else options.rank
    needed = training_memory(find_model(context.model_name()).config, backend, rank, tokens)
    free = backend.get("free_memory")
    log.info(
        f"{plan} Estimated memory: {needed / 1e9:.1f} GB"
        + (f", with {free / 1e9:.1f} GB free." if free else ".")
    )


def report_time(training: Training, first_step: int) -> None:
    """Log an estimate of the training time.

    Only a real step shows how fast this machine, task and judge are, so this waits for the first few.
    """
    timed = training.history[first_step:]
    if len(timed) == min(TIMED_STEPS, training.steps - first_step):
        pace = median(line["seconds"] for line in timed)
        total = duration(pace * (training.steps - first_step))
        log.info(f"{training.name}: Estimated time: {total}, at {pace:.2f} s a step.")
