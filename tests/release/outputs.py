"""Describe the JSON that commands print, that runs store and that the server sends."""

import io
import json
import re
from unittest.mock import patch

import httpx2

from tests.release.stored import MODEL, ON_CPU, PLACEHOLDER
from tunewright_publish import serve_adapters

JUDGE = "--judge scripted:judge -o judge.cache=false"
SHORT = f"{MODEL} --steps 1 --batch-size 2 --rank 2 --validate-every 1 -o train.validation_limit=2"
COMMANDS = {
    "train sft": f"train --data tickets.csv {SHORT} --out new/sft",
    "train grpo": f"train --method grpo --task echo --group-size 4 {SHORT} --out new/grpo",
    "train dpo": f"train --method dpo --data pairs.jsonl {SHORT} --out new/dpo",
    "run": "run recipe.toml --set sft.steps=1 --set grpo.steps=1 --set grpo.max_tokens=48 --out new/run",
    "eval": f"eval --adapter finished {ON_CPU} --max-tokens 6 --out new/eval",
    "generate": f"generate --adapter finished {ON_CPU} --max-tokens 2",
    "play": "play --task echo",
    "rollout": f"rollout --task echo {MODEL} --limit 2 --out new/episodes.jsonl",
    "rank": f"rank episodes.jsonl {JUDGE} --out new/ranked.jsonl",
    "data check": "data check tickets.csv --against tickets.csv --model model",
    "data label": f"data label unlabelled.jsonl --labels bug,bill {JUDGE} --out new/labelled.jsonl",
    "optimize-prompt": f"optimize-prompt --task echo {MODEL} {JUDGE} --rounds 1 --batch-size 2 "
    "--validation-limit 2 --limit 2 --out new/prompt",
    "publish": "publish finished new/published --publisher folder --evidence evaluation --allow-unproven "
    "--base-model example/tiny",
    "export": "export finished --format peft --out new/exported",
    "plugins": "plugins",
    "plugins NAME": "plugins dataset",
    "doctor": "doctor",
}
CHAT = {"model": "finished", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
# What stands under these keys depends on the machine, or on the rows and what the model says to them.
VARYING = re.compile(r"(^|\.)(versions|details|backend|labels|slices|confusion|data_hashes)\.")


def describe_outputs(workspace):
    with patch("sys.stdin", io.StringIO("a\n")):  # the reply that `play` asks for
        found = {f"json {name}": keys(workspace.json(line), workspace) for name, line in COMMANDS.items()}
    new = workspace.folder / "new"
    for path in sorted(new.rglob("*")):
        if path.is_file() and not path.name.startswith("."):
            facts = keys(workspace.read(path), workspace) if path.suffix in (".json", ".jsonl") else {}
            found[f"file {path.relative_to(new).as_posix()}"] = facts
    return found


def describe_routes(workspace):
    with (
        serve_adapters([workspace.folder / "finished"], port=0, backend="torch") as server,
        httpx2.Client(base_url=server.url.removesuffix("/v1"), trust_env=False, timeout=120) as client,
    ):
        responses = {f"GET {path}": client.get(path) for path in ("/health", "/v1/models", "/v1/models/base")}
        for name, changes in {
            "": {},
            " with logprobs": {"logprobs": True},
            " as a stream": {"stream": True, "stream_options": {"include_usage": True}},
            " to an unknown model": {"model": "unknown"},
        }.items():
            path = "/v1/chat/completions"
            responses[f"POST {path}{name}"] = client.post(path, json=CHAT | changes)
    found = {}
    for name, response in responses.items():
        events = [json.loads(event) for event in re.findall(r"^data: (\{.*)", response.text, re.MULTILINE)]
        found[f"route {name}"] = {"status": response.status_code} | keys(events or response.json(), workspace)
    return found


def keys(value, workspace):
    paths = {path.replace(str(workspace.folder), PLACEHOLDER) for path in key_paths(value, "")}
    return {"keys": sorted(path for path in paths if not VARYING.search(path))}


def key_paths(value, prefix):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{prefix.removesuffix('.')}[].")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}{key}"
            yield from key_paths(item, f"{prefix}{key}.")
