"""Base models, without loading their weights: finding one, and telling which it is and was made from."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tunewright.adapters.tensors import tensor_samples
from tunewright.base.errors import InputError
from tunewright.base.seeds import seeded_sample

log = logging.getLogger(__name__)

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""The default base model on a CPU."""
ACCELERATED_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
"""The default base model on a GPU or on Apple Silicon."""
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
"""The default sentence encoder."""
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
"""The default sentence encoder for texts that are not in English."""
ENGLISH_TOKENS = 1.5  # for a word, at most
ENGLISH_WORD = re.compile(r"\b(?:the|and|with|this|that|you|from|not|are|after|when)\b")
ENCODER_TYPES = ("bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta")
CONVERTED_FROM = re.compile(r"converted\s+to\s+MLX\s+format\s+from\s+\[`?([\w.-]+/[\w.-]+)`?\]")
QUANTISED_SUFFIX = re.compile(
    r"([-_.](\d+-?bits?|q\d\w*|int\d|mlx|unsloth|bnb|awq|dwq|gptq|\w*fp\d))+$", re.I
)


@dataclass(frozen=True)
class ModelInfo:
    """What is known about a base model without loading its weights: its folder, config and revision."""

    name: str  # a Hub id or an absolute path
    folder: Path  # holds config.json, and the weights once they are downloaded
    config: dict[str, Any]
    revision: str | None

    @property
    def context_length(self) -> int:
        """The longest sequence that the model takes, in tokens."""
        config = self.config.get("text_config", self.config)
        return int(config.get("max_position_embeddings") or config.get("n_positions") or 4096)

    @property
    def width(self) -> int:
        """The hidden size. A config that leaves it out has the default of a large model."""
        config = self.config.get("text_config", self.config)
        return int(config.get("hidden_size") or config.get("n_embd") or config.get("dim") or 4096)

    @property
    def is_encoder(self) -> bool:
        """Whether it is a text encoder, and no language model."""
        return self.config.get("model_type") in ENCODER_TYPES and not self.config.get("is_decoder")

    @property
    def window(self) -> int:
        """The most tokens that an encoder reads at once. RoBERTa and its kin keep two positions unused."""
        return self.context_length - 2 * (self.config["model_type"] not in ("bert", "distilbert", "electra"))

    @property
    def pinned(self) -> str:
        """A name by which `find_model` finds this very revision."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def may_be(self, revision: str | None, fingerprint: str | None) -> bool:
        """False if its weights are known to differ from those that had this revision and fingerprint."""
        if fingerprint is None or (revision is not None and revision == self.revision):
            return True
        return (own := self.weights_hash()) is None or own.startswith(fingerprint)

    def weights_hash(self) -> str | None:
        """The `fingerprint`, then a hash of a sample of every tensor, which notices a change to any layer."""
        digest = hashlib.sha256()
        for path in sorted(self.folder.glob("*.safetensors")):
            with suppress(ValueError, LookupError, TypeError):  # loading says what is wrong with the file
                for _, _, sample in tensor_samples(path, 1 << 16):
                    digest.update(sample)
        return (whole := self.fingerprint()) and whole + digest.hexdigest()[:16]

    def fingerprint(self) -> str | None:
        """Hash samples of the weights, if they are on this machine, to recognise a moved or copied model."""
        files = sorted(self.folder.glob("*.safetensors")) or sorted(self.folder.glob("pytorch_model*.bin"))
        digest = hashlib.sha256()
        for path in files:
            with path.open("rb") as file:
                for part in range(16):
                    file.seek(path.stat().st_size * part // 16)
                    digest.update(file.read(1 << 16))
        return digest.hexdigest()[:16] if files else None


def default_encoder(texts: Sequence[str] = ()) -> str | None:
    """The sentence encoder for these texts: of the student, and of the rival `embeddings`.

    $TUNEWRIGHT_ENCODER names another, or is `none` where no encoder is to be used.
    """
    if named := os.environ.get("TUNEWRIGHT_ENCODER"):
        return None if named == "none" else named
    return ENGLISH_ENCODER if not texts or _are_english(texts) else MULTILINGUAL_ENCODER


def _are_english(texts: Sequence[str]) -> bool:
    """An English vocabulary cuts the words of other languages into many tokens, as it does jargon."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(find_model(ENGLISH_ENCODER).name)
    samples = [" ".join(re.findall(r"[^\W\d_]+", text[:500])) for text in seeded_sample(texts, 500, 0)]
    foreign = [
        not s.isascii()
        or (len(tokenizer.tokenize(s)) > ENGLISH_TOKENS * len(s.split()) and not ENGLISH_WORD.search(s))
        for s in samples
    ]
    return sum(foreign) <= len(samples) / 5


def find_model(name: str) -> ModelInfo:
    """Look up a base model by its folder or as HUB_ID[@REVISION]. Only its config is downloaded."""
    folder = Path(name).expanduser()
    if not folder.exists():
        name, _, revision = name.partition("@")
        config = _download_config(name, revision or None)
        return ModelInfo(name, config.parent, _read_config(config), config.parent.name)
    if not (folder / "config.json").is_file():
        hint = " It holds an adapter: pass it as one." if (folder / "adapter_config.json").exists() else ""
        raise InputError(f"'{name}' has no config.json, so it is not a model folder.{hint}")
    return ModelInfo(str(folder.resolve()), folder.resolve(), _read_config(folder / "config.json"), None)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a model's config ({error}). Download the model again.") from error


@cache
def _download_config(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"The model '{name}' is not a folder and was not found on the Hugging Face Hub ({cause}). "
            f"Check the name (such as {SMALL_MODEL}) and your connection; "
            "a private or gated model needs `hf auth login`."
        ) from error


def quantization(model: ModelInfo) -> str | None:
    """How the model's files are quantised, such as "4-bit", or None."""
    settings = model.config.get("quantization") or model.config.get("quantization_config")
    if not isinstance(settings, Mapping):
        return None
    bits = settings.get("bits") or (4 if settings.get("load_in_4bit") else None)
    return f"{bits}-bit" if bits else str(settings.get("quant_method", "quantised"))


def full_precision_base(model: ModelInfo) -> str | None:
    """The model that a quantised one was made from, where its card says so."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.repocard import metadata_load
    from yaml import YAMLError

    if quantization(model) is None:
        return None
    on_hub = model.revision is not None
    try:
        card = model.folder / "README.md"
        if on_hub and not card.exists():
            card = Path(hf_hub_download(model.name, "README.md", revision=model.revision))
        if stated := CONVERTED_FROM.search(card.read_text(encoding="utf-8")):
            return stated[1]
        listed = (metadata_load(card) or {}).get("base_model")
    except (OSError, ValueError, YAMLError):
        return None
    base = listed[0] if isinstance(listed, list) and len(listed) == 1 else listed
    if not isinstance(base, str):
        return None
    # A card copied from an instruct model names that model's own base, which is the wrong one.
    stem = QUANTISED_SUFFIX.sub("", model.name.rpartition("/")[2])
    return base if not on_hub or stem.lower() == base.rpartition("/")[2].lower() else None


def base_record(model: str, backend: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the base model for an adapter's record. `backend` is the result of `Backend.describe`."""
    info = find_model(model)
    record: dict[str, Any] = {"base_revision": info.revision, "base_fingerprint": info.weights_hash()}
    if stored := quantization(info):
        original = backend.get("full_precision_base") or full_precision_base(info)
        if original is None:
            log.warning(
                f"'{model}' does not say which model it was quantised from, so the adapter will fit only "
                "it. Name that model as `base_model` in its README.md, or with backend.full_precision_base."
            )
        record |= {"base_quantization": stored, "base_quantized": info.name, "base_full_precision": original}
    elif backend.get("quantization"):
        record |= {"base_quantization": backend["quantization"], "base_full_precision": info.name}
    return record
