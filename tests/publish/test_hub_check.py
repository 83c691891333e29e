"""What the Hub publisher finds out before any training: whether the upload will be allowed."""

import pytest

from tunewright import Context, InputError


def scope(name, *permissions):
    return {"entity": {"type": "user", "name": name}, "permissions": list(permissions)}


def check(target):
    with Context() as context:
        context.build("publisher", "hub", {}).check(target, public=False)


@pytest.mark.parametrize("exists", [False, True])
def test_a_read_only_token_or_anothers_name_is_refused(hub, monkeypatch, exists):
    for name in ("ann/gate", "bob/gate", "acme/gate", "watched/gate") if exists else ():
        hub.add(name, private=True)
    check("ann/gate")
    check("acme/gate")
    pytest.raises(InputError, check, "bob/gate").match("no permission")
    pytest.raises(InputError, check, "watched/gate").match("no permission")
    monkeypatch.setenv("HF_TOKEN", hub.reader)
    pytest.raises(InputError, check, "ann/gate").match("no permission")
    assert "create" not in hub.routes


def test_a_fine_grained_token_must_write_to_the_owner(hub):
    hub.scopes = [scope("ann", "repo.content.read"), scope("acme", "repo.content.read", "repo.write")]
    check("acme/gate")
    pytest.raises(InputError, check, "ann/gate").match("fine-grained")
