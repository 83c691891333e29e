"""Follows a page of the docs as a reader would, but with a tiny model and few steps and rows."""

import importlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import tomllib
from dataclasses import replace
from pathlib import Path

import uvicorn

from tests.doc_pages import FILE_TOOLS, ROOT, arguments
from tunewright import Registry
from tunewright.adapters.models import SMALL_MODEL
from tunewright.chat.local import LocalModel
from tunewright.cli import invoke
from tunewright.operations import runs

# The most that a stage's option, or a flag of the same name, may be.
CAPS = {
    "steps": 2,
    "limit": 2,
    "validation_limit": 2,
    "batch_size": 2,
    "group_size": 2,
    "samples": 2,
    "rounds": 1,
}
LONGEST_REPLY = 12
LOOSEST_BOUND = "0.99"  # the tiny model is mostly wrong
PREPARED_RUNS = {
    "runs/quickstart": ["run", "quickstart"],
    "runs/tickets": ["train", "--data", str(ROOT / "tests/doc_files/tickets.csv")],
}
REPLIES = "Hello\n\n" * 200  # what the reader types to `play`
OLLAMA = "http://localhost:11434/v1"
SERVERS = ("serve", "serve-env")


def shrink(monkeypatch, model):
    """Make every run small, and keep it from the Hub."""
    execute, complete = runs.execute, LocalModel.complete

    def small_stage(stage, registry):
        fields = registry.get("stage", stage.kind).options_model().model_fields
        options = {key: value for key, value in stage.model_dump().items() if key != "epochs"}
        for key in CAPS.keys() & fields.keys():
            options[key] = min(int(options.get(key) or fields[key].default or CAPS[key]), CAPS[key])
        if stage.kind == "grpo":
            options["safeguard"] = False  # a random model earns no reward, which would fail the run
        return type(stage)(**options)

    def small_execute(recipe, out, skip=(), registry=None, *rest, **keywords):
        stages = [small_stage(stage, registry or Registry.discover()) for stage in recipe.stages]
        changes = {"stages": stages} | ({"model": model} if recipe.model == SMALL_MODEL else {})
        return execute(recipe.model_copy(update=changes), out, skip, registry, *rest, **keywords)

    def short_complete(self, request, *rest, **keywords):
        sampling = replace(request.sampling, max_tokens=min(request.sampling.max_tokens, LONGEST_REPLY))
        return complete(self, replace(request, sampling=sampling), *rest, **keywords)

    monkeypatch.setattr(runs, "execute", small_execute)
    monkeypatch.setattr(LocalModel, "complete", short_complete)
    monkeypatch.setattr("tunewright_backends.torch.backend.TorchBackend.default_model", lambda _: model)
    monkeypatch.setattr("tunewright.host.context.default_backend", lambda: "torch")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def content_judge(request):
    """A hosted judge that is pleased with everything: one reply answers every kind of question."""
    question = json.dumps(request)
    if "our support desk" in question:
        return "billing" if re.search("bill|charge", request["messages"][-1]["content"]) else "other"
    if "</prompt>" in question:
        return "<prompt>Answer with care.</prompt>"
    candidates = re.findall(r'<candidate id=\\"(\w)', question)
    scores = [{"id": name, "score": 1 - place / 10} for place, name in enumerate(candidates)]
    label = "RESPOND" if "RESPOND" in question else "bug"
    return json.dumps({"reasoning": "Fine.", "score": 0.9, "scores": scores, "winner": "tie", "label": label})


class Reader:
    """Works in the current folder. `prepared` is a folder that keeps the prepared runs for all pages."""

    def __init__(self, model, prepared, monkeypatch, capsys):
        self.model, self.prepared, self.monkeypatch, self.capsys = model, prepared, monkeypatch, capsys
        self.registry = Registry.discover()
        self.variables = {"__name__": "docs"}
        self.server = self.server_thread = self.port = None
        shrink(monkeypatch, model)
        shutil.copytree(ROOT / "tests/doc_files", ".", dirs_exist_ok=True)
        shutil.copytree(ROOT / "examples", "examples")

    def follow(self, block):
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(block.text.replace(SMALL_MODEL, self.model), encoding="utf-8")
        elif block.runs and block.language == "python":
            self._prepare_runs(block.text)
            exec(self._localise(block.text), self.variables)
        elif block.runs:
            for words in block.lines():
                self._shell(words)

    def _shell(self, words):
        if words[0] == "pip":
            self._install(Path(words[-1].partition("[")[0]))
            return
        if words[0] in FILE_TOOLS:
            subprocess.run(" ".join(words), shell=True, check=True)
            return
        command = [self._localise(word) for word in arguments(words)]
        self._prepare_runs(re.sub(r"--out \S+", "", " ".join(command)))
        for place, flag in enumerate(command[:-1], 1):
            if cap := flag.startswith("--") and CAPS.get(flag[2:].replace("-", "_")):
                command[place] = str(min(int(command[place]), cap))
            if flag == "--max-error":
                command[place] = LOOSEST_BOUND
        if command[0] in SERVERS:
            self._serve(command)
            return
        typed = Path(words[words.index("<") + 1]).read_text(encoding="utf-8") if "<" in words else REPLIES
        printed = self._run(command, typed)
        if ">" in words:
            Path(words[words.index(">") + 1]).write_text(printed, encoding="utf-8")

    def _run(self, command, typed=""):
        self.monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        self.capsys.readouterr()
        code = invoke(command, self.registry)
        printed = self.capsys.readouterr()
        assert code == 0, f"tunewright {' '.join(command)}\n{printed.out[-500:]}{printed.err[-1500:]}"
        return printed.out

    def _localise(self, text):
        """The text with the tiny model, and with the address of the server that this page started."""
        own = f"http://127.0.0.1:{self.port}"
        if text == OLLAMA:
            return os.environ["OPENAI_BASE_URL"]  # the stand-in for the hosted models
        if self.port:
            text = re.sub(r"http://(localhost|127\.0\.0\.1):8000", own, text)
        for address in re.findall(r"https?://[\w.:-]+", text):
            assert address == own, f"The page starts no server at {address}. Mark the block as not run."
        return text.replace(SMALL_MODEL, self.model)

    def _prepare_runs(self, text):
        for name, command in PREPARED_RUNS.items():
            if re.search(rf"{name}(?![\w-])", text) and not Path(name).exists():
                if not (self.prepared / name).exists():
                    self._run([*command, "--out", str(self.prepared / name)])
                shutil.copytree(self.prepared / name, name)

    def _install(self, folder):
        """In place of `pip install FOLDER`, register the package's plugins for this page alone."""
        if (folder / "pyproject.toml").exists():
            project = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]
            self.monkeypatch.syspath_prepend(folder.resolve() / "src")
            for module in project["entry-points"]["tunewright"].values():
                self.registry.register(importlib.import_module(module), project["name"])
                del sys.modules[module]

    def _serve(self, command):
        """Start the server on a free port, in a thread, in place of the page's earlier one."""
        self.close()
        started, startup = threading.Event(), uvicorn.Server.startup

        async def noted_startup(server, *rest, **keywords):
            await startup(server, *rest, **keywords)
            self.server, self.port = server, server.servers[0].sockets[0].getsockname()[1]
            started.set()

        def serve():
            try:
                invoke([*command, "--port", "0"], self.registry)
            finally:
                started.set()

        self.monkeypatch.setattr(signal, "signal", _in_main_thread_only(signal.signal))
        with self.monkeypatch.context() as patch:
            patch.setattr(uvicorn.Server, "startup", noted_startup)
            self.server_thread = threading.Thread(target=serve, daemon=True)
            self.server_thread.start()
            started.wait()
        assert self.server, f"tunewright {' '.join(command)}\n{self.capsys.readouterr().err}"

    def close(self):
        if self.server:
            self.server.should_exit = True
            self.server_thread.join()
        self.server = self.port = None


def _in_main_thread_only(function):
    return lambda *values: (
        function(*values) if threading.current_thread() is threading.main_thread() else None
    )
