"""An adapter's prompt for other runtimes: a chat template that holds it, and an Ollama Modelfile."""

import json
import logging
import re
from typing import Any

from tunewright import InputError
from tunewright.chat.arguments import rewritten
from tunewright.chat.dialect import SYSTEM, USER
from tunewright.chat.template import Template

log = logging.getLogger(__name__)

SLOT = "SLOT7f3a"  # stands for a message's text
ENDS_QUOTED_TEXT = re.compile(r'"""\s*[\r\n]')  # in a Modelfile, which has no escapes


def with_default_system(template: Template, system: str | None) -> Any:
    """A tokenizer whose chat template gives the system prompt to a chat that has none."""
    if system is None:
        return template.tokenizer
    text = json.dumps(system, ensure_ascii=False)
    if SYSTEM["content"] in template.dialect.attempt([SYSTEM, USER]):
        chat = f"[{{'role': 'system', 'content': {text}}}] + messages"
    else:  # as in training, it opens the user's message
        chat = f"[{{'role': 'user', 'content': {text} + '\\n\\n' + messages[0]['content']}}] + messages[1:]"
    opening = f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = {chat} %}}{{% endif %}}"
    # Jinja drops a line break that follows a block, and the chat template may begin with one.
    return rewritten(template.tokenizer, lambda own: opening + "{{ '' }}" + own)


def modelfile(gguf_name: str, template: Template, system: str | None) -> str:
    """The text of a Modelfile under which Ollama answers as the adapter did in its evaluation."""
    path = f"./{gguf_name}"
    lines = [f'FROM "{path}"' if " " in path else f"FROM {path}"]
    # A Modelfile cannot quote every text, and a Go template can.
    quotable = system is not None and not ENDS_QUOTED_TEXT.search(system)
    if go_template := _go_template(template, None if quotable else system):
        lines.append(f'TEMPLATE """{go_template}"""')
    else:
        log.warning(
            "The chat template has no simple form for Ollama, which will use the one in the GGUF file."
        )
    if quotable:
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{template.decode([token])}"' for token in sorted(template.stop_tokens)]
    # Ollama's defaults would sample and penalise repeats, and the adapter was evaluated with neither.
    # Its /v1 route sets a temperature of 1 unless the caller gives one, so only top_k keeps that greedy.
    lines += ["PARAMETER temperature 0", "PARAMETER top_k 1", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n"


def opens_with_bos(template: Template) -> bool:
    """Whether the runtime should put a BOS token before each prompt."""
    first = template.prompt([{"role": "user", "content": SLOT}])[0][0]
    # SmolLM2 calls the token that opens every turn its BOS, and that one is the template's to write.
    turns = _around(template, ["user", "assistant", "user"])
    repeated = any(template.decode([first]) in piece for piece in turns[1:])
    adds_it = template.tokenizer.encode("")[:1] == [first]
    return bool(first == template.tokenizer.bos_token_id and (adds_it or not repeated))


def _around(template: Template, roles: list[str]) -> list[str]:
    """The text before, between and after messages with these roles."""
    return template.render([{"role": role, "content": SLOT} for role in roles]).split(SLOT)


def _go_template(template: Template, default_system: str | None) -> str | None:
    """Ollama's form of the chat template, derived from what the model's own renders."""
    try:
        before_system, after_system, after_user, after_reply, cue = _around(
            template, ["system", "user", "assistant", "user"]
        )
        opening, *later = _around(template, ["user", "assistant", "user", "assistant", "user"])
    except (InputError, ValueError):
        return None
    if later != [after_user, after_reply, after_user, after_reply, cue]:
        return None
    if default_system is not None:
        opening = before_system + default_system + after_system
    if opens_with_bos(template):  # Ollama adds it
        bos = template.tokenizer.bos_token
        opening, before_system = opening.removeprefix(bos), before_system.removeprefix(bos)
    return "".join(
        [
            *("{{ if .System }}", _text(before_system), "{{ .System }}", _text(after_system)),
            *("{{ else }}", _text(opening), "{{ end }}"),
            '{{ range $i, $m := .Messages }}{{ if eq .Role "user" }}{{ .Content }}',
            *("{{ if eq (len (slice $.Messages $i)) 1 }}", _text(cue), "{{ else }}", _text(after_user)),
            *('{{ end }}{{ else if eq .Role "assistant" }}{{ .Content }}', _text(after_reply)),
            "{{ end }}{{ end }}",
        ]
    )


def _text(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if re.search(r'[{}]|""', text) else text
