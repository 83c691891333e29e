"""Publishing to a folder."""

import shutil
from pathlib import Path

from tunewright import Context, InputError, Options, atomic_folder
from tunewright_publish.release.bundle import ALWAYS, SOMETIMES


class FolderPublisher:
    """Copies a release to a local folder. `public` has no effect, since the folder's permissions decide."""

    def __init__(self, options: Options, context: Context) -> None:
        self.root = context.settings.folder or Path()

    def check(self, target: str, *, public: bool) -> None:
        folder = self._folder(target)
        files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
        earlier_release = set(ALWAYS) <= files <= {*ALWAYS, *SOMETIMES}
        if folder.is_file() or (files and not earlier_release):
            raise InputError(f"{target} holds other files than a published adapter's. Pick another folder.")

    def publish(self, bundle: Path, target: str, *, public: bool) -> str:
        self.check(target, public=public)
        with atomic_folder(self._folder(target)) as partial:
            shutil.copytree(bundle, partial, dirs_exist_ok=True)
        return str(self._folder(target))

    def _folder(self, target: str) -> Path:
        return (self.root / Path(target).expanduser()).resolve()
