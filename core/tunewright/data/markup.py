"""Turns, tools and calls that a file writes out as text: in a chat template, or as Hermes and xLAM do."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunewright.base.episodes import Message
from tunewright.data.cells import nested
from tunewright.data.rows import BadRow

ROLE = "(system|user|assistant|tool)"
START = r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<｜begin▁of▁sentence｜>)?\s*"
END = re.compile(
    r"(?:<\|(?:im_end|eot_id|eom_id|end|endoftext|end_of_text)\|>|<end_of_turn>|<eos>|</s>|<｜end▁of▁sentence｜>)"
    r"(?:\s*<s>)?\s*\Z"
)
ROLES = {"inst": "user", "/inst": "assistant", "model": "assistant", "ipython": "tool"}
LLAMA_2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)
TOOLS = re.compile(r"\n?<tools>\s*[\[{].*?</tools>", re.DOTALL)
CALL = re.compile(r"<tool_call>\s*(.*?)\s*</tool_call>", re.DOTALL)
RESULT = re.compile(r"<tool_response>\s*(.*?)\s*</tool_response>", re.DOTALL)
TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")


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


def is_tagged(message: Message) -> bool:
    """Whether a message holds tags that the model's chat template would write a second time."""
    tags = {"system": TOOLS, "tool": RESULT}.get(message["role"])
    return bool(tags and tags.search(message["content"]))


def untagged(message: Message, has_tools: bool) -> list[Message]:
    """A message without its tags. Where no column gives the tools, their list and the calls stay text."""
    role, text = message["role"], message["content"] or ""
    if role in ("tool", "user") and text and not RESULT.sub("", text).strip():
        return [{**message, "role": "tool", "content": result} for result in RESULT.findall(text)]
    if has_tools and role == "system":
        return [{**message, "content": rest}] if (rest := TOOLS.sub("", text).strip()) else []
    if has_tools and role == "assistant" and (calls := CALL.findall(text)):
        calls = [nested(call, "tool_call") for call in calls]
        return [{**message, "content": CALL.sub("", text).strip(), "tool_calls": calls}]
    return [message]


def calls_in(value: Any) -> list[dict[str, Any]]:
    """The calls in a cell that holds nothing else: one `{"name": ..., "arguments": ...}`, or a list."""
    with suppress(BadRow):
        calls = found if isinstance(found := nested(value, ""), list) else [found]
        functions = [call.get("function", call) if isinstance(call, dict) else None for call in calls]
        if all(
            isinstance(f, dict) and "name" in f and {"arguments", "parameters"} & set(f) for f in functions
        ):
            return calls
    return []


def with_schema(tool: Any) -> Any:
    """xLAM lists a tool's parameters with Python's types. Chat templates expect a JSON Schema."""
    parameters = tool["function"].get("parameters")
    if not isinstance(parameters, dict) or not all(
        isinstance(p, dict) and "type" in p for p in parameters.values()
    ):
        return tool
    kinds = {name: str(parameter["type"]).lower() for name, parameter in parameters.items()}
    schema = {
        "type": "object",
        "properties": {
            name: parameter | {"type": TYPES.get(re.split(r"\W", kinds[name])[0], parameter["type"])}
            for name, parameter in parameters.items()
        },
        "required": [n for n, p in parameters.items() if "optional" not in kinds[n] and "default" not in p],
    }
    return tool | {"function": tool["function"] | {"parameters": schema}}
