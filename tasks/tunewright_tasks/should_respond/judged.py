"""Labels from a judge, for conversations that have none."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tunewright import Context
from tunewright.judging.labelling import Labelling


class JudgeLabels:
    """Asks the judge about a conversation when it is first graded, so that unused rows cost nothing.

    The judge sees the conversation and the task's rules, and never the model's prompt or reply. Every prompt
    and every model is therefore graded against the same label.
    """

    def __init__(self, labelling: Labelling, context: Context) -> None:
        self.labelling = labelling
        self.context = context
        self._labels: dict[str, str] = {}
        self._asking: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def label(self, row: Mapping[str, Any]) -> str:
        """The action that the judge finds right. Raises Ungraded if it gives none."""
        shown = self.labelling.show(row)
        async with self._asking[shown]:
            if shown not in self._labels:
                self._labels[shown], _ = await self.labelling.ask(self.context.judge(), shown)
        return self._labels[shown]
