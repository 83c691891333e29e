"""All that c8bfd70 offered to programs and plugins is still there. surface.json is never edited."""

import json
from abc import abstractmethod
from unittest.mock import patch

import pytest

import tunewright
from tests.release.outputs import describe_outputs, describe_routes
from tests.release.stored import SNAPSHOT
from tests.release.surface import breaks, describe_hooks, describe_plugins, describe_python, parameters


def released(*kinds):
    return {
        name: facts for name, facts in json.loads(SNAPSHOT.read_bytes()).items() if name.startswith(kinds)
    }


def python_breaks():
    return breaks(released("python"), describe_python())


def plugin_breaks(registry):
    return breaks(released("plugin", "option", "command", "flag"), describe_plugins(registry))


def assert_none(found):
    assert not found, "\n".join(["These changes break what was written for c8bfd70:", *found])


def test_python_names_keep_their_members_and_parameters():
    assert_none(python_breaks())


def test_hooks_register_the_same_kinds():
    assert_none(breaks(released("hook"), describe_hooks()))


def test_plugins_keep_their_options_and_commands_their_flags(registry):
    assert_none(plugin_breaks(registry))


def test_printed_and_stored_json_keeps_its_keys(workspace):
    assert_none(breaks(released("json", "file"), describe_outputs(workspace)))


def test_the_server_keeps_its_routes(workspace):
    assert_none(breaks(released("route"), describe_routes(workspace)))


def test_a_name_or_member_taken_away_is_noticed(monkeypatch):
    monkeypatch.delattr(tunewright, "derive_seed")
    monkeypatch.delattr(tunewright.Adapter, "digest")
    assert {"python tunewright.derive_seed is gone", "python tunewright.Adapter.digest is gone"} <= set(
        python_breaks()
    )


def test_a_parameter_taken_away_is_noticed(monkeypatch):
    monkeypatch.setattr(tunewright, "new_adapter", lambda shapes, rank, alpha, seed: None)
    assert "python tunewright.new_adapter: no longer takes the keyword base_model" in python_breaks()


def test_a_new_abstract_member_is_noticed(monkeypatch):
    class Task(tunewright.Task):
        @abstractmethod
        def rivals(self): ...

    monkeypatch.setattr(tunewright, "Task", Task)
    assert "python tunewright.Task: rivals is newly abstract" in python_breaks()


def test_a_flag_an_option_or_a_plugin_taken_away_is_noticed(registry, monkeypatch):
    train = registry.get("command", "train").load()
    monkeypatch.setattr(train, "params", [flag for flag in train.params if "--lr" not in flag.opts])
    registry.entries = [entry for entry in registry.entries if entry.plugin.name != "quickstart"]
    gone = ["flag train --lr", "option stage grpo epsilon", "plugin recipe quickstart"]
    with patch.dict(registry.get("stage", "grpo").options_model().model_fields) as fields:
        del fields["epsilon"]
        assert {f"{name} is gone" for name in gone} <= set(plugin_breaks(registry))


@pytest.mark.parametrize(
    ("later", "fits"),
    [
        (lambda a, b=1, new=2, *, c=3: None, True),
        (lambda a=0, b=1, c=3, **others: None, True),
        (lambda a, *, c=3: None, False),
        (lambda b=1, a=0, *, c=3: None, False),
        (lambda a, new=2, b=1, *, c=3: None, False),
        (lambda renamed, b=1, *, c=3: None, False),
        (lambda a, *, b=1, c=3: None, False),
        (lambda a, /, b=1, *, c=3: None, False),
        (lambda a, b, *, c=3: None, False),
        (lambda a, b=1, *, c=3, new: None, False),
    ],
)
def test_a_signature_may_only_grow_by_optional_parameters_at_its_end(later, fits):
    before, now = ({"f": {"parameters": parameters(f)}} for f in (lambda a, b=1, *, c=3: None, later))
    assert (breaks(before, now) == []) == fits


@pytest.mark.parametrize(
    ("fact", "later", "fits"),
    [
        ("choices", ["a", "b", "c"], True),
        ("choices", None, True),
        ("choices", ["a"], False),
        ("keys", ["a", "b", "c"], True),
        ("keys", ["a"], False),
        ("required", ["a"], True),
        ("required", ["a", "b", "c"], False),
    ],
)
def test_choices_and_keys_may_only_grow_and_requirements_only_shrink(fact, later, fits):
    assert (breaks({"x": {fact: ["a", "b"]}}, {"x": {fact: later}}) == []) == fits
