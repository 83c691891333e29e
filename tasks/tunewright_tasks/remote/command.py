"""`serve-env`."""

from typing import Any

import click

from tunewright import Context, Job, Registry, Settings
from tunewright.base.access import Listener
from tunewright.base.terminal import stdout
from tunewright.cli.flags import judge_flags, options_flag, server_flags


@click.command()
@click.argument("task")
@server_flags
@click.option(
    "--sessions",
    type=click.IntRange(1),
    default=64,
    show_default=True,
    help="The most episodes that are played at once.",
)
@click.option("--data", metavar="FILE", help="A data file, a folder of them or a Hub dataset.")
@click.option("--seed", type=int, default=0, help="The seed from which a generated task makes its examples.")
@judge_flags
@options_flag
@click.pass_obj
def command(
    registry: Registry,
    /,
    host: str,
    port: int,
    api_key: str | None,
    no_api_key: bool,
    sessions: int,
    **values: Any,
) -> None:
    """Serve TASK, such as sales, as an OpenEnv environment, until interrupted."""
    listener = Listener(host, port, api_key, no_api_key)
    with listener.socket, Context(Settings(**values), registry) as context:
        job = Job(context)
        job.prepare()

        import uvicorn

        from tunewright_tasks.remote.served import build_app, check_servable, guarded

        context.wait(check_servable(job))
        app = guarded(build_app(job, sessions), listener)
        stdout.print(f"Serving {job.name} at {listener.url}", soft_wrap=True)
        context.wait(uvicorn.Server(uvicorn.Config(app, log_level="warning")).serve([listener.socket]))
