"""Folding an adapter into its base model. This always runs in float32 on the CPU, whatever trained it."""

import gc
import io
import logging
import tempfile
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from tunewright import InputError, Registry, save_adapter
from tunewright.adapters.adapter import Adapter
from tunewright.adapters.checks import check_base, check_fit
from tunewright.adapters.models import ModelInfo, find_model
from tunewright.base.files import write_atomic, write_json
from tunewright.chat.template import load_template
from tunewright.evaluate import calibration_sentence
from tunewright.records.adapter import Calibration
from tunewright.tuned.calibration import read_calibration
from tunewright_publish.export.check import Reference, probe_prompts
from tunewright_publish.export.modelfile import modelfile
from tunewright_publish.trained import system_prompt

log = logging.getLogger(__name__)

TORCH_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


class Merge:
    def __init__(self, adapter: Adapter, source: str, model: str | None, registry: Registry | None) -> None:
        self.adapter = adapter
        self.source = source
        self.base = _full_precision_base(adapter, source, model)
        self.template = load_template(self.base.name).of_adapter(adapter)
        self.prompts = probe_prompts(adapter, source, self.template, registry)

    def write_model(self, folder: Path, dtype: str | None) -> dict[str, Any]:
        stored = self.base.config.get("dtype") or self.base.config.get("torch_dtype")
        dtype = dtype or {"bfloat16": "bf16", "float16": "f16"}.get(str(stored), "f32")
        network, reference = self._merge()
        network.generation_config.eos_token_id = sorted(self.template.stop_tokens)
        network.to(TORCH_DTYPES[dtype]).save_pretrained(folder)
        self.template.tokenizer.save_pretrained(folder)
        if calibration := self._calibration(dtype):
            write_json(
                folder / "calibration.json", {"format_version": 1, **calibration.model_dump(mode="json")}
            )
        del network
        return {"dtype": dtype, "check": reference.check(_load(str(folder)), dtype)}

    def write_gguf(self, path: Path, modelfile_path: Path, dtype: str | None) -> dict[str, Any]:
        from tunewright_publish.export.gguf_file import Vocabulary, check_architecture, write_gguf

        dtype = dtype or "f16"
        check_architecture(self.base)
        vocabulary = Vocabulary(self.template, system_prompt(self.adapter))
        network, reference = self._merge()
        write_gguf(path, network, vocabulary, dtype)
        text = modelfile(path.name, self.template, system_prompt(self.adapter))
        if calibration := self._calibration(dtype):
            text += f"# {calibration_sentence(calibration)}\n"
            text += f"# calibration: {calibration.model_dump_json(exclude={'curve'})}\n"
        write_atomic(modelfile_path, text)
        config = network.config
        del network
        # transformers has a GGUF reader of its own, which shares no code with the writer.
        with redirect_stderr(io.StringIO()):  # its progress bar cannot be turned off
            exported = _load(str(path.parent), gguf_file=path.name, config=config)
        return {"dtype": dtype, "check": reference.check(exported, dtype)}

    def _calibration(self, dtype: str) -> Calibration | None:
        if calibration := read_calibration(self.adapter):
            log.warning(
                f"The threshold {calibration.threshold:.6g} is written with the export. It was calibrated "
                f"on {calibration.backend} in {calibration.precision}, under the adapter's constraint. "
                f"Merged in {dtype}, confidences differ a little, so check it where the export will run."
            )
        return calibration

    def _merge(self) -> tuple[Any, Reference]:
        log.info(f"Merging the adapter into {self.base.name}")
        network = _load(self.base.name, revision=self.base.revision)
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
        reference = Reference(tuned, self.prompts, self.template.stop_tokens)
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


def _full_precision_base(adapter: Adapter, source: str, model: str | None) -> ModelInfo:
    name = model or adapter.full_precision_base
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
        log.warning(f"The adapter was trained on a quantised copy of '{name}'. Evaluate the export again.")
    return base


def _is_quantised(model: ModelInfo) -> bool:
    return bool(model.config.get("quantization") or model.config.get("quantization_config"))
