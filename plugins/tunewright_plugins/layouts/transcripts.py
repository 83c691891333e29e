"""Prompts and replies that were written out as one text under headings, for trainers that take only text."""

import re

from tunewright.data import columns
from tunewright.data.markup import START, without_end
from tunewright.data.rows import Fields, fold_name
from tunewright.dataset import Layout, LayoutRow, Source

ROLES = {
    **dict.fromkeys(("human", "user", "question", "instruction", "input", "context"), "user"),
    **dict.fromkeys(("assistant", "response", "answer", "output"), "assistant"),
    "system": "system",
}
HEADING = re.compile(rf"### ?({'|'.join(ROLES)}) ?:", re.IGNORECASE)


class Transcripts(Layout):
    inputs = ("messages",)

    @staticmethod
    def recognises(source: Source) -> bool:
        if source.fields & ({*columns.INPUTS, *columns.TARGETS, *columns.CONVERSATIONS} - {"text"}):
            return False
        texts = [str(row["text"]) for row in source.first_rows]
        roles = [{ROLES[name.lower()] for name in HEADING.findall(text)} for text in texts]
        return 2 * sum({"user", "assistant"} <= each for each in roles) > len(texts)

    def read(self, record: Fields) -> LayoutRow:
        opening, *parts = HEADING.split(re.sub(rf"\A{START}", "", record["text"]))
        turns = [{"role": "system", "content": opening.strip()}] if opening.strip() else []
        for heading, said in zip(parts[::2], map(without_end, parts[1::2]), strict=True):
            role = ROLES[heading.lower()]
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] = f"{turns[-1]['content']}\n\n{said}".strip()
            elif said:
                turns.append({"role": role, "content": said})
        while turns[2:] and turns[-1]["role"] == "user" and turns[-2]["role"] == "assistant":
            turns.pop()  # a last question that got no reply
        others = {key: value for key, value in record.items() if fold_name(key) != "text"}
        return LayoutRow(others | {"messages": turns})
