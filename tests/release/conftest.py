import pytest

from tests.release.stored import RELEASES, Workspace

collect_ignore = list(RELEASES)


@pytest.fixture(params=RELEASES)
def workspace(request, tmp_path):
    """A copy of the files that a release wrote."""
    return Workspace(tmp_path).with_stored_files(request.param)


@pytest.fixture
def newest(tmp_path):
    """A copy of bfa7fd9's files, which are of more kinds than c8bfd70's."""
    return Workspace(tmp_path).with_stored_files("bfa7fd9")
