"""Text to which a chat template has been applied already, as turns again."""

import re
from dataclasses import dataclass
from typing import Any

ROLE = "(system|user|assistant|tool)"
START = r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<｜begin▁of▁sentence｜>)?\s*"
END = re.compile(
    r"(?:<\|(?:im_end|eot_id|eom_id|end|endoftext|end_of_text)\|>|<end_of_turn>|<eos>|</s>|<｜end▁of▁sentence｜>)"
    r"(?:\s*<s>)?\s*\Z"
)
ROLES = {"inst": "user", "/inst": "assistant", "model": "assistant", "ipython": "tool"}
LLAMA_2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)


@dataclass(frozen=True)
class Markup:
    """How one family of models marks the start of a turn."""

    name: str
    header: re.Pattern[str]  # its group is the role

    def opens(self, value: Any) -> bool:
        return isinstance(value, str) and bool(re.match(START + self.header.pattern, value))

    def turns(self, text: str) -> list[dict[str, str]]:
        """The turns of a text that `opens` so. The header that asks for a reply makes no turn."""
        parts = self.header.split(text)[1:]
        turns = []
        for role, said in zip(parts[::2], map(without_end, parts[1::2]), strict=True):
            if both := LLAMA_2_SYSTEM.fullmatch(said):
                turns.append({"role": "system", "content": both[1].strip()})
                said = both[2].strip()
            turns.append({"role": ROLES.get(role.lower(), role.lower()), "content": said})
        return turns if turns[-1]["content"] else turns[:-1]


MARKUPS = [
    Markup(name, re.compile(header))
    for name, header in {
        "ChatML": rf"<\|im_start\|> ?{ROLE}(?:<\|im_sep\|>|\s|\Z)",
        "Llama 3": r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",
        "Llama 2 or Mistral": r"\[(/?INST)\]",
        "Gemma": r"<start_of_turn>(user|model|system)",
        "Phi or Zephyr": rf"<\|{ROLE}\|>",
        "DeepSeek": "<｜(User|Assistant)｜>",
    }.items()
]
END_ONLY = Markup("a token that ends each reply", re.compile("(?!)"))


def has_end(value: Any) -> bool:
    return isinstance(value, str) and without_end(value) != value.strip()


def without_end(text: str) -> str:
    """A turn's text without the tokens that end it."""
    while end := END.search(text, max(len(text) - 100, 0)):
        text = text[: end.start()]
    return text.strip()
