"""Sandboxes for programs that a model wrote."""

from tunewright import Plugin, hookimpl


@hookimpl
def register_sandboxes() -> list[Plugin]:
    local = f"{__name__}.local:LocalOptions"
    return [
        Plugin("bubblewrap", f"{__name__}.bubblewrap:Bubblewrap", local, "Linux namespaces, without Docker."),
        Plugin("sandbox-exec", f"{__name__}.seatbelt:SandboxExec", local, "The sandbox built into macOS."),
        Plugin(
            "sandbox-fusion",
            f"{__name__}.fusion:SandboxFusion",
            f"{__name__}.fusion:FusionOptions",
            "A client for a SandboxFusion server.",
        ),
        Plugin("unsafe", f"{__name__}.local:Unsafe", local, "No isolation: programs run as you."),
    ]
