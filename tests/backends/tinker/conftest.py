import pytest


@pytest.fixture(autouse=True)
def server(tiny_model, monkeypatch):
    """The loopback server. Every test here has one, so that none can reach the real service."""
    pytest.importorskip("tinker")
    from tests.backends.tinker.server import KEY, TinkerServer

    server = TinkerServer(tiny_model)
    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    # With whole seeds, this server draws the replies that the local backends draw.
    monkeypatch.setattr("tunewright_backends.tinker.sampling.SEEDS", 2**63)
    yield server
    server.stop()


@pytest.fixture
def train_echo(cli, tiny_model, tmp_path):
    """`train_echo(*flags)` runs four steps of SFT on Tinker, into tmp_path / "run"."""
    command = ["train", "--task", "echo", "--model", tiny_model, "--backend", "tinker", "--steps", 4]
    return lambda *flags: cli(*command, "--batch-size", 2, "--lr", 1e-3, "--out", tmp_path / "run", *flags)
