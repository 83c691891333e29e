"""Tokens that a reply will probably go on with, judging by earlier replies.

They are computed ahead, in the same pass as the reply's last token. Sampling still decides every token, so
a right guess saves a pass and a wrong one changes nothing. A trained format is mostly guessed.
"""

from collections import Counter

from tunewright.compute import Generation

CONTEXT = 4
LEAST_CHANCE = 0.6  # that a guess and all before it are right; below this it costs more than it saves
MOST_CONTEXTS = 20_000


class Guesses:
    def __init__(self) -> None:
        self._next: dict[tuple[str | None, tuple[int, ...]], Counter[int]] = {}

    def learn(self, reply: Generation) -> None:
        """Note the reply's last token."""
        if len(self._next) > MOST_CONTEXTS:
            self._next.clear()
        if reply.tokens:
            *context, token = reply.tail(CONTEXT + 1)
            self._next.setdefault((reply.request.adapter, tuple(context)), Counter())[token] += 1

    def after(self, reply: Generation, most: int) -> list[int]:
        most = min(most, reply.request.max_tokens - len(reply.tokens) - 1)
        tokens, chance = reply.tail(CONTEXT), 1.0
        known = len(tokens)
        while len(tokens) < known + most:
            counts = self._next.get((reply.request.adapter, tuple(tokens[-CONTEXT:])))
            if counts is None:
                break
            [(token, count)] = counts.most_common(1)
            chance *= count / (counts.total() + 1)
            if chance < LEAST_CHANCE:
                break
            tokens.append(token)
        return tokens[known:]
