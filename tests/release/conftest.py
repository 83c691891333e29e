import pytest

from tests.release.stored import FILES, Workspace

collect_ignore = [FILES.name]


@pytest.fixture
def workspace(tmp_path):
    """A copy of the files that the release wrote."""
    return Workspace(tmp_path).with_stored_files()
