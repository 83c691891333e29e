"""A tokenizer in llama.cpp's terms. llama.cpp knows ways to split text by name, so others are refused."""

import json
import re
from typing import Any

import gguf

from tunewright import InputError
from tunewright.chat.template import Template
from tunewright_publish.export.modelfile import opens_with_bos

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS + r"\p{N}" + _REST, "bytes"): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
}
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

# llama.cpp's converter takes these added tokens for control tokens, whether or not they are marked special.
LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)


class Vocabulary:
    """The tokens and the chat template of a GGUF file. `system` opens a chat that has no system message."""

    def __init__(self, template: Template, system: str | None = None) -> None:
        self.template = template
        self.system = system
        self.spec = json.loads(template.tokenizer.backend_tokenizer.to_str())
        model = self.spec["model"]
        self.sentencepiece = bool(model.get("byte_fallback"))
        self.splitter = "default" if self.sentencepiece else SPLITTERS.get(_steps(self.spec["pre_tokenizer"]))
        if model["type"] != "BPE" or self.splitter is None:
            raise InputError(
                "This model's tokenizer splits text in a way that cannot be written as GGUF here. "
                "Use --format merged, then llama.cpp's convert_hf_to_gguf.py."
            )
        self.merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]

    def write(self, writer: Any, size: int) -> None:
        tokens, kinds = self._tokens(size)
        writer.add_tokenizer_model("llama" if self.sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.splitter)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        if self.sentencepiece:
            writer.add_token_scores(self._scores(tokens))
            writer.add_add_space_prefix(self.template.tokenizer.tokenize("a")[0].startswith("▁"))
        else:
            # llama.cpp refuses an empty list, and this pair never occurs in byte-level text.
            writer.add_token_merges([" ".join(pair) for pair in self.merges] or ["▁ ▁"])
        self._write_special_tokens(writer)

    def _tokens(self, size: int) -> tuple[list[str], list[int]]:
        """List the tokens, padded to the size of the embedding.

        The embedding often has more rows than the tokenizer has tokens.
        """
        tokens = [f"[PAD{index}]" for index in range(size)]
        kinds = [gguf.TokenType.UNUSED] * size
        for token, index in self.spec["model"]["vocab"].items():
            is_byte = self.sentencepiece and BYTE_TOKEN.fullmatch(token)
            tokens[index], kinds[index] = token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
        for added in self.spec["added_tokens"]:
            if added["id"] < size:
                tokens[added["id"]] = added["content"]
                is_control = added["special"] or LOOKS_SPECIAL.fullmatch(added["content"])
                kinds[added["id"]] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
        return tokens, kinds

    def _scores(self, tokens: list[str]) -> list[float]:
        """Score each token by its merge.

        llama.cpp joins the pair with the highest score first, so earlier merges score higher.
        """
        ranks: dict[str, int] = {}
        for rank, pair in enumerate(self.merges):
            ranks.setdefault("".join(pair), rank)
        return [-float(ranks.get(token, len(self.merges))) for token in tokens]

    def _write_special_tokens(self, writer: Any) -> None:
        tokenizer = self.template.tokenizer
        for add, token in [
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_eos_token_id, self.template.end_of_turn),
            (writer.add_eot_token_id, tokenizer.eos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
        ]:
            if token is not None:
                add(token)
        writer.add_add_bos_token(opens_with_bos(self.template))
        writer.add_add_eos_token(False)
        writer.add_chat_template(_with_default_system(tokenizer.get_chat_template(), self.system))


def _with_default_system(chat_template: str, system: str | None) -> str:
    """Build the system prompt into the chat template.

    llama-server reads no Modelfile, and from 0.30 Ollama may prefer this template to the Modelfile's.
    """
    if system is None:
        return chat_template
    opening = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
    # Jinja drops a line break that follows a block, and the chat template may begin with one.
    return (
        f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{opening}] + messages %}}"
        f"{{% endif %}}{{{{ '' }}}}{chat_template}"
    )


def _steps(splitter: dict[str, Any] | None) -> tuple[str, ...]:
    match splitter:
        case {"type": "Sequence", "pretokenizers": parts}:
            return tuple(step for part in parts for step in _steps(part))
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": by_words}:
            return ("words" if by_words else "bytes",)
        case {"type": "Digits", "individual_digits": True}:
            return ("digits",)
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return (pattern,)
    return ("unknown",)
