"""Publishing to a folder."""

import shutil
from pathlib import Path

from tunewright import Context, InputError, Options, load_adapter
from tunewright.base.files import atomic_folder
from tunewright_publish.release.bundle import ALWAYS, SOMETIMES


class FolderOptions(Options):
    replace: bool = False
    """Replace the release of another adapter, if the folder holds one."""


class FolderPublisher:
    """Copies a release to a local folder. `public` has no effect, since the folder's permissions decide."""

    def __init__(self, options: FolderOptions, context: Context) -> None:
        self.options = options
        self.root = context.settings.folder or Path()

    def check(self, target: str, *, public: bool) -> None:
        self._check(target, None)

    def publish(self, bundle: Path, target: str, *, public: bool) -> str:
        self._check(target, bundle)
        with atomic_folder(self._folder(target)) as partial:
            shutil.copytree(bundle, partial, dirs_exist_ok=True)
        return str(self._folder(target))

    def _check(self, target: str, bundle: Path | None) -> None:
        """Only a release of the same weights is replaced unasked. Before training there is no bundle."""
        folder = self._folder(target)
        files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
        if folder.is_file() or (files and not set(ALWAYS) <= files <= {*ALWAYS, *SOMETIMES}):
            raise InputError(f"{target} holds other files than a published adapter's. Pick another folder.")
        if not files or self.options.replace:
            return
        if bundle is None or load_adapter(bundle).digest() != load_adapter(folder).digest():
            raise InputError(
                f"{target} holds the release of another adapter. Pick another folder, or replace that "
                "release by setting the option publisher.replace=true."
            )

    def _folder(self, target: str) -> Path:
        return (self.root / Path(target).expanduser()).resolve()
