"""Asking a judge for a better system prompt."""

import logging
import re
from collections.abc import Sequence

from tunewright.base.episodes import Episode
from tunewright.base.text import as_text
from tunewright.evaluate.excerpts import clip
from tunewright.judging.client import BadReply, JudgeClient
from tunewright.judging.replies import without_thinking
from tunewright.judging.transcript import DATA_NOTICE, fence, show_turns, wrap

log = logging.getLogger(__name__)

WORST_SHOWN, BEST_SHOWN = 4, 2
LONGEST_TEXT = 2000  # characters of one turn or one feedback

ROLE = f"You write system prompts for a small language model. {DATA_NOTICE}"
REQUEST = """Write a system prompt that would earn higher scores on new examples of this job.
Keep what works, and the exact reply format and vocabulary that the scoring accepts. State general rules, \
not the answers to these examples. Small models follow short, plain instructions best.
Reply with the new system prompt alone, between <prompt> and </prompt>."""

TAGGED = re.compile(r"<prompt\b[^>]*>(.*?)</prompt>", re.DOTALL | re.IGNORECASE)
FINISHED = re.compile(r".*(?:\n|[.!?](?= |$))", re.DOTALL)  # up to the end of the last line or sentence
CODE_FENCE = re.compile(r"```\w*\n(.*)```", re.DOTALL)


async def rewrite(
    judge: JudgeClient, prompt: str | None, episodes: Sequence[Episode], rejected: Sequence[str]
) -> str:
    """Ask the judge for a better prompt, given graded episodes and failed rewrites. Raises Ungraded."""
    ranked = sorted(episodes, key=lambda episode: episode.value or 0.0)
    shown = ranked[:WORST_SHOWN] + ranked[WORST_SHOWN:][-BEST_SHOWN:]
    parts = ["Episodes, from the lowest score to the highest:", *map(_show, shown)]
    if rejected:
        parts += ["These rewrites did not help:", *(fence("prompt", text) for text in rejected)]
    parts += ["The system prompt in use:", fence("prompt", prompt)] if prompt else ["There is no prompt yet."]
    question = "\n\n".join([*parts, REQUEST])
    messages = [{"role": "system", "content": ROLE}, {"role": "user", "content": question}]
    return await judge.ask(messages, read_prompt, _finished_part)


def _finished_part(cut_off: str) -> str:
    """The whole sentences of a reply that was cut off. Small models often fail to stop."""
    text = without_thinking(cut_off)
    if not TAGGED.search(text):
        finished = FINISHED.match(text.rpartition("<prompt>")[2].strip())
        text = finished[0].strip() if finished else ""
    if text:
        log.warning("A rewrite ran into judge.max_tokens, so only its finished part is tried.")
    return text


def read_prompt(reply: str) -> str:
    """The last text between <prompt> tags, or else the whole reply."""
    text = without_thinking(reply).strip()
    text = [text, *TAGGED.findall(text)][-1].strip()
    if fenced := CODE_FENCE.fullmatch(text):
        text = fenced[1].strip()
    if not text:
        raise BadReply("held no prompt")
    return text.encode(errors="replace").decode()


def _show(episode: Episode) -> str:
    turns = [
        {**message, "content": clip(as_text(message.get("content") or ""), LONGEST_TEXT)}
        for message in episode.messages
        if message["role"] != "system"
    ]
    notes = [episode.score.feedback] if episode.score and episode.score.feedback else []
    notes += ["The reply ran into the token limit."] if episode.truncated else []
    parts = [show_turns(turns)]
    if episode.example.target not in (None, ""):
        parts.append(fence("reference", clip(as_text(episode.example.target), LONGEST_TEXT)))
    if notes:
        parts.append(fence("feedback", clip("\n".join(notes), LONGEST_TEXT)))
    return wrap("episode", "\n".join(parts), score=f"{episode.value:.2f}")
