"""Publishing, exporting and serving adapters."""

from tunewright import Plugin, hookimpl
from tunewright_publish.export import export_adapter
from tunewright_publish.release import publish_adapter
from tunewright_publish.serve import serve_adapters

__all__ = ["export_adapter", "publish_adapter", "serve_adapters"]

COMMANDS = {
    "publish": "Publish an adapter with its evidence and a model card.",
    "export": "Write an adapter as PEFT, mlx-lm, a merged model or GGUF.",
    "serve": "Serve adapters behind an OpenAI-compatible API.",
}


@hookimpl
def register_commands() -> list[Plugin]:
    return [Plugin(name, f"{__name__}.commands:{name}", summary=text) for name, text in COMMANDS.items()]


@hookimpl
def register_publishers() -> list[Plugin]:
    hub, folder = f"{__name__}.release.publishers:Hub", f"{__name__}.release.publishers:Folder"
    return [
        Plugin("hub", f"{hub}Publisher", f"{hub}Options", "One commit to the Hugging Face Hub."),
        Plugin("folder", f"{folder}Publisher", f"{folder}Options", "A folder on this machine."),
    ]


@hookimpl
def register_stages() -> list[Plugin]:
    stage = f"{__name__}.release.stage"
    return [
        Plugin("publish", f"{stage}:PublishStage", f"{stage}:PublishOptions", "Publish the run's adapter.")
    ]
