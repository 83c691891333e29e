"""Publishing: an adapter travels with its evidence."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunewright import Context, Registry, Settings
from tunewright.base.options import parse_options


def publish_adapter(
    run: str | Path,
    repo: str | Path,
    *,
    options: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
    **values: Any,
) -> dict[str, Any]:
    """Publish the adapter of a run or an adapter folder. Keywords are the `publish` stage's options.

    `options` go to the publisher. The result has the `url` (None in a dry run), the `files` and the `card`.
    """
    from tunewright_publish.release.stage import PublishOptions, PublishStage

    chosen = parse_options(PublishOptions, {"repo": str(repo), **values}, "publish")
    section = {f"publisher.{key.removeprefix('publisher.')}": value for key, value in (options or {}).items()}
    with Context(Settings(options=section), registry) as context:
        return PublishStage(chosen, context).publish(str(run))
