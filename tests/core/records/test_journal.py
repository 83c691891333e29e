import pytest

from tunewright import InputError
from tunewright.base.journal import Journal


def test_a_line_that_was_cut_short_gives_way_to_the_next(tmp_path):
    (journal := Journal(tmp_path / "a.jsonl")).path.write_text('{"n": 1}\n{"n": ')
    journal.append({"n": 2})
    assert journal.read(strict=True) == [{"n": 1}, {"n": 2}]


def test_work_goes_on_only_under_its_own_header(tmp_path):
    journal = Journal(tmp_path / "a.partial")
    journal.begin({"seed": 0})
    journal.begin({"seed": 1})  # there is no work to lose yet
    journal.append("a")
    journal.begin({"seed": 1, "later": True})
    with pytest.raises(InputError, match=r"other settings \(seed\)"):
        journal.begin({"seed": 2})
    assert list(journal.entries()) == ["a"]


@pytest.mark.parametrize(
    ("content", "said"),
    [("notes\n", "not Tunewright's"), ("[1]\n", "not Tunewright's"), ('{"format_version": 2}\n', "Upgrade")],
)
def test_a_foreign_or_later_file_is_left_as_it_is(tmp_path, content, said):
    (journal := Journal(tmp_path / "a.partial")).path.write_text(content)
    with pytest.raises(InputError, match=said):
        journal.begin({"seed": 0})
    assert journal.path.read_text() == content
