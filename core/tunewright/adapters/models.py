"""Finding a base model, in a folder or on the Hub, without loading its weights."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tunewright.base.errors import InputError

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""The default base model on a CPU."""
ACCELERATED_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
"""The default base model on a GPU or on Apple Silicon."""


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
    def pinned(self) -> str:
        """A name by which `find_model` finds this very revision."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def may_be(self, revision: str | None, fingerprint: str | None) -> bool:
        """False if its weights are known to differ from those that had this revision and fingerprint."""
        if fingerprint is None or (revision is not None and revision == self.revision):
            return True
        return self.fingerprint() in (fingerprint, None)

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
