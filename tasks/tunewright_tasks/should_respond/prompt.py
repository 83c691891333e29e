"""The built-in prompt. The rules come first and never vary, so a backend computes them once."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase

from tunewright import Message
from tunewright_tasks.should_respond.conversation import Conversation, Line, find_names, name_key
from tunewright_tasks.should_respond.eliza import fill_template

AGENT = "Bot"
RULES = (
    "You are {who} in a group chat. Judge the last message. "
    "RESPOND: it is said to you or continues your thread{respond}. "
    "STOP: it tells you to be quiet. "
    "IGNORE: all else, even talk about you{ignore}. "
    "Answer <response><action>ACTION</action></response>"
)
OPEN_CALL = " or asks the room for help"
# Who spoke to whom decides most cases, and tokens are what training and every decision cost.
HISTORY_WORDS = 6

GREETING = re.compile(r"\W*(?:(?:hey|hi|hello|yo|ok|okay)\W+)+", re.IGNORECASE)
SET_OFF = re.compile(r"\s*[,:!]|\s+-")


def build_messages(
    agent: str,
    history: Sequence[Mapping[str, str]],
    aliases: Sequence[str] = (),
    *,
    open_calls: bool = False,
    placeholders: bool = True,
    history_words: int = HISTORY_WORDS,
    cues: bool = True,
    template: str | None = None,
) -> list[Message]:
    """The chat messages that an adapter was trained to answer, given the options that it was trained with.

    `history` holds `{"speaker", "text"}`, oldest first. `template` is the text of an elizaOS template.
    """
    if not history:
        raise ValueError("history must hold at least the message to decide on")
    chat = Conversation.from_row({"agent": agent, "history": history, "aliases": aliases})
    if template is not None:
        return [{"role": "user", "content": fill_template(template, chat)}]
    rules = RULES.format(
        who=AGENT if placeholders else "an agent",
        respond=OPEN_CALL * open_calls,
        ignore="" if open_calls else " or open calls for help",
    )
    chat = chat.shortened(history_words)
    if placeholders:
        content = _transcript(with_placeholders(chat))
    else:
        content = f"You are {', also called '.join(chat.agent_names)}.\n{_transcript(chat.history)}"
    if cues:
        content += f"\n({find_cue(chat)})"
    return [{"role": "system", "content": rules}, {"role": "user", "content": content}]


def with_placeholders(chat: Conversation) -> list[Line]:
    """The agent becomes Bot; the others become A, B, C, the latest speaker first.

    A small model then follows who speaks to whom without first learning to match spellings.
    """
    labels = {key: _letter(index) for index, key in enumerate(chat.others())}

    def label(name: str) -> str:
        return labels.get(name_key(name), AGENT)

    return chat.rewrite(label, lambda name: f"@{label(name)}")


def judge_rules(open_calls: bool) -> str:
    """The labels at length, for a judge that has never been trained on them."""
    return (
        "An agent sits in a group chat. Decide what it should do about the last message.\n"
        "RESPOND: the message is addressed to the agent by its name, an @mention or an alias, "
        "or it continues a thread with the agent.\n"
        "STOP: the message tells the agent to be quiet. Asking it to cancel a job is RESPOND.\n"
        "IGNORE: all else, including talk about the agent, a message for someone else or for a similar name, "
        "and the agent's own message.\n"
        f"A call for help to the whole room is {'RESPOND' if open_calls else 'IGNORE'}."
    )


def show_to_judge(chat: Conversation) -> str:
    return f"Agent: {', also called '.join(chat.agent_names)}\n{_transcript(chat.history)}"


def _transcript(history: Sequence[Line]) -> str:
    """One line a message, so that no message can pass for two."""
    *earlier, last = (" ".join(f"{speaker}: {text}".split()) for speaker, text in history)
    return "\n".join([*earlier, "Last message:", last])


def _letter(index: int) -> str:
    lap, position = divmod(index, len(ascii_uppercase))
    return f"{ascii_uppercase[position]}{lap or ''}"


def find_cue(chat: Conversation) -> str:
    """Whom the last message names, or else whom its speaker was last talking with."""
    *earlier, (speaker, named) = chat.exchanges()
    if speaker == chat.agent_key:
        return "your own"
    if chat.agent_key in named:
        return "calls you" if _calls_agent(chat) else "has your name"
    if named:
        return "for someone else"
    for other, addressed in reversed(earlier):
        if partners := addressed if other == speaker else {other} if speaker in addressed else set():
            return "in your thread" if chat.agent_key in partners else "side talk"
    before = [other for other, _ in earlier if other != speaker]
    return "right after you" if before[-1:] == [chat.agent_key] else "to the room"


def _calls_agent(chat: Conversation) -> bool:
    """An @mention, or a name after a greeting or set off at either end. The model judges the rest."""
    text = chat.history[-1].text
    for found in find_names(text, chat.agent_names):
        before, after = text[: found.start()], text[found.end() :]
        opens = GREETING.fullmatch(before) or (len(before.split()) <= 1 and SET_OFF.match(after))
        closes = before.rstrip().endswith(",") and not after.strip(" .?!")
        if opens or closes or found[0].startswith("@"):
            return True
    return False
