"""`serve-env`."""

import socket
from typing import Any

import click

from tunewright import Context, InputError, Job, Registry, Settings
from tunewright.base.terminal import stdout
from tunewright.cli.flags import judge_flags, options_flag


@click.command()
@click.argument("task")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. The server has no login.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on. 0 picks a free one.",
)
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
def command(registry: Registry, /, host: str, port: int, sessions: int, **values: Any) -> None:
    """Serve TASK, such as sales, as an OpenEnv environment, until interrupted."""
    with Context(Settings(**values), registry) as context, _listen(host, port) as listener:
        job = Job(context)
        job.prepare()

        import uvicorn

        from tunewright_tasks.remote.served import build_app, check_servable

        context.wait(check_servable(job))
        server = uvicorn.Server(uvicorn.Config(build_app(job, sessions), log_level="warning"))
        address = f"[{host}]" if ":" in host else host
        stdout.print(f"Serving {job.name} at http://{address}:{listener.getsockname()[1]}", soft_wrap=True)
        context.wait(server.serve([listener]))


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port} ({error.strerror}). Pick another --port.") from None
