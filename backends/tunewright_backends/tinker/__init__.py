"""The tinker backend: Thinking Machines' hosted service computes, and everything else stays here."""

from tunewright import Plugin, hookimpl

KEY_VARIABLE = "TINKER_API_KEY"


@hookimpl
def register_backends() -> list[Plugin]:
    """Offer the `tinker` backend."""
    return [
        Plugin(
            "tinker",
            f"{__name__}.backend:TinkerBackend",
            f"{__name__}.options:TinkerOptions",
            "Train and evaluate a large model on Tinker, a paid service.",
            requires=("tinker",),
            extra="tinker",
            environment=(KEY_VARIABLE,),
        )
    ]
