"""The commands `publish`, `export` and `serve`."""

import logging
import signal
from typing import Any

import click

from tunewright import Registry
from tunewright.base.terminal import print_json, printable
from tunewright.cli.flags import json_flag, model_flags, options_flag, server_flags
from tunewright_publish.export import DTYPES, export_adapter
from tunewright_publish.release import publish_adapter
from tunewright_publish.serve import serve_adapters

log = logging.getLogger(__name__)


def privacy_flags(command: Any) -> Any:
    values = "Also share values from your rows, such as those that the adapter's schema lists."
    personal = "Share a prompt, a label or a value that looks like personal data, such as an email address."
    command = click.option("--allow-personal-data", is_flag=True, help=personal)(command)
    return click.option("--include-values", is_flag=True, help=values)(command)


@click.command()
@click.argument("run")
@click.argument("repo")
@click.option("--public", is_flag=True, help="Make the repository public. By default it is private.")
@click.option("--dry-run", is_flag=True, help="Show the card and the list of files, and send nothing.")
@click.option("--allow-unproven", is_flag=True, help="Publish without good evidence. The card says so.")
@click.option(
    "--evidence",
    metavar="DIR",
    help="Use the evaluation that `eval --out DIR` wrote. By default the run's own is used.",
)
@click.option(
    "--publisher",
    metavar="NAME",
    default="hub",
    help="Where to publish: hub (the default), or folder, for which REPO is a path.",
)
@click.option(
    "--examples", type=click.IntRange(0), default=0, metavar="N", help="Show N training rows on the card."
)
@privacy_flags
@click.option("--base-model", metavar="ID", help="The Hub id of a base model that was used from a folder.")
@click.option(
    "--license", metavar="ID", help="The licence that the model card names. By default the base model's."
)
@options_flag
@json_flag
@click.pass_obj
def publish(registry: Registry, /, run: str, repo: str, as_json: bool, **values: Any) -> None:
    """Publish the adapter of RUN to REPO (USER/NAME), with its evaluation, recipe and model card."""
    result = publish_adapter(run, repo, registry=registry, **values)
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
    result = export_adapter(adapter, out, registry=registry, **values)
    if as_json:
        print_json(result)
        return
    check = result["check"]
    click.echo(printable("\n".join(result["files"])))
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
@click.option("--greedy", is_flag=True, help="Ignore the temperature and penalties that clients ask for.")
@click.option("--max-body-bytes", type=int, help="Refuse larger requests. Default 1 MiB.")
@click.option("--max-requests", type=int, help="Refuse requests beyond this many at once. Default 256.")
@click.option(
    "--fallback", metavar="PROVIDER:MODEL", help="The larger model that answers where an adapter is unsure."
)
@click.option("--fallback-url", metavar="URL", help="The address of an openai-compatible fallback.")
@click.option(
    "--record", metavar="FILE", help="Append the fallback's answers to this JSONL file, to train on."
)
@click.option(
    "--audit", type=float, metavar="SHARE", help="Also ask the fallback this share of accepted requests."
)
@click.option(
    "--allow-origin",
    "allow_origins",
    multiple=True,
    metavar="ORIGIN",
    help="Let pages of this origin call the server.",
)
@click.option("--allow-swap", is_flag=True, help="Let clients load an adapter, with PUT /v1/models/NAME.")
@options_flag
@click.pass_obj
def serve(registry: Registry, /, adapters: tuple[str, ...], **values: Any) -> None:
    """Serve the base model as `base`, and each ADAPTER by its name, until interrupted."""
    given = {key: value for key, value in values.items() if value is not None}
    with serve_adapters(adapters, registry=registry, **given) as server:
        # A service manager stops with SIGTERM, and that should be as gentle as Ctrl-C.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            click.echo(printable(f"Serving {', '.join(server.models)} at {server.url}"))
            server.wait()
        except KeyboardInterrupt:
            log.info("Stopping.")
        finally:
            signal.signal(signal.SIGTERM, previous)
