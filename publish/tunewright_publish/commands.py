"""The commands `publish`, `export` and `serve`."""

import logging
import signal
from typing import Any

import click

from tunewright import Registry
from tunewright.base.terminal import print_json, printable
from tunewright.cli.flags import json_flag, model_flags, option_flags, options_flag, server_flags
from tunewright_publish.export import DTYPES, export_adapter
from tunewright_publish.release import publish_adapter
from tunewright_publish.release.stage import PublishOptions
from tunewright_publish.serve import serve_adapters
from tunewright_publish.serve.options import ServeOptions

log = logging.getLogger(__name__)


privacy_flags = option_flags(PublishOptions, "--include-values", "--include-vectors", "--allow-personal-data")


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


@click.command()
@click.argument("run")
@click.argument("repo")
@option_flags(PublishOptions, "--public", "--dry-run", "--allow-unproven", "--evidence DIR")
@option_flags(PublishOptions, "--publisher NAME", "--examples N", "--base-model ID", "--license ID")
@privacy_flags
@options_flag
@json_flag
@click.pass_obj
def publish(registry: Registry, /, run: str, repo: str, as_json: bool, **values: Any) -> None:
    """Publish the adapter of RUN to REPO (USER/NAME), with its evaluation, recipe and model card."""
    result = publish_adapter(run, repo, registry=registry, **_given(values))
    if as_json:
        print_json(result)
        return
    if result["dry_run"]:
        click.echo(printable(result["card"]))
    for file in result["files"]:
        click.echo(f"{file['bytes']:>12,}  {file['path']}")
    click.echo(printable(f"Evidence: {result['evidence']}"))
    where = (
        f"Published at {result['url']}" if result["url"] else "Dry run: the card is valid; nothing was sent."
    )
    click.echo(printable(where))


@click.command()
@click.argument("adapter")
@click.option("--format", type=click.Choice(list(DTYPES)), required=True, help="The format to write.")
@click.option("--out", metavar="PATH", required=True, help="A new folder or, for GGUF, a .gguf file.")
@click.option(
    "--dtype",
    type=click.Choice(
        sorted({dtype for dtypes in DTYPES.values() for dtype in dtypes}), case_sensitive=False
    ),
    help="The precision. By default f16 for GGUF, and the base model's own for a merged model.",
)
@click.option("--model", metavar="ID", help="The base model to merge into. By default the adapter's own.")
@click.option("--data", metavar="FILE", help="Score a merged model on these rows, not on the held-out ones.")
@click.option("--allow-worse", is_flag=True, help="Keep a merged model that scores below the adapter.")
@privacy_flags
@json_flag
@click.pass_obj
def export(registry: Registry, /, adapter: str, out: str, as_json: bool, **values: Any) -> None:
    """Write ADAPTER in another format, and check that its training survived."""
    result = export_adapter(adapter, out, registry=registry, **_given(values))
    if as_json:
        print_json(result)
        return
    check = result["check"]
    click.echo(printable("\n".join(result["files"])))
    if result["format"] == "onnx":
        click.echo(
            f"Checked on {check['texts']} texts: no probability differs from the adapter's by more than "
            f"{check['difference']:.1g}. It reads texts of up to {check['most_tokens']} tokens."
        )
        return
    if check.get("identical"):
        click.echo("Checked: it reads back as the same adapter.")
    elif score := check["score"]:
        click.echo(
            f"Checked on {score['examples']} examples, with its own prompt and no constraint: "
            f"{score['metric']} {score['export']:.3f}, against the adapter's {score['adapter']:.3f}."
        )
    if not check.get("identical") and check["kept"] is not None:
        click.echo(
            f"On {check['prompts']} prompts it keeps {check['kept']:.1%} of the adapter's effect, "
            f"and picks the same token at {check['same_tokens']:.1%} of {check['tokens']} positions."
        )


@click.command()
@click.argument("adapters", nargs=-1, metavar="[NAME=]ADAPTER...")
@model_flags
@server_flags
@option_flags(ServeOptions, "--greedy", "--max-body-bytes", "--max-requests")
@option_flags(
    ServeOptions, "--fallback PROVIDER:MODEL", "--fallback-url URL", "--record FILE", "--audit SHARE"
)
@option_flags(ServeOptions, "--allow-origin ORIGIN", "--allow-swap")
@options_flag
@click.pass_obj
def serve(registry: Registry, /, adapters: tuple[str, ...], **values: Any) -> None:
    """Serve the base model as `base`, and each ADAPTER by its name, until interrupted.

    With --fallback and --record but no ADAPTER, forward every request and record it, for `distill`.
    """
    with serve_adapters(adapters, registry=registry, **_given(values)) as server:
        # A service manager stops with SIGTERM, and that should be as gentle as Ctrl-C.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            doing = f"Serving {', '.join(server.models)}" if server.models else "Recording requests"
            click.echo(printable(f"{doing} at {server.url}"))
            server.wait()
        except KeyboardInterrupt:
            log.info("Stopping.")
        finally:
            signal.signal(signal.SIGTERM, previous)
