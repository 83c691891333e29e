"""Printing results. Text from users and models is never read as markup or as escape codes."""

import json
import re
from typing import Any

import click
from rich.console import Console

stdout = Console(markup=False, highlight=False, emoji=False)
"""The rich console for results. It prints text as it is, without markup."""

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that printing it cannot control the terminal."""
    return CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def print_json(value: Any) -> None:
    """Print a value to stdout as indented JSON."""
    click.echo(json.dumps(value, indent=2, allow_nan=False))
