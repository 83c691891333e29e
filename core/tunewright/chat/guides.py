"""Constraints as token masks, in NumPy, so that every backend obeys them in the same way."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from tunewright.chat.call_grammar import CallForm, call_form, call_grammar
from tunewright.chat.constraints import Choices, Constraint, ToolCalls
from tunewright.chat.grammar import compile_matcher, grammar_matcher, matcher_error, matcher_vocabulary
from tunewright.chat.template import PROBE, Template
from tunewright.compute.masks import Mask, mask_of

log = logging.getLogger(__name__)

# Feeding forced tokens as a prompt starts a new request, which pays only for several of them.
FEWEST_FED = 3
COMPILED_KEPT = 64


class ReplyGuide(ABC):
    """One reply's way through a constraint.

    A backend calls it amid a batch, so it never raises. It notes its `failure`, and ends its own request.
    """

    failure = ""

    @abstractmethod
    def forced(self) -> list[int]:
        """The next tokens, as far as the constraint leaves no choice."""

    @abstractmethod
    def mask(self) -> Mask: ...

    @abstractmethod
    def take(self, token: int) -> None: ...

    def advance(self, token: int) -> bool:
        self.take(token)
        return len(self.forced()) < FEWEST_FED and not self.failure


@dataclass(eq=False)
class Branch:
    """A node in the prefix tree of a label set's tokens. A label ends with the end-of-turn token."""

    children: dict[int, "Branch"] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)  # those that lead through it

    @cached_property
    def mask(self) -> Mask:
        return mask_of(self.children)


@dataclass
class LabelGuide(ReplyGuide):
    """Each label has one spelling in tokens, the one that SFT teaches, so their probabilities add up to 1."""

    at: Branch

    def forced(self) -> list[int]:
        tokens, at = [], self.at
        while len(at.children) == 1:
            [(token, at)] = at.children.items()
            tokens.append(token)
        return tokens

    def mask(self) -> Mask:
        return self.at.mask

    def take(self, token: int) -> None:
        self.at = self.at.children[token]


class GrammarGuide(ReplyGuide):
    def __init__(self, matcher: Any, opening: Sequence[int]) -> None:
        self.matcher = matcher
        self._opening = list(opening)
        self._mask: Mask | None = None

    def forced(self) -> list[int]:
        tokens = list(self._opening or self.matcher.compute_ff_tokens())
        # A failed matcher stays failed, so this also notices a failure in `mask` or `take`.
        self.failure = matcher_error(self.matcher) if self.matcher.is_error() else ""
        return tokens

    def mask(self) -> Mask:
        if self._mask is None:
            self._mask = mask_of(forced[:1]) if (forced := self.forced()) else self.matcher.compute_bitmask()
        return self._mask

    def take(self, token: int) -> None:
        self._mask = None
        if self._opening:
            self._opening.pop(0)
        elif not self.matcher.is_stopped():
            self.matcher.consume_token(token)


class Guides:
    """Compiles constraints for one tokenizer."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._compiled = lru_cache(COMPILED_KEPT)(self._compile)

    def start(self, constraint: Constraint) -> ReplyGuide:
        """A guide at the start of a reply. Raises InputError if the constraint cannot be compiled."""
        compiled = self._compiled(constraint)
        if isinstance(compiled, Branch):
            return LabelGuide(compiled)
        return GrammarGuide(compiled.deep_copy(), self.template.encode_continuation(self.opening))

    def can_follow(self, constraint: Constraint) -> bool:
        """False only for calls, where the template writes them in a form that has no grammar here."""
        return not isinstance(constraint, ToolCalls) or self._call_form is not None

    @cached_property
    def _call_form(self) -> CallForm | None:
        if (form := call_form(self.template, self.opening)) is None:
            log.warning("This model writes tool calls in a form that cannot be held to their schemas.")
        return form

    def allows(self, constraint: Constraint, reply: str, whole: bool = True) -> bool:
        """Whether a model under the constraint can give this reply or, if it is not `whole`, begin so."""
        if isinstance(constraint, Choices):
            return any(label == reply if whole else label.startswith(reply) for label in constraint.labels)
        matcher = self._compiled(constraint).deep_copy()
        begins = matcher.consume_tokens(self.template.encode_continuation(reply))
        return bool(begins and (matcher.is_accepting() or not whole))

    @cached_property
    def opening(self) -> str:
        """What the chat template puts before a reply's own text, such as an empty thought."""
        talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": PROBE}]
        return self.template.reply_text(talk).rpartition(PROBE)[0]

    def _compile(self, constraint: Constraint) -> Any:
        if isinstance(constraint, Choices):
            root = Branch()
            for label in constraint.labels:
                at = root
                for token in [
                    *self.template.encode_continuation(self.opening + label),
                    self.template.end_of_turn,
                ]:
                    at = at.children.setdefault(token, Branch())
                    at.labels.append(label)
            return root
        if isinstance(constraint, ToolCalls):
            grammar = call_grammar(constraint, self._call_form, self.template, self._vocabulary)
            return grammar_matcher(grammar, self._vocabulary)
        return compile_matcher(constraint, self._vocabulary)

    @cached_property
    def _vocabulary(self) -> Any:
        return matcher_vocabulary(self.template)
