"""The built-in publishers: one commit to the Hugging Face Hub, or a folder on this machine."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils._validators import validate_repo_id

from tunewright import Context, InputError, Options, RunError, TunewrightError, load_adapter
from tunewright.base.files import atomic_folder
from tunewright_publish.release.bundle import ALWAYS, SOMETIMES

log = logging.getLogger(__name__)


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


class HubOptions(Options):
    """Which Hub to publish to."""

    endpoint: str | None = None
    """The Hub's URL. By default $HF_ENDPOINT, or huggingface.co."""


def check_repo_id(name: str) -> None:
    """Refuse a name that is not USER/NAME."""
    try:
        validate_repo_id(name)
        valid = "/" in name
    except HFValidationError:
        valid = False
    if not valid:
        raise InputError(
            f"'{name}' is not a Hub id. Write it as USER/NAME or, for a path, add --publisher folder."
        )


class HubPublisher:
    """Uploads a release to a model repository."""

    def __init__(self, options: HubOptions, context: Context) -> None:
        self.api = HfApi(endpoint=options.endpoint, library_name="tunewright")

    def check(self, target: str, *, public: bool) -> None:
        if get_token() is None:
            raise InputError(
                "There is no Hugging Face token. Run `hf auth login` or set HF_TOKEN, with a token that may "
                "write. --dry-run and --publisher folder need none."
            )
        with _explained(target):
            try:
                repo = self.api.model_info(target)
            except RepositoryNotFoundError as error:
                if error.response.status_code != 404:  # the Hub says 404 only to a token that it accepts
                    raise
                with _unless_unanswered(target):
                    _check_may_create(self.api.whoami(cache=True), target)
            else:
                with _unless_unanswered(target):
                    self.api.auth_check(target, write=True)
                _check_visibility(repo, target, public)

    def publish(self, bundle: Path, target: str, *, public: bool) -> str:
        self.check(target, public=public)
        files = {p.relative_to(bundle).as_posix(): p for p in sorted(bundle.rglob("*")) if p.is_file()}
        with _explained(target):
            self.api.create_repo(target, private=not public, exist_ok=True)
            # Asked again, since an organisation's rules or another person can overrule the request.
            before = self.api.model_info(target)
            _check_visibility(before, target, public)
            outdated = {file.rfilename for file in before.siblings or ()} & set(SOMETIMES) - set(files)
            commit = self.api.create_commit(
                target,
                [
                    *(CommitOperationAdd(name, path) for name, path in files.items()),
                    *(CommitOperationDelete(name) for name in sorted(outdated)),
                ],
                commit_message="Publish an adapter with Tunewright",
                parent_commit=before.sha,
            )
        if commit.oid == before.sha:
            log.info(f"{target} already holds these files, so no commit was made.")
        return f"{self.api.endpoint}/{target}"


def _check_may_create(account: dict[str, Any], target: str) -> None:
    """Check that the token may create the repository. `account` is what the Hub says of the token."""
    owner, user = target.partition("/")[0], account["name"]
    token = (account.get("auth") or {}).get("accessToken") or {}
    roles = {org["name"].casefold(): org.get("roleInOrg") for org in account.get("orgs") or ()}
    if token.get("role") == "read":
        cause = "it is read-only"
    elif scopes := token.get("fineGrained"):
        writable = {
            scope["entity"].get("name", owner).casefold()
            for scope in scopes.get("scoped") or ()
            if any(name.startswith("repo.") and name.endswith("write") for name in scope["permissions"])
        }
        if owner.casefold() in writable:
            return
        cause = f"it is fine-grained, and may not write to the repositories of '{owner}'"
    elif owner.casefold() == user.casefold() or roles.get(owner.casefold(), "read") != "read":
        return
    else:
        cause = f"it belongs to '{user}', who may not write to the repositories of '{owner}'"
    raise InputError(
        f"Your token has no permission to create {target}: {cause}. Use a token with write access "
        f"(`hf auth login`), and a name under {user}/ or under an organisation that you write to."
    )


@contextmanager
def _unless_unanswered(target: str) -> Iterator[None]:
    """The Hub limits these routes strictly, and a mirror may lack them. An upload may still succeed."""
    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code not in (404, 429):
            raise
        log.warning(f"The Hub did not say whether your token may write to {target}. The upload will show.")


def _check_visibility(repo: ModelInfo, target: str, public: bool) -> None:
    if not repo.private and not public:
        raise InputError(
            f"{target} is public, and this upload was to be private, so nothing was uploaded. "
            "Add --public, or pick another repository."
        )
    if repo.private and public:
        raise InputError(
            f"{target} is private, and opening it would show its history too, so nothing was uploaded. "
            "Make it public in its settings, or leave out --public."
        )


@contextmanager
def _explained(target: str) -> Iterator[None]:
    try:
        yield
    except TunewrightError:
        raise
    except Exception as error:  # the client raises HTTP, OS, runtime and value errors, and wraps them
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = refusal.response.status_code if isinstance(refusal, HfHubHTTPError) else None
        if status == 401:
            raise InputError("The Hub does not accept your token. Get a new one: `hf auth login`.") from error
        if status == 403:
            raise InputError(
                f"Your token has no permission to write to {target}. Use a token with write access "
                "(`hf auth login`), or a repository under your own name."
            ) from error
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise RunError(
            f"Publishing to {target} failed ({cause}). A commit lands whole or not at all, so no release "
            "is half there. Run the command again."
        ) from error
