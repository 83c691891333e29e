"""A chat template with its arguments written into it, so that every runtime builds the same prompts."""

import copy
import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from tunewright.chat.dialect import REPLY, USER, Dialect
from tunewright.chat.thoughts import CLOSING, opens_thought

Arguments = Mapping[str, Any]
THINKING, DATE = "enable_thinking", "date"
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def with_arguments(tokenizer: Any, arguments: Arguments) -> tuple[Any, dict[str, Any]]:
    """A tokenizer whose template has the arguments, and those of them that made a difference."""
    used = {}
    for name, value in sorted(arguments.items()):
        before = tokenizer.chat_template
        if name == DATE:
            changed = rewritten(tokenizer, lambda text, value=value: _dated(text, date.fromisoformat(value)))
        else:
            changed = rewritten(tokenizer, lambda text, name=name, value=value: _assigned(text, name, value))
        if name == THINKING and not value and (skip := _way_to_the_answer(changed)):
            ending = f"{{% if add_generation_prompt %}}{{{{ {json.dumps(skip)} }}}}{{% endif %}}"
            changed = rewritten(changed, lambda text, ending=ending: text.removesuffix("\n") + ending)
        if changed.chat_template != before:
            tokenizer, used[name] = changed, value
    return tokenizer, used


def rewritten(tokenizer: Any, rewrite: Any) -> Any:
    """A copy of the tokenizer, in which `rewrite` has changed the text of each chat template."""
    changed, template = copy.copy(tokenizer), tokenizer.chat_template
    changed.chat_template = (
        rewrite(template) if isinstance(template, str) else {k: rewrite(text) for k, text in template.items()}
    )
    return changed


def _dated(template: str, day: date) -> str:
    return TODAY.sub(lambda found: json.dumps(day.strftime(found[2])), template)


def _assigned(template: str, name: str, value: Any) -> str:
    if not re.search(rf"\b{name}\b", template):
        return template
    return f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}{{{{ '' }}}}{template}"


def _way_to_the_answer(tokenizer: Any) -> str:
    """What the model would write before an answer that has no reasoning, where the template has no switch."""
    dialect = Dialect(tokenizer)
    prompt, whole = dialect.attempt([USER], for_reply=True), dialect.attempt([USER, REPLY])
    if opens_thought(prompt):
        return CLOSING
    skipped = whole[len(prompt) :].rpartition(REPLY["content"])[0] if whole.startswith(prompt) else ""
    return skipped if skipped.strip() else ""
