"""Folding an adapter into its base model. This always runs in float32 on the CPU, whatever trained it."""

import gc
import io
import logging
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from tunewright import Example, InputError, RunError, TunewrightError, save_adapter
from tunewright.adapters.adapter import Adapter
from tunewright.adapters.checks import check_base, check_fit
from tunewright.adapters.models import ModelInfo, find_model
from tunewright.base.files import write_atomic
from tunewright.base.text import split_thought
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.dialect import USER
from tunewright.chat.guides import Guides
from tunewright.chat.openai import normalize_tools
from tunewright.chat.template import load_template
from tunewright.tuned.model import TunedModel
from tunewright_publish.export.check import Reference, probe_prompts
from tunewright_publish.export.modelfile import modelfile, with_default_system
from tunewright_publish.export.score import StockModel, TaskScore, held_out_examples

log = logging.getLogger(__name__)

TORCH_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
REPLY_TOKENS = 256  # without a limit of its own, transformers stops a reply after 20


class Merge:
    """An export with the adapter's prompt and greedy decoding. It has no constraint, and so no threshold."""

    def __init__(self, tuned: TunedModel, model: str | None, allow_worse: bool, needs_score: bool) -> None:
        assert tuned.adapter and tuned.source
        self.tuned, self.adapter, self.source = tuned, tuned.adapter, tuned.source
        self.allow_worse, self.needs_score = allow_worse, needs_score
        name = model or self.adapter.full_precision_base
        self.base = _full_precision_base(self.adapter, self.source, name and tuned.context.pinned_model(name))
        self.template = load_template(self.base.pinned).of_adapter(self.adapter)
        # A template that knows no tools was shown the adapter's in its system prompt.
        chat = with_system_prompt([USER], tuned.system_prompt)
        *opening, _ = self.template.dialect.fit_tools(chat, normalize_tools(tuned.record.tools or ()))[0]
        self.system: str | None = opening[0]["content"] if opening else None
        self.score: TaskScore | None = None

    def write_model(self, folder: Path, dtype: str | None) -> dict[str, Any]:
        stored = self.base.config.get("dtype") or self.base.config.get("torch_dtype")
        dtype = dtype or {"bfloat16": "bf16", "float16": "f16"}.get(str(stored), "f32")
        network, reference = self._merge(self._score_adapter())
        network.to(TORCH_DTYPES[dtype]).save_pretrained(folder)
        with_default_system(self.template, self.system).save_pretrained(folder)
        for weights in folder.glob("*.safetensors"):  # safetensors writes them for the owner alone
            shutil.copymode(folder / "config.json", weights)
        del network
        return self._check(reference, _load(str(folder)), AutoTokenizer.from_pretrained(folder), dtype)

    def write_gguf(self, path: Path, modelfile_path: Path, dtype: str | None) -> dict[str, Any]:
        from tunewright_publish.export.gguf_file import Vocabulary, check_architecture, write_gguf

        dtype, system = dtype or "f16", self.system
        check_architecture(self.base)
        vocabulary = Vocabulary(self.template, system)
        network, reference = self._merge(self._score_adapter())
        write_gguf(path, network, vocabulary, dtype)
        write_atomic(modelfile_path, modelfile(path.name, self.template, system))
        config, greedy = network.config, network.generation_config
        del network
        # transformers has a GGUF reader of its own, which shares no code with the writer.
        with redirect_stderr(io.StringIO()):  # its progress bar cannot be turned off
            exported = _load(str(path.parent), gguf_file=path.name, config=config)
        exported.generation_config = greedy
        return self._check(reference, exported, with_default_system(self.template, system), dtype)

    def _score_adapter(self) -> list[Example]:
        """Score the adapter before the merge takes the memory, and return the examples."""
        context = self.tuned.context
        try:
            job, examples = held_out_examples(context)
        except (TunewrightError, OSError) as error:
            if self.needs_score:
                raise
            log.warning(f"The export is checked on general prompts, and not scored: {error}")
            return []
        if examples:
            self.score = TaskScore(self.tuned, job, examples)
            del self.tuned.model
            context.unload_model(context.model_name())
        return examples

    def _check(self, reference: Reference, network: Any, tokenizer: Any, dtype: str) -> dict[str, Any]:
        check = reference.check(network, dtype) | {"score": None}
        if self.score:
            stock = StockModel(network, tokenizer, self.template, self.system)
            check["score"] = self.score.check(stock, self.allow_worse)
        elif (constraint := self.tuned.constraint) not in (None, "auto") and not self.allow_worse:
            guides, template = Guides(self.template), self.template
            replies = [
                (split_thought(template.decode(reply[:-1]))[1].strip(), reply[-1] in template.stop_tokens)
                for _, reply in reference.transcripts
            ]
            if not any(text and guides.allows(constraint, text, whole) for text, whole in replies):
                raise RunError(
                    "Without its constraint, the adapter gave no reply that fits it. Nothing was written. "
                    "Score the export on rows of its task with --data, or add --allow-worse."
                )
        if self.tuned.record.calibration:
            log.info("The threshold was measured on the adapter, so it does not go with this export.")
        return {"dtype": dtype, "check": check}

    def _merge(self, examples: Sequence[Example]) -> tuple[Any, Reference]:
        log.info(f"Merging the adapter into {self.base.name}")
        network = _load(self.base.name, revision=self.base.revision)
        # The base model's own settings may sample, or penalise repeats.
        network.generation_config = GenerationConfig(
            do_sample=False,
            max_new_tokens=max(REPLY_TOKENS, self.tuned.record.max_tokens or 0),
            bos_token_id=self.template.tokenizer.bos_token_id,
            eos_token_id=sorted(self.template.stop_tokens),
            pad_token_id=self.template.end_of_turn,
        )
        layers = dict(network.named_modules())
        shapes = {name: (each.nx, each.nf) for name, each in layers.items() if isinstance(each, Conv1D)}
        shapes |= {
            name: (each.in_features, each.out_features)
            for name, each in layers.items()
            if isinstance(each, torch.nn.Linear)
        }
        check_fit(self.adapter, shapes, self.source)
        with tempfile.TemporaryDirectory() as scratch:
            save_adapter(self.adapter, Path(scratch, "adapter"))
            tuned = PeftModel.from_pretrained(
                network, Path(scratch, "adapter"), torch_device="cpu", strict_adapter_check="error"
            )
        prompts = probe_prompts(self.tuned, examples, self.template)
        reference = Reference(tuned, prompts)
        return tuned.merge_and_unload(), reference


def _load(name: str, **options: Any) -> Any:
    gc.collect()  # so that only one model is in memory at a time
    transformers_logging.disable_progress_bar()
    try:
        network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map="cpu", **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"'{name}' did not load as a causal language model: {cause}") from error
    return network.eval().requires_grad_(False)


def _full_precision_base(adapter: Adapter, source: str, name: str | None) -> ModelInfo:
    if name is None:
        raise InputError(f"The adapter {source} does not name its base model. Give it with --model.")
    base = find_model(name)
    if _is_quantised(base):
        raise InputError(
            f"'{name}' is quantised, and merging into rounded weights loses the training. "
            "Give its full-precision original with --model."
        )
    try:
        check_base(adapter, name, source)
    except InputError:
        # Nothing says what an unlabelled quantised base was made from, so the user's word is taken.
        if adapter.base_model is None or not _is_quantised(find_model(adapter.base_model)):
            raise
        log.warning(f"The adapter was trained on a quantised copy of '{name}'.")
    return base


def _is_quantised(model: ModelInfo) -> bool:
    return bool(model.config.get("quantization") or model.config.get("quantization_config"))
