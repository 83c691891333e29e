"""How likely a model finds a text that it did not write."""

from tunewright.base.episodes import Demonstration
from tunewright.base.errors import Ungraded
from tunewright.chat.local import LocalModel
from tunewright.chat.rows import demonstration_rows
from tunewright.train.encoding import truncate


def mean_logprob(model: LocalModel, demonstration: Demonstration, adapter: str | None = None) -> float:
    """The mean log-probability of the tokens that SFT would train on."""
    template = model.guides_for(adapter).template
    limit = template.context_length
    rows = [truncate(row, limit) for row in demonstration_rows(template, demonstration)]
    if not (rows := [row for row in rows if row.targets]):
        raise Ungraded(f"the model's context of {limit} tokens ends before the answer")
    values = model.policy.logprobs([rows], adapter)
    return float(sum(part.sum() for part in values)) / sum(map(len, values))
