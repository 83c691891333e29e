import sys
from typing import Any

import click

from tunewright.base.terminal import print_json
from tunewright.cli.flags import (
    constraint_flag,
    json_flag,
    model_flags,
    options_flag,
    system_prompt_flag,
    thinking_flag,
)
from tunewright.cli.tables import print_line, print_table
from tunewright.evaluate.changes import message_text
from tunewright.evaluate.display import Table
from tunewright.host.registry import Registry
from tunewright.operations.generate import generate_replies


@click.command()
@click.argument("prompt", required=False)
@click.option(
    "--adapter",
    "adapters",
    multiple=True,
    metavar="[NAME=]ADAPTER",
    help="An adapter to try: a folder or a Hub id.",
)
@click.option(
    "--task",
    metavar="NAME",
    help="The task that poses the prompt. By default the one that the last adapter learned.",
)
@click.option(
    "--raw", is_flag=True, help="Send PROMPT as it is, without the task's wording or system prompt."
)
@model_flags
@system_prompt_flag
@constraint_flag
@thinking_flag
@click.option("--max-tokens", type=int, help="The longest reply, in tokens.")
@click.option("--temperature", type=float, help="The sampling temperature. Default 0.")
@click.option("--seed", type=int, help="The seed for picking the test example and for sampling.")
@options_flag
@json_flag
@click.pass_obj
def command(registry: Registry, /, prompt: str | None, as_json: bool, **values: Any) -> None:
    """Show how the base model and each adapter answer PROMPT (- reads stdin), or else a test example."""
    result = generate_replies(sys.stdin.read() if prompt == "-" else prompt, registry=registry, **values)
    if as_json:
        print_json(result)
        return
    for message in result["messages"]:
        print_line(f"{message['role']}:", "bold")
        print_line(f"{message_text(message)}\n")
    replies = result["replies"]
    texts = [message_text(reply["message"]) + " [cut off]" * reply["truncated"] for reply in replies]
    print_table(Table([reply["name"] for reply in replies], [texts]), range(len(replies)))
    if result["target"] is not None:
        print_line(f"Expected: {result['target']}")
