"""The key, the cap on tokens, the deadlines, and what Tinker cannot do."""

import json

import pytest

from tunewright import InputError, train_adapter


@pytest.mark.parametrize("key", [None, "", "  "])
@pytest.mark.parametrize(
    "command",
    [
        ["run", "no-such-recipe.toml", "--backend", "tinker"],
        ["run", "euler", "--set", "backend=tinker", "--skip", "nothing", "--set", "options.seconds=-1"],
        ["train", "--steps", "many", "--system-prompt-file", "missing.txt", "--backend", "tinker"],
        ["eval", "--adapter", "no-such-adapter", "--backend", "tinker"],
    ],
    ids=lambda command: command[1],
)
def test_a_missing_key_is_named_before_any_other_fault(command, key, cli, server, monkeypatch):
    monkeypatch.delenv("TINKER_API_KEY") if key is None else monkeypatch.setenv("TINKER_API_KEY", key)
    outcome = cli(*command)
    assert outcome.code == 2 and "TINKER_API_KEY, which is unset or empty" in outcome.err
    assert not server.calls


def test_python_names_the_missing_key_too(monkeypatch, tmp_path):
    monkeypatch.delenv("TINKER_API_KEY")
    with pytest.raises(InputError, match="TINKER_API_KEY"):
        train_adapter(tmp_path / "run", task="no-such-task", backend="tinker")


@pytest.mark.parametrize("key", ["tml-not-the-servers", "sk-of-another-service", "tml-two\nlines"])
def test_a_wrong_key_is_named_and_not_shown(key, train_echo, monkeypatch, tmp_path):
    monkeypatch.setenv("TINKER_API_KEY", key)
    outcome = train_echo()
    assert outcome.code == 2 and "TINKER_API_KEY" in outcome.err and key[:7] not in outcome.err
    assert not (tmp_path / "run").exists()


def test_what_tinker_cannot_do_is_refused_before_any_work(train_echo, server, echo_run, tmp_path):
    refusals = {
        "Tinker's is always 32": train_echo("-o", "train.alpha=8"),
        "Tinker has no copy of the adapter": train_echo("--from", echo_run),
        "over the cap of 10": train_echo("-o", "backend.token_cap=10"),
    }
    server.offered = ["Qwen/Qwen3-8B"]
    refusals["Known: Qwen/Qwen3-8B"] = train_echo()
    for message, outcome in refusals.items():
        assert outcome.code == 2 and message in outcome.err
    assert not server.calls["create_session"] and not (tmp_path / "run").exists()


@pytest.mark.parametrize(("lacks", "method"), [("trainable", "sft"), ("sampleable", "grpo")])
def test_a_model_that_tinker_lists_for_another_use_is_refused(train_echo, server, lacks, method):
    server.abilities = {lacks: False}
    outcome = train_echo("--method", method)
    assert outcome.code == 2 and f"is not {lacks}" in outcome.err and not server.calls["create_session"]


def test_the_cap_holds_across_resumes(train_echo, server, tmp_path):
    grpo = ["--method", "grpo", "--group-size", 2, "--steps", 3, "--max-tokens", 4, "--temperature", 0.7]
    for resume in ([], ["--resume"]):
        outcome = train_echo(*grpo, "-o", "backend.token_cap=400", *resume)
        assert outcome.code == 1 and "Raise -o backend.token_cap" in outcome.err
        assert 0 < server.tokens.total() <= 400
    assert "Tinker computes gradients at temperature 1" in outcome.err
    assert train_echo(*grpo, "-o", "backend.token_cap=4000", "--resume").code == 0
    usage = json.loads((tmp_path / "run" / "tinker.json").read_text())
    assert all(usage[kind] >= count for kind, count in server.tokens.items())


@pytest.mark.parametrize(
    ("route", "trouble", "purpose"),
    [
        ("config", 503, "connect"),
        ("create_session", 503, "create an adapter"),
        ("forward_backward", "stall", "train on the batch"),
        ("optim_step", 402, "update the adapter"),
        ("asample", "stall", "sample a reply"),
    ],
)
def test_every_wait_has_a_deadline(route, trouble, purpose, train_echo, server, monkeypatch):
    """The deadline becomes short only once the trouble starts, so that a slow machine passes too."""
    from tunewright_backends.tinker import service

    call = service.Service.call

    def hurried(self, asked, work, seconds=None):
        if purpose == "sample a reply" and "sampling" in asked:
            result, self.timeout = call(self, asked, work, seconds), 0.3
            return result
        return call(self, asked, work, 0.3 if asked == purpose else seconds)

    monkeypatch.setattr(service.Service, "call", hurried)
    server.trouble = lambda asked, count: trouble if asked == route else None
    method = ["--method", "grpo", "--group-size", 2] if route == "asample" else []
    outcome = train_echo(*method, "-o", "train.safeguard=false")  # validation would meet the trouble first
    assert outcome.code == 1 and f"Tinker did not {purpose} within 0.3 seconds" in outcome.err
    # The SDK goes on trying to connect, under a lock that would hold up the next test.
    server.trouble = lambda asked, count: None
    monkeypatch.setattr(service.Service, "call", call)
    assert service.Service(60, None).model(server.offered[0])


def test_a_failed_download_is_an_error(train_echo, server):
    server.trouble = lambda route, count: 403 if route == "files" else None
    outcome = train_echo()
    assert outcome.code == 1 and "Tinker could not send the adapter: its storage answered 403" in outcome.err


def test_an_expired_checkpoint_is_named(train_echo, cli, server, tmp_path):
    assert train_echo().code == 0
    server.stored.clear()
    outcome = cli("eval", "--adapter", tmp_path / "run", "--backend", "tinker", "--limit", 1)
    assert outcome.code == 1 and "may have expired or been deleted" in outcome.err


def test_replies_stay_within_tinkers_context(cli, server, tiny_model):
    command = ["eval", "--task", "echo", "--model", tiny_model, "--backend", "tinker", "--limit", 1]
    command += ["--rival", "none"]
    server.context_length = 60
    assert cli(*command, "--max-tokens", 500).code == 0
    assert server.tokens.total() <= 60
    server.context_length = 5
    assert "Tinker reads 5 for this model" in cli(*command).err
