import subprocess
import sys

import pytest

from tunewright import InputError, Plugin, Registry, hookimpl

HEAVY = {"torch", "mlx", "transformers", "scipy", "matplotlib"}


def install(folder, name, source):
    """A distribution with one entry point, as pip would leave it."""
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[tunewright]\n{name} = {name}\n")
    (folder / f"{name}.py").write_text(source)


@pytest.mark.parametrize(
    "source",
    [
        "import not_installed_anywhere",
        "raise SystemExit(1)",
        "from tunewright import hookimpl\n@hookimpl\ndef register_taks(): return []",
        "from tunewright import hookimpl\n@hookimpl\ndef register_tasks(): return ['text']",
    ],
)
def test_a_broken_plugin_is_named_and_the_rest_work(tmp_path, monkeypatch, caplog, source):
    name = f"broken_{abs(hash(source))}"
    install(tmp_path, name, source)
    monkeypatch.syspath_prepend(tmp_path)
    assert "should-respond" in Registry.discover().names("task")
    assert f"from {name} is broken" in caplog.text


def test_a_name_registered_twice_names_both_packages(registry):
    class Rival:
        @hookimpl
        def register_tasks(self):
            return [Plugin("should-respond", dict)]

    registry.register(Rival(), "rival")
    with pytest.raises(InputError, match="both tunewright and rival"):
        registry.get("task", "should-respond")
    assert registry.get("task", "echo")


def test_a_missing_extra_gives_its_install_command(registry):
    registry.add("task", Plugin("needy", dict, requires=("not_installed_anywhere",), extra="needy"))
    with pytest.raises(InputError, match=r"pip install .*\[needy\]"):
        registry.get("task", "needy")


def test_help_and_plugins_import_no_heavy_library():
    program = (
        "import sys; from tunewright.cli import invoke\n"
        "assert [invoke(line.split()) for line in ('--help', 'plugins', 'train --help')] == [0, 0, 0]\n"
        f"assert not (found := {HEAVY} & sys.modules.keys()), found"
    )
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)


def test_every_built_in_loads_and_explains_itself(cli):
    for plugin in cli("plugins", "--json").json:
        kind, name = plugin["kind"], plugin["name"]
        outcome = cli(*name.split(), "--help") if kind == "command" else cli("plugins", name, "--kind", kind)
        assert outcome.code == 0, outcome.err
        assert plugin["summary"] or name == "echo"


def test_plugins_shows_options(cli):
    [task] = cli("plugins", "should-respond", "--json").json
    assert (task["kind"], task["distribution"]) == ("task", "tunewright")
    assert {option["name"]: option["default"] for option in task["options"]}["wrong"] == -0.3


def test_doctor_names_what_is_ready_and_what_is_missing(cli, registry):
    registry.add("backend", Plugin("absent", dict, requires=("not_installed_anywhere",), extra="absent"))
    found = cli("doctor", "--json").json
    backends = {backend["name"]: backend for backend in found["backends"]}
    assert backends["torch"]["problem"] is None and backends["torch"]["details"]["device"]
    assert "[absent]" in backends["absent"]["problem"]
    assert {extra["name"]: extra["installed"] for extra in found["extras"]}["serve"] is True
    assert "backend absent" in cli("doctor").out
