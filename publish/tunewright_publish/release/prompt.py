"""The prompt that an adapter expects, shown without showing any row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from tunewright import Registry
from tunewright.adapters.adapter import Adapter
from tunewright_publish.release.evidence import Evidence
from tunewright_publish.trained import system_prompt, task_examples

EXAMPLES = 40
FEWEST_DISTINCT = 5  # what fewer prompts share may be their content, not their frame
GAP = "…"
PIECES = re.compile(r"\w+|\s+|[^\w\s]")


@dataclass(frozen=True)
class Prompt:
    system: str | None
    user: str | None
    offers_tools: bool = False


def expected_prompt(adapter: Adapter, source: str, evidence: Evidence, registry: Registry) -> Prompt:
    texts: dict[str, list[str]] = {"system": [], "user": []}
    examples = task_examples(source, EXAMPLES, registry)
    for example in examples:
        for role, found in texts.items():
            content = next((m.get("content") for m in example.messages if m["role"] == role), None)
            found += [content] if isinstance(content, str) else []
    fixed = evidence.entry.get("system_prompt") or system_prompt(adapter)
    if len(texts["system"]) >= FEWEST_DISTINCT and len(set(texts["system"])) == 1:
        fixed = fixed or texts["system"][0]
    offers_tools = any(example.tools for example in examples)
    return Prompt(fixed or shared_frame(texts["system"]), shared_frame(texts["user"]), offers_tools)


def shared_frame(texts: Sequence[str]) -> str | None:
    """What all the texts have in common, with a gap wherever they differ."""
    distinct = sorted(set(texts))
    if len(distinct) < FEWEST_DISTINCT:
        return None
    frame = PIECES.findall(distinct[0])
    for text in distinct[1:]:
        matcher = SequenceMatcher(None, frame, PIECES.findall(text), autojunk=False)
        kept = (frame[i:j] if tag == "equal" else [GAP] for tag, i, j, _, _ in matcher.get_opcodes())
        frame = [piece for pieces in kept for piece in pieces]
    joined = re.sub(f"{GAP}[ {GAP}]*{GAP}", GAP, "".join(frame))
    return joined if re.search(r"\w", joined) else None
