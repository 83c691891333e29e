"""Messages to tokens. SFT, RL, evaluation and serving all build their prompts here."""

import copy
import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import accumulate
from typing import Any

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.models import find_model
from tunewright.base.episodes import Message, Turn
from tunewright.base.errors import InputError
from tunewright.base.seeds import derive_seed
from tunewright.base.settings import Settings
from tunewright.base.text import as_text
from tunewright.chat.arguments import DATE, THINKING, Arguments, with_arguments
from tunewright.chat.calls import Tools, tool_call
from tunewright.chat.control import BREAK, ControlTokens
from tunewright.chat.dialect import Dialect
from tunewright.chat.openai import normalize_tools
from tunewright.chat.thoughts import CLOSING, opens_thought, thought_and_answer

log = logging.getLogger(__name__)

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
PROBE = "PROBE"
PIECE_CHARACTERS = 8192


class Template:
    """A model's tokenizer and chat template. It turns messages into tokens, and replies into messages."""

    def __init__(
        self,
        tokenizer: Any,
        context_length: int,
        eos_tokens: Sequence[int] = (),
        arguments: Arguments | None = None,
    ) -> None:
        self._original = tokenizer
        self.source: str | dict[str, str] = tokenizer.chat_template  # before any arguments
        self.tokenizer, self.arguments = with_arguments(tokenizer, arguments or {})
        self.context_length = context_length
        self.eos_tokens = eos_tokens
        self.dialect = Dialect(self.tokenizer)
        self.end_of_turn = self._find_end_of_turn()
        self._end_text = self.decode([self.end_of_turn])
        self.stop_tokens = frozenset({self.end_of_turn, tokenizer.eos_token_id, *eos_tokens} - {None})
        self.control = ControlTokens(self.dialect, self.stop_tokens)

    def with_arguments(self, arguments: Arguments) -> "Template":
        """The same template with other arguments, such as `enable_thinking` and `date`."""
        if with_arguments(self._original, arguments)[1] == self.arguments:
            return self
        return Template(self._original, self.context_length, self.eos_tokens, arguments)

    def of_adapter(self, adapter: Adapter, overrides: Arguments | None = None) -> "Template":
        """The template that an adapter was trained with. Its own tokenizer wins over the base model's."""
        arguments = {**adapter.record.template_arguments, **(overrides or {})}
        folder, source = adapter.tokenizer, adapter.record.chat_template or self.source
        if folder is None and source == self.source:
            return self.with_arguments(arguments)
        if folder and (folder / "tokenizer_config.json").is_file():
            tokenizer = _load_tokenizer(str(folder))
        else:
            tokenizer = copy.copy(self._original)
            tokenizer.chat_template = folder and (folder / "chat_template.jinja").read_text(encoding="utf-8")
        tokenizer.chat_template = tokenizer.chat_template or source
        return Template(tokenizer, self.context_length, self.eos_tokens, arguments)

    @cached_property
    def can_think(self) -> bool:
        """Whether the template has a place for reasoning before the answer."""
        return bool(with_arguments(self._original, {THINKING: False})[1])

    def render(self, messages: Sequence[Message], tools: Tools = (), *, for_reply: bool = True) -> str:
        """The conversation as the model reads it, tools, calls and results included.

        Get its tokens from `prompt`, which keeps a control token that a message spells as plain text.
        """
        return self.dialect.render(messages, tools, for_reply=for_reply)

    def encode(self, text: str) -> list[int]:
        """Tokenise text without adding special tokens."""
        # The template has written any BOS already.
        first, *others = text.split(BREAK)
        tokens = list(self.tokenizer.encode(first, add_special_tokens=False, verbose=False))
        for piece in others:
            # After a line break, since some tokenizers put a space before text that stands alone.
            line, more = self._line_break, self.encode(f"\n{piece}")
            tokens += more[len(line) :] if more[: len(line)] == line else self.encode(piece)
        return tokens

    def encode_document(self, text: str) -> list[int]:
        """Tokenise plain text that is learned whole, between the tokenizer's BOS, if it adds one, and EOS."""
        tokenizer, end = self.tokenizer, self.tokenizer.eos_token_id
        opening = [
            token for token in tokenizer.encode("")[:1] if token != end or token == tokenizer.bos_token_id
        ]
        own = text.removeprefix(tokenizer.bos_token or "").removesuffix(tokenizer.eos_token or "")
        if text.startswith(tokenizer.bos_token or BREAK):
            opening = [tokenizer.bos_token_id]
        return [*opening, *self.encode(self.control.escape(own)), end]

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenise text that continues a sequence, without the leading space that some tokenizers add."""
        tokens = self.encode(self._end_text + text)
        return tokens[1:] if tokens[:1] == [self.end_of_turn] else self.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        """Turn token ids into text."""
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def prompt(
        self, messages: Sequence[Message], tools: Tools = (), previous: Turn | None = None
    ) -> tuple[list[int], str]:
        """Return the token ids and the text of the prompt for the next reply.

        The ids of the `previous` turn are kept as they were sampled, unless the template rewrote the history.
        """
        text = self._escaped(messages, tools)
        if previous is not None and (added := _added(previous.text, text)) is not None:
            tokens = previous.prompt + previous.tokens + self.encode_continuation(added)
        else:
            tokens = self.encode(text)
        return tokens, text.replace(BREAK, "")

    def far_too_long(self, messages: Sequence[Message], tools: Tools = ()) -> bool:
        """Whether a conversation holds over twice the context. Only that much of it is tokenised to tell."""
        limit = 2 * self.context_length
        texts = [as_text(m[key]) for m in messages for key in ("content", "tool_calls") if m.get(key)]
        text = "\n".join([*texts, *map(as_text, tools)])
        starts = range(0, len(text), PIECE_CHARACTERS) if len(text) > limit else ()
        sizes = (len(self.encode(text[start : start + PIECE_CHARACTERS])) for start in starts)
        return any(tokens > limit for tokens in accumulate(sizes, initial=len(messages)))

    def reply_text(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """What the model must write to say the last of `messages`, with its end-of-turn token."""
        prompt = self._escaped(messages[:-1], tools)
        whole = self._escaped(messages, tools, for_reply=False)
        end = self._end_text
        [said] = self.control.escape_messages(messages[-1:])
        thought, answer = thought_and_answer(said)
        shared = os.path.commonprefix([prompt, whole])
        if shared != prompt:  # they may part within a tag, as <think> and <tool_call> do
            shared = re.sub(r"<\w{0,20}\Z", "", shared)
        reply = whole[len(shared) :]
        if not whole.startswith(prompt):
            # The generation prompt differs from how a past turn looks, and the model will see the former.
            if not said.get("tool_calls"):
                reply = (answer if self._handles_thoughts(prompt) else str(said["content"])) + end
            if opens_thought(prompt) and "</think>" not in reply:
                reply = thought + CLOSING + reply
        for ending in [end, *(self.decode([token]) for token in sorted(self.stop_tokens))]:
            if ending in reply:
                return reply[: reply.rindex(ending) + len(ending)]
        return reply + end

    def parse_reply(self, text: str, tools: Tools = (), seed: int = 0, may_call: bool = False) -> Message:
        """A reply as a message, with the calls in it as `tool_calls`. Their ids derive from `seed`."""
        content, calls = (
            self.dialect.style.read(text, normalize_tools(tools)) if tools or may_call else (text, [])
        )
        if not calls:
            return {"role": "assistant", "content": text}
        ids = (f"call_{derive_seed(seed, text, index):016x}" for index in range(len(calls)))
        entries = [tool_call(*call, call_id) for call, call_id in zip(calls, ids, strict=True)]
        return {"role": "assistant", "content": content.strip() or None, "tool_calls": entries}

    def _handles_thoughts(self, prompt: str) -> bool:
        return opens_thought(prompt) or self.arguments.get(THINKING) is False or prompt.endswith(CLOSING)

    def _escaped(self, messages: Sequence[Message], tools: Tools, for_reply: bool = True) -> str:
        escaped = self.control.escape_messages(messages)
        return self.render(escaped, self.control.escape(list(tools)), for_reply=for_reply)

    @cached_property
    def _line_break(self) -> list[int]:
        return self.encode("\n")

    def _find_end_of_turn(self) -> int:
        """The special token that the template puts after a reply, which need not be the tokenizer's EOS."""
        talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": PROBE}]
        after = self.render(talk, for_reply=False).rpartition(PROBE)[2]
        special = [token for token in self.encode(after) if token in self.tokenizer.added_tokens_decoder]
        token = special[0] if special else self.tokenizer.eos_token_id
        if token is None:
            raise InputError("This model has no token that ends a turn. Pick an instruction-tuned model.")
        return int(token)


@dataclass
class TemplateDefaults:
    """The arguments that a chat template gets where the user sets none."""

    day: str = field(default_factory=lambda: datetime.now(UTC).date().isoformat())
    start: Adapter | None = None  # the adapter that training goes on from
    thinks: Callable[[], bool | None] | None = None  # what suits the task, asked only if it matters

    def apply(self, template: Template, settings: Settings, is_base: bool) -> Template:
        asked = settings.template_overrides()
        if self.start and is_base:
            return template.of_adapter(self.start, asked)
        arguments = {DATE: self.day, **asked}
        undecided = settings.thinking == "auto" and THINKING not in asked and is_base
        if undecided and self.thinks and template.can_think and (thinks := self.thinks()) is not None:
            arguments[THINKING] = thinks
            log.info(
                f"Thinking is {'on' if thinks else 'off'} for the base model, to suit the task's answers."
            )
        template = template.with_arguments(arguments)
        for name in sorted(settings.template_arguments.keys() - template.arguments.keys()) if is_base else ():
            log.warning(f"The model's chat template has no argument '{name}', so that changes nothing.")
        return template


def _added(earlier: str, text: str) -> str | None:
    """What `text` adds to `earlier`, or None if it rewrites that. Trimming and respacing do not count."""
    if text.startswith(earlier):
        return text[len(earlier) :]
    position = len(os.path.commonprefix([earlier, text]))
    for character in "".join(earlier[position:].replace(BREAK, "").split()):
        while position < len(text) and (text[position].isspace() or text[position] in BREAK):
            position += 1
        if text[position : position + 1] != character:
            return None
        position += 1
    return text[position:]


def load_template(model: str) -> Template:
    """Load the tokenizer and chat template of a model, given as a Hub id or a folder."""
    info = find_model(model)
    from transformers import GenerationConfig

    tokenizer = _load_tokenizer(info.name, info.revision)
    if not tokenizer.chat_template:
        log.warning(f"'{model}' has no chat template, so a plain one is used. Prefer an instruct model.")
        tokenizer.chat_template = PLAIN_TEMPLATE
    try:
        eos = GenerationConfig.from_pretrained(info.name, revision=info.revision).eos_token_id
    except OSError:
        eos = None
    return Template(tokenizer, info.context_length, eos if isinstance(eos, list) else [eos])


def _load_tokenizer(name: str, revision: str | None = None) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, revision=revision)
    except (OSError, ValueError) as error:
        raise InputError(f"The tokenizer of '{name}' did not load: {error}") from error
