"""An encoder with its adapter and head as one ONNX file, which must answer as the trained model does."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from peft import PeftModel
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging as transformers_logging

from tunewright import InputError, RunError, TunewrightError
from tunewright.adapters.adapter import HEAD_BIAS, HEAD_WEIGHT, Adapter
from tunewright.adapters.models import find_model
from tunewright.adapters.store import find_adapter
from tunewright.base.files import write_json
from tunewright.chat.encoder import EncoderModel, label_words, probabilities, prompt_text
from tunewright.tuned.model import TunedModel
from tunewright_publish.export.score import held_out_examples

MODEL, LABELS = "model.onnx", "labels.json"
INPUTS = ("input_ids", "attention_mask")
MOST_DIFFERENCE = 1e-3  # in any probability
BATCH = 16


class Classifier(torch.nn.Module):
    """From a padded batch of tokens to the probability of each label."""

    def __init__(self, encoder: Any, adapter: Adapter) -> None:
        super().__init__()
        assert adapter.record.head
        self.encoder, self.head = encoder, adapter.record.head
        self.weight = torch.nn.Parameter(torch.tensor(adapter.weights[HEAD_WEIGHT]))
        self.bias = torch.nn.Parameter(torch.tensor(adapter.weights.get(HEAD_BIAS, 0.0)))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states: torch.Tensor = self.encoder(input_ids, attention_mask=attention_mask).last_hidden_state
        padding = attention_mask[..., None] == 0
        if self.head.shape == "labels":
            return (states @ self.weight.T + self.bias).masked_fill(padding, -1e9).amax(1).sigmoid()
        vectors = functional.normalize(states.masked_fill(padding, 0).sum(1))
        return (self.head.scale * vectors @ functional.normalize(self.weight).T).softmax(-1)


def write_onnx(tuned: TunedModel, folder: Path, needs_rows: bool) -> dict[str, Any]:
    """Write the model, its tokenizer and its labels. Raises RunError if the file answers otherwise."""
    if not (tuned.adapter and (head := tuned.record.head)):
        raise InputError("Only an encoder is exported as ONNX. Use --format merged or gguf.")
    texts = list(map(label_words, head.labels))
    try:
        texts += [prompt_text(example.messages) for example in held_out_examples(tuned.context)[1]]
    except (TunewrightError, OSError):  # the adapter's own rows may be on another machine
        if needs_rows:
            raise
    transformers_logging.disable_progress_bar()
    base = find_model(tuned.checked().context.pinned_model())
    tokenizer = AutoTokenizer.from_pretrained(base.name, revision=base.revision, model_max_length=base.window)
    tokenizer.backend_tokenizer.no_truncation()  # a text that is too long must fail, not be cut
    tokenizer.backend_tokenizer.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    tokenizer.save_pretrained(folder)
    write_json(folder / LABELS, head.labels)
    encoder = AutoModel.from_pretrained(
        base.name, revision=base.revision, attn_implementation="eager"
    ).float()
    merged = PeftModel.from_pretrained(encoder, find_adapter(str(tuned.source))).merge_and_unload()
    sample = tokenizer(["two texts", "of different lengths"], padding=True, return_tensors="pt")
    axes = {0: torch.export.Dim("texts"), 1: torch.export.Dim("tokens", max=base.window)}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Classifier(merged, tuned.adapter).eval(),
            tuple(sample[name] for name in INPUTS),
            folder / MODEL,
            output_names=["probabilities"],
            dynamic_shapes=dict.fromkeys(INPUTS, axes),
            external_data=False,
            verbose=False,
        )
    texts = [text for text in texts if len(tokenizer(text, verbose=False)["input_ids"]) <= base.window]
    return {"dtype": "f32", "check": _check(tuned, folder, texts) | {"most_tokens": base.window}}


def _check(tuned: TunedModel, folder: Path, texts: list[str]) -> dict[str, Any]:
    """Run the files as their user would, with neither torch nor transformers."""
    from tokenizers import Tokenizer

    model, found = tuned.load(), []
    assert isinstance(model, EncoderModel)
    reading = model.read(texts, tuned.slot)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    session = onnxruntime.InferenceSession(folder / MODEL, providers=["CPUExecutionProvider"])
    for start in range(0, len(texts), BATCH):
        batch = tokenizer.encode_batch(texts[start : start + BATCH])
        inputs = [each.ids for each in batch], [each.attention_mask for each in batch]
        found += session.run(None, dict(zip(INPUTS, inputs, strict=True)))
    difference = float(np.abs(np.concatenate(found) - probabilities(reading.head, reading.logits)).max())
    if not difference <= MOST_DIFFERENCE:
        raise RunError(
            f"The ONNX model's probabilities differ from the adapter's by up to {difference:.2g}. Nothing "
            "was written. Use the adapter with PEFT, or `tunewright serve`."
        )
    return {"texts": len(texts), "difference": difference}
