import os

# Set before the libraries are imported. Tests run side by side, each on one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_XET"] = "1"
os.environ["TUNEWRIGHT_ENCODER"] = "none"  # a test that wants one sets it

import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from tests.label_files import label_rows, write_csv
from tunewright import Backend, Plugin, Registry, train_adapter
from tunewright.cli import invoke
from tunewright.testing import ScriptedModel, echo_registry, make_tiny_model
from tunewright.testing.tiny import make_tiny_encoder

pytest_plugins = ["pytester", "tests.data_files", "tests.programs", "tests.tiers"]


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """`tiny_models(architecture, **config)` gives the path of a tiny random model, made once."""

    @cache
    def make(architecture="llama", **config):
        return make_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **config)

    return make


@pytest.fixture(scope="session")
def tiny_model(tiny_models):
    return tiny_models()


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return make_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def encoder_run(tiny_encoder, tmp_path_factory):
    """As `label_run`, with the encoder student. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("encoded")
    write_csv(folder / "rows.csv", label_rows(range(100, 300)))
    train_adapter(folder / "sorter", data=folder / "rows.csv", model=tiny_encoder, steps=40, lr=1e-2)
    return folder / "sorter"


@pytest.fixture(scope="session")
def discovered():
    return echo_registry()


@pytest.fixture
def registry(discovered):
    """The installed plugins and the task `echo`. A test may change it."""
    own = Registry()
    own.entries += discovered.entries
    return own


@pytest.fixture(scope="session")
def echo_run(tiny_model, tmp_path_factory):
    """The folder of an SFT run that has learned `echo`. Copy it before changing it."""
    out = tmp_path_factory.mktemp("runs") / "echo"
    train_adapter(out, task="echo", model=tiny_model, steps=60, lr=3e-3, registry=echo_registry())
    return out


@pytest.fixture(scope="session")
def label_run(tiny_model, tmp_path_factory):
    """An SFT run on a CSV file, which has learned that `N a` is `first` and `N b` is `second`."""
    folder = tmp_path_factory.mktemp("labels")
    write_csv(folder / "rows.csv", label_rows(range(100, 300)))
    train_adapter(folder / "sorter", data=folder / "rows.csv", model=tiny_model, steps=80, lr=3e-3)
    return folder / "sorter"


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(registry, capsys):
    """Run a command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        code = invoke([str(argument) for argument in arguments], registry)
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    (folder / "kernels").mkdir()
    return folder


@pytest.fixture(autouse=True, scope="session")
def private_state(tmp_path_factory):
    """No test leaves a mark of its runs in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def private_cache(caches, monkeypatch):
    """No test reads or fills the user's own cache of judge replies."""
    cache = Path(tempfile.mkdtemp(dir=caches))
    (cache / "kernels").symlink_to(caches / "kernels")  # so that they are compiled once
    monkeypatch.setenv("TUNEWRIGHT_CACHE", str(cache))


@pytest.fixture
def scripted_backend(registry):
    """A ScriptedModel, which the backend `scripted` serves."""
    model = ScriptedModel(lambda request: "a")

    class Scripted(Backend):
        local = False

        def __init__(self, options, context):
            pass

        def default_model(self):
            return model.name

        def load(self, name):
            return model

    registry.add("backend", Plugin("scripted", Scripted))
    return model
